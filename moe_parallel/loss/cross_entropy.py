"""Chunked cross-entropy from hidden states, so that the full logits never exist. It can be vocab-parallel.

Shapes: N tokens with a target, H hidden size, V vocabulary.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_parallel.distributed.collectives import all_reduce
from moe_parallel.loss.chunks import (
    as_matmul,
    in_dtype_of_head,
    is_likeliest,
    losses_of_logits,
    map_checkpointed,
    tokens_at_a_time,
)
from moe_parallel.loss.head import Head
from moe_parallel.loss.linear_head import Operands, Sweep, sweep_logits


def summed_cross_entropy(head: Head, hidden: Tensor, targets: Tensor, correct: Tensor | None = None) -> Tensor:
    """Return the summed loss of `hidden` [N, H] on `targets` [N]. This is a `Reducer` for `reduce_at_head`.

    The number of targets that are the likeliest token, ties included, is added to `correct`.

    Under `loss_parallel` this is Megatron's `vocab_parallel_cross_entropy`: the TP ranks call it with the same tokens,
    and each returns the loss divided by the TP size.
    """
    targets, chunk_size = targets - head.first_row, tokens_at_a_time(head, hidden)
    hidden = in_dtype_of_head(head, hidden)
    # Under loss scaling the gradient must be made in the backward, where the scale is known.
    is_fusable = torch.is_grad_enabled() and hidden.dtype != torch.float16
    if is_fusable and not torch.is_autocast_enabled(hidden.device.type) and (matmul := as_matmul(head, hidden)):
        operands, sweep = matmul
        loss, hits = _FusedLinearCrossEntropy.apply(*operands, targets, sweep, head.counts)
    else:
        by_token = (hidden, targets) if head.counts is None else (hidden, targets, head.counts)
        chunks = zip(*(each.split(chunk_size) for each in by_token), strict=True)
        of_chunks = map_checkpointed(head, functools.partial(_chunk_loss, head.group), chunks)
        loss, hits = (torch.stack(each).sum() for each in zip(*of_chunks, strict=True))
    if correct is not None:
        correct += hits
    return loss if head.group is None else all_reduce(loss, head.group) / head.group.size()


def _chunk_loss(
    group: ProcessGroup | None, logits: Tensor, targets: Tensor, counts: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the chunk's summed loss, and how many of its targets are the likeliest token."""
    hits = _total(is_likeliest(group, logits, targets), counts)
    if group is None and counts is None:
        return F.cross_entropy(logits, targets, reduction="sum"), hits
    losses, _ = losses_of_logits(group, logits, targets)
    return _total(losses, counts), hits


def _total(values: Tensor, counts: Tensor | None) -> Tensor:
    return (values if counts is None else values * counts).sum()


class _FusedLinearCrossEntropy(torch.autograd.Function):
    """A linear head and cross-entropy that computes its gradients in the forward: three matmuls and no recompute."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor, targets: Tensor, sweep: Sweep, counts: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        swept = sweep_logits(Operands(hidden, weight, rows), targets, sweep, ctx.needs_input_grad[:3], counts)
        if counts is not None and swept.grads[0] is not None:
            swept.grads[0].mul_(counts[:, None].float())
        ctx.grads, ctx.scale, ctx.dtype = swept.grads, sweep.transform.scale, hidden.dtype
        return _total(swept.losses, counts), _total(swept.is_likeliest, counts)

    @staticmethod
    def backward(ctx: Any, *grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.grads is None:
            raise RuntimeError(
                "causal_lm_loss takes one backward for each forward. Call it again before another backward."
            )
        grads, ctx.grads = ctx.grads, None
        factor = grad_loss[0] * ctx.scale
        return *(None if grad is None else _scaled(grad, factor, ctx.dtype) for grad in grads), None, None, None


def _scaled(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `grad * factor` in `dtype`, in place if `grad` has that dtype.

    On a GPU the factor is given a dimension, so that torch does not first round it to a 16-bit gradient's dtype.
    """
    if grad.is_cpu:  # where a multiplication of mixed dtypes makes whole fp32 copies
        return grad.mul_(factor).to(dtype)
    return torch.mul(grad, factor[None], out=grad if grad.dtype == dtype else torch.empty_like(grad, dtype=dtype))
