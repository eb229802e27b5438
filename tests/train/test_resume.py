"""Stopping a run, resuming it, and exporting its checkpoints."""

import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_parallel import UsageError, cli
from moe_parallel.checkpoint import folder
from moe_parallel.distributed import devices
from moe_parallel.optim import loss_scaler
from moe_parallel.options.output import OutputOptions
from moe_parallel.train import start, trainer
from moe_parallel.train.launch import ranks as launch
from moe_parallel.train.launch import restarts
from moe_parallel.train.output import folder as output
from tests import tiny_models
from tests.compiling import use_backend
from tests.data.reading import chat, write
from tests.marks import slow
from tests.ranks import on_ranks
from tests.reference import load_plain, mean_loss
from tests.releases import export_checkpoint
from tests.train.jobs import EXACT, EXAMPLES, job, write_rows
from tests.train.resuming import FORMAT_1, history, names, stopped_job, weights


def unbroken_and_broken(source, data, scratch, extra):
    mock.patch.object(devices, "has_instructions", lambda device, dtype: dtype != torch.bfloat16).start()
    mock.patch.object(loss_scaler, "INITIAL_SCALE", 2.0**20).start()
    mock.patch.object(loss_scaler, "GROWTH_INTERVAL", 2).start()
    job(source, data, scratch / "unbroken", extra)
    extra += " --resume_from_checkpoint True"
    for step in (2, 3):  # within an epoch, and at its end
        stopped_job(step, source, data, scratch / "broken", extra)
    job(source, data, scratch / "broken", extra)


@pytest.mark.parametrize(
    "extra",
    [
        slow(EXACT),
        "--load_model_dtype bfloat16 --freeze_router",
        slow(f"{EXACT} --use_lora all --lora_dropout 0.2 --merge_lora"),
        slow("--load_model_dtype bfloat16 --use_lora all"),
        f"{EXACT} --use_lora all --lora_dropout 0.2 --dispatch_chunks 4",
        pytest.param("--load_model_dtype bfloat16 --dispatch_chunks 2", marks=pytest.mark.slow),
        pytest.param("--load_model_dtype bfloat16", marks=pytest.mark.slow),
        pytest.param("--load_model_dtype float16 --max_steps 12", marks=pytest.mark.slow),
    ],
)
def test_a_resumed_run_ends_with_the_same_bits_and_its_checkpoint_exports_them(saved, tmp_path, extra):
    source = saved("mixtral", router_jitter_noise=0.1, attention_dropout=0.1)
    extra += " --per_device_train_batch_size 4 --num_epochs 2 --learning_rate 1e-2 --save_steps 6 --save_total_limit 2"
    on_ranks(2, unbroken_and_broken, source, write_rows(tmp_path / "rows"), tmp_path, extra)
    expected = weights(tmp_path / "unbroken")
    torch.testing.assert_close(weights(tmp_path / "broken"), expected, rtol=0, atol=0)
    assert history(tmp_path / "broken") == history(tmp_path / "unbroken")
    last, earlier = output.checkpoints(tmp_path / "broken")

    merge = ["--merge_lora"] * ("--merge_lora" in extra)
    cli.main(["export", "--checkpoint", str(last), "--output_dir", str(tmp_path / "export"), *merge])
    torch.testing.assert_close(weights(tmp_path / "export"), expected, rtol=0, atol=0)
    for name in ("config.json", "adapter_config.json", "generation_config.json", "chat_template.jinja"):
        if (file := tmp_path / "unbroken" / name).exists():
            words = [sorted(f.read_text().replace(",", "").split()) for f in (file, tmp_path / "export" / name)]
            assert words[0] == words[1]
    stored = [key for key in folder.CheckpointReader(earlier).tensors if key.startswith("model.")]
    assert all("lora_" in key for key in stored) == ("--use_lora" in extra)


