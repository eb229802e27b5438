"""A run over quantized experts: resuming, exporting, verifying and the trainers."""

import json
import warnings
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel

from moe_parallel import AdamW8bit, Layout, UsageError, cli, load_checkpoint, save_checkpoint, save_pretrained
from moe_parallel.cli import args
from moe_parallel.inference.subject import find_subject, load_subject
from moe_parallel.models.moe.frozen import frozen_weights
from moe_parallel.options.commands import EvalCommand, VerifyCommand
from moe_parallel.options.parallel import inference_config
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.weights import HFWeights
from moe_parallel.train import expert_balancer
from moe_parallel.verify import quantized
from moe_parallel.verify.run import verify
from tests.checkpoint.quantized_sources import release
from tests.marks import slow
from tests.quantized_releases import WIDE
from tests.ranks import on_ranks
from tests.reference import load_plain, mean_loss
from tests.train.jobs import EXACT, EXAMPLES, job, write_rows
from tests.train.resuming import history, stopped_job, weights


def straight_and_resumed(source, data, scratch, extra):
    mock.patch.object(expert_balancer, "_LEAST_CHOICES", 1).start()
    mock.patch.object(expert_balancer, "_LEAST_GAIN", 0).start()
    notices = job(source, data, scratch / "straight", extra)[1]
    extra += " --resume_from_checkpoint True"
    stopped_job(3, source, data, scratch / "resumed", extra)
    for changed, message in [
        (extra.replace("--load_in_4bit", "--quantize_experts fp8"), "--quantize_experts was nf4 and is fp8"),
        (extra.replace("adamw_8bit", "adamw"), "Resume with --optim adamw_8bit"),
    ]:
        with pytest.raises(UsageError, match=message):
            job(source, data, scratch / "resumed", changed)
    job(source, data, scratch / "resumed", extra)
    return notices


@pytest.mark.slow
def test_the_leanest_run_moves_its_experts_and_resumes_bit_for_bit(quantized_case, tmp_path):
    extra = "--use_lora all --load_in_4bit --lora_dtype bfloat16 --optim adamw_8bit --packing --max_seq_length 32 "
    extra += "--max_steps 5 --learning_rate 1e-2"
    source, data = quantized_case("to nf4")[0].release, write_rows(tmp_path / "rows")
    notices = on_ranks(2, straight_and_resumed, source, data, tmp_path, extra)[0]
    assert "Frozen experts: NF4" in notices and "placed by their load" in notices
    assert history(tmp_path / "resumed") == history(tmp_path / "straight")
    adapter = weights(tmp_path / "straight")
    torch.testing.assert_close(weights(tmp_path / "resumed"), adapter, rtol=0, atol=0)
    assert {tensor.dtype for tensor in adapter.values()} == {torch.bfloat16}
    assert "quantized to nf4" in (tmp_path / "straight/README.md").read_text()


def export_in_every_way(job, scratch):
    model = job.load(Layout(split_experts=True))
    save_pretrained(model, scratch / "adapter")
    save_checkpoint(model, scratch / "checkpoint")
    for base in ("trained", "original"):
        save_pretrained(model, scratch / f"{base}-live", merge_lora=True, merge_base=base)
    if job.method != "auto":
        with warnings.catch_warnings(record=True, action="always") as caught:
            other = job._replace(adapter=scratch / "adapter").load(quantize_experts="auto")
        with pytest.raises(UsageError, match=f"quantize_experts='{job.method}'"):
            load_checkpoint(other, scratch / "checkpoint")
        return [str(each.message) for each in caught]
    return []


@pytest.mark.parametrize(
    "kind", [("to nf4",), ("deepseek fp4",), slow(("modelopt",)), slow(("to fp8", "gpt_oss"))], ids=str
)
def test_a_merge_is_pefts_into_the_base_that_was_asked_for(quantized_case, tmp_path, kind):
    trained = quantized_case(*kind)[0]
    notices = on_ranks(2, export_in_every_way, trained, tmp_path)[0]
    assert any("was trained over experts in" in notice for notice in notices) == (trained.method != "auto")
    bases = {"trained": trained.twin, "original": trained.twin if trained.method == "auto" else trained.release}
    for name, base in bases.items():
        with warnings.catch_warnings(action="error", category=UserWarning):  # the adapter has nothing new to PEFT
            expected = PeftModel.from_pretrained(load_plain(base), tmp_path / "adapter").merge_and_unload().state_dict()
        for source in ("adapter", "checkpoint"):
            flags = [f"--{source}", tmp_path / source, "--output_dir", tmp_path / f"{name}-{source}", "--merge_lora"]
            cli.main(["export", *map(str, flags), "--merge_base", name])
        for way in ("live", "adapter", "checkpoint"):
            folder = tmp_path / f"{name}-{way}"
            assert not {"quantization_config", "expert_dtype"} & json.loads((folder / "config.json").read_text()).keys()
            assert HFWeights(Repo(folder)).files.keys() == HFWeights(Repo(trained.twin)).files.keys()
            assert not (folder / "hf_quant_config.json").exists()
            torch.testing.assert_close(load_plain(folder).state_dict(), expected, rtol=0, atol=1e-6)


