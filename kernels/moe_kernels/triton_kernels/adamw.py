"""AdamW on bf16 weights and moments in one pass, rounded stochastically."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.triton_kernels import launch

_BLOCK = 1024
_MOST_ELEMENTS = 2**30  # the random numbers' counter has 32 bits


def adamw_step(
    tensors: list[Tensor],
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    divisor: Tensor | None,
    seed: int,
) -> None:
    """`tensors` are the flat weight, first moment, second moment and gradient.

    The gradient is divided by `divisor`. If that is NaN, nothing is written.
    """
    scalars = {
        "decay": lr * weight_decay,
        "step_size": lr / (1 - betas[0] ** step),
        "correction": (1 - betas[1] ** step) ** -0.5,
        "rate1": 1 - betas[0],
        "rate2": 1 - betas[1],
        "eps": eps,
    }
    parts = zip(*(tensor.view(torch.int16).split(_MOST_ELEMENTS) for tensor in tensors), strict=True)
    for number, part in enumerate(parts):
        pointers = dict(zip(("weight", "average", "square", "grad"), part, strict=True))
        # A high bit keeps the seed's type, and so the compiled kernel, the same in every step.
        counts = {"size": len(part[0]), "seed": (seed + number) % 2**62 + 2**62}
        grid = (triton.cdiv(len(part[0]), _BLOCK),)
        launch.launch(
            _adamw,
            grid,
            **pointers,
            divisor=divisor,
            **counts,
            **{k: float(v) for k, v in scalars.items()},
            BLOCK=_BLOCK,
        )


@triton.jit
def _widen(bits):
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _round(value, noise):
    """bf16 is the upper half of fp32: add random lower bits, and cut them off."""
    rounded = (value.to(tl.int32, bitcast=True) + (noise & 0xFFFF).to(tl.int32)) >> 16
    # A GPU's NaN has all bits set, and would carry over into -0.
    return tl.where(value == value, rounded, 0x7FC0).to(tl.int16)


@triton.jit(do_not_specialize=["seed"])
def _adamw(
    weight,
    average,
    square,
    grad,
    divisor,
    size,
    seed,
    decay,
    step_size,
    correction,
    rate1,
    rate2,
    eps,
    BLOCK: tl.constexpr,
):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = at < size
    g = _widen(tl.load(grad + at, mask=mask, other=0))
    if divisor is not None:
        by = tl.load(divisor)
        g /= by
        mask = at < tl.where(by == by, size, 0)
    m, v = _widen(tl.load(average + at, mask=mask, other=0)), _widen(tl.load(square + at, mask=mask, other=0))
    m += rate1 * (g - m)
    v += rate2 * (g * g - v)
    w = _widen(tl.load(weight + at, mask=mask, other=0))
    w -= decay * w + step_size * m / (tl.sqrt(v) * correction + eps)
    first, second, third, _ = tl.randint4x(seed, at)
    tl.store(weight + at, _round(w, first), mask=mask)
    tl.store(average + at, _round(m, second), mask=mask)
    tl.store(square + at, _round(v, third), mask=mask)
