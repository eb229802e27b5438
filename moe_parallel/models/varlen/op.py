"""Causal attention within each example of a packed sequence, on CUDA's flash kernel, with a window and with sinks.

Shapes: T tokens, H query heads, G key-value heads, D head size, N examples.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from moe_parallel import _compat
from moe_parallel.models.sinks import add_sinks, sink_gradient

_TAKES_GROUPED_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters
MOST_HEAD_SIZE = 256


def has_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return device.type == "cuda" and takes(dtype, head_size) and torch.cuda.get_device_properties(device).major >= 8


def takes(dtype: torch.dtype, head_size: int) -> bool:
    return dtype.itemsize == 2 and head_size <= MOST_HEAD_SIZE


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    window: int | None,
    scale: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`query` is [T, H, D], `key` and `value` are [T, G, D], and `cu_seqlens` [N + 1] are where the examples start."""
    width = value.shape[2]
    scale = query.shape[2] ** -0.5 if scale is None else scale
    # The kernel takes one head size, which latent attention does not have, and a multiple of 8.
    size = max(query.shape[2], width)
    size += -size % 8
    query, key, value = (F.pad(t, (0, size - t.shape[2])) if t.shape[2] < size else t for t in (query, key, value))
    if not _TAKES_GROUPED_HEADS and (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    window_left = -1 if window is None else window - 1
    if sinks is None:
        return _flash(query, key, value, cu_seqlens, max_seqlen, window_left, scale)[..., :width]
    return _sink_attention(query, key, value, sinks, cu_seqlens, max_seqlen, window_left, scale)[0][..., :width]


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    window_left: int,
    scale: float,
    **options: Any,
) -> Any:
    if _TAKES_GROUPED_HEADS:
        options["enable_gqa"] = True
    return varlen_attn(
        query,
        key,
        value,
        cu_seqlens,
        cu_seqlens,
        max_seqlen,
        max_seqlen,
        scale=scale,
        window_size=(window_left, 0),
        **options,
    )


@torch.library.custom_op("moe_parallel::sink_attention", mutates_args=())
def _sink_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    window_left: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Return the output and its logsumexp [H, T]."""
    out, logsumexp = _flash(
        query, key, value, cu_seqlens, max_seqlen, window_left, scale, return_aux=AuxRequest(lse=True)
    )
    add_sinks(out, logsumexp.T, sinks)
    return out.contiguous(), logsumexp.contiguous()


@_sink_attention.register_fake
def _empty_results(query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.settings = inputs[5:]


def _gradients(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    query, key, value, sinks, cu_seqlens, out, logsumexp = ctx.saved_tensors
    grads = _compat.flash_attention_backward([grad, query, key, value, out, logsumexp], cu_seqlens, *ctx.settings)
    of_sinks = sink_gradient(grad, out, logsumexp.T, sinks) if ctx.needs_input_grad[3] else None
    return *grads, of_sinks, None, None, None, None


_sink_attention.register_autograd(_gradients, setup_context=_keep)
