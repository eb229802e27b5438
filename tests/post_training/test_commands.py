"""Each command after SFT logs what TRL's own does on one process, resumes, and goes on from an adapter."""

import json
import math
import signal
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
from peft import PeftModel

from moe_parallel import UsageError, integrations
from moe_parallel.post_training.steps import Steps
from moe_parallel.report.page import read_run, render
from tests import tiny_models
from tests.cli.commands import command
from tests.cli.processes import PIPES, finish, in_scratch_on_cpu  # noqa: F401
from tests.integrations.trainers import datasets, saved_weights, trl
from tests.marks import slow
from tests.post_training.jobs import figures, on_the_same_batches, ours, stock, write_data
from tests.quantized_releases import WIDE
from tests.ranks import on_gpus, on_ranks
from tests.reference import load_plain


class Killed(Exception):
    pass


def killed_and_resumed(*job, extra=""):
    own = Steps.after_step

    def after_step(steps):
        own(steps)
        if steps.progress.step == 3:
            steps.checkpointer.finish()
            raise Killed

    with mock.patch.object(Steps, "after_step", after_step), pytest.raises(Killed):
        ours(*job, "ours", f"--save_steps 2 {extra}")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "FSDP2")
        lines, notices = ours(*job, "ours", f"--save_steps 2 --resume_from_checkpoint True {extra}")
    assert torch.distributed.get_rank() or "after step 2" in notices
    return lines


@pytest.mark.parametrize("method", ["dpo", slow("kto"), slow("grpo"), slow("distill")])
def test_it_logs_the_losses_of_trls_command_and_resumes_after_a_kill(saved, tmp_path, method):
    write_data(method, tmp_path)
    job = method, saved("mixtral", **WIDE), saved("granite", **WIDE), tmp_path  # which grouped_mm takes
    expected, actual = on_ranks(1, stock, *job)[0], on_ranks(2, killed_and_resumed, *job)[0]
    assert [line["step"] for line in actual] == [1, 2, 3, 4]
    torch.testing.assert_close(figures(actual), figures(expected), rtol=1e-4, atol=2e-6)
    weights = (saved_weights(None, tmp_path / name, lora=False) for name in ("ours", "stock"))
    torch.testing.assert_close(*weights, rtol=0, atol=5e-5)
    assert f"| method | {method} |" in (tmp_path / "ours/README.md").read_text()


def trl_config(method, out, batch_size):
    settings = {"max_steps": 4, "learning_rate": 1e-2, "adam_epsilon": 1e-3, "logging_steps": 1, "use_cpu": True}
    settings |= {"bf16": False, "per_device_train_batch_size": batch_size, "router_aux_loss_coef": 0}
    if method == "grpo":
        return trl.GRPOConfig(out, beta=0.1, num_generations=2, max_completion_length=6, epsilon_high=0.3, **settings)
    return trl.DPOConfig(out, beta=0.3, **settings)


