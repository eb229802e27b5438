"""The operations between the matmuls. Each is one Triton kernel on a GPU, and plain torch elsewhere."""

import functools
import warnings

import torch
from torch import Tensor

from moe_kernels.activations import ACTIVATIONS
from moe_kernels.rows import dense_rows, sum_rows, token_of_each_row


@functools.cache
def runs_triton(device: torch.device) -> bool:
    """Whether Triton, which also needs a compiler, works on this device. The small kernels are checked once."""
    if device.type != "cuda":
        return False
    try:
        from moe_kernels.triton_kernels.self_check import check_small_kernels

        with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
            check_small_kernels(device)
    except Exception as error:
        warnings.warn(
            f"Triton does not work on {device}, so slower, unfused operations are used instead: {error!r}", stacklevel=2
        )
        return False
    return True


def fuses(rows: Tensor) -> bool:
    """Whether an operation on these rows runs as one of our Triton kernels."""
    return len(rows) > 0 and rows.dtype != torch.float64 and runs_triton(rows.device)


def activate(pre: Tensor, weight: Tensor | None, activation: str) -> Tensor:
    """Return the activation of `pre`, times each row's `weight` [P] if that is given."""
    if ACTIVATIONS[activation].fusable and fuses(pre):
        from moe_kernels.triton_kernels import rowwise

        return rowwise.activate(pre, weight, activation)
    hidden = ACTIVATIONS[activation](pre)
    return hidden if weight is None else hidden.mul_(weight[:, None])


def activate_backward(
    pre: Tensor, unweighted: Tensor, weight: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weighted activation, and the gradients of `pre` and `weight`.

    `unweighted` is `grad @ W_down`, and may be overwritten.
    """
    if ACTIVATIONS[activation].fusable and fuses(pre):
        from moe_kernels.triton_kernels import rowwise

        return rowwise.activate_backward(pre, unweighted, weight, activation)
    hidden, grad_pre = ACTIVATIONS[activation].backward(pre, weighted(unweighted, weight))
    grad_weight = unweighted.mul_(hidden).sum(-1, dtype=weight.dtype)
    return hidden.mul_(weight[:, None]), grad_pre, grad_weight


def combine(
    rows: Tensor,
    position: Tensor,
    *,
    first: int = 0,
    scale: float = 1.0,
    base: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return `base + scale * sums` as [T, H], where each token's rows are summed in fp32 and in a fixed order.

    `position` [T, C] lists each token's row numbers. `rows` holds the rows from number `first` on, and any other row is
    skipped.
    """
    if fuses(rows):
        from moe_kernels.triton_kernels import rowwise

        out = rows.new_empty(len(position), rows.shape[1]) if out is None else out
        rowwise.combine(out, dense_rows(rows), position, first, scale, base)
        return out
    total = sum_rows(rows, token_of_each_row(position, first, len(rows)), len(position))
    if base is not None:
        total = base.add(total, alpha=scale)
    elif scale != 1:
        total *= scale
    return total if out is None else out.copy_(total)


def spread(sources: list[Tensor], position: Tensor, targets: list[Tensor]) -> None:
    """Copy each token's row of each source [T, *] to its positions in that source's target: `combine`'s adjoint."""
    if fuses(sources[0]):
        from moe_kernels.triton_kernels import rowwise

        for source, target in zip(sources, targets, strict=True):
            rowwise.spread(target, dense_rows(source), position)
        return
    token = token_of_each_row(position, 0, len(targets[0]))
    for source, target in zip(sources, targets, strict=True):
        torch.index_select(source.to(target.dtype), 0, token, out=target)


def weighted(rows: Tensor, weight: Tensor) -> Tensor:
    """Multiply by fp32 weights with no fp32 copy of the rows."""
    return torch.mul(rows, weight[:, None], out=torch.empty_like(rows))
