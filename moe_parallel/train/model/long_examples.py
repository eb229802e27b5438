"""Checking that examples which exceed the default length, and are kept whole, fit in a rank's memory."""

import bisect
import dataclasses
import warnings

import numpy as np
import torch

from moe_parallel.apply import plan_model
from moe_parallel.config import ParallelConfig
from moe_parallel.data.batching.lengths import refuse_too_long
from moe_parallel.data.stored import Examples
from moe_parallel.errors import UsageError
from moe_parallel.train.data.batching import loads_of, most_tokens
from moe_parallel.train.data.reader import Data
from moe_parallel.train.model.trainable import Trainable, build_trainable


def longest_that_fits(
    trainable: Trainable, config: ParallelConfig, device: torch.device, data: Data, batch_size: int
) -> int | None:
    """Return a length that is estimated to fit in memory, if some longer example does not fit. All ranks call it.

    If even the default length does not fit, the long examples are not the cause, and the run's memory plan reports the
    problem.
    """
    lengths = np.unique(np.concatenate([each.lengths for each in (data.training, *data.evaluation.values())]))
    default = data.options.sequence_length
    if data.options.packs == "wrapped" or lengths[-1] <= default:
        return None
    candidates = [default, *lengths[lengths > default].tolist()]
    with warnings.catch_warnings(action="ignore"):  # the run's own model is about to give them
        model = build_trainable(trainable)

        def is_too_long(length: int) -> bool:
            tokens = most_tokens(np.minimum(loads_of(data.training, data.options), length), data.options, batch_size)
            sized = dataclasses.replace(config, max_tokens=max(tokens, length), max_seqlen=length)
            return not plan_model(model, sized, device).fits

        if not is_too_long(candidates[-1]):
            return None
        count = bisect.bisect(candidates, False, hi=len(candidates) - 1, key=is_too_long)
    return candidates[count - 1] if count else None


def without_too_long(data: Data, most: int | None) -> Data:
    """Treat examples of more than `most` tokens as broken rows: refuse them, or drop them under --skip_bad_rows."""
    if most is None:
        return data

    def shorter(examples: Examples) -> Examples:
        why = (
            f"by the estimate only examples of up to {most:,} tokens fit in memory (a higher --context_degree raises "
            "that limit)"
        )
        refuse_too_long(examples, examples.lengths > most, why, data.options.skip_bad_rows)
        return examples.select(np.flatnonzero(examples.lengths <= most))

    training, sets = shorter(data.training), {name: shorter(each) for name, each in data.evaluation.items()}
    if not (training.targets.any() and all(each.targets.any() for each in sets.values())):
        raise UsageError("No example that fits in memory has a token to train on. Give --long_examples truncate.")
    return dataclasses.replace(data, training=training, evaluation=sets)
