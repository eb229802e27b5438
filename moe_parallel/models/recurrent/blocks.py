"""Finding a model's recurrent blocks, and keeping a packed batch's examples apart in them.

A block runs on our operations if its code allows that. Otherwise it runs one example at a time, while the rest of its
layer stays packed.
"""

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from moe_parallel.models.layer_call import LayerCall, layer_call_of
from moe_parallel.models.layers import find_layers
from moe_parallel.models.moe.find import find_experts
from moe_parallel.models.moe.structure import attends, find_attention, is_attention, is_selector
from moe_parallel.models.patching import wrap_forward
from moe_parallel.models.recurrent.by_example import PACKING_KEYWORDS, run_by_example
from moe_parallel.models.recurrent.ops import SequenceOps
from moe_parallel.models.recurrent.substitutes import forward_on_our_ops

CACHES = ("cache", "cache_params", "past_key_values")


def find_recurrent(layer: nn.Module) -> list[nn.Module]:
    """Return the layer's outermost blocks that mix tokens in a way that our packed attention cannot keep apart."""

    def search(module: nn.Module) -> list[nn.Module]:
        if is_selector(module):
            return []
        if is_attention(module) and (adds_position_bias(module) or not attends(module)) and not find_experts(module):
            return [module]
        return [block for child in module.children() for block in search(child)]

    return [block for child in layer.children() for block in search(child)]


def adds_position_bias(block: nn.Module) -> bool:
    """Whether an attention computes a bias for each query and key, which is as large as its scores."""
    return attends(block) and "position_bias" in inspect.unwrap(type(block).forward).__code__.co_varnames


def blocks_on_our_ops(layer: nn.Module) -> list[nn.Module]:
    """Return the layer's recurrent blocks that can run on our operations. Each takes the layer's hidden states."""
    outermost = find_attention(layer)
    return [block for block in find_recurrent(layer) if block in outermost and forward_on_our_ops(block)]


def wrap_recurrent(model: nn.Module, uses_our_ops: bool, fast: tuple[str, ...] = ()) -> None:
    """Make every layer accept the examples' boundaries, and make its recurrent blocks keep the examples apart."""
    for layer in find_layers(model):
        call, on_our_ops = layer_call_of(layer), blocks_on_our_ops(layer) if uses_our_ops else []
        for block in find_recurrent(layer):
            if block in on_our_ops:
                wrap_forward(block, _on_our_ops, block, call, fast, forward_on_our_ops(block))
            else:
                wrap_forward(block, run_by_example, call)


def _on_our_ops(
    forward: Callable[..., Any],
    block: nn.Module,
    call: LayerCall,
    fast: tuple[str, ...],
    ours: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    # A cache is for generation. And where we do not pack a model, transformers may, by its own keywords.
    theirs = CACHES if call.boundaries else (*CACHES, *PACKING_KEYWORDS)
    if any(kwargs.get(name) is not None for name in theirs):
        return forward(*args, **kwargs)
    ops = SequenceOps(call.boundaries, fast)
    if call.context is not None:
        ops, kwargs = call.sharding.shard_recurrent(ops, kwargs)
    return ours(block, *args, sequence_ops=ops, **kwargs)
