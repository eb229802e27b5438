"""The steps between the matmuls: in one Triton pass each on a GPU, and in plain torch elsewhere."""

import functools
import warnings

import torch
from torch import Tensor

from moe_kernels.activations import ACTIVATIONS
from moe_kernels.rows import sum_rows


@functools.cache
def runs_triton(device: torch.device) -> bool:
    """Whether Triton works here, which takes a compiler too. Two small kernels are checked, once."""
    if device.type != "cuda":
        return False
    try:
        from moe_kernels.triton_kernels import adamw, rowwise

        pre = torch.linspace(-3, 3, 60, device=device).view(5, 12)
        torch.testing.assert_close(rowwise.activate(pre, None, "swiglu"), ACTIVATIONS["swiglu"](pre))
        # With no momentum, a weight moves by the learning rate against its gradient's sign.
        state = [torch.full((16,), value, device=device, dtype=torch.bfloat16) for value in (2, 0, 0, 3)]
        adamw.adamw_step(state, 1, 0.5, (0.0, 0.0), 1e-8, 0.0, None, seed=0)
        torch.testing.assert_close(state[0], torch.full_like(state[0], 1.5))
    except Exception as error:
        warnings.warn(f"Triton does not work on {device}, so slower, unfused steps run: {error!r}", stacklevel=2)
        return False
    return True


def activate(pre: Tensor, weight: Tensor | None, activation: str) -> Tensor:
    """The activation, times each row's weight [P] if there is one."""
    if ACTIVATIONS[activation].fusable and _fuses(pre):
        from moe_kernels.triton_kernels import rowwise

        return rowwise.activate(pre, weight, activation)
    hidden = ACTIVATIONS[activation](pre)
    return hidden if weight is None else hidden.mul_(weight[:, None])


def activate_backward(
    pre: Tensor, unweighted: Tensor, weight: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """From `grad @ W_down`, which it may reuse: the weighted activation, and the gradients of `pre` and `weight`."""
    if ACTIVATIONS[activation].fusable and _fuses(pre):
        from moe_kernels.triton_kernels import rowwise

        return rowwise.activate_backward(pre, unweighted, weight, activation)
    hidden, grad_pre = ACTIVATIONS[activation].backward(pre, weighted(unweighted, weight))
    grad_weight = unweighted.mul_(hidden).sum(-1, dtype=weight.dtype)
    return hidden.mul_(weight[:, None]), grad_pre, grad_weight


def add_rows(total: Tensor, rows: Tensor, slot: Tensor, top_k: int) -> None:
    """Add each row to its token's total, in a fixed order."""
    if _fuses(rows):
        from moe_kernels.triton_kernels import rowwise

        rowwise.combine(total, rows, slot, top_k, add=True)
    else:
        total += sum_rows(rows, slot // top_k, len(total))


def weighted(rows: Tensor, weight: Tensor) -> Tensor:
    """Multiply by fp32 weights with no fp32 copy of the rows."""
    return torch.mul(rows, weight[:, None], out=torch.empty_like(rows))


def _fuses(rows: Tensor) -> bool:
    return len(rows) > 0 and rows.dtype != torch.float64 and runs_triton(rows.device)