def from_an_adapter(method, base, adapter, scratch, is_stock):
    """Train the adapter further in Python, with TRL's trainer or with ours."""
    name = f"{method.upper()}Trainer"
    model = PeftModel.from_pretrained(load_plain(base), adapter, is_trainable=True) if is_stock else adapter
    config = trl_config(method, str(scratch / f"python-{is_stock}"), 8 // torch.distributed.get_world_size())
    parts = {
        "train_dataset": datasets.load_dataset(str(scratch / "data"))["train"],
        "processing_class": tiny_models.tokenizer(),
    }
    if method == "grpo":
        exec((scratch / "digits.py").read_text(), found := {})
        parts["reward_funcs"] = found["last_digit"]
    with on_the_same_batches(method):
        trainer = (getattr(trl, name) if is_stock else getattr(integrations, f"MoE{name}"))(model, args=config, **parts)
        trainer.train()
    trainer.save_model()
    return trainer.state.log_history[:-1]


@pytest.mark.parametrize(("method", "ranks"), [("dpo", 2), slow("dpo", 1), slow("grpo", 2)])
def test_the_reference_of_an_adapter_that_goes_on_is_that_adapter(case, tmp_path, method, ranks):
    (base, adapter, _), _ = case("mixtral+")
    write_data(method, tmp_path)
    expected = figures(on_ranks(1, from_an_adapter, method, base, adapter, tmp_path, True)[0])
    job, extra = (method, None, None, tmp_path), f"--adapter_name_or_path {adapter}"
    by_command = on_ranks(ranks, killed_and_resumed, *job, extra=extra)[0]
    in_python = on_ranks(ranks, from_an_adapter, method, base, adapter, tmp_path, False)[0]
    torch.testing.assert_close([figures(by_command), figures(in_python)], [expected] * 2, rtol=2e-4, atol=2e-6)
    assert by_command[0]["loss"] == pytest.approx(math.log(2)) if method == "dpo" else by_command[0]["kl"] == 0
    for name in ("ours", "python-False"):
        weights = (saved_weights(base, tmp_path / each, lora=True) for each in (name, "python-True"))
        torch.testing.assert_close(
            *({k: v for k, v in each.items() if ".ref." not in k} for each in weights), rtol=0, atol=1e-4
        )
        assert "LoRA adapter for" in (tmp_path / name / "README.md").read_text()
        assert [step for step, _ in read_run(tmp_path / name).points("loss")] == [1, 2, 3, 4]
    assert [step for step, _ in read_run(tmp_path / "python-True").points("loss")] == [1, 2, 3, 4]


def test_evaluation_chooses_the_best_step_and_a_finished_run_is_left_alone(saved, tmp_path):
    write_data("dpo", tmp_path)
    extra = "--use_lora all --eval_fraction 0.25 --eval_steps 2 --eval_on_start --load_best_model_at_end"
    extra += " --metric_for_best_model rewards/margins --resume_from_checkpoint True"
    [(lines, notices)] = on_ranks(1, ours, "dpo", saved("mixtral"), None, tmp_path, "out", extra)
    margins = {line["step"]: line["eval_rewards/margins"] for line in lines if "eval_loss" in line}
    assert list(margins) == [0, 2, 4] and margins[0] == 0 < margins[4]
    assert "The best eval_rewards/margins is" in notices and "vllm serve" in notices
    assert "held-out pairs" in render([read_run(tmp_path / "out")])
    assert "nothing to train" in on_ranks(1, ours, "dpo", saved("mixtral"), None, tmp_path, "out", extra)[0][1]


@pytest.mark.slow
def test_a_reference_that_follows_the_model_is_resumed_too(saved, tmp_path):
    write_data("dpo", tmp_path)
    job, extra = ("dpo", saved("mixtral"), None, tmp_path), "--sync_ref_model --ref_model_sync_steps 2"
    whole = on_ranks(2, ours, *job, "whole", extra)[0][0]
    torch.testing.assert_close(figures(on_ranks(2, killed_and_resumed, *job, extra=extra)[0]), figures(whole))


def refusals(model, scratch):
    data = f"--model_name_or_path {model} --data_path {scratch}/data/train.jsonl --output_dir {scratch}/out"
    for name, flags, message in [
        ("train", "", "Train on it with moe-parallel dpo"),
        ("dpo", "--packing", "--packing is for supervised training"),
        ("dpo", "--num_generations 2", "--num_generations is not a flag of dpo"),
        ("dpo", "--ld_alpha high", "--ld_alpha takes"),
        ("dpo", "--loss_type unknown", "TRL refuses this run"),
        ("dpo", "--columns chosen=absent --overwrite_output_dir", "line 1: the columns are"),
        ("dpo", "--rl kto", "run moe-parallel kto"),
        ("grpo", "", "grpo needs a reward"),
        ("grpo", "--reward_funcs absent.py:f --overwrite_output_dir", "cannot be loaded"),
        ("grpo", f"--reward_funcs {scratch}/digits.py:f --overwrite_output_dir", "has no f"),
        ("grpo", "--reward_funcs think_format_reward --num_generations 3 --overwrite_output_dir", "divisible by"),
    ]:
        with pytest.raises(UsageError, match=message):
            command(name, f"{data} {flags}".split())


def test_bad_input_gets_a_message(saved, tmp_path):
    write_data("dpo", tmp_path)
    on_ranks(1, refusals, saved("mixtral"), tmp_path)


@pytest.mark.slow
def test_the_command_starts_its_ranks_stops_on_a_signal_and_repeats_from_its_config(saved, tmp_path):
    program = [sys.executable, "-m", "moe_parallel", "grpo"]
    flags = f"--model_name_or_path {saved('mixtral')} --data_path {write_data('grpo', tmp_path)} --expert_degree 2"
    flags += " --reward_funcs digits.py:last_digit --max_completion_length 4 --max_steps 30 --use_lora all"
    process = subprocess.Popen([*program, *flags.split(), "--output_dir", "out"], **PIPES)
    assert json.loads(process.stdout.readline())["step"] == 1
    process.send_signal(signal.SIGTERM)
    assert "grpo --model_name_or_path" in process.communicate()[1].rpartition("Stopped by SIGTERM")[2]
    for more in (["--resume_from_checkpoint", "True"], ["--output_dir", "again"]):
        done = finish(*program, "--config", "out/resolved_options.yaml", *more)
        assert done.returncode == 0, done.stderr[-2000:]
    resumed, again = (read_run(tmp_path / name).points("reward") for name in ("out", "again"))
    assert resumed == again and len(again) == 30


@pytest.mark.gpu
@pytest.mark.slow
def test_an_adapter_goes_on_over_quantized_experts_on_cuda(quantized_case, tmp_path):
    job, _ = quantized_case("to nf4")
    write_data("dpo", tmp_path)
    extra = f"--adapter_name_or_path {job.adapter} --allow_other_base --load_in_4bit --experts_backend grouped_mm"
    lines = on_gpus(2, ours, "dpo", job.release, None, tmp_path, "out", f"{extra} --offload experts optimizer")[0][0]
    assert lines[0]["loss"] == pytest.approx(math.log(2)) and lines[-1]["loss"] < lines[0]["loss"]
