"""Causal attention within each example of a packed sequence, as one operation whatever the examples' lengths.

Shapes: T tokens, H query heads, G key-value heads, D head size, N examples.
"""

import inspect
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from moe_parallel import _compat

_TAKES_GROUPED_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters
_MOST_FLASH_HEAD_SIZE = 256


def has_kernel(device: torch.device, dtype: torch.dtype, head_size: int, window: int | None) -> bool:
    if device.type == "cpu":
        return window is None
    flash = device.type == "cuda" and dtype.itemsize == 2 and head_size <= _MOST_FLASH_HEAD_SIZE
    return flash and torch.cuda.get_device_properties(device).major >= 8


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    window: int | None,
    scale: float | None,
) -> Tensor:
    """`query` is [T, H, D], `key` and `value` are [T, G, D], and `cu_seqlens` [N + 1] are where the examples start."""
    width = value.shape[2]
    scale = query.shape[2] ** -0.5 if scale is None else scale
    # The kernels take one head size, which latent attention does not have, and on a GPU a multiple of 8.
    size = max(query.shape[2], width)
    size += 0 if query.is_cpu else -size % 8
    query, key, value = (F.pad(t, (0, size - t.shape[2])) if t.shape[2] < size else t for t in (query, key, value))
    if query.is_cpu:
        return _forward(query, key, value, cu_seqlens, scale)[0][..., :width]
    options: dict[str, Any] = {"scale": scale, "window_size": (-1 if window is None else window - 1, 0)}
    if _TAKES_GROUPED_HEADS:
        options["enable_gqa"] = True
    elif (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    out: Any = varlen_attn(query, key, value, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, **options)
    return out[..., :width]


def _examples(cu_seqlens: Tensor, *tensors: Tensor) -> list[list[Tensor]]:
    """Each example's part of each tensor, as a view in torch's order: a batch of 1, heads, tokens."""
    return [[t[a:b].transpose(0, 1)[None] for t in tensors] for a, b in itertools.pairwise(cu_seqlens.tolist())]


@torch.library.custom_op("moe_parallel::varlen_attention", mutates_args=())
def _forward(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    out, logsumexp = _empty_results(query, key, value, cu_seqlens, scale)
    inputs = (t if t.stride(2) == 1 else t.contiguous() for t in (query, key, value))
    for *parts, out_part, logsumexp_part in _examples(cu_seqlens, *inputs, out, logsumexp):
        result, total = _compat.cpu_causal_attention(*parts, scale=scale)
        out_part.copy_(result)
        logsumexp_part.copy_(total)
    return out, logsumexp


@_forward.register_fake
def _empty_results(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=wide)


@torch.library.custom_op("moe_parallel::varlen_backward", mutates_args=())
def _backward(tensors: list[Tensor], cu_seqlens: Tensor, scale: float) -> list[Tensor]:
    """`tensors` are the output's gradient, the query, key and value, the output and its logsumexp."""
    grads = _empty_gradients(tensors, cu_seqlens, scale)
    for parts in _examples(cu_seqlens, *grads, *(t if t.stride(-1) == 1 else t.contiguous() for t in tensors)):
        for grad, result in zip(parts[:3], _compat.cpu_causal_attention_backward(*parts[3:], scale=scale), strict=True):
            grad.copy_(result)
    return grads


@_backward.register_fake
def _empty_gradients(tensors: list[Tensor], cu_seqlens: Tensor, scale: float) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors[1:4]]


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.scale = inputs[4]


def _gradients(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    *saved, cu_seqlens = ctx.saved_tensors
    return *_backward([grad, *saved], cu_seqlens, ctx.scale), None, None


_forward.register_autograd(_gradients, setup_context=_keep)
