"""Sparse and compressed attention over a packed sequence, with no T x T mask.

A query sees the keys that an indexer has selected for it. With a compressor, it sees a sliding window of tokens, and
the pooled keys of its example so far, or those of them that are selected. The work is cut into tiles of queries and
keys, each with a small mask, which their logsumexp joins. Unselected keys are masked, so they still cost arithmetic.

Shapes: T tokens, H query heads, G key-value heads, D head size, S selected places, C pooled keys.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from moe_parallel.models.attention import blockwise
from moe_parallel.models.attention.blockwise import Block
from moe_parallel.models.attention.sinks import sink_gradient
from moe_parallel.models.attention.varlen import op as varlen
from moe_parallel.models.packed_batch import Boundaries
from moe_parallel.models.paths import Path, each_path

KEYWORD = "key_selection"  # under which a block passes its `Selection` to its selectors and its attention
TILE_QUERIES, TILE_KEYS = 1024, 2048
_MASKED = -(2.0**15)  # finite, since a query may see no key of a tile
_BIAS_ALIGNMENT = 16


@dataclass
class Selection:
    """The keys that each query sees. A block's indexer and compressor fill it in, and its attention reads it."""

    boundaries: Boundaries
    indices: Tensor | None = None  # [1 or G, T, S]: places within the query's own example, or -1. None selects all.
    span: int = 1  # how many consecutive keys an index selects
    pooled: Tensor | None = None  # [C, G, D]: keys that are values too, in the order of their last tokens
    rate: int = 0  # the tokens in a pooled key
    window: int | None = None  # of the tokens that a query sees beside the pooled keys

    def of_key_heads(self, heads: int, part: slice) -> Self:
        """Return the selection for a part of the key-value heads, after they have been repeated to `heads`."""

        def own(tensor: Tensor | None, dim: int) -> Tensor | None:
            if tensor is None or (dim == 0 and len(tensor) == 1):
                return tensor
            repeats = heads // tensor.shape[dim]
            return tensor.index_select(dim, torch.arange(part.start, part.stop, device=tensor.device) // repeats)

        return dataclasses.replace(self, indices=own(self.indices, 0), pooled=own(self.pooled, 1))


def attend(
    query: Tensor, key: Tensor, value: Tensor, selection: Selection, scale: float | None, sinks: Tensor | None
) -> Tensor:
    """Compute the attention of `query` [T, H, D] to its selection of `key` and `value` [T, G, D]."""
    batch, width = selection.boundaries, value.shape[2]
    if selection.indices is None and selection.pooled is None:  # no example is long enough to lose a key
        if varlen.has_kernel(query.device, query.dtype, max(query.shape[2], width)):
            cu_seqlens = batch.cu_seqlens, batch.host_cu_seqlens
            return varlen.attend(query, key, value, *cu_seqlens, None, scale, sinks, batch.paths)
        return blockwise.attend(query, key, value, batch.host_cu_seqlens, None, scale, sinks, paths=batch.paths)
    if selection.pooled is not None:
        key, value = (torch.cat([tensor, selection.pooled.to(tensor.dtype)]) for tensor in (key, value))
    tokens, _, bounds = batch.paths or (None, None, None)
    places = selection.indices, batch.host_cu_seqlens, tokens, bounds
    settings = selection.span, selection.rate, selection.window, query.shape[2] ** -0.5 if scale is None else scale
    return _forward(*blockwise.with_one_head_size(query, key, value), sinks, *places, *settings)[0][..., :width]


def _tiles(
    query: Tensor,
    indices: Tensor | None,
    cu_seqlens: Tensor,
    path_tokens: Tensor | None,
    path_bounds: Tensor | None,
    span: int,
    rate: int,
    window: int | None,
    scale: float,
) -> Iterator[Block]:
    """Yield the tiles. The pooled keys are the rows of the key that follow the tokens'."""
    on_kernel = query.is_cpu or (torch.version.hip is None and query.shape[2] % 8 == 0 and query.itemsize < 8)
    paths = each_path(cu_seqlens, path_tokens, path_bounds)
    pooled_paths = _pooled_paths(paths, rate, len(query), query.device) if rate else paths

    def places(start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=query.device)

    for path, pooled_path in zip(paths, pooled_paths, strict=True):
        for first, last in _cut(path.ancestors, path.length, TILE_QUERIES):
            queries, depths = path.own_rows(first, last), places(first, last)[:, None]
            seen: list[tuple[slice | Tensor, Tensor]] = []
            if rate:
                start = max(first - window + 1, 0) if window else 0
                distance = depths - places(start, last)
                seen.append((path.rows(start, last), ((distance >= 0) & (distance < (window or last)))[None]))
            count = last // (rate or 1)
            chosen = None if indices is None else _as_mask(indices[:, queries], -(-count // span))

            def selectable(start: int, stop: int) -> tuple[slice | Tensor, Tensor]:
                keys = places(start, stop)
                is_seen = (keys < (depths + 1) // (rate or 1))[None]  # noqa: B023 - it is called within this iteration
                return pooled_path.rows(start, stop), is_seen if chosen is None else is_seen & chosen[..., keys // span]  # noqa: B023

            tiles = itertools.chain(seen, itertools.starmap(selectable, _cut(0, count, TILE_KEYS)))
            for number, (rows, is_seen) in enumerate(tiles):
                keys, gathered = (rows, None) if isinstance(rows, slice) else (slice(0), rows)
                yield Block(queries, keys, None, scale, None, on_kernel, gathered, number > 0, _bias(is_seen, query))


def _cut(start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    return itertools.pairwise([*range(start, stop, size), stop])


def _pooled_paths(paths: list[Path], rate: int, first_row: int, device: torch.device) -> list[Path]:
    """Return each path as one of pooled keys. A pooled key belongs to the branch that has its last token."""
    found, row_of_token = [], torch.empty(first_row, dtype=torch.int64, device=device)
    for path in paths:
        ancestors, length = path.ancestors // rate, path.length // rate
        rows = None
        if path.tokens is not None:  # a branch follows its ancestors, so their rows are known by now
            last_tokens = path.tokens[rate - 1 :: rate]
            row_of_token[last_tokens[ancestors:]] = torch.arange(
                first_row, first_row + length - ancestors, device=device
            )
            rows = row_of_token[last_tokens]
        found.append(Path(first_row, ancestors, length, rows))
        first_row += length - ancestors
    return found


def _as_mask(indices: Tensor, places: int) -> Tensor:
    mask = torch.zeros(*indices.shape[:-1], places + 1, dtype=torch.bool, device=indices.device)
    return mask.scatter_(-1, indices.long().masked_fill((indices < 0) | (indices > places), places), True)


def _bias(is_seen: Tensor, query: Tensor) -> Tensor:
    """Return a mask [1 or G, Q, K] as a bias of the scores, [1 or H, Q, K], whose rows are aligned."""
    if len(is_seen) > 1:
        is_seen = is_seen.repeat_interleave(query.shape[1] // len(is_seen), dim=0)
    *rows, keys = is_seen.shape
    return query.new_full((*rows, keys + -keys % _BIAS_ALIGNMENT), _MASKED)[..., :keys].masked_fill_(is_seen, 0)


@torch.library.custom_op("moe_parallel::selected_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    indices: Tensor | None,
    cu_seqlens: Tensor,
    path_tokens: Tensor | None,
    path_bounds: Tensor | None,
    span: int,
    rate: int,
    window: int | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    tiles = _tiles(query, indices, cu_seqlens, path_tokens, path_bounds, span, rate, window, scale)
    return blockwise.forward_by_blocks(tiles, query, key, value, sinks)


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:8], *output)
    ctx.settings = inputs[8:]


def _gradients(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    query, key, value, sinks, *places, out, logsumexp = ctx.saved_tensors
    tiles = _tiles(query, *places, *ctx.settings)
    grads = blockwise.backward_by_blocks(tiles, [grad, query, key, value, out, logsumexp])
    of_sinks = sink_gradient(grad, out, logsumexp, sinks) if sinks is not None and ctx.needs_input_grad[3] else None
    return *grads, of_sinks, *[None] * 8


_forward.register_autograd(_gradients, setup_context=_keep)
