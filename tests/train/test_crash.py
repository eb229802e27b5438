"""With default flags a run survives a crash, and a finished run stays finished."""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from moe_parallel import UsageError, cli
from moe_parallel.checkpoint import folder
from moe_parallel.cli import args
from moe_parallel.data.batching import cache
from moe_parallel.export import save as export
from moe_parallel.files.partial import claimed, partial_path, remove_abandoned
from moe_parallel.options.run import Options
from moe_parallel.train import checkpointer, trainer
from moe_parallel.train.launch.ranks import Stopped
from tests.marks import slow
from tests.paths import ROOT
from tests.ranks import on_ranks
from tests.reference import load_plain, make_examples, mean_loss
from tests.train.interrupted import ALWAYS, FLAGS, advised_words, exported, saved_steps
from tests.train.jobs import EXACT, job, train, words_for, write_rows


def killed_in(owner, name, call, words):
    real, calls = getattr(owner, name), []

    def dying(*arguments, **keywords):
        calls.append(1)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*arguments, **keywords)

    # A checkpoint is then whole at the end of the step after its own.
    mock.patch.object(folder, "free_memory", return_value=0).start()
    mock.patch.object(owner, name, dying).start()
    train(words)


def killed_at(moment, words):
    moments = {
        "the first step": (trainer.Trainer, "train_step", 1),
        "a save": (folder.CheckpointWriter, "_publish", 3),
        "the export": (export, "publish", 1),
        "the last removal": (checkpointer.OutputFolder, "remove_temporary", 1),
    }
    killed_in(*moments[moment], words)


def follow_the_advice(words):
    return train(advised_words(words, "holds an unfinished run"))[1]


@pytest.mark.parametrize(
    ("moment", "resumed"),
    [slow("the first step", None), ("a save", 2), ("the export", 4), slow("the last removal", None)],
)
def test_after_a_kill_the_same_command_says_how_to_reach_the_same_bits(unbroken, tmp_path, moment, resumed):
    (source, rows, expected), out = unbroken, tmp_path / "my out; 1"
    words = words_for(source, rows, out, f"{FLAGS} {ALWAYS}")
    with pytest.raises(AssertionError, match=r"exit -9|Connection"):
        on_ranks(2, killed_at, moment, words)
    notices = on_ranks(2, follow_the_advice, words)[0]
    assert exported(out) == expected  # and so no checkpoint and no partial file is left
    assert ("Resumed from" in notices) == bool(resumed)
    assert not resumed or f"after step {resumed}." in notices
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [line.get("step") for line in lines] == [1, 2, 3, 4, 5, None]


def test_a_repeated_command_keeps_its_checkpoint_whatever_it_overwrites_or_names(unbroken, tmp_path):
    source, rows, expected = unbroken
    words = words_for(source, rows, tmp_path, f"{FLAGS} {ALWAYS} --overwrite_output_dir")
    with pytest.raises(AssertionError, match=r"exit -9|Connection"):
        on_ranks(2, killed_at, "a save", words)
    assert on_ranks(2, advised_words, words, "of this same command")[0][-2:] == ["--resume_from_checkpoint", "True"]
    words += ["--resume_from_checkpoint", str(tmp_path / "checkpoint-2")]
    with pytest.raises(AssertionError, match=r"exit -9|Connection"):
        on_ranks(2, killed_at, "the export", words)
    assert saved_steps(tmp_path) == [4]
    assert "after step 4." in on_ranks(2, train, words)[0][1]
    assert exported(tmp_path) == expected


def stopped_by_a_signal(words):
    take = trainer.Trainer.train_step

    def signalled(self, batch):
        signal.raise_signal(signal.SIGTERM)
        return take(self, batch)

    with mock.patch.object(trainer.Trainer, "train_step", signalled), pytest.raises(Stopped):
        train(words)


@pytest.mark.parametrize("saving", ["", "--save_steps 1"])
def test_a_requeued_job_keeps_the_checkpoint_that_its_signal_saved(unbroken, tmp_path, saving):
    source, rows, _ = unbroken
    words = words_for(source, rows, tmp_path, f"{FLAGS} {saving} --overwrite_output_dir")
    on_ranks(1, stopped_by_a_signal, words)
    assert on_ranks(1, advised_words, words, "of this same command")[0][-2:] == ["--resume_from_checkpoint", "True"]
    assert saved_steps(tmp_path) == [1]


