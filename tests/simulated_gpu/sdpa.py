"""How `scaled_dot_product_attention` chooses its kernel on CUDA."""

import warnings

import torch
import torch.nn.functional as F

from tests.simulated_gpu import cudnn
from tests.simulated_gpu.attention import HALF, MOST_FLASH_HEAD_SIZE

aten = torch.ops.aten
_LIBRARY = torch.library.Library("aten", "IMPL")


def install():
    with warnings.catch_warnings(action="ignore"):
        for key in ("AutogradCUDA", "CUDA"):
            _LIBRARY.impl("scaled_dot_product_attention", _choose_kernel, key)


def _choose_kernel(query, key, value, mask=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
    """cuDNN on sm90 and sm100, then flash, then the memory-efficient kernel, and then plain maths."""
    size, fused = query.shape[-1], query.ndim == 4 and not dropout and not (mask is not None and mask.requires_grad)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    if fused and cudnn.is_preferred(query, key, value):
        return aten._scaled_dot_product_cudnn_attention(query, key, value, mask, True, 0.0, causal, scale=scale)[0]
    flash = fused and mask is None and query.dtype in HALF and size == value.shape[-1]
    if flash and size <= MOST_FLASH_HEAD_SIZE and (not causal or query.shape[2] == key.shape[2]):
        padded = (F.pad(tensor, (0, -size % 8)) if size % 8 else tensor for tensor in (query, key, value))
        out = aten._scaled_dot_product_flash_attention(*padded, 0.0, causal, scale=scale or size**-0.5)[0]
        return out[..., :size] if size % 8 else out
    if fused and query.shape[1] == key.shape[1] and size * query.itemsize % 16 == 0 and query.dtype != torch.float64:
        return aten._scaled_dot_product_efficient_attention(query, key, value, mask, True, 0.0, causal, scale=scale)[0]
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return aten._scaled_dot_product_attention_math(query, key, value, mask, dropout, causal, **options)[0]
