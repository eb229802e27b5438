"""A forest of prefix trees, which records the tokens that several paths share, so that those are computed once.

A path is one plain example. Two tokens are the same if they and all tokens before them in their paths are equal.

    path 0    S S S S q q a a           computed    S S S S q q a a r b b x x x
    path 1    S S S S r b b                         `-------------' `---' `---'
    path 2    x x x                     branches           0          1     2

The paths are sorted, so each one shares its longest prefix with the path before it. The rest of a path is its branch.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

# A shorter prefix, or a smaller share of a micro-batch, saves less than it costs to gather the keys.
SHORTEST_PREFIX = 16
LEAST_SAVING = 0.05

FOREST = "prefix_forest"  # the key under which a loader's batch has its forest


class Branch(NamedTuple):
    ancestors: np.ndarray  # the computed tokens that come before it in its path
    length: int


@dataclass(frozen=True, eq=False)
class Forest:
    """Paths and their shared prefixes. The *expanded* tokens are those of all paths, end to end in the paths' order."""

    lengths: np.ndarray  # of the paths
    order: np.ndarray  # the paths' numbers, sorted by their tokens
    shared: np.ndarray  # in that order, how many tokens each path has in common with the one before it

    @classmethod
    def of(cls, paths: Sequence[np.ndarray], shortest: int = SHORTEST_PREFIX) -> Self:
        """Find the shared prefixes. A path has an integer for each token, or a row of them, and all must agree."""
        keys = [np.ascontiguousarray(path, np.int64).reshape(len(path), -1) for path in paths]
        texts = [key.tobytes() for key in keys]
        order = sorted(range(len(keys)), key=texts.__getitem__)
        start = shortest * keys[0][0].nbytes if keys else 0
        shared = np.zeros(len(keys), np.int64)
        for place, (before, own) in enumerate(itertools.pairwise(order), 1):
            if texts[own][:start] == texts[before][:start] and len(keys[own]) >= shortest:
                shared[place] = common_prefix(keys[before], keys[own])
        return cls(np.array(list(map(len, keys)), np.int64), np.array(order, np.int64), shared)

    @classmethod
    def apart(cls, lengths: Sequence[int]) -> Self:
        """Return the forest in which no path shares a token."""
        return cls(np.array(lengths, np.int64), np.arange(len(lengths)), np.zeros(len(lengths), np.int64))

    def select(self, paths: Sequence[int]) -> tuple[list[int], "Forest"]:
        """Return some paths' numbers in sorted order, and the forest of those paths alone, in that order."""
        places = np.sort(self._places[np.array(paths, np.int64)])
        shared = np.zeros(len(places), np.int64)
        if len(places) > 1:  # two paths share what all of the neighbours between them share
            shared[1:] = np.minimum.reduceat(self.shared[: places[-1] + 1], places[:-1] + 1)
        members = self.order[places]
        return members.tolist(), Forest(self.lengths[members], np.arange(len(places)), shared)

    @property
    def size(self) -> int:
        """The number of computed tokens."""
        return int(self.lengths.sum() - self.shared.sum())

    @property
    def pays(self) -> bool:
        return bool(self.shared.sum() > LEAST_SAVING * self.lengths.sum())

    @functools.cached_property
    def index(self) -> np.ndarray:
        """For each expanded token, the computed token that stands for it."""
        index, done, before = np.empty(self.lengths.sum(), np.int64), 0, 0
        for start, shared, length in self._sorted():
            index[start : start + shared] = index[before : before + shared]
            index[start + shared : start + length] = np.arange(done, done := done + length - shared)
            before = start
        return index

    @functools.cached_property
    def kept(self) -> np.ndarray:
        """For each computed token, an expanded token that it stands for."""
        return np.concatenate([np.arange(start + shared, start + length) for start, shared, length in self._sorted()])

    @property
    def counts(self) -> np.ndarray:
        """For each computed token, how many paths have it."""
        return np.bincount(self.index)

    @functools.cached_property
    def branches(self) -> list[Branch]:
        """The branches in the order of the computed tokens. A path that is a prefix of another may have none."""
        return [
            Branch(self.index[start : start + shared], length - shared)
            for start, shared, length in self._sorted()
            if length > shared
        ]

    @functools.cached_property
    def _places(self) -> np.ndarray:
        return np.argsort(self.order)

    def _sorted(self) -> Iterator[tuple[int, int, int]]:
        """Yield each path's first expanded token, its number of shared tokens and its length."""
        starts = np.cumsum(self.lengths) - self.lengths
        return zip(starts[self.order].tolist(), self.shared.tolist(), self.lengths[self.order].tolist(), strict=True)


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    """Return how many leading entries, or rows, two arrays have in common."""
    length = min(len(first), len(second))
    differing = np.nonzero(first[:length] != second[:length])[0]
    return int(differing[0]) if len(differing) else length


@dataclass(frozen=True)
class Sharing:
    """What two tokens must have in common, beside their ids and their ancestors, for a model to compute them once."""

    # With a RoPE that is scaled by an example's length, the greatest length that is not scaled.
    longest_unscaled: int | None = None

    def forest_of(self, paths: Sequence[np.ndarray]) -> Forest:
        """Return the forest of paths that are given as for `Forest.of`."""
        if unscaled := self.longest_unscaled:
            paths = [np.column_stack([path, np.full(len(path), max(len(path), unscaled))]) for path in paths]
        return Forest.of(paths)
