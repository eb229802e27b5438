"""A checkpoint whose masks a later release has corrected resumes at its place."""

from unittest import mock

import pytest

from moe_parallel import UsageError
from moe_parallel.data.batching import cache
from moe_parallel.data.chat import conversations
from tests.ranks import on_ranks
from tests.train.jobs import EXACT, job
from tests.train.resuming import FORMAT_1, history

# The first release wrote this checkpoint after two of the four examples, and trained a turn whose loss_weight is 0.
CHAT = FORMAT_1 / "chat"
FLAGS = f"{EXACT} --use_lora attn-only --lora_r 1 --max_steps 4 --per_device_train_batch_size 1 --shuffle False"


def resumed_from_the_first_release(scratch):
    resume = f"{FLAGS} --resume_from_checkpoint {CHAT}/checkpoint"
    notices = job(CHAT / "base", CHAT / "rows.jsonl", scratch / "resumed", f"{resume} --learning_rate 0")[1]
    assert "from a release that masked some examples differently" in notices
    job(CHAT / "base", CHAT / "rows.jsonl", scratch / "new", f"{FLAGS} --learning_rate 0")

    text = (CHAT / "rows.jsonl").read_text()
    (scratch / "other.jsonl").write_text(text.replace("well 3", "the fourth well"))
    with pytest.raises(UsageError, match="the data has changed"):
        job(CHAT / "base", scratch / "other.jsonl", scratch / "refused", resume)


def test_a_checkpoint_of_the_first_release_goes_on_with_the_corrected_masks(tmp_path):
    on_ranks(1, resumed_from_the_first_release, tmp_path)
    resumed, new = (history(tmp_path / name, ["epoch", "loss"]) for name in ("resumed", "new"))
    # Two steps at a rate of 1e-4 have moved the adapter far less than one example's loss differs from another's.
    assert resumed[2:] == [pytest.approx(line, abs=2e-4) for line in new[2:]]
    assert abs(resumed[0][1] - new[0][1]) > 2e-3


def resumed_after_a_correction(scratch):
    base, rows, out = CHAT / "base", CHAT / "rows.jsonl", scratch / "out"
    with (
        mock.patch.object(conversations, "_SWITCHES", ()),
        mock.patch.object(cache, "library_versions", lambda: ["an earlier release"]),
    ):
        job(base, rows, out, f"{FLAGS} --max_steps 2 --save_steps 2")
    resume = f"{FLAGS} --resume_from_checkpoint True"
    (scratch / "other.jsonl").write_text(rows.read_text().replace("metres", "meters"))
    with pytest.raises(UsageError, match="the data has changed"):
        job(base, scratch / "other.jsonl", out, resume)
    return job(base, rows, out, resume)


def test_a_checkpoint_that_knows_its_files_tells_a_correction_from_other_data(tmp_path):
    [(lines, notices)] = on_ranks(1, resumed_after_a_correction, tmp_path)
    assert "The data is unchanged, but an earlier release tokenized or masked it differently" in notices
    assert [line["epoch"] for line in lines[:-1]] == [0.75, 1]
