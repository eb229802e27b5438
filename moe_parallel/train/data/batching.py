"""From a run's examples to its sequences and its loaders, and the sizes that those give the memory plan."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
import torch.distributed as dist

from moe_parallel.config import ParallelConfig
from moe_parallel.data.batching.lengths import describe_lost
from moe_parallel.data.batching.loader import Loader
from moe_parallel.data.batching.packing import BestFit, Sequences, Unpacked, Wrapped
from moe_parallel.data.examples import Examples
from moe_parallel.data.images.processor import Images
from moe_parallel.errors import UsageError, logger
from moe_parallel.models.packing.apply import packing_unsupported_reason
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.options.data import DataOptions
from moe_parallel.options.optim import BatchOptions
from moe_parallel.state import get_state
from moe_parallel.train.data.images import collator
from moe_parallel.train.data.reader import Data


def sized_for(config: ParallelConfig, data: Data, sequences: Sequences, batches: BatchOptions) -> ParallelConfig:
    """Return the config with the fields that the data decide."""
    options, lengths, batch_size = data.options, data.training.lengths, batches.per_device_train_batch_size
    capacity, rows = options.sequence_length, batch_size * batches.gradient_accumulation_steps
    steps_per_epoch = math.ceil(len(sequences) / (rows * config.layout.batch_share(0, dist.get_world_size())[1]))
    merged = min(batch_size * capacity, rows * _longest_within_capacity(lengths, options))
    return dataclasses.replace(
        config,
        max_tokens=most_tokens(lengths, options, batch_size),
        max_seqlen=capacity if options.packs == "wrapped" else int(lengths.max()),
        merged_tokens=merged if batches.merge_micro_batches else None,
        num_steps=batches.max_steps or math.ceil(batches.num_epochs * steps_per_epoch),
        tokens_per_step=rows * float(lengths.sum()) / len(sequences),
    )


def most_tokens(lengths: np.ndarray, options: DataOptions, batch_size: int) -> int:
    """Return the size of the largest micro-batch that examples of these lengths can make."""
    capacity = options.sequence_length
    longer = [] if options.packs == "wrapped" else np.sort(lengths[lengths > capacity])[-batch_size:].tolist()
    return sum(longer) + (batch_size - len(longer)) * _longest_within_capacity(lengths, options)


def _longest_within_capacity(lengths: np.ndarray, options: DataOptions) -> int:
    return min(options.sequence_length, int(lengths.sum() if options.packing else lengths.max()))


def check_packing(options: DataOptions, unpackable: str | None) -> None:
    if unpackable and options.packs == "bfd":
        raise UsageError(
            f"The model {unpackable}, so it cannot isolate the examples of a packed sequence. "
            "Leave --packing out, or use --packing_strategy wrapped, which does not isolate them."
        )


def make_loaders(
    data: Data, sequences: Sequences, batches: BatchOptions, model: Model, merge_up_to: int | None
) -> tuple[Loader, dict[str, Loader]]:
    """Return the loader of the training, and those of the evaluation by the name of each set."""
    options, unpackable = data.options, packing_unsupported_reason(unwrap(model))
    check_packing(options, unpackable)
    if unpackable and batches.per_device_train_batch_size > 1 and not options.packing:
        logger.info(f"The model {unpackable}, so a micro-batch is padded and not flattened into one sequence.")

    if options.packing:
        logger.info(describe_packing(data.training, sequences, options.sequence_length))
    batch_size, accumulation = batches.per_device_train_batch_size, batches.gradient_accumulation_steps
    training = _loader(model, sequences, batch_size, accumulation, options.shuffle, options.seed)
    training = dataclasses.replace(training, merge_up_to=merge_up_to, with_images=collator(data.images, model))
    return training, evaluation_loaders(data.evaluation, options, batches, model, data.images)


def describe_packing(examples: Examples, sequences: Sequences, capacity: int) -> str:
    if not isinstance(sequences, Wrapped):
        share = np.minimum(examples.lengths, capacity).sum() / (len(sequences) * capacity)
        return f"Packing with bfd: {len(sequences):,} sequences of {capacity:,} tokens, {share:.1%} full."
    share = examples.lengths.sum() / (len(sequences) * sequences.capacity)
    lost = describe_lost(sequences.count_lost_targets(), int(examples.targets.sum()))
    return (
        f"Packing with wrapped: {len(sequences):,} sequences of {sequences.capacity:,} tokens, {share:.1%} full. "
        f"Its cuts lose {lost}."
    )


def evaluation_loaders(
    sets: Mapping[str, Examples], options: DataOptions, batches: BatchOptions, model: Model, images: Images | None
) -> dict[str, Loader]:
    unpackable = packing_unsupported_reason(unwrap(model))
    capacity = options.sequence_length if options.packing and not unpackable else None
    batch_size = batches.per_device_eval_batch_size or batches.per_device_train_batch_size
    return {
        name: dataclasses.replace(
            _loader(model, _whole_sequences(examples, capacity), batch_size, 1, False, options.seed),
            with_images=collator(images, model),
        )
        for name, examples in sets.items()
    }


def _loader(model: Model, sequences: Sequences, batch_size: int, accumulation: int, shuffle: bool, seed: int) -> Loader:
    dp_rank, dp_size = get_state(model).layout.batch_share(dist.get_rank(), dist.get_world_size())
    flat = packing_unsupported_reason(unwrap(model)) is None
    return Loader(sequences, batch_size, accumulation, dp_rank, dp_size, shuffle, seed, flat=flat)


def training_sequences(data: Data) -> Sequences:
    options, examples = data.options, data.training
    if options.packs != "wrapped":
        return _whole_sequences(examples, options.sequence_length if options.packs else None, data.rounds)
    if options.shuffle:
        examples = examples.select(np.random.default_rng(options.seed).permutation(len(examples)))
    return Wrapped(examples, examples.lengths, data.lengths.limit)


def _whole_sequences(examples: Examples, capacity: int | None, rounds: int = 1) -> Sequences:
    return BestFit(examples, examples.lengths, capacity, rounds) if capacity else Unpacked(examples)
