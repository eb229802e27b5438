"""Running a family's sparse or compressed attention on a packed sequence.

The block's own code runs, but nothing in it builds a T x T mask. Its indexer and its compressor record their results in
a `Selection`, which travels among the block's keywords to our attention function. The masks that the block handles in
between are empty.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe_parallel.distributed.collectives import all_gather
from moe_parallel.errors import UsageError, setting
from moe_parallel.models.attention.packed import PackedMask, own_attention
from moe_parallel.models.attention.selected import KEYWORD, Selection
from moe_parallel.models.layer_call import LayerCall, layer_call_of
from moe_parallel.models.layers import find_layers
from moe_parallel.models.patching import argument_names, as_keywords, with_globals, wrap_forward
from moe_parallel.models.sparse.indexer import as_selected, select_keys
from moe_parallel.models.sparse.keys import keys_of
from moe_parallel.models.sparse.sizes import compression_rate, find_selectors, is_compressor, sparse_blocks


def wrap_sparse(model: nn.Module) -> None:
    """Make every layer accept the examples' boundaries, and make its sparse attention keep the examples apart."""
    calls = {layer: layer_call_of(layer) for layer in find_layers(model)}
    for block, layer in sparse_blocks(model).items():
        selectors = find_selectors(block)
        wrap_forward(block, _run_block, block, calls[layer], bool(selectors))
        for selector in selectors:
            run = _run_compressor if is_compressor(selector) else _run_indexer
            wrap_forward(selector, run, selector, calls[layer])


def _run_block(
    forward: Callable[..., Any], block: Any, call: LayerCall, has_selectors: bool, *args: Any, **kwargs: Any
) -> Any:
    if call.boundaries is None:
        if call.context is not None:
            raise UsageError(
                f"With {setting('context_degree')}, sparse attention needs a packed batch, or one that is padded only "
                "before and after its examples. Pass a 2D attention_mask with no gaps."
            )
        with own_attention(block.config):
            return forward(*args, **kwargs)
    kwargs, selection = as_keywords(block, args, kwargs), Selection(call.boundaries)
    if has_selectors and isinstance(masks := kwargs["attention_mask"], dict):
        # The block appends its mask of pooled keys to that of its sliding window.
        hidden, masks = kwargs["hidden_states"], dict(masks)
        for name, mask in masks.items():
            if isinstance(mask, PackedMask):
                selection.window, masks[name] = mask.window, hidden.new_empty(len(hidden), 1, hidden.shape[1], 0)
        kwargs["attention_mask"] = masks
    if not has_selectors:  # it may be handed an earlier layer's choice
        chosen = [value for name, value in kwargs.items() if "topk" in name and isinstance(value, Tensor)]
        selection.indices = as_selected(chosen[0]) if chosen else None
    block_class: Any = type(block)
    return _without_mask(block_class)(block, **kwargs, **{KEYWORD: selection})


@functools.cache
def _without_mask(block_class: Any) -> Callable[..., Any]:
    """Return a copy of a block's forward that builds no mask from its indexer's choice."""
    return with_globals(inspect.unwrap(block_class.forward), {"build_attention_mask_from_topk": lambda *_, **__: None})


def _run_indexer(forward: Callable[..., Any], indexer: nn.Module, call: LayerCall, *args: Any, **kwargs: Any) -> Any:
    if (selection := kwargs.get(KEYWORD)) is None:
        return forward(*args, **kwargs)
    return select_keys(forward, indexer, as_keywords(indexer, args, kwargs), selection, call.context)


def _run_compressor(
    forward: Callable[..., Any], compressor: nn.Module, call: LayerCall, *args: Any, **kwargs: Any
) -> Any:
    """Record the pooled keys of all examples, on every rank. Return no keys and an empty mask to the block."""
    if (selection := kwargs.get(KEYWORD)) is None:
        return forward(*args, **kwargs)
    own = as_keywords(compressor, args, kwargs)["hidden_states"]
    hidden = (own if call.context is None else all_gather(own, 1, call.context)).flatten(0, 1)
    selection.rate = rate = compression_rate(compressor)
    unused = dict.fromkeys(set(argument_names(compressor)) - {"attention_mask", "cache", "kwargs"})

    def pool(hidden: Tensor, rows: slice | Tensor, ancestors: int) -> Tensor:
        keys = keys_of(forward, unused | {"hidden_states": (tokens := hidden[None, rows])})
        return keys[0, ancestors // rate : tokens.shape[1] // rate].clone()

    paths = selection.boundaries.each_path()
    # Split, and not sliced: the backward of each slice would fill a tensor as large as the sequence.
    parts = hidden.split([path.length - path.ancestors for path in paths])
    pooled = [
        checkpoint(pool, hidden, path.tokens, path.ancestors, use_reentrant=False)
        if path.ancestors
        else pool(part, slice(None), 0)
        for path, part in zip(paths, parts, strict=True)
    ]
    selection.pooled = torch.cat(pooled)[:, None]
    for indexer in find_selectors(compressor):
        indexer(*args, **kwargs)
    no_keys = selection.pooled.new_empty(len(own), 1, 0, selection.pooled.shape[2])
    return no_keys, own.new_empty(*own.shape[:2], 0, dtype=torch.bool)
