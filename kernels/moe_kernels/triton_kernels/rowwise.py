"""The steps between the matmuls, each in one pass over memory: the activation, the combine and their adjoints."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.triton_kernels import launch, tiles

_ROWS, _COLUMNS = 4, 256


def activate(pre: Tensor, weight: Tensor | None, activation: str) -> Tensor:
    """Return the gated activation of `pre` [P, 2I], times each row's `weight` if that is given."""
    hidden = pre.new_empty(len(pre), pre.shape[1] // 2)
    grid = (triton.cdiv(len(pre), _ROWS), triton.cdiv(hidden.shape[1], _COLUMNS))
    arguments = {"hidden": hidden, "pre": pre.contiguous(), "weight": weight, "num_rows": len(pre)}
    launch.launch(_activate, grid, **arguments, **_activation_sizes(hidden, activation))
    return hidden


def activate_backward(
    pre: Tensor, unweighted: Tensor, weight: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weighted activation, and the gradients of `pre` and of the weights."""
    hidden, grad_pre, grad_weight = pre.new_empty(unweighted.shape), pre.new_empty(pre.shape), torch.empty_like(weight)
    outputs = {"hidden": hidden, "grad_pre": grad_pre, "grad_weight": grad_weight}
    inputs = {"pre": pre.contiguous(), "unweighted": unweighted.contiguous(), "weight": weight, "num_rows": len(pre)}
    sizes = _activation_sizes(hidden, activation)
    launch.launch(_activate_backward, (triton.cdiv(len(pre), _ROWS),), **outputs, **inputs, **sizes)
    return hidden, grad_pre, grad_weight


def combine(total: Tensor, rows: Tensor, position: Tensor, first: int, scale: float, base: Tensor | None) -> None:
    """Write `base + scale * sums` to `total` [T, H], where `sums` is the sum of each token's rows."""
    grid, sizes = _by_token(total, position)
    arguments = {"total": total, "source": rows, "base": base, "first": first, "num_rows": len(rows)}
    strides = {"TOTAL_STRIDE": launch.row_stride(total), "STRIDE": launch.row_stride(rows)}
    strides["BASE_STRIDE"] = 0 if base is None else launch.row_stride(base)
    launch.launch(_combine, grid, **arguments, scale=float(scale), **strides, **sizes)


def spread(target: Tensor, source: Tensor, position: Tensor) -> None:
    """Read each token's row of `source` [T, H] once, and write it to each of its places in `target`."""
    grid, sizes = _by_token(source, position)
    strides = {"TARGET_STRIDE": launch.row_stride(target), "STRIDE": launch.row_stride(source)}
    launch.launch(_spread, grid, target=target, source=source, **strides, **sizes)


def _activation_sizes(hidden: Tensor, activation: str) -> dict[str, Any]:
    return {"WIDTH": hidden.shape[1], "BM": _ROWS, "BN": _COLUMNS, **launch.activation_constants(activation)}


def _by_token(tokens: Tensor, position: Tensor) -> tuple[tuple[int, int], dict[str, Any]]:
    """Return the grid and the kernel arguments that `combine` and its adjoint share."""
    num_tokens, width = tokens.shape
    columns = min(_COLUMNS, triton.next_power_of_2(width))
    sizes = {"WIDTH": width, "PLACES": position.shape[1], "BM": _ROWS, "BN": columns}
    grid = (triton.cdiv(num_tokens, _ROWS), triton.cdiv(width, columns))
    return grid, {"position": position.contiguous(), "num_tokens": num_tokens, **sizes}


@triton.jit(do_not_specialize=["num_rows"])
def _activate(
    hidden,
    pre,
    weight,
    num_rows,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    rows, n = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), tl.program_id(1) * BN
    mask = rows < num_rows
    gate, up = tiles.load_gate_and_up(pre, rows, mask, n, WIDTH, BN, INTERLEAVED)
    result = tiles.activation(gate, up, ACTIVATION)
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
    INTERLEAVED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM)
    mask = rows < num_rows
    total = tl.zeros((BM,), tl.float32)
    for n in range(0, WIDTH, BN):
        tile = tiles.load_rows(unweighted, rows, mask, n, WIDTH, WIDTH, BN).to(tl.float32)
        total += tiles.gate_backward(
            tile, pre, weight, hidden, grad_pre, rows, mask, n, WIDTH, BN, ACTIVATION, INTERLEAVED
        )
    tl.store(grad_weight + rows, total, mask=mask)


@triton.jit(do_not_specialize=["num_tokens", "first", "num_rows"])
def _combine(
    total,
    source,
    base,
    position,
    num_tokens,
    first,
    num_rows,
    scale,
    TOTAL_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    BASE_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PLACES: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    tokens, n = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), tl.program_id(1) * BN
    mask = tokens < num_tokens
    result = tl.zeros((BM, BN), tl.float32)
    for place in tl.static_range(PLACES):
        rows = tl.load(position + tokens * PLACES + place, mask=mask, other=-1).to(tl.int64) - first
        result += tiles.load_rows(source, rows, (rows >= 0) & (rows < num_rows), n, STRIDE, WIDTH, BN).to(tl.float32)
    result *= scale
    if base is not None:
        result += tiles.load_rows(base, tokens, mask, n, BASE_STRIDE, WIDTH, BN).to(tl.float32)
    tiles.store_rows(total, result, tokens, mask, n, TOTAL_STRIDE, WIDTH, BN)


@triton.jit(do_not_specialize=["num_tokens"])
def _spread(
    target,
    source,
    position,
    num_tokens,
    TARGET_STRIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PLACES: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
):
    tokens, n = tl.program_id(0).to(tl.int64) * BM + tl.arange(0, BM), tl.program_id(1) * BN
    mask = tokens < num_tokens
    values = tiles.load_rows(source, tokens, mask, n, STRIDE, WIDTH, BN)
    for place in tl.static_range(PLACES):
        rows = tl.load(position + tokens * PLACES + place, mask=mask, other=-1).to(tl.int64)
        tiles.store_rows(target, values, rows, rows >= 0, n, TARGET_STRIDE, WIDTH, BN)
