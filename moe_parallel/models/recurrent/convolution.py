"""A causal depthwise convolution in plain torch, within each example of a packed sequence.

Shapes: B batch, T tokens, C channels, W taps.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None, num_examples: int) -> Tensor:
    """Apply a causal depthwise convolution within each example.

    `x` is [B, T, C] and `weight` is [C, W]. `seq_idx` [B, T] numbers the examples in order.
    """
    gap, unpadded = weight.shape[1] - 1, _OnCpu.apply if x.is_cpu else _unpadded
    if seq_idx is None:
        return unpadded(F.pad(x, (0, 0, gap, 0)), weight, bias)
    # With that many zeros before each example, one convolution does for all.
    places = torch.arange(seq_idx.numel(), device=x.device) + gap * seq_idx.flatten()
    spread = x.new_zeros(seq_idx.numel() + gap * num_examples, x.shape[2])
    spread[places + gap] = x.flatten(0, 1)
    return unpadded(spread[None], weight, bias).squeeze(0).index_select(0, places).view(x.shape)


def _unpadded(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve `x` with no padding, as an image of one row, for which torch has channels-last kernels."""
    image = x[:, None].permute(0, 3, 1, 2)
    return F.conv2d(image, weight[:, None, None], bias, groups=x.shape[2]).permute(0, 2, 3, 1).squeeze(1)


class _OnCpu(torch.autograd.Function):
    """The convolution with our own backward.

    On a CPU, torch's own backward of a 16-bit convolution is many times slower than its forward.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _unpadded(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        (x, weight), grad, of_weight, of_bias = ctx.saved_tensors, grads[0], None, None
        taps, wide = weight.shape[1], torch.promote_types(grad.dtype, torch.float32)
        of_x = _unpadded(F.pad(grad, (0, 0, taps - 1, taps - 1)), weight.flip(1).to(grad.dtype), None)
        if ctx.needs_input_grad[1]:
            products = (x.narrow(1, tap, grad.shape[1]) * grad for tap in range(taps))
            of_weight = torch.stack([product.sum((0, 1), dtype=wide) for product in products], dim=1).to(weight.dtype)
        if ctx.needs_input_grad[2]:
            of_bias = grad.sum((0, 1), dtype=wide).to(weight.dtype)
        return of_x.to(x.dtype), of_weight, of_bias
