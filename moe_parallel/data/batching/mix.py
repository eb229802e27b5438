"""Drawing an epoch from several sources by their weights. Beyond those, only the sizes and the seed affect it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from moe_parallel.errors import UsageError

_MOST_DRAWS = 2**27  # each takes some 60 bytes on every rank


@dataclass(frozen=True)
class Mix:
    draws: np.ndarray  # the example of each, with the sources evenly interleaved
    counts: list[int]  # how many are from each source
    rounds: int  # cut into this many equal runs, none has an example twice


def draw_mix(sources: Sequence[np.ndarray], weights: Sequence[float], draws_all: bool, seed: int) -> Mix:
    """Draw one epoch's examples from the sources, in proportion to their weights.

    Each of `sources` holds the indices of its examples, and a source with a nonzero weight has at least one. With
    `draws_all` the epoch ends once every example has been drawn. Otherwise it ends once one source is used up.
    """
    shares = [weight / max(weights) for weight in weights]
    lengths = [len(source) / share for source, share in zip(sources, shares, strict=True) if share]
    length = max(lengths) if draws_all else min(lengths)
    if length * sum(shares) > _MOST_DRAWS:
        raise UsageError(
            f"With these --data_weights, an epoch would have over {_MOST_DRAWS:,} examples. Slice the largest source, "
            "as in big.jsonl[:100000], or use --data_stopping_strategy first_exhausted."
        )
    counts = [round(share * length) for share in shares]
    drawn = []
    for number, (source, count) in enumerate(zip(sources, counts, strict=True)):
        whole, rest = divmod(count, max(len(source), 1))
        if whole and rest:  # the seed says which come once more than the others
            is_extra = np.random.default_rng([seed, 2**33, number]).permutation(len(source)) < rest
            source = np.concatenate([source[is_extra], source[~is_extra]])
        drawn.append(np.resize(source, count))
    places = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
    rounds = max(math.ceil(count / len(source)) for source, count in zip(sources, counts, strict=True) if count)
    return Mix(np.concatenate(drawn)[np.argsort(places, kind="stable")], counts, rounds)
