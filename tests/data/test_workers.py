"""Tokenizing on several cores."""

import os
import signal

import pytest

from moe_parallel import UsageError
from moe_parallel.data import encoding
from moe_parallel.data.workers import map_on_cores
from tests.data.reading import chat, tokenize, write


def test_the_examples_the_report_and_the_first_fault_do_not_depend_on_the_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "CHUNK_CHARACTERS", 1000)
    rows = [{"x": n} if n % 37 == 30 else chat(f"u:{n}", f"a:{n * n}", id=n) for n in range(120)]
    path, found = write(tmp_path / "rows", rows), []
    for cores in (1, 3):
        monkeypatch.setenv("MOE_PARALLEL_CACHE", str(tmp_path / str(cores)))
        result = tokenize(path, cores=cores, skip_bad_rows=True)
        found.append((len(result.examples), result.digest, result.report))
        with pytest.raises(UsageError, match="line 31: "):
            tokenize(path, cores=cores)
    assert found[0] == found[1]
    assert found[0][0] == 117


def test_other_processes_do_the_work_and_few_items_are_read_ahead():
    taken = []

    def items():
        for number in range(60):
            taken.append(number)
            yield number

    processes = set()
    for done, (number, process) in enumerate(map_on_cores(lambda number: (number, os.getpid()), items(), 2)):
        assert number == done > len(taken) - 7
        processes.add(process)
    assert processes > {os.getpid()}


def test_a_killed_worker_is_one_message():
    with pytest.raises(UsageError, match="lack of memory"):
        list(map_on_cores(lambda number: number == 3 and os.kill(os.getpid(), signal.SIGKILL), range(9), 2))
