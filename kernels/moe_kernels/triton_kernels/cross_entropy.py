"""Cross-entropy on logits in their own dtype: one pass for the logsumexp, and one to write the gradient in place.

Both passes use `cap * tanh(scale * logits / cap)`, or `scale * logits` with no cap. A target outside the columns
belongs to another shard of the vocabulary. Shapes: N tokens, V columns.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.triton_kernels import launch

_BLOCK = 4096


def logit_statistics(logits: Tensor, targets: Tensor, scale: float, cap: float | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return each row's logsumexp [N], its target's logit or 0 [N], and its largest logit [N], in fp32."""
    logsumexp, of_target, largest = logits.new_empty(3, len(logits), dtype=torch.float32)
    arguments = _arguments(logits, scale, cap) | {"targets": targets.contiguous()}
    launch.launch(_logsumexp, (len(logits),), logsumexp=logsumexp, of_target=of_target, largest=largest, **arguments)
    return logsumexp, of_target, largest


def logit_moments(logits: Tensor, largest: Tensor, scale: float, cap: float | None) -> Tensor:
    """Return each row's sums of x * exp(x), of exp(2 x) and of the logits as [3, N], where x = logits - `largest`."""
    weighted, squared, total = moments = logits.new_empty(3, len(logits), dtype=torch.float32)
    arguments = _arguments(logits, scale, cap) | {"weighted": weighted, "squared": squared, "total": total}
    launch.launch(_moments, (len(logits),), largest=largest, **arguments)
    return moments


def overwrite_with_gradient(
    logits: Tensor, targets: Tensor, logsumexp: Tensor, scale: float, cap: float | None
) -> None:
    """Overwrite the logits with the gradient of the summed loss, without the factor `scale`.

    `logsumexp` is taken over all shards of the vocabulary.
    """
    arguments = _arguments(logits, scale, cap) | {"targets": targets.contiguous()}
    grid = (len(logits), triton.cdiv(logits.shape[1], arguments["BLOCK"]))
    launch.launch(_logit_gradient, grid, logsumexp=logsumexp, **arguments)


def _arguments(logits: Tensor, scale: float, cap: float | None) -> dict[str, Any]:
    columns = logits.shape[1]
    constants = {"SCALE": float(scale), "CAP": None if cap is None else float(cap), "V": columns}
    constants["BLOCK"] = min(_BLOCK, triton.next_power_of_2(columns))
    return {"logits": logits, **constants, "num_warps": 8}


@triton.jit
def _transformed(values, SCALE: tl.constexpr, CAP: tl.constexpr):
    """Return the logits that the loss sees, and the soft cap's slope."""
    values, slope = values.to(tl.float32) * SCALE, 1.0
    if CAP is not None:
        bounded = 2 * tl.sigmoid(values * (2 / CAP)) - 1
        values, slope = CAP * bounded, 1 - bounded * bounded
    return values, slope


@triton.jit
def _logsumexp(
    logsumexp,
    of_target,
    largest,
    logits,
    targets,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    top, total = tl.full((), -3e38, tl.float32), tl.zeros((), tl.float32)
    for first in range(0, V, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values, _slope = _transformed(tl.load(logits + row * V + columns, mask=columns < V, other=0), SCALE, CAP)
        values = tl.where(columns < V, values, -float("inf"))
        new_top = tl.maximum(top, tl.max(values))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top))
        top = new_top
    tl.store(logsumexp + row, top + tl.log(total))
    tl.store(largest + row, top)

    target = tl.load(targets + row)
    is_here = (target >= 0) & (target < V)
    value, _at_target = _transformed(tl.load(logits + row * V + target, mask=is_here, other=0), SCALE, CAP)
    tl.store(of_target + row, value)


@triton.jit
def _moments(
    weighted,
    squared,
    total,
    largest,
    logits,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    top = tl.load(largest + row)
    of_weighted, of_squared, of_total = tl.zeros((), tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for first in range(0, V, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        values, _slope = _transformed(tl.load(logits + row * V + columns, mask=columns < V, other=0), SCALE, CAP)
        exponentials = tl.where(columns < V, tl.exp(values - top), 0)
        of_weighted += tl.sum(exponentials * (values - top))
        of_squared += tl.sum(exponentials * exponentials)
        of_total += tl.sum(tl.where(columns < V, values, 0))
    tl.store(weighted + row, of_weighted)
    tl.store(squared + row, of_squared)
    tl.store(total + row, of_total)


@triton.jit
def _logit_gradient(
    logsumexp, logits, targets, SCALE: tl.constexpr, CAP: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr
):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values, slope = _transformed(tl.load(logits + row * V + columns, mask=columns < V, other=0), SCALE, CAP)
    grad = tl.exp(values - tl.load(logsumexp + row)) - (columns == tl.load(targets + row)).to(tl.float32)
    tl.store(logits + row * V + columns, (grad * slope).to(logits.dtype.element_ty), mask=columns < V)
