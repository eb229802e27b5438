"""The whole job, from flags to export."""

import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import get_scheduler

from moe_parallel import UsageError
from moe_parallel.distributed import devices
from moe_parallel.optim import loss_scaler
from moe_parallel.planner import flops, memory_plan
from moe_parallel.pretrained import load
from tests.ranks import on_ranks
from tests.reference import accuracy, load_plain, mean_loss
from tests.train.jobs import EXAMPLES, job, write_rows


@pytest.mark.parametrize(
    ("ranks", "split"), [(1, "8 --gradient_accumulation_steps 1"), (4, "1 --gradient_accumulation_steps 2")]
)
def test_a_run_is_that_of_stock_adamw_on_one_process(saved, tmp_path, ranks, split):
    extra = f"--per_device_train_batch_size {split} --load_model_dtype float32 --mixed_precision no --shuffle false "
    extra += "--num_epochs 2 --learning_rate 1e-3 --num_warmup_steps 2 --weight_decay 0.5 --betas 0.8,0.9"
    results = on_ranks(ranks, job, saved("qwen2"), write_rows(tmp_path / "rows"), tmp_path / "out", extra)
    (*lines, last), _ = results[0]
    assert results[1:] == [([], "")] * (ranks - 1)
    assert list(map(json.loads, (tmp_path / "out/metrics.jsonl").read_text().splitlines())) == [*lines, last]
    assert last.keys() == {"train_runtime", "train_steps_per_second", "train_tokens_per_second"}
    assert last["train_tokens_per_second"] * last["train_runtime"] == pytest.approx(
        2 * sum(len(e.labels) for e in EXAMPLES)
    )

    plain = load_plain(saved("qwen2"))
    groups = [{"params": [p for p in plain.parameters() if (p.ndim > 1) == d], "weight_decay": 0.5 * d} for d in (1, 0)]
    optimizer = torch.optim.AdamW(groups, 1e-3, (0.8, 0.9))
    schedule = get_scheduler("linear", optimizer, 2, 6)
    for step, (line, start) in enumerate(zip(lines, [0, 8, 16] * 2, strict=True), 1):
        (loss := mean_loss(plain, EXAMPLES[start : start + 8])).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        expected = {"step": step, "epoch": step / 3, "loss": loss.item(), "grad_norm": norm.item()}
        expected["learning_rate"] = schedule.get_last_lr()[0]
        assert {name: line.pop(name) for name in expected} == pytest.approx(expected, rel=1e-4)
        assert 0 <= line.pop("exchange_wait_share") < 1
        assert 0 <= line.pop("data_wait_share") < 1
        assert line.pop("expert_load_imbalance") >= 1 >= line.pop("routing_entropy") > line.pop("dead_experts") == 0
        assert line.pop("mean_token_accuracy") == pytest.approx(accuracy(plain, EXAMPLES[start : start + 8]))
        assert 0 <= line.pop("shared_token_share") < 1
        assert line.keys() == {"tokens_per_second", "mfu", "gpu_mem_used_now", "gpu_mem_used_peak"}
        assert min(line.values()) > 0
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    torch.testing.assert_close(mean_loss(load_plain(tmp_path / "out"), EXAMPLES), mean_loss(plain, EXAMPLES))


def job_in_fp16(*args):
    mock.patch.object(devices, "has_instructions", lambda device, dtype: True).start()
    mock.patch.object(loss_scaler, "INITIAL_SCALE", 2.0**22).start()
    return job(*args)


@pytest.mark.slow
def test_fp16_backs_its_loss_scale_off_and_learns(saved, tmp_path):
    extra = "--load_model_dtype float16 --per_device_train_batch_size 10 --max_steps 14 --learning_rate 1e-2"
    (*lines, _), notices = on_ranks(
        2, job_in_fp16, saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path / "out", extra
    )[0]
    assert (lines[0]["skipped"], lines[0]["grad_norm"]) == (True, None)
    assert "The loss scale is now" in notices
    plain = load_plain(saved("mixtral"))
    mean_loss(plain, EXAMPLES).backward()
    norm = float(torch.nn.utils.get_total_norm([parameter.grad for parameter in plain.parameters()]))
    assert next(line for line in lines if "skipped" not in line)["grad_norm"] == pytest.approx(norm, rel=0.05)
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.3
    assert {tensor.dtype for tensor in load_file(tmp_path / "out/model.safetensors").values()} == {torch.float16}


