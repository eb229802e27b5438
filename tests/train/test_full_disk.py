"""With default flags a run survives a full disk and a failed export."""

import errno
import json
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from moe_parallel import UsageError
from moe_parallel.checkpoint import folder
from moe_parallel.export import save as export
from moe_parallel.train import trainer
from moe_parallel.train.output import disk
from tests.ranks import on_ranks
from tests.train.interrupted import ALWAYS, FLAGS, advised_words, exported, saved_steps
from tests.train.jobs import job, train, words_for


def on_small_disks(source, rows, scratch, size):
    with mock.patch.object(disk, "free_bytes", return_value=0.8 * size):
        with pytest.raises(UsageError, match=r"The export needs .* KiB, and the disk of .* has .* KiB free"):
            job(source, rows, scratch / "refused", FLAGS)
        job(source, rows, scratch / "no export", f"{FLAGS} --save_model False")
    with mock.patch.object(disk, "free_bytes", return_value=1.1 * size):
        notices = [job(source, rows, scratch / "tight", f"{FLAGS} {ALWAYS}")[1]]
        best = f"--eval_data_path {rows} --eval_steps 1 --load_best_model_at_end --greater_is_better"
        job(source, rows, scratch / "best", f"{FLAGS} {best}")

    def full(tensors, path):
        if dist.get_rank() == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(tensors, path)

    real = folder.save_file
    with mock.patch.object(folder, "save_file", full):  # as under a quota, which the disk's size does not show
        notices.append(job(source, rows, scratch / "quota", f"{FLAGS} {ALWAYS}")[1])
        with pytest.raises(UsageError, match="because the disk is full"):
            job(source, rows, scratch / "asked for", f"{FLAGS} --save_steps 1")
    return notices


@pytest.mark.slow
def test_only_a_lack_of_room_for_the_export_refuses_a_run(unbroken, tmp_path):
    source, rows, expected = unbroken
    tight, quota = on_ranks(2, on_small_disks, source, rows, tmp_path, sum(map(len, expected.values())))[0]
    assert not (tmp_path / "refused").exists()
    assert saved_steps(tmp_path / "best") == [1]
    assert "a crash loses the steps since the last one" in tight
    assert "No checkpoint is written after step 4" in tight
    assert "because the disk is full" in quota
    assert exported(tmp_path / "tight") == exported(tmp_path / "quota") == expected


def with_metrics_that_cannot_be_written(source, rows, out):
    real, calls = Path.open, []

    def failing(path, mode="r", *arguments, **keywords):
        if mode == "a" and path.name == "metrics.jsonl" and (calls.append(1) or len(calls) in (2, 3)):
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        return real(path, mode, *arguments, **keywords)

    with mock.patch.object(Path, "open", failing):
        return job(source, rows, out, FLAGS)


def test_metrics_wait_while_the_disk_is_full(unbroken, tmp_path):
    lines, notices = on_ranks(1, with_metrics_that_cannot_be_written, *unbroken[:2], tmp_path)[0]
    assert notices.count("The metrics are kept in memory") == 1
    assert list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())) == lines


def failing_merge(source, rows, scratch):
    out, flags = scratch / "out", f"{FLAGS} --use_lora all --merge_lora --overwrite_output_dir"
    train(words_for(source, rows, scratch / "expected", flags))
    train(words_for(source, rows, out, f"{flags} --seed 1"))
    earlier = exported(out)
    with mock.patch.object(export, "write_shards", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        advised = advised_words(words_for(source, rows, out, flags), "No space left.*nothing has to be trained again")
    assert {name: content for name, content in exported(out).items() if "checkpoint-5" not in name} == earlier
    dist.barrier()
    with mock.patch.object(trainer.Trainer, "train_step", None):
        train(advised)


def test_a_failed_export_mixes_no_files_and_its_command_finishes_it(unbroken, tmp_path):
    on_ranks(1, failing_merge, *unbroken[:2], tmp_path)
    assert exported(tmp_path / "out") == exported(tmp_path / "expected")
    assert (tmp_path / "out/metrics.jsonl").read_text().count("train_runtime") == 1
