"""The script's job on the CUDA path: its steps, checkpoints and export, and `verify`."""

import pytest
import torch
from peft import PeftModel

from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.options.run import Options
from moe_parallel.verify.run import verify
from tests.cli.processes import LOCAL, PIPES, TORCHRUN
from tests.gpu.jobs import FP32, RATE, STEPS, options_for, train_and_resume
from tests.marks import slow
from tests.paths import ROOT
from tests.ranks import gpus_up_to, on_gpus, on_simulated_gpus, require_simulated_gpu
from tests.reference import load_plain, mean_loss
from tests.simulated_gpu.card import Card
from tests.simulated_gpu.commands import run_on_cards
from tests.train.jobs import EXAMPLES
from tests.train.resuming import history


def load_trainable(folder, adapter):
    return PeftModel.from_pretrained(load_plain(folder), adapter, is_trainable=True) if adapter else load_plain(folder)


def plain_steps(model):
    """The loss and the norm before each step of stock AdamW, and after the last."""
    optimizer, steps = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0), []
    for _ in range(STEPS + 1):
        (loss := mean_loss(model, EXAMPLES)).backward()
        steps.append([loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()])
        optimizer.step()
        optimizer.zero_grad()
    return steps


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("granite", {"packing": True, "activation_checkpointing": "selective"}),
        slow("mixtral+", {"packing": True, "merge_lora": True, **FP32}),
        slow("granite+", {"packing": True, "activation_checkpointing": "full"}),
        slow("qwen2", {"activation_checkpointing": "none", "load_model_dtype": "float32", "tf32": True}),
        slow("qwen3", {"activation_checkpointing": "full", "gradient_accumulation_steps": 2, **FP32}),
        slow("gpt_oss+", {"packing": True, "activation_checkpointing": "selective", **FP32}),
        slow("mixtral", {"packing": True, "torch_compile": True}),
        slow("gpt_oss", {"packing": True, "experts_backend": "triton"}),
    ],
    ids=str,
)
def test_a_run_its_resume_and_its_export_are_those_of_one_process(case, tmp_path, name, changes):
    job, _ = case(name)
    options = options_for(job, tmp_path, **changes)
    on_gpus(gpus_up_to(2), train_and_resume, options)

    *expected, (final_loss, _) = plain_steps(load_trainable(*job[:2]))
    exact = options.kernels.mixed_precision == "no"
    for out in (tmp_path / "out", tmp_path / "out2"):
        losses, norms = zip(*history(out, ["loss", "grad_norm"]), strict=True)
        assert losses == pytest.approx([loss for loss, _ in expected], rel=1e-4 if exact else 5e-3)
        assert norms == pytest.approx([norm for _, norm in expected], rel=1e-3 if exact else 0.1)
        exported = load_trainable(job[0], out) if job[1] and not options.export.merge_lora else load_plain(out)
        # The steps take more off the loss than this allows.
        assert mean_loss(exported, EXAMPLES).item() == pytest.approx(final_loss, abs=0.25 * (losses[0] - final_loss))
    for used, reserved in history(tmp_path / "out", ["gpu_mem_used_peak", "gpu_mem_reserved_peak"]):
        assert 0 < used <= reserved


@pytest.mark.parametrize(
    "changes",
    [
        {"lora_dropout": 0.2},
        slow({"balance_experts": True, "eval_fraction": 0.2, "eval_steps": 1, "router_aux_loss_coef": 0.1}),
        slow({"load_model_dtype": "float16", "experts_backend": "grouped_mm", "profile": True}),
    ],
    ids=str,
)
def test_a_resume_goes_on_bit_for_bit_with_the_cards_random_numbers(case, tmp_path, changes):
    """On the simulated card, whose kernels add in a fixed order."""
    job, _ = case("mixtral+", router_jitter_noise=0.3)
    on_simulated_gpus(Card(triton=False), 2, train_and_resume, options_for(job, tmp_path, **changes))
    assert len(history(tmp_path / "out")) == STEPS
    assert history(tmp_path / "out") == history(tmp_path / "out2")


def mismatches(options):
    return [verdict for verdict in verify(options, join_process_group(), False, 1) if not verdict.passes]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("granite", {"packing": True, "torch_compile": False}),
        slow("mixtral", {"packing": True}),
        slow("gpt_oss", {"use_lora": "all", "merge_lora": True}),
        slow("qwen2", {"tf32": True, **FP32}),
    ],
    ids=str,
)
def test_verify_passes(saved, name, changes):
    options = Options.of(model_name_or_path=saved(name), max_seq_length=16, per_device_train_batch_size=2, **changes)
    assert on_gpus(gpus_up_to(2), mismatches, options)[0] == []


@pytest.mark.slow
def test_a_lone_torchrun_starts_a_rank_on_each_card(saved, tmp_path):
    require_simulated_gpu()
    flags = ["--model_name_or_path", saved("granite"), "--expert_degree=2", "--packing", "--max_seq_length=256"]
    flags += ["--max_steps=6", "--save_steps=3", "--learning_rate=2e-2", "--output_dir", tmp_path / "out"]
    command = [*TORCHRUN, *LOCAL, ROOT / "scripts/train_moe.py", *flags]
    done = run_on_cards(Card(count=2, triton=False), command, timeout=600, **PIPES)
    assert done.returncode == 0, done.stderr
    assert "2 CUDA ranks, with --expert_degree 2. The experts use the grouped_mm backend" in done.stderr
    losses = [loss for [loss] in history(tmp_path / "out", ["loss"])]
    assert losses[-1] < losses[0] - 0.1
    load_plain(tmp_path / "out")
    assert "finds 1" in run_on_cards(Card(count=1), command, timeout=600, **PIPES).stderr
