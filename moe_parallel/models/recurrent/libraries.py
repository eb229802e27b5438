"""The fast kernels: flash-linear-attention's scans and causal-conv1d's convolution. They are imported as they are used.

Shapes: B batch, T tokens, C channels, W taps.
"""

import importlib

from torch import Tensor

CONVOLUTION = "convolution"
_SCANS = {
    "gated_delta": ("fla.ops.gated_delta_rule", "chunk_gated_delta_rule"),
    "kda": ("fla.ops.kda", "chunk_kda"),
    "mamba2": ("fla.ops.simple_gla", "chunk_simple_gla"),
}


def scan(rule: str, cu_seqlens: Tensor | None, host_cu_seqlens: Tensor | None, *tensors: Tensor) -> Tensor:
    """Run flash-linear-attention's kernel for `rule` on the tensors of `scan.scan`, each with B before T."""
    module, name = _SCANS[rule]
    kernel = getattr(importlib.import_module(module), name)
    # A packed batch has to be one sequence.
    q, k, v, g, beta = tensors if cu_seqlens is None else (tensor.flatten(0, 1)[None] for tensor in tensors)
    examples = {"cu_seqlens": cu_seqlens, "cu_seqlens_cpu": host_cu_seqlens}
    if rule == "mamba2":
        q, k = (tensor.repeat_interleave(v.shape[2] // tensor.shape[2], dim=2) for tensor in (q, k))
        out = kernel(q, k, (v * beta[..., None]).to(v.dtype), g=g, scale=1.0, **examples)[0]
    else:
        out = kernel(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True, **examples)[0]
    return out.reshape(tensors[2].shape)


def can_convolve(channels: int, taps: int, activation: str | None) -> bool:
    return channels % 8 == 0 and 2 <= taps <= 4 and activation in (None, "silu", "swish")


def convolve(seq_idx: Tensor | None, activation: str | None, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    """Run causal-conv1d's kernel on `x` [B, T, C] and `weight` [C, W]."""
    kernel = importlib.import_module("causal_conv1d").causal_conv1d_fn
    # It takes `seq_idx` only with the channels last in memory, and with strides that are multiples of 8.
    is_aligned = x.stride(2) == 1 and x.stride(0) % 8 == x.stride(1) % 8 == x.storage_offset() % 8 == 0
    channels_first = (x if is_aligned else x.contiguous()).mT
    seq_idx = None if seq_idx is None else seq_idx.contiguous()
    return kernel(channels_first, weight, *bias, seq_idx=seq_idx, activation=activation).mT
