"""A fallback for packed attention that our kernels cannot run: the model's own attention, one block at a time."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moe_parallel.models.paths import Paths

_QUERY_BLOCK = 1024


class Block(NamedTuple):
    queries: slice  # among the example's own tokens
    keys: slice  # among the tokens of its path
    mask: Callable[[], Tensor | None]


class Blocks(NamedTuple):
    """The blocks of one example, or of one branch of a prefix tree."""

    length: int
    ancestors: int
    blocks: list[Block]


def query_blocks(length: int, window: int | None, first: int = 0) -> list[tuple[range, range]]:
    """Split an example's tokens from `first` on into blocks. Return each block's queries and their keys."""
    bounds = itertools.pairwise([*range(first, length, _QUERY_BLOCK), length])
    return [(range(start, stop), range(max(start - window + 1, 0) if window else 0, stop)) for start, stop in bounds]


def causal_blocks(
    make_mask: Callable[..., Any],
    is_sdpa: bool,
    lengths: list[int],
    path_lengths: list[int],
    window: int | None,
    settings: dict[str, Any],
) -> list[Blocks]:
    """Return each example's blocks. `make_mask` is transformers' mask function, and `settings` are its arguments."""

    def block(queries: range, keys: range, ancestors: int) -> Block:
        sizes = {"q_length": len(queries), "kv_length": len(keys), "q_offset": queries.start, "kv_offset": keys.start}
        alone = {"batch_size": 1, "attention_mask": None, "allow_is_causal_skip": False}
        mask = functools.partial(make_mask, **settings | sizes | alone)
        own = slice(queries.start - ancestors, queries.stop - ancestors)
        # The masks of all branches together would grow with the square of their number, so those are not kept.
        return Block(own, slice(keys.start, keys.stop), mask if ancestors else _made(mask()))

    @functools.cache
    def of_example(length: int, path_length: int) -> Blocks:
        ancestors = path_length - length
        if is_sdpa and not ancestors and length <= (window or length):
            return Blocks(length, 0, [Block(slice(None), slice(None), _made(None))])
        return Blocks(
            length, ancestors, [block(*each, ancestors) for each in query_blocks(path_length, window, ancestors)]
        )

    return list(map(of_example, lengths, path_lengths))


def mask_of_example(make_mask: Callable[..., Any], settings: dict[str, Any], length: int) -> Tensor:
    """Return the whole mask of one example."""
    sizes = {"batch_size": 1, "q_length": length, "kv_length": length, "q_offset": 0, "kv_offset": 0}
    return make_mask(**settings | sizes | {"attention_mask": None, "allow_is_causal_skip": False})


def blocks_of_any_mask(make_mask: Callable[..., Any], lengths: list[int], settings: dict[str, Any]) -> list[Blocks]:
    """Return each example's blocks for a mask that depends on the tokens. A block has only the keys that it sees."""
    found = []
    for first, length in zip(itertools.accumulate(lengths, initial=0), lengths, strict=False):
        row, start = divmod(first, settings["q_length"])
        blocks = []
        for queries, _ in query_blocks(length, None):
            sizes = {
                "q_length": len(queries),
                "kv_length": length,
                "q_offset": start + queries.start,
                "kv_offset": start,
            }
            mask = make_mask(**settings | sizes | {"attention_mask": None})[row : row + 1]
            seen = (mask if mask.dtype == torch.bool else mask == 0).any(2).flatten().nonzero()[:, 0].tolist()
            keys = slice(seen[0], seen[-1] + 1)
            blocks.append(Block(slice(queries.start, queries.stop), keys, _made(mask[..., keys].clone())))
        found.append(Blocks(length, 0, blocks))
    return found


def _made(mask: Tensor | None) -> Callable[[], Tensor | None]:
    return lambda: mask


def attend(
    own: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, examples: list[Blocks], paths: Paths | None
) -> Tensor:
    """Run the model's `own` attention on each block. The tensors are [tokens, heads, size], as is the result."""
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))

    def of_branch(block: Block, q: Tensor, key: Tensor, value: Tensor, tokens: Tensor) -> Tensor:
        return own(q, key.index_select(2, tokens), value.index_select(2, tokens), block.mask())[0][0]

    # Split, and not sliced: the backward of each slice would fill a tensor as large as the sequence.
    parts = zip(*(t.split([each.length for each in examples], dim=2) for t in (query, key, value)), strict=True)
    starts = itertools.accumulate((each.ancestors + each.length for each in examples), initial=0)
    results = []
    for (q, k, v), example, start in zip(parts, examples, starts, strict=False):
        for block in example.blocks:
            queries, keys = q[:, :, block.queries], block.keys
            if example.ancestors and paths:
                tokens = paths.tokens[start:][keys]
                results.append(checkpoint(of_branch, block, queries, key, value, tokens, use_reentrant=False))
            else:
                results.append(own(queries, k[:, :, keys], v[:, :, keys], block.mask())[0][0])
    return torch.cat(results)
