"""Random forests of examples, with every awkward shape of a prefix tree."""

import numpy as np

from moe_parallel.data.examples import Example
from moe_parallel.data.prefixes import SHORTEST_PREFIX
from tests.tiny_models import VOCAB


def random_forest(seed, count=8):
    """Examples of which most start with a part of an earlier one, in a random order.

    Among them are duplicates, prefixes of others, one-token branches, chains and fans. Any token may be a target.
    """
    draw = np.random.default_rng(seed)

    def tokens(least, most):
        return draw.integers(2, VOCAB, draw.integers(least, most + 1))

    paths = [tokens(SHORTEST_PREFIX + 2, SHORTEST_PREFIX + 9)]
    kinds = draw.permutation(["duplicate", "prefix", "one token", "deep", "deep", "wide", "wide", "new"])
    for kind in np.resize(kinds, count - 1):
        parent = paths[-1] if kind == "deep" else paths[0] if kind == "wide" else paths[draw.integers(len(paths))]
        start = parent[: draw.integers(min(SHORTEST_PREFIX, len(parent)), len(parent) + 1)]
        made = {"duplicate": parent, "prefix": start, "one token": np.r_[start, tokens(1, 1)], "new": tokens(2, 20)}
        paths.append(made.get(kind, np.r_[parent[:-1] if kind == "deep" else start, tokens(2, 9)]))
    shuffled = (paths[number] for number in draw.permutation(count))
    return [Example(ids, np.where(draw.random(len(ids)) < 0.6, ids, -100)) for ids in shuffled]