@pytest.mark.parametrize("extra", ["", pytest.param("--use_lora all --lora_r 6", marks=pytest.mark.slow)])
def test_a_run_is_the_same_from_four_ranks_to_two_to_three(saved, tmp_path, extra):
    """Five experts, so that no split is even, and one rank of four owns none."""
    source, data = saved("qwen3"), write_rows(tmp_path / "rows")
    extra += f" {EXACT} --max_steps 7 --learning_rate 1e-3 --resume_from_checkpoint True --per_device_train_batch_size"
    on_ranks(1, job, source, data, tmp_path / "unbroken", f"{extra} 12")
    on_ranks(4, stopped_job, 1, source, data, tmp_path / "out", f"{extra} 3")
    on_ranks(4, stopped_job, 3, source, data, tmp_path / "out", f"{extra} 3 --expert_degree 2")
    on_ranks(2, stopped_job, 5, source, data, tmp_path / "out", f"{extra} 6 --expert_degree 1")
    on_ranks(3, job, source, data, tmp_path / "out", f"{extra} 2 --gradient_accumulation_steps 2")
    torch.testing.assert_close(history(tmp_path / "out"), history(tmp_path / "unbroken"), rtol=1e-5, atol=0)


def chunks_of_a_resume(source, data, out):
    for best, flags in ((3, "--max_steps 1 --save_steps 1"), (2, "--max_steps 2 --resume_from_checkpoint True")):
        with mock.patch("moe_parallel.planner.defaults.best_chunks", return_value=best):
            notices = job(source, data, out, flags)[1]
    return notices


def test_a_resume_keeps_the_number_of_chunks_that_auto_has_chosen(saved, tmp_path):
    notices = on_ranks(2, chunks_of_a_resume, saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path / "out")[0]
    assert "pipelined in 3 chunks" in notices


def changed_runs(source, other, scratch):
    data, out = write_rows(scratch / "rows"), scratch / "out"
    extra = "--use_lora all --per_device_train_batch_size 4 --save_steps 2 --resume_from_checkpoint True --max_steps"
    job(source, data, out, f"{extra} 4")
    for arguments, message in [
        ((other, data, out, f"{extra} 5"), "the model has changed .*its weights differ"),
        ((source, data, out, f"{extra} 5 --truncate_model_for_debug 1"), "num_hidden_layers was 2 and is 1"),
        ((source, write_rows(scratch / "fewer", EXAMPLES[1:]), out, f"{extra} 5"), "the data has changed"),
        ((source, data, out, f"{extra} 5 --seed 1"), "--seed was 42 and is 1"),
        ((source, data, out, f"{extra} 5 --lora_r 4"), "the LoRA shape has changed .*--lora_r was 16"),
        ((source, data, out, f"{extra} 5 --use_lora attn-only"), "the LoRA shape has changed"),
        ((source, data, out, f"{extra} 5 --gradient_accumulation_steps 2"), "global batch .*was 4 and is 8"),
        ((source, data, out, f"{extra} 5 --resume_from_checkpoint {out}/checkpoint-2"), "after checkpoint-2"),
        ((source, data, out, f"{extra} 5 --resume_from_checkpoint {out}/checkpoint-9"), "does not exist"),
        ((source, data, out, f"{extra} 5 --resume_from_checkpoint False"), "is not empty"),
    ]:
        with pytest.raises(UsageError, match=message):
            job(*arguments)
    assert names(out) == ["checkpoint-2", "checkpoint-4"]

    # A moved model and data file, and more steps, are harmless. A damaged checkpoint is passed over, and kept.
    moved = shutil.copytree(source, scratch / "moved"), shutil.copy(data, scratch / "moved rows")
    next((out / "checkpoint-4").glob("rank*")).write_bytes(b"")
    with pytest.raises(UsageError, match="cut short"):
        job(*moved, scratch / "elsewhere", f"{extra} 5 --resume_from_checkpoint {out}/checkpoint-4")
    lines, notices = job(*moved, out, f"{extra} 6")
    assert "is cut short. The run falls back to checkpoint-2" in notices
    assert [line["step"] for line in lines[:-1]] == [3, 4, 5, 6]
    assert history(out, ["step"]) == [[step] for step in range(1, 7)]
    assert names(out) == ["checkpoint-2", "checkpoint-4", "checkpoint-6", "damaged-checkpoint-4"]

    assert job(*moved, out, f"{extra} 6")[0] == []  # it has finished
    more = "None --num_epochs 2 --lora_r 4 --gradient_accumulation_steps 2 --resume_despite_changes"
    lines, notices = job(*moved, out, f"{extra} {more}")
    assert "These weights are not restored" in notices
    assert [(line["step"], line["epoch"]) for line in lines[:-1]] == [(7, pytest.approx(5 / 3)), (8, 2)]

    for checkpoint in output.checkpoints(out):
        (checkpoint / folder.MANIFEST).unlink()
    with pytest.raises(UsageError, match="No checkpoint is intact"):
        job(*moved, out, f"{extra} 9")
    job(*moved, out, "--overwrite_output_dir --max_steps 1")
    assert names(out) == ["damaged-checkpoint-4"]