def test_a_step_with_no_targets_is_skipped_and_lines_come_as_asked(saved, tmp_path):
    extra = "--shuffle False --max_steps 3 --logging_steps 2 --save_model False --router_aux_loss_coef 0.1"
    (second, third, _), notices = on_ranks(
        1, job, saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path / "out", extra
    )[0]
    assert (second["step"], second["loss"], second["skipped"]) == (2, 0, True)
    assert third["step"] == 3
    assert third["aux_loss"] > 0
    assert "Step 2 is skipped" in notices
    assert {file.name for file in (tmp_path / "out").iterdir()} == {
        "metrics.jsonl",
        "expert_load.json",
        "run.json",
        "resolved_options.yaml",
    }


def refusals(folders, data, scratch):
    mock.patch.object(load, "read_box", None).start()  # every refusal comes before a weight is read
    mixtral, out = folders["mixtral"], scratch / "out"
    for arguments, message in [
        ((mixtral, scratch / "absent", out), "absent does not exist"),
        ((scratch / "absent", data, out), "not a folder with a config.json"),
        ((mixtral, data, scratch), "is not empty"),
        ((mixtral, data, data / "below"), "cannot be written"),
        ((mixtral, data, mixtral, "--overwrite_output_dir"), "the folder that the run reads from"),
        ((mixtral, data, out, "--replicate_degree 2"), "does not divide"),
        ((mixtral, data, out, "--experts_backend triton --mixed_precision bf16"), "triton cannot run"),
        ((mixtral, data, out, "--attn_implementation nonsense"), "--attn_implementation nonsense cannot be used"),
        ((folders["unpackable"], data, out, "--packing"), "cannot isolate the examples"),
        ((folders["dense"], data, out, "--router_aux_loss_coef 1"), "no routers"),
        ((folders["jetmoe"], data, out, "--experts_backend grouped_mm"), "cannot be sharded"),
    ]:
        with pytest.raises(UsageError, match=message):
            job(*arguments)
    mock.patch.object(memory_plan, "free_memory", lambda device: 300_000).start()
    with pytest.raises(UsageError, match=r"optimizer state need .* --load_model_dtype bfloat16"):
        job(mixtral, data, out, "--load_model_dtype float32")
    assert not out.exists()


def test_bad_input_is_refused_before_the_weights_load(saved, tmp_path):
    folders = {name: saved(name) for name in ("mixtral", "dense", "unpackable", "jetmoe")}
    on_ranks(1, refusals, folders, write_rows(tmp_path / "rows"), tmp_path)


def test_overwriting_replaces_the_model_and_keeps_other_files(saved, tmp_path):
    out = Path(shutil.copytree(saved("qwen2"), tmp_path / "out"))
    on_ranks(1, job, saved("dense"), write_rows(out / "rows"), out, "--overwrite_output_dir --max_steps 1")
    assert [file.name for file in out.glob("model*")] == ["model.safetensors"]
    assert (out / "rows").exists()


def test_flops_count_active_parameters_and_causal_attention(saved):
    counter = flops.FlopCounter.of(load_plain(saved("mixtral")))
    layer = 24 * (24 + 12 + 12 + 24) + 4 * 24 + 2 * 3 * 24 * 12
    assert counter.count([3], 2) == 6 * (3 * 2 * layer + 2 * 24 * 263) + 12 * 24 * 2 * (1 + 2 + 3)
    sliding = flops.FlopCounter.of(load_plain(saved("mixtral"), sliding_window=2))
    assert counter.count([4], 0) - sliding.count([4], 0) == 12 * 24 * 2 * ((1 + 2 + 3 + 4) - (1 + 2 + 2 + 2))
