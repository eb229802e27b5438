"""cuDNN's attention, with the outputs and the plans that this release of torch has.

torch builds a plan for each distinct shape, which includes the strides, the number of sequences and `max_seqlen`.
Before 2.16, its packed kernel has a logsumexp of [T, H, 1] and keeps no plan. On an H100, torch 2.11's packed backward
gave wrong gradients, which are NaN here.
"""

import torch

from tests.simulated_gpu import attention
from tests.simulated_gpu.native import require, stand_in

aten = torch.ops.aten
HAS_PACKED_KERNEL = torch.__version__ >= "2.16"
VERSION = 92801 if HAS_PACKED_KERNEL else 91900
MOST_HEAD_SIZE = 128
plans = []  # the shape of each plan that has been built


def install():
    stand_in(aten._cudnn_attention_forward.default, _forward)
    stand_in(aten._cudnn_attention_backward.default, _backward)
    stand_in(aten._scaled_dot_product_cudnn_attention.default, _sdpa_forward)
    stand_in(aten._scaled_dot_product_cudnn_attention_backward.default, _backward)
    torch.backends.cudnn.m.is_available = lambda: True
    torch.backends.cudnn.m.version = lambda: VERSION


def is_preferred(query, key, value):
    """Whether `scaled_dot_product_attention` takes cuDNN before its other kernels."""
    is_on = torch.backends.cuda.cudnn_sdp_enabled() and torch.cuda.get_device_capability()[0] in (9, 10)
    return is_on and _takes(query, value) and key.shape[2] > 1


def _takes(query, value):
    return query.dtype.itemsize == 2 and all(
        t.shape[-1] % 8 == 0 and t.shape[-1] <= MOST_HEAD_SIZE for t in (query, value)
    )


def _plan(direction, query, key, value, cu_seqlens, max_seqlen, dropout):
    require(_takes(query, value) and not dropout, "cuDNN has no plan for this dtype, head size or dropout")
    layouts = [(tuple(tensor.shape), tensor.stride()) for tensor in (query, key, value)]
    shape = direction, *layouts, None if cu_seqlens is None else len(cu_seqlens), max_seqlen
    if shape not in plans or not (cu_seqlens is None or HAS_PACKED_KERNEL):
        plans.append(shape)


def _forward(query, key, value, bias, cu_q, cu_k, max_q, max_k, lse, dropout=0.0, causal=False, debug=False, **options):
    _plan("forward", query, key, value, cu_q, max_q, dropout)
    if cu_q is None:
        out, logsumexp = attention.batched_forward(query, key, value, options.get("scale"), causal, bias)
        logsumexp = logsumexp[..., None]
    else:
        packed = query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug
        out, logsumexp, *_ = attention.varlen_forward(*packed, scale=options.get("scale"))
        logsumexp = logsumexp if HAS_PACKED_KERNEL else logsumexp.T.contiguous()[..., None]
    seed, offset = (torch.zeros((), dtype=torch.int64) for _ in range(2))
    return out, logsumexp, None, None, max_q, max_k, seed, offset, None


def _sdpa_forward(query, key, value, bias, lse, dropout=0.0, causal=False, debug=False, *, scale=None):
    sizes = None, None, query.shape[2], key.shape[2]
    return _forward(query, key, value, bias, *sizes, lse, dropout, causal, debug, scale=scale)


def _backward(
    grad, query, key, value, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, dropout, causal, *, scale=None
):
    _plan("backward", query, key, value, cu_q, max_q, dropout)
    require(lse.is_contiguous(), "cuDNN reads the logsumexp as its forward wrote it")
    if cu_q is None:
        require(lse.shape == (*query.shape[:3], 1), "The logsumexp must be [batch, heads, tokens, 1]")
        return attention.batched_backward(grad, query, key, value, out, lse[..., 0], scale, causal, bias)
    if not HAS_PACKED_KERNEL:
        return tuple(torch.full_like(tensor, torch.nan) for tensor in (query, key, value))
    return attention.varlen_backward(
        grad, query, key, value, out, lse, cu_q, cu_k, max_q, max_k, 0.0, causal, scale=scale
    )