def test_changes_and_damage_are_named(saved, tmp_path):
    other = shutil.copytree(saved("mixtral", initializer_range=0.1), tmp_path / "other")
    shutil.copy(Path(saved("mixtral"), "config.json"), other)
    on_ranks(1, changed_runs, saved("mixtral"), other, tmp_path)


def freeze_on_resume(source, data, out):
    extra = f"{EXACT} --learning_rate 1e-2 --save_steps 1 --resume_from_checkpoint True --max_steps"
    job(source, data, out, f"{extra} 1")
    job(source, data, out, f"{extra} 3 --freeze_router")


def test_a_weight_that_is_frozen_on_resume_keeps_its_training_and_an_export_checks_its_base(saved, tmp_path):
    on_ranks(1, freeze_on_resume, saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path / "out")
    export_checkpoint(tmp_path / "out/checkpoint-3", tmp_path / "export")
    torch.testing.assert_close(weights(tmp_path / "export"), weights(tmp_path / "out"), rtol=0, atol=0)
    with pytest.raises(UsageError, match="has other weights"):
        other = saved("mixtral", initializer_range=0.1)
        export_checkpoint(tmp_path / "out/checkpoint-3", tmp_path / "other", model_name_or_path=other)


def test_ranks_meet_whatever_an_earlier_attempt_left_in_the_store():
    store = dist.HashStore()
    for attempt in range(3):
        with ThreadPoolExecutor(3) as pool:
            parts = list(pool.map(lambda rank: restarts.fresh_store(store, rank, 3), range(3)))
        assert [part.add("count", 1) for part in parts] == [1, 2, 3], attempt


def job_on(day, source, data, out, flags):

    with mock.patch.object(start, "datetime", wraps=datetime, **{"now.return_value": day}):
        job(source, data, out, f"{EXACT} --lr_scheduler_type constant {flags}")


def resume_on_another_day(source, data, out):
    (template := out / "dated.jinja").write_text(tiny_models.DATED_TEMPLATE)
    first_day, later, flags = datetime(2001, 5, 6), datetime(2040, 2, 29), f"--chat_template {template} --max_steps"
    job_on(first_day, source, data, out / "straight", f"{flags} 2")
    job_on(first_day, source, data, out / "resumed", f"{flags} 1 --save_steps 1")
    job_on(later, source, data, out / "resumed", f"{flags} 2 --resume_from_checkpoint True")


def test_a_templates_date_stays_that_of_the_first_start(saved, tmp_path):
    on_ranks(1, resume_on_another_day, saved("dense"), write(tmp_path / "rows", [chat("u:Q", "a:A")]), tmp_path)
    assert len(history(tmp_path / "resumed")) == 2
    assert history(tmp_path / "resumed") == history(tmp_path / "straight")


def slow_writes(source, data, out):
    """The write of checkpoint 2 lasts until step 3 has been taken. Return the checkpoints that each step saw."""
    seen, third_step, take, save_file = [], threading.Event(), trainer.Trainer.train_step, folder.save_file

    def watched(self, batch):
        values = take(self, batch)
        seen.append([path.name for path in output.checkpoints(out)])
        third_step.set() if self.progress.step % 2 else third_step.clear()
        return values

    with (
        mock.patch.object(trainer.Trainer, "train_step", watched),
        mock.patch.object(folder, "save_file", lambda *args: (third_step.wait(60), save_file(*args))),
    ):
        job(source, data, out, f"{EXACT} --max_steps 5 --save_steps 2 --save_total_limit 1 --learning_rate 1e-2")
    mock.patch.object(folder, "free_memory", lambda device: 0).start()  # so that it writes in the foreground
    job(source, data, out.with_name("direct"), f"{EXACT} --max_steps 5 --save_steps 4 --learning_rate 1e-2")
    return seen


def test_training_goes_on_while_a_checkpoint_is_written_and_pruning_waits_for_it(saved, tmp_path):
    [seen] = on_ranks(1, slow_writes, saved("dense"), write_rows(tmp_path / "rows"), tmp_path / "out")
    assert (seen[2], seen[4], names(tmp_path / "out")) == ([], ["checkpoint-2"], ["checkpoint-4"])
    stored = [weights(tmp_path / name / "checkpoint-4") for name in ("out", "direct")]
    torch.testing.assert_close(*({k: t for k, t in s.items() if "random" not in k} for s in stored), rtol=0, atol=0)


