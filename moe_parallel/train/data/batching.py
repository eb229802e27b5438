"""From a run's examples to its sequences and its loaders, and the sizes that those give the memory plan."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch.distributed as dist

from moe_parallel.data.batching.lengths import describe_lost
from moe_parallel.data.batching.loader import Loader
from moe_parallel.data.batching.packing import BestFit, Sequences, Unpacked, Wrapped
from moe_parallel.data.examples import Examples
from moe_parallel.data.images.processor import Images
from moe_parallel.errors import UsageError, logger
from moe_parallel.models.packing.apply import packing_unsupported_reason
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.options.parallel import layout_of
from moe_parallel.options.run import Options
from moe_parallel.train.data.images import collator
from moe_parallel.train.data.reader import Data


def sizes_of_the_run(options: Options, data: Data, sequences: Sequences) -> dict[str, Any]:
    """The fields of `ParallelConfig` that the data decide."""
    lengths, batch_size = data.training.lengths, options.per_device_train_batch_size
    capacity, rows = options.sequence_length, batch_size * options.gradient_accumulation_steps
    steps_per_epoch = math.ceil(len(sequences) / (rows * layout_of(options).batch_share(0, dist.get_world_size())[1]))
    return {
        "max_tokens": most_tokens(lengths, options),
        "max_seqlen": capacity if options.packs == "wrapped" else int(lengths.max()),
        "merged_tokens": min(batch_size * capacity, rows * _longest_within_capacity(lengths, options)),
        "num_steps": options.max_steps or math.ceil(options.num_epochs * steps_per_epoch),
        "tokens_per_step": rows * float(lengths.sum()) / len(sequences),
    }


def most_tokens(lengths: np.ndarray, options: Options) -> int:
    """Return the size of the largest micro-batch that examples of these lengths can make."""
    batch_size, capacity = options.per_device_train_batch_size, options.sequence_length
    longer = [] if options.packs == "wrapped" else np.sort(lengths[lengths > capacity])[-batch_size:].tolist()
    return sum(longer) + (batch_size - len(longer)) * _longest_within_capacity(lengths, options)


def _longest_within_capacity(lengths: np.ndarray, options: Options) -> int:
    return min(options.sequence_length, int(lengths.sum() if options.packing else lengths.max()))


def check_packing(options: Options, unpackable: str | None) -> None:
    if unpackable and options.packs == "bfd":
        raise UsageError(
            f"The model {unpackable}, so it cannot isolate the examples of a packed sequence. "
            "Leave --packing out, or use --packing_strategy wrapped, which does not isolate them."
        )


def make_loaders(
    options: Options, data: Data, sequences: Sequences, model: Model, merge_up_to: int | None
) -> tuple[Loader, dict[str, Loader]]:
    """Those of the training and of the evaluation."""
    unpackable = packing_unsupported_reason(unwrap(model))
    check_packing(options, unpackable)
    if unpackable and options.per_device_train_batch_size > 1 and not options.packing:
        logger.info(f"The model {unpackable}, so a micro-batch is padded and not flattened into one sequence.")

    if options.packing:
        logger.info(describe_packing(data.training, sequences, options.sequence_length))
    batch_size, accumulation = options.per_device_train_batch_size, options.gradient_accumulation_steps
    training = _loader(options, sequences, batch_size, accumulation, options.shuffle, unpackable)
    training = dataclasses.replace(training, merge_up_to=merge_up_to, with_images=collator(data.images, model))
    return training, evaluation_loaders(options, data.evaluation, model, data.images)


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
    options: Options, sets: Mapping[str, Examples], model: Model, images: Images | None
) -> dict[str, Loader]:
    unpackable = packing_unsupported_reason(unwrap(model))
    capacity = options.sequence_length if options.packing and not unpackable else None
    batch_size = options.per_device_eval_batch_size or options.per_device_train_batch_size
    return {
        name: dataclasses.replace(
            _loader(options, _whole_sequences(examples, capacity), batch_size, 1, False, unpackable),
            with_images=collator(images, model),
        )
        for name, examples in sets.items()
    }


def _loader(
    options: Options, sequences: Sequences, batch_size: int, accumulation: int, shuffle: bool, unpackable: str | None
) -> Loader:
    dp_rank, dp_size = layout_of(options).batch_share(dist.get_rank(), dist.get_world_size())
    return Loader(sequences, batch_size, accumulation, dp_rank, dp_size, shuffle, options.seed, flat=not unpackable)


def training_sequences(data: Data, options: Options) -> Sequences:
    examples = data.training
    if options.packs != "wrapped":
        return _whole_sequences(examples, options.sequence_length if options.packs else None, data.rounds)
    if options.shuffle:
        examples = examples.select(np.random.default_rng(options.seed).permutation(len(examples)))
    return Wrapped(examples, examples.lengths, data.lengths.limit)


def _whole_sequences(examples: Examples, capacity: int | None, rounds: int = 1) -> Sequences:
    return BestFit(examples, examples.lengths, capacity, rounds) if capacity else Unpacked(examples)
