"""Building a batch's sequences: one example each, whole examples packed together, or a stream cut to length.

A sequence is a list of examples that do not attend to each other.
"""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np

from moe_parallel.data.examples import IGNORE, Example, join

Sequences = Sequence[list[Example]]


class Unpacked(Sequence[list[Example]]):
    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples = examples

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: Any) -> Any:
        return [self.examples[index]]


class BestFit(Sequence[list[Example]]):
    """Best-fit decreasing packing: longest first, each example goes to the fullest sequence that has room.

    The sequences are ordered by their first examples. An example that is longer than the capacity is a sequence of its
    own.
    """

    def __init__(self, examples: Sequence[Example], lengths: np.ndarray, capacity: int, rounds: int = 1) -> None:
        """Pack the examples in `rounds` separate parts, so that a repeated example is not packed with its copies."""
        self.examples = examples
        parts = np.array_split(np.arange(len(lengths)), min(rounds, max(len(lengths), 1)))
        sequence_of = np.concatenate([_best_fit_decreasing(lengths[part], capacity) + part[:1].sum() for part in parts])
        _, firsts, numbers = np.unique(sequence_of, return_index=True, return_inverse=True)
        first = firsts[numbers]
        self.members = np.argsort(first, kind="stable")
        self.bounds = np.flatnonzero(np.diff(first[self.members], prepend=-1, append=-1))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, index: Any) -> Any:
        return [self.examples[member] for member in self.members[self.bounds[index] : self.bounds[index + 1]]]


class Wrapped(Sequence[list[Example]]):
    """The examples as one token stream, cut into sequences within which attention crosses between examples."""

    def __init__(self, examples: Sequence[Example], lengths: np.ndarray, targets: np.ndarray, capacity: int) -> None:
        self.examples, self.targets, self.capacity = examples, targets, capacity
        self.bounds = np.cumsum(np.r_[0, lengths])

    def __len__(self) -> int:
        return -(-int(self.bounds[-1]) // self.capacity)

    def count_lost_targets(self) -> int:
        """Count the targets that are lost where the stream is cut within an example.

        Such a cut makes a target the first token of a sequence, which nothing predicts. An example that is trained
        throughout, as plain text is, need not be read for this.
        """
        cuts = np.arange(self.capacity, self.bounds[-1], self.capacity)
        members = self.bounds.searchsorted(cuts, "right") - 1
        places = cuts - self.bounds[members]
        members, places = members[places > 0], places[places > 0]
        is_all_trained = self.targets[members] == np.diff(self.bounds)[members] - 1
        others = zip(members[~is_all_trained].tolist(), places[~is_all_trained].tolist(), strict=True)
        lost_in_others = sum(self.examples[member].labels[place] != IGNORE for member, place in others)
        return int(is_all_trained.sum() + lost_in_others)

    def __getitem__(self, index: Any) -> Any:
        start = range(0, self.bounds[-1], self.capacity)[index]
        stop = min(start + self.capacity, self.bounds[-1])
        members = range(self.bounds.searchsorted(start, "right") - 1, self.bounds.searchsorted(stop))
        return [join([self.examples[m].cut(max(start - self.bounds[m], 0), stop - self.bounds[m]) for m in members])]


def _best_fit_decreasing(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Return the number of each example's sequence.

    Sequences are indexed by their free room, so the time is linear in the number of examples.
    """
    sequence_of, count = np.empty(len(lengths), np.int64), 0
    rooms: list[int] = []  # sorted, each once
    sequences_with: dict[int, list[int]] = {}
    for example in np.argsort(-lengths, kind="stable"):
        length = int(lengths[example])
        if (place := bisect.bisect_left(rooms, length)) == len(rooms):
            sequence, room, count = count, capacity, count + 1
        else:
            room = rooms[place]
            sequence = sequences_with[room].pop()
            if not sequences_with[room]:
                del sequences_with[room], rooms[place]
        sequence_of[example], room = sequence, room - length
        if room not in sequences_with:
            bisect.insort(rooms, room)
        sequences_with.setdefault(room, []).append(sequence)
    return sequence_of
