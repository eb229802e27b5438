"""Which examples make each step, and which of them each rank takes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from moe_parallel.data.examples import Example
from moe_parallel.data.formats import IGNORE

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Step:
    batches: list[Batch]  # this rank's micro-batches: as many on every rank
    lengths: list[int]  # of the examples on all ranks
    num_targets: int  # on all ranks


@dataclass(frozen=True)
class Loader:
    """A step's examples depend on the seed and the global batch size alone. An epoch's last step may be short."""

    examples: Sequence[Example]
    batch_size: int
    accumulation: int
    rank: int
    world_size: int
    shuffle: bool
    seed: int

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.accumulation * self.world_size

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.examples) / self.global_batch_size)

    def __iter__(self) -> Iterator[Step]:
        """Go on for ever, epoch after epoch."""
        count = len(self.examples)
        for epoch in itertools.count():
            order = np.random.default_rng([self.seed, epoch]).permutation(count) if self.shuffle else np.arange(count)
            for start in range(0, count, self.global_batch_size):
                yield self._step([self.examples[index] for index in order[start : start + self.global_batch_size]])

    def _step(self, examples: list[Example]) -> Step:
        size = self.batch_size * self.world_size
        shares = [
            examples[start : start + size][self.rank :: self.world_size] for start in range(0, len(examples), size)
        ]
        lengths = [len(example.input_ids) for example in examples]
        return Step([collate(share) for share in shares], lengths, sum(example.num_targets for example in examples))


def collate(examples: Sequence[Example]) -> Batch:
    """Pad on the right. With no examples, give one token of padding, for the rank must still join the exchanges."""
    shape = (len(examples) or 1, max((len(example.input_ids) for example in examples), default=1))
    input_ids, labels, mask = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64), np.zeros(shape, np.int64)
    for row, example in enumerate(examples):
        length = len(example.input_ids)
        input_ids[row, :length], labels[row, :length], mask[row, :length] = example.input_ids, example.labels, 1
    return {"input_ids": torch.tensor(input_ids), "labels": torch.tensor(labels), "attention_mask": torch.tensor(mask)}