def with_one_fast_clock(source, rows, out):
    """Only the last rank's clock says that it is time, and only after steps 2 and 4."""
    seen, take = [], trainer.Trainer.train_step

    def watching(self, batch):
        seen.append(saved_steps(out))
        return take(self, batch)

    is_time = property(lambda self: dist.get_rank() == 1 and len(seen) in (2, 4))
    with (
        mock.patch.object(folder, "free_memory", return_value=0),
        mock.patch.object(trainer.Trainer, "train_step", watching),
        mock.patch.object(checkpointer.Checkpointer, "is_time", is_time),
    ):
        job(source, rows, out, "--max_steps 7")
    return seen


def test_the_ranks_agree_on_the_step_and_keep_only_the_newest(unbroken, tmp_path):
    assert on_ranks(2, with_one_fast_clock, *unbroken[:2], tmp_path)[0] == [[], [], [], [2], [2], [4], [4]]
    assert saved_steps(tmp_path) == []


def test_other_saving_turns_the_clock_off():
    assert Options().output.saves_by_the_clock
    assert Options().output.save_minutes == 30
    for flags in ("--save_steps 5", "--save_strategy no", "--save_strategy epoch"):
        assert not args.parse(Options, flags.split()).output.saves_by_the_clock
        with pytest.raises(UsageError, match="--save_minutes conflicts"):
            args.parse(Options, f"{flags} {ALWAYS}".split())


def finished_runs(source, rows, scratch):
    out, flags = scratch / "out", f"{FLAGS} {ALWAYS} --resume_from_checkpoint True"
    job(source, rows, out, flags)
    (out / "README.md").unlink()
    before = {file: file.stat().st_mtime_ns for file in out.iterdir()}
    for more in ("", "--overwrite_output_dir", "--expert_degree 1"):
        lines, notices = job(source, rows, out, f"{flags} {more}")
        assert lines == []
        assert "has finished, after step 5" in notices
    for data, more, change in [
        (rows, "--max_steps 6", "--max_steps was 5 and is 6"),
        (write_rows(scratch / "other", make_examples(9)), "", "its tokens differ"),
        (rows, f"--model_name_or_path {shutil.copytree(out, scratch / 'tuned')}", "the pretrained weights differ"),
        (rows, "--use_lora attn-only", "--use_lora was None"),
    ]:
        with pytest.raises(UsageError, match=f"has finished and has no checkpoint.*{change}"):
            job(source, data, out, f"{flags} {more}")
    with pytest.raises(UsageError, match=r"is not empty\. Choose another"):
        job(source, rows, out, FLAGS)
    assert {file: file.stat().st_mtime_ns for file in out.iterdir() if file.name != ".lock"} == before


def test_resuming_a_finished_run_does_nothing(unbroken, tmp_path):
    on_ranks(1, finished_runs, *unbroken[:2], tmp_path)


def best_of_ernie(source, rows, held_out, out):
    flags = f"{EXACT} --eval_data_path {held_out} --eval_steps 1 --load_best_model_at_end --resume_from_checkpoint True"
    flags += " --greater_is_better --learning_rate 1e-2 --lr_scheduler_type constant"  # so the first step is the best
    first = job(source, rows, out, f"{flags} --max_steps 1")[0][:1]
    flags += " --max_steps 6 --router_bias_update_rate 0.3"
    assert "after step 1. That model is exported" in job(source, rows, out, flags)[1] or dist.get_rank()
    assert job(source, rows, out, flags)[0] == []
    return [line["eval_loss"] for line in first]


def test_the_best_model_has_its_own_bias_and_its_run_is_not_trained_on(saved, tmp_path):
    source, examples = saved("ernie"), make_examples(2)
    rows = write_rows(tmp_path / "rows", examples)
    [loss] = on_ranks(2, best_of_ernie, source, rows, rows, tmp_path / "out")[0]
    assert mean_loss(load_plain(tmp_path / "out"), examples).item() == pytest.approx(loss, rel=1e-5)
    before, after = (load_file(Path(each, "model.safetensors")) for each in (source, tmp_path / "out"))
    biases = [key for key in before if "correction_bias" in key]
    assert biases
    assert all(torch.equal(before[key], after[key]) for key in biases)


def export_words(adapter, out, *more):
    return ["export", "--adapter", str(adapter), "--output_dir", str(out), *more]


def killed_export(words):
    mock.patch.object(export, "publish", lambda *folders: os.kill(os.getpid(), signal.SIGKILL)).start()
    cli.main(words)


