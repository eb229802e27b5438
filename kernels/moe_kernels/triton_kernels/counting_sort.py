"""A stable counting sort of the routing, in one launch and with no atomics.

A program has one bucket and one chunk of the tokens. It first counts over all tokens, which gives it the place of its
first entry, and then numbers its own entries from there. The keys are few enough to stay in the L2 cache.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.interface import Pairs
from moe_kernels.triton_kernels import launch

_ENTRIES = 2048  # that a program looks at in one go
_PROGRAMS = 128


def sort_pairs(pairs: Pairs, expert_index: Tensor, routing_weight: Tensor) -> None:
    """Fill in `pairs`."""
    results = {"position": pairs.position, "ends": pairs.ends, "token": pairs.token, "sorted_weight": pairs.weight}
    inputs = {"weight": routing_weight.contiguous(), "num_rows": len(pairs.token), "skipped": -1}
    _run(expert_index, len(pairs.ends), **results, **inputs, counts=None, SHARE=1, DISTINCT=False)


def place_tokens(expert_index: Tensor, share: int, groups: int, skipped: int | None) -> tuple[Tensor, Tensor]:
    position = expert_index.new_empty(expert_index.shape, dtype=torch.int32)
    counts = expert_index.new_empty(groups, 2, dtype=torch.int64)
    unused = dict.fromkeys(("ends", "token", "sorted_weight", "weight"))
    settings = {"num_rows": 0, "skipped": -1 if skipped is None else skipped, "SHARE": share, "DISTINCT": True}
    _run(expert_index, groups, position=position, counts=counts, **unused, **settings)
    return position, counts


def _run(index: Tensor, buckets: int, **arguments: Any) -> None:
    num_tokens, top_k = index.shape
    padded = triton.next_power_of_2(top_k)
    block = max(_ENTRIES // padded, 1)
    chunk = block * triton.cdiv(num_tokens, block * max(_PROGRAMS // buckets, 1))
    sizes = {"num_tokens": num_tokens, "chunk": chunk, "BUCKETS": buckets, "TOP_K": top_k, "BK": padded, "BT": block}
    grid = (buckets, triton.cdiv(num_tokens, chunk))
    launch.launch(_counting_sort, grid, index=index.contiguous(), **arguments, **sizes, num_warps=8)


@triton.jit
def _load_keys(
    index,
    start,
    num_tokens,
    skipped,
    SHARE: tl.constexpr,
    DISTINCT: tl.constexpr,
    BUCKETS: tl.constexpr,
    TOP_K: tl.constexpr,
    BK: tl.constexpr,
    BT: tl.constexpr,
):
    """Return a block's flat places, which of them exist, their buckets or -1, and which of them get a row."""
    entries = tl.arange(0, BT * BK)
    tokens, choices = start + entries // BK, entries % BK
    at, inside = tokens.to(tl.int64) * TOP_K + choices, (tokens < num_tokens) & (choices < TOP_K)
    ids = tl.load(index + at, mask=inside, other=-1).to(tl.int32)
    keys = tl.where((ids >= 0) & (ids < BUCKETS * SHARE), ids // SHARE, -1)
    has_row = (keys >= 0) & (keys != skipped)
    if DISTINCT:
        for back in range(1, TOP_K):
            earlier = tl.load(index + at - back, mask=inside & (choices >= back), other=-1).to(tl.int32)
            has_row &= (earlier < 0) | (earlier // SHARE != keys)
    return at, inside, keys, has_row


@triton.jit(do_not_specialize=["num_tokens", "num_rows", "chunk", "skipped"])
def _counting_sort(
    position,
    ends,
    counts,
    token,
    sorted_weight,
    index,
    weight,
    num_tokens,
    num_rows,
    chunk,
    skipped,
    SHARE: tl.constexpr,
    DISTINCT: tl.constexpr,
    BUCKETS: tl.constexpr,
    TOP_K: tl.constexpr,
    BK: tl.constexpr,
    BT: tl.constexpr,
):
    """A bucket is `SHARE` neighbouring ids. With `DISTINCT`, a token gets at most one row in each."""
    bucket, first = tl.program_id(0), tl.program_id(1) * chunk
    below, own = tl.zeros((BT * BK,), tl.int32), tl.zeros((BT * BK,), tl.int32)
    ahead, choices = tl.zeros((BT * BK,), tl.int32), tl.zeros((BT * BK,), tl.int32)
    for start in range(0, num_tokens, BT):
        at, inside, keys, has_row = _load_keys(
            index, start, num_tokens, skipped, SHARE, DISTINCT, BUCKETS, TOP_K, BK, BT
        )
        below += (has_row & (keys < bucket)).to(tl.int32)
        own += (has_row & (keys == bucket)).to(tl.int32)
        ahead += (has_row & (keys == bucket) & (at < first * TOP_K)).to(tl.int32)
        choices += (keys == bucket).to(tl.int32)
    if ends is not None:
        tl.store(ends + bucket, tl.sum(below + own), mask=first == 0)
    if counts is not None:
        tl.store(counts + 2 * bucket, tl.sum(own), mask=first == 0)
        tl.store(counts + 2 * bucket + 1, tl.sum(choices), mask=first == 0)

    next_row = tl.sum(below + ahead)
    for start in range(first, tl.minimum(first + chunk, num_tokens), BT):
        at, inside, keys, has_row = _load_keys(
            index, start, num_tokens, skipped, SHARE, DISTINCT, BUCKETS, TOP_K, BK, BT
        )
        mine = has_row & (keys == bucket)
        rows = next_row + tl.cumsum(mine.to(tl.int32), 0) - 1
        next_row += tl.sum(mine.to(tl.int32))
        # The buckets take turns to mark the entries that have no row.
        tl.store(position + at, tl.where(mine, rows, -1), mask=mine | (inside & ~has_row & (at % BUCKETS == bucket)))
        if token is not None:
            fits = mine & (rows < num_rows)
            tl.store(token + rows, at // TOP_K, mask=fits)
            tl.store(sorted_weight + rows, tl.load(weight + at, mask=fits), mask=fits)
