"""A stable counting sort of the routing, in two launches and with no atomics.

A program has one chunk of the tokens. The first launch counts each chunk's entries by bucket. In the second, those
counts give a program the place of its first entry in each bucket, and it numbers its entries from there.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.interface import Pairs
from moe_kernels.triton_kernels import launch

_ELEMENTS = 2048  # entries times buckets, which a program compares in one go
_PROGRAMS = 256


def sort_pairs(pairs: Pairs, expert_index: Tensor, routing_weight: Tensor) -> None:
    """Sort the routing by expert, and write the result to `pairs`."""
    results = {"position": pairs.position, "ends": pairs.ends, "token": pairs.token, "sorted_weight": pairs.weight}
    inputs = {"weight": routing_weight.contiguous(), "num_rows": len(pairs.token)}
    _run(expert_index, len(pairs.ends), **results, **inputs, counts=None, SHARE=1, DISTINCT=False)


def place_tokens(expert_index: Tensor, share: int, groups: int) -> tuple[Tensor, Tensor]:
    position = expert_index.new_empty(expert_index.shape, dtype=torch.int32)
    counts = expert_index.new_empty(groups, 2, dtype=torch.int64)
    unused = dict.fromkeys(("ends", "token", "sorted_weight", "weight"))
    settings = {"num_rows": 0, "SHARE": share, "DISTINCT": True}
    _run(expert_index, groups, position=position, counts=counts, **unused, **settings)
    return position, counts


def _run(index: Tensor, buckets: int, **arguments: Any) -> None:
    num_tokens, top_k = index.shape
    padded = triton.next_power_of_2(top_k)
    width = triton.next_power_of_2(buckets)
    block = max(_ELEMENTS // (padded * max(width, 8)), 1)
    chunk = block * triton.cdiv(num_tokens, block * _PROGRAMS)
    grid = (triton.cdiv(num_tokens, chunk),)
    # For each chunk and bucket: the entries that get a row, and all entries.
    table = index.new_empty(*grid, 2, width, dtype=torch.int32)
    shared = {"index": index.contiguous(), "table": table, "num_tokens": num_tokens, "chunk": chunk, "num_warps": 8}
    shared |= {"BUCKETS": buckets, "BB": width, "TOP_K": top_k, "BK": padded, "BT": block}
    keys = {name: arguments[name] for name in ("SHARE", "DISTINCT")}
    launch.launch(_count_by_chunk, grid, **shared, **keys)
    launch.launch(_counting_sort, grid, **shared, **arguments)


@triton.jit
def _load_keys(
    index,
    start,
    num_tokens,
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
    has_row = keys >= 0
    if DISTINCT:
        for back in range(1, TOP_K):
            earlier = tl.load(index + at - back, mask=inside & (choices >= back), other=-1).to(tl.int32)
            has_row &= (earlier < 0) | (earlier // SHARE != keys)
    return at, inside, keys, has_row


@triton.jit(do_not_specialize=["num_tokens", "chunk"])
def _count_by_chunk(
    table,
    index,
    num_tokens,
    chunk,
    SHARE: tl.constexpr,
    DISTINCT: tl.constexpr,
    BUCKETS: tl.constexpr,
    BB: tl.constexpr,
    TOP_K: tl.constexpr,
    BK: tl.constexpr,
    BT: tl.constexpr,
):
    first, buckets = tl.program_id(0) * chunk, tl.arange(0, BB)
    rows, choices = tl.zeros((BB,), tl.int32), tl.zeros((BB,), tl.int32)
    for start in range(first, tl.minimum(first + chunk, num_tokens), BT):
        _at, _inside, keys, has_row = _load_keys(index, start, num_tokens, SHARE, DISTINCT, BUCKETS, TOP_K, BK, BT)
        in_bucket = keys[:, None] == buckets[None, :]
        rows += tl.sum((in_bucket & has_row[:, None]).to(tl.int32), 0)
        choices += tl.sum(in_bucket.to(tl.int32), 0)
    tl.store(table + 2 * BB * tl.program_id(0) + buckets, rows)
    tl.store(table + 2 * BB * tl.program_id(0) + BB + buckets, choices)


@triton.jit(do_not_specialize=["num_tokens", "num_rows", "chunk"])
def _counting_sort(
    position,
    ends,
    counts,
    token,
    sorted_weight,
    table,
    index,
    weight,
    num_tokens,
    num_rows,
    chunk,
    SHARE: tl.constexpr,
    DISTINCT: tl.constexpr,
    BUCKETS: tl.constexpr,
    BB: tl.constexpr,
    TOP_K: tl.constexpr,
    BK: tl.constexpr,
    BT: tl.constexpr,
):
    """Sort the entries into buckets of `SHARE` consecutive ids.

    With `DISTINCT`, a token gets at most one row in each bucket.
    """
    own, buckets = tl.program_id(0), tl.arange(0, BB)
    sizes, ahead, choices = tl.zeros((BB,), tl.int32), tl.zeros((BB,), tl.int32), tl.zeros((BB,), tl.int32)
    for start in range(0, tl.num_programs(0), BT * BK):
        chunks = (start + tl.arange(0, BT * BK))[:, None]
        line, exists = table + 2 * BB * chunks + buckets[None, :], chunks < tl.num_programs(0)
        rows_by_chunk = tl.load(line, mask=exists, other=0)
        sizes += tl.sum(rows_by_chunk, 0)
        ahead += tl.sum(tl.where(chunks < own, rows_by_chunk, 0), 0)
        if counts is not None:
            choices += tl.sum(tl.load(line + BB, mask=exists, other=0), 0)
    bucket_ends, writes_totals = tl.cumsum(sizes, 0), buckets < tl.where(own == 0, BUCKETS, 0)
    if ends is not None:
        tl.store(ends + buckets, bucket_ends, mask=writes_totals)
    if counts is not None:
        tl.store(counts + 2 * buckets, sizes, mask=writes_totals)
        tl.store(counts + 2 * buckets + 1, choices, mask=writes_totals)

    next_rows = bucket_ends - sizes + ahead
    for start in range(own * chunk, tl.minimum((own + 1) * chunk, num_tokens), BT):
        at, inside, keys, has_row = _load_keys(index, start, num_tokens, SHARE, DISTINCT, BUCKETS, TOP_K, BK, BT)
        in_bucket = ((keys[:, None] == buckets[None, :]) & has_row[:, None]).to(tl.int32)
        # An entry that is in no bucket gets -1.
        rows = tl.sum(in_bucket * (next_rows[None, :] + tl.cumsum(in_bucket, 0)), 1) - 1
        next_rows += tl.sum(in_bucket, 0)
        tl.store(position + at, rows, mask=inside)
        if token is not None:
            fits = has_row & (rows < num_rows)
            tl.store(token + rows, at // TOP_K, mask=fits)
            tl.store(sorted_weight + rows, tl.load(weight + at, mask=fits), mask=fits)
