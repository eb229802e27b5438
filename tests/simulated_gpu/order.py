"""The check that all ranks issue the same collectives in the same order. Nothing here imports torch.

NCCL does not check that: it hangs, or mixes up the data. The order across groups counts too, since two ranks that wait
in different groups wait for each other.
"""

import itertools
import json
from pathlib import Path
from typing import NamedTuple


class Entry(NamedTuple):
    ranks: list[int]  # that have to issue it
    group: str
    operation: str
    details: str  # what the ranks have to agree on


def append_entry(folder, rank, entry):
    with Path(folder, f"rank{rank}.jsonl").open("a") as log:
        log.write(json.dumps(entry) + "\n")


def read_logs(folder):
    """Each rank's entries, but for one that it is still writing."""
    paths = {int(path.stem.removeprefix("rank")): path for path in Path(folder).glob("rank*.jsonl")}
    return {
        rank: [Entry(*json.loads(line)) for line in path.read_text().split("\n")[:-1]] for rank, path in paths.items()
    }


def assert_same_order(folder, finished):
    """Until the ranks have `finished`, one may be ahead of another."""
    logs = read_logs(folder)
    ranks = {rank for log in logs.values() for entry in log for rank in entry.ranks}
    for first, second in itertools.combinations(sorted(ranks), 2):
        shared = ([e for e in logs.get(rank, []) if {first, second} <= set(e.ranks)] for rank in (first, second))
        for number, (ours, theirs) in enumerate(itertools.zip_longest(*shared)):
            if ours != theirs and (finished or None not in (ours, theirs)):
                raise AssertionError(
                    f"Ranks {first} and {second} differ in their collective number {number}: {ours} against {theirs}"
                )
