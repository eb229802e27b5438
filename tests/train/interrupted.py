"""Running a job that gets interrupted, and reading what it has left."""

import shlex

import pytest

from moe_parallel import UsageError
from tests.train.jobs import train

ALWAYS = "--save_minutes 1e-9"
FLAGS = "--max_steps 5 --learning_rate 1e-2"


def exported(out):
    """The bytes of all that is no record of the run."""
    records = ("metrics.jsonl", "run.json", "resolved_options.yaml", "expert_load.json")
    files = (file for file in out.rglob("*") if file.is_file() and file.name not in records)
    return {str(file.relative_to(out)): file.read_bytes() for file in files}


def saved_steps(out):
    return sorted(int(path.name.partition("-")[2]) for path in out.glob("checkpoint-*"))


def advised_words(words, match):
    """The flags of the command with which the run's refusal ends."""
    with pytest.raises(UsageError, match=match) as refusal:
        train(words)
    program, command, *advised = shlex.split(str(refusal.value).splitlines()[-1])
    assert (program, command) == ("moe-parallel", "train")
    return advised
