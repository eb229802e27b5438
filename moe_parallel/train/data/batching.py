"""Building a run's sequences and loaders from its examples, and finding the batch sizes for the memory plan."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
import torch.distributed as dist

from moe_parallel.config import ParallelConfig
from moe_parallel.data.batching.lengths import describe_lost
from moe_parallel.data.batching.loader import Loader
from moe_parallel.data.batching.packing import BestFit, Sequences, Unpacked, Wrapped
from moe_parallel.data.images.processor import Images
from moe_parallel.data.prefixes import Sharing
from moe_parallel.data.stored import Examples
from moe_parallel.errors import UsageError, logger, warn
from moe_parallel.models.packing.apply import packing_unsupported_reason
from moe_parallel.models.packing.sharing import say_why_not_shared, sharing_of, why_not_shared
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.options.data import DataOptions
from moe_parallel.options.optim import BatchOptions
from moe_parallel.pretrained.build import build
from moe_parallel.pretrained.spec import ModelSpec
from moe_parallel.state import get_state
from moe_parallel.train.data.images import collator
from moe_parallel.train.data.reader import Data

_SAMPLED_STEPS, _DESCRIBED_STEPS = 8, 500
_MARGIN = 1.25  # over the largest sampled micro-batch. A later step that needs still more gets another micro-batch.


def sized_for(
    config: ParallelConfig, spec: ModelSpec, data: Data, sequences: Sequences, batches: BatchOptions, world_size: int
) -> ParallelConfig:
    """Return the config with the fields that depend on the data. Those fields count computed tokens."""
    options, examples, batch_size = data.options, data.training, batches.per_device_train_batch_size
    capacity, accumulation = options.sequence_length, batches.gradient_accumulation_steps
    ranks, rows = config.layout.batch_share(0, world_size)[1], batch_size * accumulation
    loads = loads_of(examples, options)
    most, per_step = most_tokens(loads, options, batch_size), rows * float(examples.sizes.sum()) / len(sequences)
    if options.share_prefixes:
        loader = _sampling_loader(sequences, data, batches, ranks)
        forests = loader.forests(_SAMPLED_STEPS)
        sizes = [forest.size for forest in forests]
        needed = max(math.ceil(_MARGIN * max(sizes)), int(examples.lengths.max()))
        computed = sum(sizes) / (min(_SAMPLED_STEPS, loader.steps_per_epoch) * ranks)
        shares_much = _MARGIN * sum(sizes) < sum(int(forest.lengths.sum()) for forest in forests)
        if shares_much and needed < most and not why_not_shared(build(spec), examples.has_images):
            most, per_step = needed, computed
    merged = min(batch_size * capacity, rows * _longest_within_capacity(loads, options), accumulation * most)
    if options.share_prefixes and options.packs != "wrapped":  # each cut of a tree computes its trunk once more
        merged = max(merged, int(examples.sizes.max()))
    return dataclasses.replace(
        config,
        max_tokens=most,
        max_seqlen=capacity if options.packs == "wrapped" else int(examples.lengths.max()),
        merged_tokens=merged if batches.merge_micro_batches else None,
        num_steps=batches.max_steps or math.ceil(batches.num_epochs * math.ceil(len(sequences) / (rows * ranks))),
        tokens_per_step=per_step,
    )


def _sampling_loader(sequences: Sequences, data: Data, batches: BatchOptions, ranks: int) -> Loader:
    """Return a loader that shows how the training's steps will share their prefixes, before there is a model."""
    options, batch_size = data.options, batches.per_device_train_batch_size
    most = most_tokens(loads_of(data.training, options), options, batch_size)
    order = options.shuffle, options.seed
    return Loader(
        sequences,
        batch_size,
        batches.gradient_accumulation_steps,
        0,
        ranks,
        *order,
        most_tokens=most,
        sharing=Sharing(),
    )


def loads_of(examples: Examples, options: DataOptions) -> np.ndarray:
    """Return how many tokens each example needs in a micro-batch.

    A prefix tree that is longer than a sequence can be cut into subtrees.
    """
    return np.maximum(examples.lengths, np.minimum(examples.sizes, options.sequence_length))


def most_tokens(loads: np.ndarray, options: DataOptions, batch_size: int) -> int:
    """Return the size of the largest micro-batch that examples with these `loads_of` can make."""
    capacity = options.sequence_length
    longer = [] if options.packs == "wrapped" else np.sort(loads[loads > capacity])[-batch_size:].tolist()
    return sum(longer) + (batch_size - len(longer)) * _longest_within_capacity(loads, options)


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
    """Return the training loader, and the evaluation loaders keyed by the name of each set."""
    options, unpackable = data.options, packing_unsupported_reason(unwrap(model))
    check_packing(options, unpackable)
    if unpackable and batches.per_device_train_batch_size > 1 and not options.packing:
        logger.info(f"The model {unpackable}, so a micro-batch is padded and not flattened into one sequence.")

    if options.packing:
        logger.info(describe_packing(data.training, sequences, options.sequence_length))
    batch_size, accumulation = batches.per_device_train_batch_size, batches.gradient_accumulation_steps
    training = _loader(model, sequences, batch_size, accumulation, options.shuffle, options.seed)
    training = dataclasses.replace(
        training,
        merge_up_to=merge_up_to,
        with_images=collator(data.images, model),
        most_tokens=get_state(model).config.max_tokens,
    )
    training = _sharing_if_it_can(training, options, model, data.training.has_images)
    return training, evaluation_loaders(data.evaluation, options, batches, model, data.images)


