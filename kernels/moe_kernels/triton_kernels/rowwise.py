"""The steps between the matmuls, each in one pass over memory: the gated activation, its backward and the combine."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.triton_kernels import launch, tiles

_ROWS, _COLUMNS = 4, 256


def activate(pre: Tensor, weight: Tensor | None, activation: str) -> Tensor:
    """The gated activation of `pre` [P, 2I], times each row's weight if there is one."""
    hidden = pre.new_empty(len(pre), pre.shape[1] // 2)
    grid = (triton.cdiv(len(pre), _ROWS), triton.cdiv(hidden.shape[1], _COLUMNS))
    arguments = {"hidden": hidden, "pre": pre.contiguous(), "weight": weight, "num_rows": len(pre)}
    launch.launch(_activate, grid, **arguments, WIDTH=hidden.shape[1], ACTIVATION=activation, BM=_ROWS, BN=_COLUMNS)
    return hidden


def activate_backward(
    pre: Tensor, unweighted: Tensor, weight: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weighted activation, and the gradients of `pre` and of the weights."""
    hidden, grad_pre, grad_weight = pre.new_empty(unweighted.shape), pre.new_empty(pre.shape), torch.empty_like(weight)
    outputs = {"hidden": hidden, "grad_pre": grad_pre, "grad_weight": grad_weight}
    inputs = {"pre": pre.contiguous(), "unweighted": unweighted.contiguous(), "weight": weight, "num_rows": len(pre)}
    sizes = {"WIDTH": hidden.shape[1], "ACTIVATION": activation, "BM": _ROWS, "BN": _COLUMNS}
    launch.launch(_activate_backward, (triton.cdiv(len(pre), _ROWS),), **outputs, **inputs, **sizes)
    return hidden, grad_pre, grad_weight


def combine(total: Tensor, rows: Tensor, slot: Tensor, top_k: int, add: bool) -> None:
    """Sum each token's rows into `total` [T, H], in the order of its choices. `slot` says whose each row is."""
    position = slot.new_full((len(total) * top_k,), -1).scatter_(0, slot, torch.arange(len(slot), device=slot.device))
    grid = (triton.cdiv(len(total), _ROWS), triton.cdiv(total.shape[1], _COLUMNS))
    arguments = {"total": total, "source": rows.contiguous(), "position": position, "num_rows": len(total)}
    launch.launch(_combine, grid, **arguments, WIDTH=total.shape[1], TOP_K=top_k, ADD=add, BM=_ROWS, BN=_COLUMNS)


@triton.jit(do_not_specialize=["num_rows"])
def _activate(
    hidden, pre, weight, num_rows, WIDTH: tl.constexpr, ACTIVATION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr
):
    rows, n = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), tl.program_id(1) * BN
    mask = rows < num_rows
    opened, _ = tiles.open_gate(tiles.load_rows(pre, rows, mask, n, 2 * WIDTH, WIDTH, BN).to(tl.float32), ACTIVATION)
    result = opened * tiles.load_rows(pre + WIDTH, rows, mask, n, 2 * WIDTH, WIDTH, BN).to(tl.float32)
    if weight is not None:
        result *= tl.load(weight + rows, mask=mask, other=0.0)[:, None]
    tiles.store_rows(hidden, result, rows, mask, n, WIDTH, WIDTH, BN)


@triton.jit(do_not_specialize=["num_rows"])
def _activate_backward(
    hidden,
    grad_pre,
    grad_weight,
    pre,
    unweighted,
    weight,
    num_rows,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    mask = rows < num_rows
    total = tl.zeros((BM,), tl.float32)
    for n in range(0, WIDTH, BN):
        tile = tiles.load_rows(unweighted, rows, mask, n, WIDTH, WIDTH, BN).to(tl.float32)
        total += tiles.gate_backward(tile, pre, weight, hidden, grad_pre, rows, mask, n, WIDTH, BN, ACTIVATION)
    tl.store(grad_weight + rows, total, mask=mask)


@triton.jit(do_not_specialize=["num_rows"])
def _combine(
    total,
    source,
    position,
    num_rows,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ADD: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    tokens, n = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), tl.program_id(1) * BN
    mask = tokens < num_rows
    result = tl.zeros((BM, BN), tl.float32)
    if ADD:
        result += tiles.load_rows(total, tokens, mask, n, WIDTH, WIDTH, BN).to(tl.float32)
    for choice in tl.static_range(TOP_K):
        rows = tl.load(position + tokens * TOP_K + choice, mask=mask, other=-1)
        result += tiles.load_rows(source, rows, rows >= 0, n, WIDTH, WIDTH, BN).to(tl.float32)
    tiles.store_rows(total, result, tokens, mask, n, WIDTH, WIDTH, BN)
