"""Running a block on its family's own code, one example at a time. That is exact for any causal block.

A branch of a prefix tree runs after its ancestors. Under context parallelism, a rank gathers the block's inputs, and
runs the examples that reach into its own part of the sequence, from their starts. Both are run again in the backward.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moe_parallel.distributed.collectives import all_gather, local_chunk
from moe_parallel.models.layer_call import LayerCall
from moe_parallel.models.paths import ByLength

# By these, transformers' collators tell the libraries' kernels of their packing.
PACKING_KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def run_by_example(forward: Callable[..., Any], call: LayerCall, *args: Any, **kwargs: Any) -> Any:
    """Run a block's `forward` so that the examples of the layer's `call` stay apart."""
    batch, group = call.boundaries, call.context
    if batch is None and group is None:
        return forward(*args, **kwargs)
    kwargs = {name: value for name, value in kwargs.items() if name not in PACKING_KEYWORDS}
    values, own_shape = (*args, *kwargs.values()), (args[0] if args else kwargs["hidden_states"]).shape[:2]
    shape, own = own_shape, slice(0, own_shape[1])
    if group is not None:
        values = _per_token(values, own_shape, lambda tensor: all_gather(tensor, 1, group).contiguous())
        shape = own_shape[0], own_shape[1] * group.size()
        own = local_chunk(shape[1], group)

    def run(length: int, values: Sequence[Any]) -> Any:
        values = [value.of_length(length) if isinstance(value, ByLength) else value for value in values]
        return forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    def run_path(rows: slice | Tensor, length: int, kept: int, *values: Any) -> Any:
        """Run the block on `length` tokens, and keep the results of the last of them."""
        out = run(length, _per_token(values, shape, lambda tensor: tensor.flatten(0, 1)[None, rows]))
        return _per_token(out, (1, length), lambda tensor: tensor[:, -kept:].clone())

    if batch is None or (batch.paths is None and len(batch.host_cu_seqlens) == shape[0] + 1 and group is None):
        out = run(shape[1], values)  # one example in each sequence
        return out if group is None else _per_token(out, shape, lambda tensor: tensor[:, own].clone())
    if batch.paths is None and group is None:
        lengths = batch.host_cu_seqlens.diff().tolist()
        return _joined(list(map(run, lengths, _split(values, shape, lengths))), lengths, shape)
    results, lengths = [], []
    for path in batch.each_path():
        column = path.start % shape[1] - path.ancestors  # where the path would start if its ancestors came before it
        first, last = max(own.start - column, path.ancestors), min(own.stop - column, path.length)
        if first < last:
            lengths.append(last - first)
            results.append(checkpoint(run_path, path.rows(0, last), last, last - first, *values, use_reentrant=False))
    return _joined(results, lengths, own_shape)


def _split(value: Any, shape: tuple[int, ...], lengths: list[int]) -> Any:
    """Split an argument into an iterable that has each example's part."""
    if _has_tokens(value, shape):
        return value.expand(*shape, *value.shape[2:]).flatten(0, 1)[None].split(lengths, dim=1)
    if isinstance(value, tuple) and value:
        return zip(*(_split(part, shape, lengths) for part in value), strict=True)
    return itertools.repeat(value, len(lengths))


def _joined(parts: Sequence[Any], lengths: list[int], shape: tuple[int, ...]) -> Any:
    """Concatenate the examples' per-token outputs. Drop others, such as a last state, which only a cache uses."""
    if isinstance(parts[0], tuple):
        return tuple(_joined(each, lengths, shape) for each in zip(*parts, strict=True))
    shapes = [getattr(part, "shape", ()) for part in parts]
    if shapes == [(1, length, *shapes[0][2:]) for length in lengths]:
        return torch.cat(list(parts), dim=1).squeeze(0).unflatten(0, shape)
    return None


def _per_token(value: Any, shape: tuple[int, ...], function: Callable[[Tensor], Tensor]) -> Any:
    """Apply `function` to each tensor in `value` that has an entry for each token of a batch of this shape."""
    if isinstance(value, tuple):
        return tuple(_per_token(part, shape, function) for part in value)
    return function(value.expand(*shape, *value.shape[2:])) if _has_tokens(value, shape) else value


def _has_tokens(value: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] in (shape, (1, shape[1]))
