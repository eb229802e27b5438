"""The sizes of the batches that `plan` estimates for: those of the user's data, or else of full sequences."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from moe_parallel.config import ParallelConfig
from moe_parallel.options.optim import BatchOptions
from moe_parallel.pretrained.spec import ModelSpec
from moe_parallel.train.data.batching import sized_for, training_sequences
from moe_parallel.train.data.reader import Data


class PlannedData(Protocol):
    @property
    def lengths(self) -> np.ndarray:
        """The tokens of each training example."""

    def sized(self, config: ParallelConfig, batches: BatchOptions, gpus: int) -> ParallelConfig:
        """Return the config with the fields that the data decide, as the run would set them."""


@dataclass
class SupervisedData:
    spec: ModelSpec
    data: Data
    _sized: dict[tuple[BatchOptions, int], ParallelConfig] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.sequences = training_sequences(self.data)

    @property
    def lengths(self) -> np.ndarray:
        return self.data.training.lengths

    def sized(self, config: ParallelConfig, batches: BatchOptions, gpus: int) -> ParallelConfig:
        key = batches, config.layout.batch_share(0, gpus)[1]  # many layouts deal the data out alike
        if key not in self._sized:
            self._sized[key] = sized_for(config, self.spec, self.data, self.sequences, batches, gpus)
        names = ("max_tokens", "max_seqlen", "merged_tokens", "num_steps", "tokens_per_step")
        return dataclasses.replace(config, **{name: getattr(self._sized[key], name) for name in names})


@dataclass(frozen=True)
class RowsOfAMethod:
    """The rows of DPO, KTO, GRPO or distillation. A row's length is that of its longest sequence."""

    lengths: np.ndarray
    sequences_per_row: int
    repeats: int  # of each row in an epoch, as GRPO samples several completions of a prompt

    def sized(self, config: ParallelConfig, batches: BatchOptions, gpus: int) -> ParallelConfig:
        rows, longest = (
            batches.per_device_train_batch_size * batches.gradient_accumulation_steps,
            int(self.lengths.max()),
        )
        steps = math.ceil(len(self.lengths) * self.repeats / (rows * config.layout.batch_share(0, gpus)[1]))
        return dataclasses.replace(
            config,
            max_tokens=batches.per_device_train_batch_size * self.sequences_per_row * longest,
            max_seqlen=longest,
            num_steps=batches.max_steps or math.ceil(batches.num_epochs * steps),
            tokens_per_step=rows * self.sequences_per_row * float(self.lengths.mean()),
        )