def verdicts(argv):
    options = args.parse(VerifyCommand, argv.split())
    return verify(options.run, torch.device("cpu"), options.shrink, options.steps)


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("to nf4", f"{EXACT} --load_in_4bit --optim adamw_8bit --merge_lora --merge_base original"),
        slow("to fp8", "--quantize_experts fp8 --lora_dtype bfloat16 --merge_lora --shrink"),
        slow("to nf4", f"{EXACT} --load_in_4bit --lora_dtype bfloat16"),
        *(
            slow(kind, f"{EXACT} --merge_lora")
            for kind in ("gpt-oss", "deepseek fp4", "fp8", "modelopt", "bitsandbytes nf4")
        ),
    ],
)
def test_verify_judges_by_the_dequantized_model(quantized_case, kind, flags):
    argv = f"--model_name_or_path {quantized_case(kind)[0].release} --use_lora all --lora_r 8 --steps 2 {flags}"
    assert not [verdict for verdict in on_ranks(2, verdicts, argv)[0] if not verdict.passes]


def test_verify_has_transformers_dequantize_what_it_can(saved, tmp_path):
    folder = release(saved("mixtral", **WIDE), tmp_path / "release", "fp8")
    assert on_ranks(1, verified_with_notices, f"--model_name_or_path {folder} --use_lora all --steps 1 {EXACT}") == [[]]


def verified_with_notices(argv):
    with mock.patch.object(quantized, "write_shards", side_effect=AssertionError("our decoder made the reference")):
        return [verdict for verdict in verdicts(argv) if not verdict.passes]


def train_and_evaluate(source, data, scratch):
    """With the routers frozen, the checkpoint needs the source."""
    extra = f"{EXACT} --freeze_router --max_steps 1 --save_steps 1 --learning_rate 1e-2 --eval_data_path {data}"
    logged = job(source, data, scratch / "out", extra)[0][0]["eval_loss"]
    options = args.parse(EvalCommand, f"--checkpoint {scratch}/out/checkpoint-1 {EXACT}".split())
    subject = find_subject(options.subject, options.run.model, options.run.lora, None)
    model = load_subject(subject, inference_config(options.run), torch.device("cpu"))
    with pytest.raises(UsageError, match="experts were trained"):
        load_subject(subject, inference_config(options.run.changed(quantize_experts="fp8")), torch.device("cpu"))
    return logged, mean_loss(model, EXAMPLES).item()


def test_a_full_checkpoint_of_a_quantized_release_runs_on_its_trained_experts(quantized_release, tmp_path):
    [(logged, found)] = on_ranks(
        1, train_and_evaluate, quantized_release("fp8").release, write_rows(tmp_path / "rows"), tmp_path
    )
    assert found == pytest.approx(logged, rel=1e-5)


def with_and_without_moves(source, data, scratch):
    mock.patch.object(expert_balancer, "_LEAST_CHOICES", 1).start()
    mock.patch.object(expert_balancer, "_LEAST_GAIN", 0).start()
    extra = f"{EXACT} --optim adamw_8bit --max_steps 4 --learning_rate 1e-3 --per_device_train_batch_size 4"
    job(source, data, scratch / "plain", f"{extra} --balance_experts False")
    return job(source, data, scratch / "moved", extra)[1]


def test_8_bit_moments_move_with_experts_that_have_biases(saved, tmp_path):
    source = saved("gpt_oss", num_local_experts=32, intermediate_size=70)
    assert (
        "placed by their load"
        in on_ranks(2, with_and_without_moves, source, write_rows(tmp_path / "rows"), tmp_path)[0]
    )
    torch.testing.assert_close(history(tmp_path / "moved"), history(tmp_path / "plain"), rtol=1e-4, atol=0)


def in_a_trainer(kind, trained, out):
    from tests.integrations.trainers import LORA, build, finish

    extras = {"peft_config": LoraConfig(**LORA), "quantize_experts": trained.method}
    trainer = build(kind, trained.release, out, trainer=extras)
    trainer.save_model(out / "start")
    assert len(frozen_weights(trainer.model)) == 4
    extras["peft_config"] = LoraConfig(**LORA | {"r": 16})
    in_8_bits = build(kind, trained.release, out / "8", trainer=extras, optim="adamw_8bit", max_steps=2)
    in_8_bits.train()
    assert isinstance(in_8_bits.optimizer.optimizer, AdamW8bit)
    return finish(trainer)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "form"), [("plain", "to nf4"), ("sft", "compressed int4"), ("dpo", "to fp8")])
def test_a_trainer_logs_what_the_stock_one_does_on_the_twin(quantized_case, tmp_path, kind, form):
    from tests.integrations.trainers import run_stock

    trained = quantized_case(form)[0]
    ours = on_ranks(2, in_a_trainer, kind, trained, tmp_path / "ours")[0]
    [stock] = on_ranks(1, run_stock, kind, trained.twin, tmp_path / "stock", tmp_path / "ours/start")
    torch.testing.assert_close(ours["steps"], stock["steps"], rtol=2e-5, atol=0)
