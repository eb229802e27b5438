"""Rows of the batch: one example each, whole examples packed together, or a stream cut to length.

A row is a list of examples that do not see each other.
"""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from moe_parallel.data.examples import Example, join

Sequences = Sequence[list[Example]]


class Unpacked(Sequence[list[Example]]):
    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples = examples

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: Any) -> Any:
        return [self.examples[index]]


class BestFit(Sequence[list[Example]]):
    """Longest first, each example goes to the fullest row that has room. Rows stand in their first examples' order."""

    def __init__(self, examples: Sequence[Example], lengths: np.ndarray, capacity: int) -> None:
        self.examples = examples
        row_of = _best_fit_decreasing(lengths, capacity)
        first = np.unique(row_of, return_index=True)[1][row_of]
        self.members = np.argsort(first, kind="stable")
        self.edges = np.flatnonzero(np.diff(first[self.members], prepend=-1, append=-1))

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, index: Any) -> Any:
        return [self.examples[member] for member in self.members[self.edges[index] : self.edges[index + 1]]]


class Wrapped(Sequence[list[Example]]):
    """The examples as one stream. A row is one piece of it, within which attention crosses from example to example."""

    def __init__(self, examples: Sequence[Example], lengths: np.ndarray, capacity: int) -> None:
        self.examples, self.capacity, self.edges = examples, capacity, np.cumsum(np.r_[0, lengths])

    def __len__(self) -> int:
        return -(-int(self.edges[-1]) // self.capacity)

    def __getitem__(self, index: Any) -> Any:
        start = range(0, self.edges[-1], self.capacity)[index]
        stop = min(start + self.capacity, self.edges[-1])
        members = range(self.edges.searchsorted(start, "right") - 1, self.edges.searchsorted(stop))
        return [join([self.examples[m].cut(max(start - self.edges[m], 0), stop - self.edges[m]) for m in members])]


def _best_fit_decreasing(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Return each example's row. Rows are filed by their room, so the time is linear in the examples."""
    row_of, count = np.empty(len(lengths), np.int64), 0
    rooms: list[int] = []  # sorted, each once
    rows_with: dict[int, list[int]] = {}
    for example in np.argsort(-lengths, kind="stable"):
        length = int(lengths[example])
        if (place := bisect.bisect_left(rooms, length)) == len(rooms):
            row, room, count = count, capacity, count + 1
        else:
            room = rooms[place]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rows_with[room], rooms[place]
        row_of[example], room = row, room - length
        if room not in rows_with:
            bisect.insort(rooms, room)
        rows_with.setdefault(room, []).append(row)
    return row_of
