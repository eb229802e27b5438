"""Cross-entropy from hidden states, a chunk of rows at a time, so that the full logits never exist.

Shapes: N rows with a target, H hidden size, V vocabulary.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe_parallel.train.logits import LogitTransform

# The most logits that exist at a time.
CPU_CHUNK_ELEMENTS = 2**26
GPU_CHUNK_ELEMENTS = 2**28


def chunked_cross_entropy(
    head: nn.Module, forward: Any, hidden: Tensor, targets: Tensor, transform: LogitTransform, vocab_size: int
) -> Tensor:
    """Return the summed loss of `hidden` [N, H] on `targets` [N]. `forward` is the head's own."""
    rows = max(1, (CPU_CHUNK_ELEMENTS if hidden.is_cpu else GPU_CHUNK_ELEMENTS) // vocab_size)
    plain = getattr(forward, "__func__", None) is nn.Linear.forward and head.bias is None
    if plain and not torch.is_autocast_enabled(hidden.device.type):
        weight = head.get_parameter("weight")
        # Under loss scaling the gradient must be made in the backward, where the scale is known.
        if weight.dtype == hidden.dtype != torch.float16 and torch.is_grad_enabled():
            return _FusedLinear.apply(hidden, weight, targets, transform, rows)

    def chunk_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(transform(forward(hidden).float()), targets, reduction="sum")

    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    return torch.stack([checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks]).sum()


class _FusedLinear(torch.autograd.Function):
    """Makes the gradients in the forward, while a chunk's logits are at hand: three matmuls and no recompute."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, transform: LogitTransform, rows: int
    ) -> Tensor:
        wide = torch.promote_types(hidden.dtype, torch.float32)
        grad_hidden = torch.empty_like(hidden) if ctx.needs_input_grad[0] else None
        grad_weight = None
        loss = hidden.new_zeros((), dtype=wide)
        for start in range(0, max(len(hidden), 1), rows):
            chunk, target = hidden[start : start + rows], targets[start : start + rows, None]
            grad, chunk_loss = _logit_gradient((chunk @ weight.T).to(wide), target, transform)
            loss += chunk_loss
            grad = grad.to(hidden.dtype)
            if grad_hidden is not None:
                torch.mm(grad, weight, out=grad_hidden[start : start + rows])
            if ctx.needs_input_grad[1]:
                grad_weight = _add_product(grad_weight, grad.T, chunk, wide)
            del grad
        ctx.grads, ctx.scale, ctx.dtype = (grad_hidden, grad_weight), transform.scale, hidden.dtype
        return loss

    @staticmethod
    def backward(ctx: Any, *grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.grads is None:
            raise RuntimeError("causal_lm_loss takes one backward for each forward.")
        grads, ctx.grads = ctx.grads, None
        factor = grad_loss[0] * ctx.scale
        # In fp32, because a 16-bit tensor would round the factor first.
        scaled = (None if grad is None else grad.to(factor.dtype).mul_(factor).to(ctx.dtype) for grad in grads)
        return *scaled, None, None, None


def _logit_gradient(logits: Tensor, target: Tensor, transform: LogitTransform) -> tuple[Tensor, Tensor]:
    """Overwrite the head's output with the loss's gradient, short of the transform's scale. Return it and the loss."""
    slope = None
    if transform.cap is not None:
        slope = 1 - logits.mul_(transform.scale / transform.cap).tanh_().square()
        logits *= transform.cap
    elif transform.scale != 1:
        logits *= transform.scale
    torch.log_softmax(logits, dim=1, out=logits)
    loss = -logits.gather(1, target).sum()
    logits.exp_().scatter_(1, target, logits.gather(1, target) - 1)
    return logits if slope is None else logits.mul_(slope), loss


def _add_product(total: Tensor | None, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if total is None:
        return (left @ right).to(dtype)
    return total.addmm_(left, right) if left.dtype == dtype else total.add_(left @ right)