def test_two_runs_cannot_write_one_folder(saved, tmp_path):
    held = output.OutputFolder(tmp_path / "out", OutputOptions(), [], set())
    with pytest.raises(AssertionError, match="Another run is writing"):
        on_ranks(1, job, saved("dense"), write_rows(tmp_path / "rows"), tmp_path / "out", "--overwrite_output_dir")
    held.release()


def one_rank_is_stuck(source, data, out):
    if dist.get_rank() == 1:
        mock.patch.object(trainer.Trainer, "train_step", lambda self, step: (time.sleep(3), 1 / 0)).start()
    try:
        job(source, data, out, "--ddp_timeout 1.5")
    except Exception as error:
        return launch.explain(error)


def test_a_timeout_and_a_lack_of_memory_are_explained(saved, tmp_path):
    messages = on_ranks(
        2, one_rank_is_stuck, saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path / "out", end=False
    )
    assert "timed out" in messages[0]
    assert messages[1] is None
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**50)
    for error in (caught.value, torch.OutOfMemoryError("CUDA out of memory.")):
        assert "--activation_checkpointing full" in launch.explain(error)


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_a_checkpoint_of_format_1_resumes_and_exports(tmp_path, kind):
    """The files are those of the first release, and are never written again."""
    expected = json.loads((FORMAT_1 / "expected.json").read_text())[kind]
    extra = f"{expected['flags']} --per_device_train_batch_size 4 --resume_from_checkpoint {FORMAT_1 / kind}"
    on_ranks(1, job, FORMAT_1 / "base", FORMAT_1 / "rows.jsonl", tmp_path / "out", extra)
    assert [loss for [loss] in history(tmp_path / "out", ["loss"])] == pytest.approx(expected["losses"], rel=1e-5)
    command = ["export", "--checkpoint", str(FORMAT_1 / kind), "--output_dir", str(tmp_path / "export")]
    cli.main(command + ["--merge_lora", "--model_name_or_path", str(FORMAT_1 / "base")] * (kind == "lora"))
    rows = [type(EXAMPLES[0])(**json.loads(line)) for line in (FORMAT_1 / "rows.jsonl").read_text().splitlines()]
    assert mean_loss(load_plain(tmp_path / "export"), rows).item() == pytest.approx(expected["losses"][2], rel=1e-5)


def graph_job(*args):
    use_backend()
    return job(*args)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param(
            "--tensor_degree 2 --expert_degree 2 --use_tp_sharding --loss_parallel --per_device_train_batch_size 2",
            "",
            marks=pytest.mark.slow,
        ),
        pytest.param("--tensor_degree 2 --expert_degree 2 --per_device_train_batch_size 2", "", marks=pytest.mark.slow),
        pytest.param(
            "--tensor_degree 2 --expert_degree 2 --per_device_train_batch_size 2",
            "--fsdp_mode graph --enable_overlap",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "--context_degree 2 --expert_degree 2 --use_tp_sharding --per_device_train_batch_size 2 --use_lora all",
            "--fsdp_mode graph --use_lora all",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_checkpoint_of_other_axes_resumes_under_expert_parallelism(saved, tmp_path, first, second):
    source, data, a, b = saved("qwen2"), write_rows(tmp_path / "rows"), tmp_path / "first", tmp_path / "second"
    common = f"{EXACT} --max_steps 4 --learning_rate 1e-3 --eval_fraction 0.2 --packing --max_seq_length 20"
    on_ranks(4, job, source, data, a, f"{common} {first} --save_steps 2")
    resumed = f"{common} {second} --per_device_train_batch_size 2 --resume_from_checkpoint {a}/checkpoint-2"
    on_ranks(2, graph_job, source, data, b, resumed)
    torch.testing.assert_close(history(b), history(a), rtol=1e-5, atol=0)
    last = [json.loads((out / "metrics.jsonl").read_text().splitlines()[-2])["eval_loss"] for out in (a, b)]
    assert last[0] == pytest.approx(last[1], rel=1e-5)
    torch.testing.assert_close(weights(b), weights(a), rtol=0, atol=5e-5)
    export_checkpoint(a / "checkpoint-4", tmp_path / "exported")
    torch.testing.assert_close(weights(tmp_path / "exported"), weights(a), rtol=0, atol=0)
