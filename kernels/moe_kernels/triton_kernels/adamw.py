"""AdamW on the bf16 weights and moments of many tensors in one pass, rounded stochastically."""

import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.triton_kernels import launch, tensor_table
from moe_kernels.triton_kernels.tensor_table import Entry

_MOST_ELEMENTS = 2**30  # the random numbers' counter has 32 bits


def adamw_step(
    updates: list[tuple[list[Tensor], int]],
    step: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    divisor: Tensor | None,
) -> None:
    """Apply one AdamW step to many tensors.

    Each of the `updates` holds a flat weight, its first moment, second moment and gradient, and the seed for rounding
    them. The gradient is divided by `divisor`. If `divisor` is NaN, nothing is written.
    """
    scalars = {
        "decay": lr * weight_decay,
        "step_size": lr / (1 - betas[0] ** step),
        "correction": (1 - betas[1] ** step) ** -0.5,
        "rate1": 1 - betas[0],
        "rate2": 1 - betas[1],
        "eps": eps,
    }
    entries = [
        Entry([tensor[start : start + _MOST_ELEMENTS] for tensor in tensors], (seed + number) % 2**62 + 2**62)
        for tensors, seed in updates
        for number, start in enumerate(range(0, len(tensors[0]), _MOST_ELEMENTS))
    ]
    for grid, table in tensor_table.tables(entries):
        launch.launch(_adamw, grid, **table, divisor=divisor, **{name: float(value) for name, value in scalars.items()})


@triton.jit
def _widen(bits):
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _round(value, noise):
    """Round fp32 stochastically to bf16, which is its upper half: add random lower bits, and then drop that half."""
    rounded = (value.to(tl.int32, bitcast=True) + (noise & 0xFFFF).to(tl.int32)) >> 16
    # A GPU's NaN has all bits set, and would carry over into -0.
    return tl.where(value == value, rounded, 0x7FC0).to(tl.int16)


@triton.jit(do_not_specialize=["num_lines"])
def _adamw(
    table,
    num_lines,
    divisor,
    decay,
    step_size,
    correction,
    rate1,
    rate2,
    eps,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    line, start, length = tensor_table.find_chunk(table, num_lines, COLUMNS, BLOCK * BLOCKS, ALIGNED)
    seed = tl.load(line + 2)
    weight = tensor_table.address(line, 0, start, tl.int16, ALIGNED)
    average = tensor_table.address(line, 1, start, tl.int16, ALIGNED)
    square = tensor_table.address(line, 2, start, tl.int16, ALIGNED)
    grad = tensor_table.address(line, 3, start, tl.int16, ALIGNED)
    if divisor is not None:
        by = tl.load(divisor)
        length *= (by == by).to(tl.int32)
    for first in range(0, length, BLOCK):
        at = first + tl.arange(0, BLOCK)
        mask = at < length
        g = _widen(tl.load(grad + at, mask=mask, other=0))
        if divisor is not None:
            g /= by
        m, v = _widen(tl.load(average + at, mask=mask, other=0)), _widen(tl.load(square + at, mask=mask, other=0))
        m += rate1 * (g - m)
        v += rate2 * (g * g - v)
        w = _widen(tl.load(weight + at, mask=mask, other=0))
        w -= decay * w + step_size * m / (tl.sqrt(v) * correction + eps)
        for_w, for_m, for_v, _ = tl.randint4x(seed, start.to(tl.int32) + at)
        tl.store(weight + at, _round(w, for_w), mask=mask)
        tl.store(average + at, _round(m, for_m), mask=mask)
        tl.store(square + at, _round(v, for_v), mask=mask)
