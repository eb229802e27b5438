"""The examples that pass the default length and stay whole: whether a rank's memory holds them."""

import bisect
import dataclasses
import warnings

import numpy as np
import torch

from moe_parallel.apply import plan_model
from moe_parallel.data.batching.lengths import refuse_too_long
from moe_parallel.data.examples import Examples
from moe_parallel.errors import UsageError
from moe_parallel.options.parallel import parallel_config
from moe_parallel.options.run import Options
from moe_parallel.pretrained.adapter import Adapter
from moe_parallel.train.data.batching import most_tokens
from moe_parallel.train.data.reader import Data, vision_of_the_run
from moe_parallel.train.model.trainable import build_trainable


def longest_that_fits(
    options: Options, name: str, adapter: Adapter | None, device: torch.device, data: Data
) -> int | None:
    """Return a length that fits by the estimate, if some longer example does not. All ranks call it.

    Where even the default length does not fit, no example is to blame, and the plan of the run says so.
    """
    lengths = np.unique(np.concatenate([each.lengths for each in (data.training, *data.evaluation.values())]))
    default = options.sequence_length
    if options.packs == "wrapped" or lengths[-1] <= default:
        return None
    candidates = [default, *lengths[lengths > default].tolist()]
    with warnings.catch_warnings(action="ignore"):  # the run's own model is about to give them
        model = build_trainable(options, name, adapter, vision_of_the_run(options, data))

        def is_too_long(length: int) -> bool:
            tokens = most_tokens(np.minimum(data.training.lengths, length), options)
            config = parallel_config(options, max_tokens=max(tokens, length), max_seqlen=length)
            return not plan_model(model, config, device, name).fits

        if not is_too_long(candidates[-1]):
            return None
        count = bisect.bisect(candidates, False, hi=len(candidates) - 1, key=is_too_long)
    return candidates[count - 1] if count else None


def without_too_long(data: Data, most: int | None, skips_bad_rows: bool) -> Data:
    """The examples of more than `most` tokens are broken rows."""
    if most is None:
        return data

    def shorter(examples: Examples) -> Examples:
        why = f"by the estimate the memory holds only those of up to {most:,}, or more with a higher --context_degree"
        refuse_too_long(examples, examples.lengths > most, why, skips_bad_rows)
        return examples.select(np.flatnonzero(examples.lengths <= most))

    training, sets = shorter(data.training), {name: shorter(each) for name, each in data.evaluation.items()}
    if not (training.targets.any() and all(each.targets.any() for each in sets.values())):
        raise UsageError("No example that fits the memory has a token to train on. Give --long_examples truncate.")
    return dataclasses.replace(data, training=training, evaluation=sets)
