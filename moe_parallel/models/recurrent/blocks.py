"""Finding a model's recurrent blocks, and keeping a packed batch's examples apart in them.

A block runs on our operations where its code allows, and else example by example, with the rest of its layer packed.

The examples' boundaries come to a layer as a keyword argument, so that a recompute has them too. Not every layer passes
its keywords on, so it leaves them where its blocks look.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe_parallel.errors import UsageError
from moe_parallel.models.layers import find_layers
from moe_parallel.models.moe.find import find_experts
from moe_parallel.models.moe.structure import find_attention, is_attention, is_selector
from moe_parallel.models.packed_batch import KEYWORD, Boundaries
from moe_parallel.models.patching import extend_class, wrap_forward
from moe_parallel.models.recurrent.ops import SequenceOps
from moe_parallel.models.recurrent.substitutes import forward_on_our_ops

CACHES = ("cache", "cache_params", "past_key_values")
# By these, transformers' collators tell the libraries' kernels of their packing.
PACKING_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


@dataclass(eq=False)
class _LayerCall:
    boundaries: Boundaries | None = None
    fast: tuple[str, ...] = ()  # as in `SequenceOps`


def find_recurrent(layer: nn.Module) -> list[nn.Module]:
    """Return the layer's outermost blocks that mix tokens without using transformers' attention interface."""

    def search(module: nn.Module) -> list[nn.Module]:
        if is_selector(module):
            return []
        classes: set[Any] = {type(inner) for inner in module.modules()}
        if is_attention(module) and not any(map(_attends, classes)) and not find_experts(module):
            return [module]
        return [block for child in module.children() for block in search(child)]

    return [block for child in layer.children() for block in search(child)]


def blocks_on_our_ops(layer: nn.Module) -> list[nn.Module]:
    """Return the layer's recurrent blocks that can run on our operations. Each takes the layer's hidden states."""
    outermost = find_attention(layer)
    return [block for block in find_recurrent(layer) if block in outermost and forward_on_our_ops(block)]


@functools.cache
def _attends(module_class: type) -> bool:
    methods = (inspect.unwrap(method) for _, method in inspect.getmembers(module_class, inspect.isfunction))
    return any(
        "ALL_ATTENTION_FUNCTIONS" in method.__code__.co_names for method in methods if inspect.isfunction(method)
    )


def wrap_recurrent(model: nn.Module, uses_our_ops: bool, fast: tuple[str, ...] = ()) -> None:
    """Make every layer accept the examples' boundaries, and make its recurrent blocks keep the examples apart."""
    if patched := [type(layer).__name__ for layer in find_layers(model) if "forward" in vars(layer)]:
        raise UsageError(
            f"The forward of a {patched[0]} has been replaced, as by a device_map or torch.compile, so its recurrent "
            "block cannot be told where examples start. Load the model with no device_map, and compile it afterwards."
        )
    for layer in find_layers(model):
        call = layer.__dict__["layer_call"] = _LayerCall(fast=fast)
        on_our_ops = blocks_on_our_ops(layer) if uses_our_ops else []
        for block in find_recurrent(layer):
            if block in on_our_ops:
                wrap_forward(block, _on_our_ops, block, call, forward_on_our_ops(block))
            else:
                wrap_forward(block, _example_by_example, call)
        layer_class: Any = type(layer)
        extend_class(layer, _taking_boundaries(layer_class))


@functools.cache
def _taking_boundaries(layer_class: type[nn.Module]) -> type:
    """Return a mixin whose forward takes the examples' boundaries and stores them for the layer's blocks.

    transformers checkpoints the class's forward, so `wrap_forward` would miss the recompute.
    """
    own = layer_class.forward

    @functools.wraps(own)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.layer_call.boundaries = kwargs.pop(KEYWORD, None)
        out = own(self, *args, **kwargs)
        self.layer_call.boundaries = None
        return out

    return type("TakingBoundaries", (layer_class,), {"forward": forward})


def _on_our_ops(
    forward: Callable[..., Any], block: nn.Module, call: _LayerCall, ours: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    # A cache is for generation. And where we do not pack a model, transformers may, by its own keywords.
    theirs = CACHES if call.boundaries else (*CACHES, *PACKING_KEYWORDS)
    if any(kwargs.get(name) is not None for name in theirs):
        return forward(*args, **kwargs)
    ops, sharding = (
        SequenceOps(call.boundaries, call.fast),
        getattr(block, "sequence_sharding", None),
    )  # from `apply_cp`
    if sharding is not None and sharding.is_sharded:
        ops, kwargs = sharding.shard_recurrent(ops, kwargs)
    return ours(block, *args, sequence_ops=ops, **kwargs)


def _example_by_example(forward: Callable[..., Any], call: _LayerCall, *args: Any, **kwargs: Any) -> Any:
    if call.boundaries is None:
        return forward(*args, **kwargs)
    kwargs = {name: value for name, value in kwargs.items() if name not in PACKING_KEYWORDS}
    if (
        call.boundaries.paths is None and len(call.boundaries.host_cu_seqlens) == len(call.boundaries.seq_idx) + 1
    ):  # one example in each sequence
        return forward(*args, **kwargs)
    shape, lengths = call.boundaries.seq_idx.shape, call.boundaries.host_cu_seqlens.diff().tolist()

    def run(values: Sequence[Any]) -> Any:
        return forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    def cut(value: Any) -> Any:
        """Split an argument into an iterable that has each example's part."""
        if isinstance(value, Tensor) and value.shape[:2] == shape:
            return value.flatten(0, 1)[None].split(lengths, dim=1)
        if isinstance(value, tuple) and value:
            return zip(*map(cut, value), strict=True)
        return itertools.repeat(value, len(lengths))

    def run_path(values: Any, tokens: Tensor, length: int) -> Any:
        """Run the block on a branch's whole path, and keep the results of the branch's own `length` tokens."""
        out = run(_per_token(values, shape, lambda tensor: tensor.index_select(1, tokens)))
        return _per_token(out, (1, len(tokens)), lambda tensor: tensor[:, -length:].clone())

    def join(parts: Any) -> Any:
        """Concatenate the examples' per-token outputs. Drop others, such as a last state, which only a cache uses."""
        if isinstance(parts[0], tuple):
            return tuple(map(join, zip(*parts, strict=True)))
        if isinstance(parts[0], Tensor) and [part.shape[:2] for part in parts] == [(1, length) for length in lengths]:
            return torch.cat(parts, dim=1).squeeze(0).unflatten(0, shape)
        return None

    values = (*args, *kwargs.values())
    if (paths := call.boundaries.paths) is None:
        return join(list(map(run, cut(values))))
    of_branches = zip(paths.tokens.split(paths.host_bounds.diff().tolist()), lengths, strict=True)
    return join([checkpoint(run_path, values, *branch, use_reentrant=False) for branch in of_branches])


def _per_token(value: Any, shape: tuple[int, ...], function: Callable[[Tensor], Tensor]) -> Any:
    """Apply `function` to each tensor in `value` whose shape starts with this batch size and number of tokens."""
    if isinstance(value, tuple):
        return tuple(_per_token(part, shape, function) for part in value)
    return function(value) if isinstance(value, Tensor) and value.shape[:2] == shape else value