def killed_tokenizer(source, rows, out):
    mock.patch.object(cache, "_counted", lambda *chunk: os.kill(os.getpid(), signal.SIGKILL)).start()
    job(source, rows, out)


def test_what_a_killed_export_or_tokenizer_has_left_is_removed(unbroken, tmp_path, capsys):
    source, rows = unbroken[0], write_rows(tmp_path / "rows", make_examples(7))
    with pytest.raises(AssertionError, match="exit -9"):
        on_ranks(1, killed_tokenizer, source, rows, tmp_path / "adapter")
    assert list(cache.cache_folder().glob(".partial*"))
    on_ranks(1, job, source, rows, tmp_path / "adapter", "--use_lora all --max_steps 1")
    assert not list(cache.cache_folder().glob(".partial*"))

    words = export_words(tmp_path / "adapter", out := tmp_path / "merged")
    with pytest.raises(AssertionError, match="exit -9"):
        on_ranks(1, killed_export, words)
    assert list(out.glob(".partial*"))
    cli.main(words)
    assert not list(out.glob(".partial*"))

    # Files that only have the names of a model's are the user's.
    (mine := tmp_path / "mine").mkdir()
    for name in ("config.json", "vocab.json"):
        (mine / name).write_text("{}")
    with pytest.raises(SystemExit):
        cli.main(export_words(tmp_path / "adapter", mine, "--overwrite_output_dir"))
    assert "has config.json, vocab.json, which is not part of a model" in capsys.readouterr().err
    with pytest.raises(AssertionError, match="is not part of a model"):
        on_ranks(1, job, source, rows, mine, "--overwrite_output_dir")
    assert exported(mine) == {"config.json": b"{}", "vocab.json": b"{}"}
    shutil.copy(mine / "config.json", tmp_path / "adapter")
    on_ranks(1, job, source, rows, tmp_path / "adapter", "--use_lora all --max_steps 1 --overwrite_output_dir")
    assert (tmp_path / "adapter/config.json").read_text() == "{}"


def test_a_partial_file_stays_while_its_writer_lives(tmp_path):
    with claimed(partial_path(tmp_path / "file")) as partial:
        partial.write_text("half")
        remove_abandoned(tmp_path)
        assert partial.read_text() == "half"
    assert not list(tmp_path.iterdir())
    (tmp_path / ".partial-download").mkdir()  # the user's
    remove_abandoned(tmp_path)
    assert (tmp_path / ".partial-download").exists()


def kill_all(process):
    victims = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for victim in victims:
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
    process.wait()
    psutil.wait_procs(victims[1:], timeout=2)


def wait_for(process, is_there):
    while process.poll() is None and not is_there():
        time.sleep(0.001)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_torchrun_that_is_killed_at_a_random_moment_ends_with_the_same_bits(saved, tmp_path, seed):
    """A third of the kills come during a save, and a third during the export or after it."""
    source, draw = saved("mixtral", attention_dropout=0.1, hidden_size=256), random.Random(seed)
    flags = f"--max_steps 30 --learning_rate 1e-3 {['', '--use_lora all --merge_lora'][seed % 2]}"
    rows, out = write_rows(tmp_path / "rows"), tmp_path / "my out"
    on_ranks(2, train, words_for(source, rows, tmp_path / "unbroken", flags))
    command = [Path(sys.executable).with_name("torchrun"), "--standalone", "--nproc_per_node", "2"]
    command += [ROOT / "scripts/train_moe.py", *words_for(source, rows, out, f"{flags} --save_minutes 0.003")]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}

    def steps():
        return (out / "metrics.jsonl").read_text().count("\n") if (out / "metrics.jsonl").exists() else -1

    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, env=environment)
    step = draw.randrange(24)
    wait_for(process, lambda: steps() >= step)
    if kind := ["", "checkpoint", "export"][seed % 3]:
        wait_for(process, lambda: any(out.glob(f".partial-{kind}*")))
    time.sleep(draw.uniform(0, 0.2 if kind == "export" else 0.01))
    assert process.poll() is None
    kill_all(process)
    print("killed with", sorted(file.name for file in out.iterdir()))

    again = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert again.returncode
    if "holds an unfinished run" in again.stderr:
        advised = again.stderr.partition("To resume, run this command:\n")[2].splitlines()[0]
        subprocess.run(advised, shell=True, check=True, capture_output=True, env=environment)
    left = {name: content for name, content in exported(out).items() if name != ".lock"}
    assert left == exported(tmp_path / "unbroken")
