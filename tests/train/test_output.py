"""A run deletes only what it wrote, never what it reads, and stores no weights that are not finite."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from moe_parallel import UsageError, cli
from moe_parallel.distributed import devices
from moe_parallel.errors import printing_warnings
from moe_parallel.optim import loss_scaler
from moe_parallel.train.output import folder as output
from moe_parallel.train.output.folder import OutputFolder
from tests.ranks import on_ranks
from tests.reference import load_plain
from tests.train.interrupted import ALWAYS, saved_steps
from tests.train.jobs import EXACT, job, write_rows
from tests.train.resuming import history, names, weights

OVERWRITE = "--overwrite_output_dir --max_steps 2"


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def sources_in_the_output_folder(source, data, scratch):
    out = scratch / "out"
    job(source, data, out, "--use_lora all --merge_lora --max_steps 1")
    shutil.copytree(source, out / "checkpoint-500")
    shutil.copytree(out / "adapter", out / "checkpoint-600")
    (scratch / "link").symlink_to(out / "checkpoint-500")
    (scratch / "of-links").mkdir()
    for file in (out / "checkpoint-500").iterdir():
        (scratch / "of-links" / file.name).symlink_to(file)
    (out / "config.json").write_text('{"seed": 1}')
    before = contents(out)
    for model, rows, extra, doomed in [
        (out / "checkpoint-500", data, "", "checkpoint-500"),
        (scratch / "link", data, "", "checkpoint-500"),
        (scratch / "of-links", data, "", "checkpoint-500"),
        (source, data, f"--adapter_name_or_path {out}/adapter", "adapter"),
        (source, data, f"--adapter_name_or_path {out}/checkpoint-600", "checkpoint-600"),
        (source, out / "metrics.jsonl", "", "metrics.jsonl"),
        (source, out / "m*.jsonl", "", "metrics.jsonl"),
        (source, data, f"--config {out}/config.json", "config.json"),
        (source, data, f"--chat_template {out}/chat_template.jinja", "chat_template.jinja"),
    ]:
        with pytest.raises(UsageError, match=f"The run reads .* would replace or delete {out / doomed}"):
            job(model, rows, out, f"{OVERWRITE} {extra}")
    assert contents(out) == before


def test_a_run_that_would_delete_what_it_reads_is_refused(saved, tmp_path):
    on_ranks(1, sources_in_the_output_folder, saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path)


def overwritten(source, data, scratch):
    kinds = {"merged": "--use_lora all --merge_lora", "adapter": "--use_lora all", "full": ""}
    bare = Path(shutil.copytree(source, scratch / "bare", ignore=shutil.ignore_patterns("*.jinja")))
    job(source, data, scratch / "out", f"{OVERWRITE} {kinds['merged']}")
    (scratch / "out/notes.txt").write_text("mine")
    for number, kind in enumerate(["adapter", "full", "merged", "full"]):
        job(bare, data, scratch / "out", f"{OVERWRITE} {kinds[kind]}")
        job(bare, data, scratch / str(number), f"{OVERWRITE} {kinds[kind]}")
        assert contents(scratch / "out").keys() == {*contents(scratch / str(number)), "notes.txt"}
        assert set(os.listdir(scratch / "out")) == {*os.listdir(scratch / str(number)), "notes.txt"}  # noqa: PTH208


def test_an_overwritten_folder_holds_what_a_new_one_would_and_the_users_files(saved, tmp_path):
    on_ranks(1, overwritten, saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path)


def beside_other_adapters(source, data, scratch):
    lora = "--use_lora all --save_steps 1 --resume_from_checkpoint True"
    job(source, data, scratch / "resumed", f"{lora} --max_steps 1")
    cli.main(["export", f"--checkpoint={scratch}/resumed/checkpoint-1", f"--output_dir={scratch}/resumed/adapter"])
    job(source, data, scratch / "resumed", f"{lora} --max_steps 2")
    job(source, data, scratch / "outer", "--max_steps 1")
    job(source, data, scratch / "outer/adapter", f"{lora} --max_steps 1")
    job(source, data, scratch / "outer", OVERWRITE)
    assert all(weights(scratch / name / "adapter") for name in ("resumed", "outer"))

    shutil.copytree(scratch / "resumed/checkpoint-1", copied := scratch / "copied/checkpoint-500")
    job(source, data, copied.parent, f"--use_lora all {OVERWRITE} --resume_from_checkpoint {copied}")
    assert contents(copied) == contents(scratch / "resumed/checkpoint-1")


def test_an_adapter_of_the_users_own_and_the_resumed_checkpoint_stay(saved, tmp_path):
    on_ranks(1, beside_other_adapters, saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path)


def by_request_and_by_the_clock(source, data, out):
    resume = "--resume_from_checkpoint True --save_total_limit 2"
    job(source, data, out, "--max_steps 2 --save_steps 1 --save_model False")
    job(source, data, out, f"{resume} --max_steps 5 {ALWAYS}")
    assert saved_steps(out) == [1, 2]
    with mock.patch.object(OutputFolder, "remove_temporary"):  # as if the run were killed
        job(source, data, out, f"{resume} --max_steps 6 {ALWAYS}")
        assert saved_steps(out) == [1, 2, 5]
        job(source, data, out, f"{resume} --max_steps 7 --save_steps 7")
        assert saved_steps(out) == [2, 7]


def test_temporary_checkpoints_displace_no_requested_one(saved, tmp_path):
    on_ranks(1, by_request_and_by_the_clock, saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path / "out")


def beside_foreign_files(source, data, out):
    job(source, data, out, "--max_steps 4 --save_steps 2 --save_model False")
    (out / "checkpoint-2/scores.json").write_text("{}")
    (out / "checkpoint-12").write_text("mine")
    (out / "checkpoint-30").mkdir()
    (out / "checkpoint-30/optimizer.pt").write_text("another trainer's")
    resume = "--resume_from_checkpoint True --save_steps 2 --save_total_limit 1 --save_model False"
    with pytest.raises(UsageError, match="checkpoint-12 is not a moe_parallel checkpoint, or holds other files"):
        job(source, data, out, f"{resume} --max_steps 12")

    notices = job(source, data, out, f"{resume} --max_steps 6")[1]
    assert f"Resumed from {out}/checkpoint-4" in notices
    assert f"{out}/checkpoint-30, {out}/checkpoint-12 is not a moe_parallel checkpoint, and is left alone" in notices
    job(source, data, out, f"{resume} --max_steps 8 --save_total_limit 2")
    (out / "checkpoint-8/scores.json").write_text("{}")
    next((out / "checkpoint-8").glob("rank*")).write_text("cut")
    assert "falls back to checkpoint-6" in job(source, data, out, f"{resume} --max_steps 8")[1]
    job(source, data, out, "--overwrite_output_dir --max_steps 1 --save_model False")
    left = {name for name in contents(out) if name.startswith("checkpoint")}
    assert left == {"checkpoint-2/scores.json", "checkpoint-12", "checkpoint-30/optimizer.pt"}


def test_what_only_looks_like_a_checkpoint_is_neither_resumed_nor_pruned(saved, tmp_path):
    on_ranks(1, beside_foreign_files, saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path / "out")


def diverging(source, data, scratch):
    saving = f"{EXACT} --save_steps 1 --save_total_limit 2 --resume_from_checkpoint True --shuffle False"
    saving += " --per_device_train_batch_size 2"
    job(source, data, scratch / "out", f"{saving} --max_steps 2 --save_model False")
    with pytest.raises(UsageError, match=r"checkpoint.* is not written, because .* not finite in float32"):
        job(source, data, scratch / "out", f"{saving} --max_steps 9 --learning_rate 1e39")
    for number, (extra, what) in enumerate([("", "model"), ("--use_lora all", "adapter")]):
        with pytest.raises(UsageError, match=f"The {what} is not written, because .* not finite"):
            job(source, data, scratch / str(number), f"{EXACT} --max_steps 1 --learning_rate 1e39 {extra}")
    # Weights this large are finite, and give no finite gradient.
    job(source, data, scratch / "large", f"{saving} --max_steps 2 --save_model False")
    with pytest.raises(UsageError, match="not been finite for 5 steps"):
        job(source, data, scratch / "large", f"{saving} --max_steps 20 --learning_rate 1e30")


def test_a_run_that_diverges_keeps_its_last_finite_checkpoint_and_exports_nothing(saved, tmp_path):
    on_ranks(2, diverging, saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path)
    assert names(tmp_path / "out") == ["checkpoint-1", "checkpoint-2"]
    assert not any(weights(tmp_path / name) for name in ("out", "0", "1", "large"))
    assert "checkpoint-2" in names(tmp_path / "large")
    stored = [tensor for file in tmp_path.rglob("*.safetensors") for tensor in load_file(file).values()]
    assert all(tensor.isfinite().all() for tensor in stored)


@pytest.mark.slow
def test_in_fp16_steps_that_overflow_prune_no_checkpoint(saved, tmp_path):
    extra = "--load_model_dtype float16 --learning_rate 1000 --save_steps 1 --save_total_limit 1 --save_model False"
    on_ranks(1, diverging_in_fp16, saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path / "out", extra)
    assert [norm is None for [norm] in history(tmp_path / "out", ["grad_norm"])] == [False, True, True]
    assert "checkpoint-1" in names(tmp_path / "out")


def diverging_in_fp16(source, data, out, extra):
    mock.patch.object(devices, "has_instructions", lambda device, dtype: True).start()
    mock.patch.object(loss_scaler, "INITIAL_SCALE", 64.0).start()
    job(source, data, out, f"{extra} --max_steps 3 --per_device_train_batch_size 4")


def test_a_merge_that_overflows_its_dtype_is_not_written(saved, tmp_path, capsys):
    source, adapter = tmp_path / "half", tmp_path / "adapter"
    load_plain(saved("mixtral")).half().save_pretrained(source)
    on_ranks(1, job, source, write_rows(tmp_path / "rows"), adapter, f"{EXACT} --use_lora all --max_steps 1")
    large = {key: torch.full_like(tensor, 1e3) for key, tensor in weights(adapter).items()}
    save_file(large, adapter / "adapter_model.safetensors")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["export", "--adapter", str(adapter), "--output_dir", str(tmp_path / "merged")])
    assert "not finite in float16" in capsys.readouterr().err
    assert not weights(tmp_path / "merged")


def on_disks_of_their_own(source, data, scratch):
    (own := scratch / f"node{os.environ['RANK']}").mkdir()
    os.chdir(own)
    mock.patch.object(output, "_SHARING_SECONDS_BEFORE_A_WARNING", 0.1).start()
    with printing_warnings():
        return job(source, data, "out", "--max_steps 1")[1]


def test_a_folder_that_not_all_nodes_see_is_said_at_the_start(saved, tmp_path):
    notices = on_ranks(2, on_disks_of_their_own, saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path)[0]
    assert 0 <= notices.index("warning: Rank 1 cannot see out") < notices.index("Data:")
    assert json.loads((tmp_path / "node0/out/config.json").read_text())["model_type"] == "mixtral"
