"""A family's rotary position embedding (RoPE), computed without a rotated copy in the forward or the backward.

The family's function is recognized by the values that it computes. Shapes: B batch, H heads, T tokens, D head size, R
rotated columns.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe_parallel.models.layers import find_layers
from moe_parallel.models.moe.structure import find_attention
from moe_parallel.models.patching import override_attrs, wrap_forward

_NAME = "apply_rotary_pos_emb"  # in the module that defines the attention


def fuse_rotary(model: nn.Module) -> None:
    for block in (block for layer in find_layers(model) for block in find_attention(layer)):
        source = sys.modules.get(type(block).forward.__module__)
        if callable(own := getattr(source, _NAME, None)) and not isinstance(own, functools.partial):
            wrap_forward(block, _forward, source, functools.partial(_apply_rotary, own))


def _forward(forward: Callable[..., Any], source: Any, apply_rotary: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the attention block with our RoPE swapped in for this call only, so that other models are unaffected."""
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    with override_attrs({(source, _NAME): apply_rotary}):
        return forward(*args, **kwargs)


def _apply_rotary(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs or [getattr(arg, "ndim", None) for arg in args] != [4, 4, 3, 3]:
        return own(*args, **kwargs)
    query, key, cos, sin = args
    is_usual = query.is_cuda and len({arg.dtype for arg in args}) == 1 and not (cos.requires_grad or sin.requires_grad)
    repeats = _repeats(own, query.shape[3], cos.shape[2]) if is_usual and key.shape[3] == query.shape[3] else None
    if repeats is None:
        return own(*args)
    cos, sin = _tables(cos, sin, repeats)
    return _Rotate.apply(query, cos, sin), _Rotate.apply(key, cos, sin)


@functools.cache
def _repeats(own: Callable[..., Any], head_size: int, columns: int) -> int | None:
    """Return how often the cos and sin tables must be repeated for our rotation to match the function `own`.

    The result is 1 if the tables have a column for each rotated column, 2 if they have one for each pair, and None if
    `own` computes something else.
    """
    generator = torch.Generator().manual_seed(0)
    query, key, cos, sin = (
        torch.randn(shape, generator=generator, device="cpu")
        for shape in ((2, 4, 3, head_size), (2, 1, 3, head_size), (2, 3, columns), (2, 3, columns))
    )
    try:
        expected = own(query.clone(), key.clone(), cos, sin)
    except Exception:  # it wants its dimensions in another order
        return None
    for repeats in (1, 2):
        if repeats * columns <= head_size and repeats * columns % 2 == 0:
            ours = [_rotated(tensor, *_tables(cos, sin, repeats), is_adjoint=False) for tensor in (query, key)]
            pairs = zip(ours, expected, strict=False)
            if len(expected) == 2 and all(a.shape == b.shape and torch.allclose(a, b, atol=1e-5) for a, b in pairs):
                return repeats
    return None


def _tables(cos: Tensor, sin: Tensor, repeats: int) -> tuple[Tensor, Tensor]:
    """Return the cos and sin tables as [B, 1, T, R]."""
    if repeats > 1:
        cos, sin = cos.repeat(1, 1, repeats), sin.repeat(1, 1, repeats)
    return cos[:, None], sin[:, None]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, is_adjoint: bool) -> Tensor:
    """Rotate column i of `x` [B, H, T, D] together with column i + R/2. The columns from R on are unchanged."""
    out, width = torch.empty_like(x), cos.shape[3]
    first, second = slice(0, width // 2), slice(width // 2, width)
    torch.mul(x[..., :width], cos, out=out[..., :width])
    sign, of_first, of_second = (1, second, first) if is_adjoint else (-1, first, second)
    out[..., first].addcmul_(x[..., second], sin[..., of_first], value=sign)
    out[..., second].addcmul_(x[..., first], sin[..., of_second], value=-sign)
    if width < x.shape[3]:
        out[..., width:] = x[..., width:]
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin, is_adjoint=False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(grads[0], cos, sin, is_adjoint=True), None, None
