"""Chunked cross-entropy from hidden states, so that the full logits never exist. It can be vocab-parallel.

Shapes: N tokens with a target, H hidden size, V vocabulary.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from moe_parallel.distributed.collectives import all_gather, all_reduce, raw_all_gather
from moe_parallel.distributed.local_weights import to_local_weight
from moe_parallel.loss.head import Head
from moe_parallel.loss.logit_transform import LogitTransform
from moe_parallel.models.patching import override_attrs
from moe_parallel.planner.memory import logits_at_a_time

# A CPU multiplies narrow blocks of the vocabulary faster than all of it, and finds each in its cache afterwards.
CPU_BLOCK_COLUMNS = 1024


def summed_cross_entropy(head: Head, hidden: Tensor, targets: Tensor) -> Tensor:
    """The reducer that gives the summed loss of `hidden` [N, H] on `targets` [N].

    Under `loss_parallel` this is Megatron's `vocab_parallel_cross_entropy`: the TP ranks call it with the same tokens,
    and each returns the loss over the TP size.
    """
    weight = cast(Tensor, head.module.weight)
    group, forward, vocab_size = None, head.forward, head.vocab_size
    is_linear = getattr(forward, "__func__", None) is nn.Linear.forward
    if shard := head.vocab_shard:
        group, forward, is_linear = shard.group, shard.forward, isinstance(head.module, nn.Linear)
        targets, vocab_size = targets - shard.start, -(-vocab_size // group.size())
    is_autocast = torch.is_autocast_enabled(hidden.device.type)
    if hidden.dtype == torch.float32 and type(weight) is not DTensor and not is_autocast:
        hidden = hidden.to(weight.dtype)  # under autocast, a LayerNorm gives fp32
    chunk_size = max(1, logits_at_a_time(hidden.device.type) // vocab_size)

    is_matmul = is_linear and head.module.bias is None and not is_autocast and (group or weight.dtype == hidden.dtype)
    # Under loss scaling the gradient must be made in the backward, where the scale is known.
    if is_matmul and torch.is_grad_enabled() and hidden.dtype != torch.float16:
        local_weight = to_local_weight(weight).to(hidden.dtype)
        loss = _FusedLinearCrossEntropy.apply(hidden, local_weight, targets, head.transform, chunk_size, group)
    else:
        chunks = zip(hidden.split(chunk_size), targets.split(chunk_size), strict=True)
        loss = _checkpointed_chunks(head, forward, chunks, group)
    return loss if group is None else all_reduce(loss, group) / group.size()


def _checkpointed_chunks(
    head: Head, forward: Any, chunks: Iterable[tuple[Tensor, Tensor]], group: ProcessGroup | None
) -> Tensor:
    """For any head. The backward makes each chunk's logits again."""
    # Once for all chunks, whose number differs between ranks. And in graph mode nothing else keeps them gathered.
    weights = {
        (module, name): to_local_weight(getattr(module, name))
        for module in head.module.modules()
        for name, _ in module.named_parameters(recurse=False)
    }

    def chunk_loss(hidden: Tensor, targets: Tensor) -> Tensor:
        with override_attrs(weights):
            logits = head.transform(forward(hidden).float())
        if group is None:
            return F.cross_entropy(logits, targets, reduction="sum")
        column = targets.clamp(0, logits.shape[1] - 1)
        logsumexp = all_gather(logits.logsumexp(1)[None], 0, group).logsumexp(0)
        return (logsumexp / group.size() - logits.gather(1, column[:, None])[:, 0] * (column == targets)).sum()

    return torch.stack([checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks]).sum()


class _FusedLinearCrossEntropy(torch.autograd.Function):
    """Makes the gradients in the forward, while a chunk's logits are at hand: three matmuls and no recompute."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        transform: LogitTransform,
        chunk_size: int,
        group: ProcessGroup | None,
    ) -> Tensor:
        wide = torch.promote_types(hidden.dtype, torch.float32)
        columns = CPU_BLOCK_COLUMNS if hidden.is_cpu else len(weight)
        grad_hidden = torch.zeros_like(hidden, dtype=wide) if ctx.needs_input_grad[0] else None
        grad_weight = torch.empty_like(weight, dtype=wide) if ctx.needs_input_grad[1] else None
        loss = hidden.new_zeros((), dtype=wide)
        for start in range(0, max(len(hidden), 1), chunk_size):
            chunk, target = hidden[start : start + chunk_size], targets[start : start + chunk_size, None]
            blocks = [
                _Block.of((chunk @ part.T).to(wide), target - number * columns, transform)
                for number, part in enumerate(weight.split(columns))
            ]
            logsumexp = torch.cat([block.top + block.total.log() for block in blocks], dim=1).logsumexp(1, keepdim=True)
            if group is not None:
                logsumexp = raw_all_gather(logsumexp[None], group).logsumexp(0)
            loss += (logsumexp / (group.size() if group else 1) - sum(block.of_target for block in blocks)).sum()
            for first in range(0, len(weight), columns):
                grad, part = blocks.pop(0).gradient(logsumexp).to(hidden.dtype), slice(first, first + columns)
                if grad_hidden is not None:
                    _multiply_into(grad_hidden[start : start + chunk_size], grad, weight[part], add=True)
                if grad_weight is not None:
                    _multiply_into(grad_weight[part], grad.T, chunk, add=start > 0)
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
        return *scaled, None, None, None, None


class _Block(NamedTuple):
    """Some columns of a chunk's logits."""

    exponentials: Tensor  # of the logits less `top`
    top: Tensor  # each row's largest logit
    total: Tensor
    column: Tensor  # the target's, if it is among these
    has_target: Tensor
    of_target: Tensor  # its logit, or 0
    slope: Tensor | None  # of the soft cap

    @classmethod
    def of(cls, logits: Tensor, target: Tensor, transform: LogitTransform) -> "_Block":
        """Overwrites the head's output."""
        slope = None
        if transform.cap is not None:
            slope = 1 - logits.mul_(transform.scale / transform.cap).tanh_().square()
            logits *= transform.cap
        elif transform.scale != 1:
            logits *= transform.scale
        column = target.clamp(0, logits.shape[1] - 1)
        of_target, top = logits.gather(1, column) * (column == target), logits.amax(1, keepdim=True)
        logits.sub_(top).exp_()
        return cls(logits, top, logits.sum(1, keepdim=True), column, column == target, of_target, slope)

    def gradient(self, logsumexp: Tensor) -> Tensor:
        """The loss's, short of the transform's scale."""
        grad = self.exponentials.mul_((self.top - logsumexp).exp())
        grad.scatter_(1, self.column, grad.gather(1, self.column) - self.has_target.to(grad.dtype))
        return grad if self.slope is None else grad.mul_(self.slope)


def _multiply_into(total: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=int(add))
    elif add:
        total.add_(left @ right)
    else:
        total.copy_(left @ right)
