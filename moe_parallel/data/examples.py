"""Tokenized examples, and a memory-mapped sequence of them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from moe_parallel.data.shapes import IGNORE


@dataclass(frozen=True)
class Example:
    input_ids: np.ndarray
    labels: np.ndarray  # unshifted, and IGNORE where there is no loss

    def __len__(self) -> int:
        return len(self.input_ids)

    def cut(self, start: int, stop: int | None) -> "Example":
        return Example(self.input_ids[start:stop], self.labels[start:stop])

    @property
    def num_targets(self) -> int:
        """Nothing predicts the first token."""
        return int(np.count_nonzero(self.labels[1:] != IGNORE))


@dataclass(frozen=True)
class Examples(Sequence[Example]):
    """Only the four numbers of each example are in memory. Its tokens are read when it is asked for."""

    blocks: list[Example]  # runs of examples, end to end
    block: np.ndarray
    start: np.ndarray  # within its block
    whole_lengths: np.ndarray
    whole_targets: np.ndarray
    max_length: int | None = None

    def __len__(self) -> int:
        return len(self.block)

    def __getitem__(self, index: Any) -> Any:
        start = int(self.start[index])
        return self.blocks[self.block[index]].cut(start, start + int(self.lengths[index]))

    def select(self, indices: np.ndarray) -> "Examples":
        names = ("block", "start", "whole_lengths", "whole_targets")
        return replace(self, **{name: getattr(self, name)[indices] for name in names})

    def cut_to(self, max_length: int | None) -> "Examples":
        return replace(self, max_length=max_length)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        return self.whole_lengths if self.max_length is None else np.minimum(self.whole_lengths, self.max_length)

    @functools.cached_property
    def targets(self) -> np.ndarray:
        targets = self.whole_targets.copy()
        for index in np.flatnonzero(self.lengths < self.whole_lengths):
            targets[index] = self[index].num_targets
        return targets


def join(examples: Sequence[Example]) -> Example:
    """End to end. No example's last token is trained to predict the next one's first."""
    input_ids, labels = (np.concatenate([getattr(e, name) for e in examples]) for name in ("input_ids", "labels"))
    labels[np.cumsum([0, *map(len, examples[:-1])])] = IGNORE
    return Example(input_ids, labels)