def describe_computed(spec: ModelSpec, data: Data, batches: BatchOptions) -> str:
    """Say how many of an epoch's tokens one rank would compute, with no micro-batches merged."""
    options, examples, batch_size = data.options, data.training, batches.per_device_train_batch_size
    tokens = int(examples.tokens.sum())
    all_of_them = f"Computed in training: all {tokens:,} tokens, because"
    if not options.share_prefixes:
        return f"{all_of_them} --share_prefixes is False."
    loader = _sampling_loader(training_sequences(data), data, batches, ranks=1)
    forests = loader.forests(_DESCRIBED_STEPS)
    if not any(forest.shared.any() for forest in forests):
        return f"{all_of_them} the examples in a micro-batch have too few prefix tokens in common."
    if reason := why_not_shared(build(spec), examples.has_images):
        return f"{all_of_them} the model {reason}."
    share = sum(forest.size for forest in forests) / sum(int(forest.lengths.sum()) for forest in forests)
    about = "about " * (loader.steps_per_epoch > _DESCRIBED_STEPS)
    return (
        f"Computed in training: {about}{round(share * tokens):,} of {tokens:,} tokens. Shared prefixes save "
        f"{1 - share:.1%}, at a batch size of {batch_size} on one rank."
    )


def describe_packing(examples: Examples, sequences: Sequences, capacity: int) -> str:
    if not isinstance(sequences, Wrapped):
        share = np.minimum(examples.sizes, capacity).sum() / (len(sequences) * capacity)
        return f"Packing with bfd: {len(sequences):,} sequences of {capacity:,} tokens, {share:.1%} full."
    share = examples.tokens.sum() / (len(sequences) * sequences.capacity)
    lost = describe_lost(sequences.count_lost_targets(), int(examples.targets.sum()))
    return (
        f"Packing with wrapped: {len(sequences):,} sequences of {sequences.capacity:,} tokens, {share:.1%} full. "
        f"Cutting examples at the ends of sequences loses {lost}."
    )


def evaluation_loaders(
    sets: Mapping[str, Examples], options: DataOptions, batches: BatchOptions, model: Model, images: Images | None
) -> dict[str, Loader]:
    unpackable = packing_unsupported_reason(unwrap(model))
    capacity = options.sequence_length if options.packing and not unpackable else None
    batch_size = batches.per_device_eval_batch_size or batches.per_device_train_batch_size
    return {
        name: _sharing_if_it_can(
            dataclasses.replace(
                _loader(model, _whole_sequences(examples, capacity), batch_size, 1, False, options.seed),
                with_images=collator(images, model),
                most_tokens=most_tokens(loads_of(examples, options), options, batch_size),
            ),
            options,
            model,
            examples.has_images,
        )
        for name, examples in sets.items()
    }


def _sharing_if_it_can(loader: Loader, options: DataOptions, model: Model, has_images: bool) -> Loader:
    """Return the loader with prefix sharing turned on, if the model supports it.

    If the model does not, and sharing would have paid on this data, tell the user why prefixes are not shared.
    """
    if not options.share_prefixes:
        return loader
    sharing = dataclasses.replace(loader, sharing=sharing_of(unwrap(model)))
    if not (reason := why_not_shared(unwrap(model), has_images)):
        return sharing
    if any(forest.pays for forest in dataclasses.replace(sharing, flat=True).forests(_SAMPLED_STEPS)):
        say_why_not_shared(model, reason)
    return loader


def _loader(model: Model, sequences: Sequences, batch_size: int, accumulation: int, shuffle: bool, seed: int) -> Loader:
    dp_rank, dp_size = get_state(model).layout.batch_share(dist.get_rank(), dist.get_world_size())
    flat = packing_unsupported_reason(unwrap(model)) is None
    return Loader(sequences, batch_size, accumulation, dp_rank, dp_size, shuffle, seed, flat=flat)


def training_sequences(data: Data) -> Sequences:
    options, examples = data.options, data.training
    if options.packs != "wrapped":
        return _whole_sequences(examples, options.sequence_length if options.packs else None, data.rounds)
    if examples.is_tree.any():
        warn(
            f"--packing_strategy wrapped shares no prefix between a conversation's turns, so it computes "
            f"{examples.tokens.sum():,} tokens where bfd would compute {examples.sizes.sum():,}. Leave it out."
        )
    if options.shuffle:
        examples = examples.select(np.random.default_rng(options.seed).permutation(len(examples)))
    return wrapped(examples, data.lengths.limit)


def wrapped(examples: Examples, capacity: int) -> Wrapped:
    """Return the examples as one stream, in which the paths of a tree follow each other."""
    paths = examples.as_paths()
    return Wrapped(paths, paths.lengths, paths.targets, capacity)


def _whole_sequences(examples: Examples, capacity: int | None, rounds: int = 1) -> Sequences:
    return BestFit(examples, examples.sizes, capacity, rounds) if capacity else Unpacked(examples)
