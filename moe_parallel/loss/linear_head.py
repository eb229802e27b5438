"""Cross-entropy of a head that is one matmul, with its gradients made while a chunk's logits are at hand.

Shapes: N tokens with a target, H hidden size, V vocabulary, K tokens whose rows train beside a frozen head.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_kernels import fused
from moe_parallel.distributed.collectives import raw_all_gather
from moe_parallel.loss.logit_transform import LogitTransform

# A CPU multiplies narrow blocks of the vocabulary faster than all of it, and finds each in its cache afterwards.
CPU_BLOCK_COLUMNS = 1024


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """How to pass over the logits. Under `loss_parallel`, ids count from this rank's first row."""

    transform: LogitTransform
    chunk_size: int
    group: ProcessGroup | None
    row_ids: tuple[int, ...] = ()  # [K]
    wants_moments: bool = False


class Operands(NamedTuple):
    hidden: Tensor  # [N, H]
    weight: Tensor  # [V, H]
    rows: Tensor  # [K, H], which stand in for the weight's


class Swept(NamedTuple):
    losses: Tensor  # [N]. The ranks of a group each have a part of each.
    is_likeliest: Tensor  # [N], on the rank that has the target's row
    moments: Tensor | None  # [3, N]. Over this rank's columns, the sums of p * log p, of p * p and of the logits.
    grads: tuple[Tensor | None, ...]  # of the operands, short of the transform's scale


def sweep_logits(
    operands: Operands, targets: Tensor, sweep: Sweep, needs_grad: Sequence[bool], factors: Tensor | None = None
) -> Swept:
    """Compute each token's loss, and the gradients that `needs_grad` asks for, one chunk of logits at a time.

    The gradients are those of the summed loss. In the gradients of `weight` and `rows`, each token is weighted by its
    entry of `factors`.
    """
    hidden, weight, rows = operands
    wide, group = torch.promote_types(hidden.dtype, torch.float32), sweep.group
    columns = CPU_BLOCK_COLUMNS if hidden.is_cpu else len(weight)
    block_type = _KernelBlock if fused.fuses(hidden) else _Block
    # One matmul gives all of a chunk's gradient on a GPU. On a CPU it is a sum over the blocks.
    grad_hidden = torch.empty_like(hidden, dtype=wide if hidden.is_cpu else hidden.dtype) if needs_grad[0] else None
    is_summed = len(hidden) > sweep.chunk_size or not hidden.is_cpu
    grad_weight = torch.empty_like(weight, dtype=wide if is_summed else weight.dtype) if needs_grad[1] else None
    grad_rows = torch.zeros_like(rows, dtype=wide) if needs_grad[2] else None
    rows_by_block = _rows_by_block(sweep.row_ids, columns, hidden.device)
    losses, is_likeliest, moments = [], [], []
    with _standing_in(weight, rows, sweep.row_ids):
        for start in range(0, max(len(hidden), 1), sweep.chunk_size):
            tokens = slice(start, start + sweep.chunk_size)
            chunk, target = hidden[tokens], targets[tokens]
            blocks = [
                block_type.of(chunk @ part.T, target - number * columns, sweep)
                for number, part in enumerate(weight.split(columns))
            ]
            parts = [torch.stack([getattr(block, name) for block in blocks]) for name in _OF_A_BLOCK]
            logsumexp, top, of_target = parts[0].logsumexp(0), parts[1].amax(0), parts[2].sum(0)
            if group is not None:
                of_ranks = raw_all_gather(torch.stack([logsumexp, top])[None], group)
                logsumexp, top = of_ranks[:, 0].logsumexp(0), of_ranks[:, 1].amax(0)
            losses.append(logsumexp / (group.size() if group else 1) - of_target)
            is_likeliest.append(
                (of_target >= top) & (target >= 0) & (target < len(weight)) if group else of_target >= top
            )
            if sweep.wants_moments:
                of_blocks = torch.stack([cast(Tensor, block.moments) for block in blocks], dim=1)
                moments.append(_joined_moments(of_blocks, parts[0] - logsumexp, parts[1] - logsumexp))
            if factors is not None:
                chunk = (chunk * factors[tokens, None]).to(chunk.dtype)
            for first in range(0, len(weight) if any(needs_grad) else 0, columns):
                grad, part = blocks.pop(0).gradient(logsumexp).to(hidden.dtype), slice(first, first + columns)
                if grad_hidden is not None:
                    _multiply_into(grad_hidden[tokens], grad, weight[part], add=first > 0)
                if grad_weight is not None:
                    _multiply_into(grad_weight[part], grad.T, chunk, add=start > 0)
                if grad_rows is not None and first in rows_by_block:
                    numbers, ids = rows_by_block[first]
                    grad_rows.index_add_(0, numbers, (grad.index_select(1, ids).T @ chunk).to(wide))
                del grad
            del blocks
    grads = grad_hidden, grad_weight, grad_rows
    return Swept(torch.cat(losses), torch.cat(is_likeliest), torch.cat(moments, dim=1) if moments else None, grads)


def _joined_moments(of_blocks: Tensor, log_mass: Tensor, log_top: Tensor) -> Tensor:
    """Combine the blocks' moments [3, blocks, N] into the moments [3, N] over all their columns.

    `log_mass` is the log of each block's total probability, and `log_top` is the log of its highest probability.
    """
    weighted, squared, total = of_blocks
    top = log_top.exp()
    return torch.stack([top * weighted + log_mass.exp() * log_top, top.square() * squared, total]).sum(1)


_OF_A_BLOCK = ("logsumexp", "top", "of_target")


def _rows_by_block(ids: tuple[int, ...], columns: int, device: torch.device) -> dict[int, Tensor]:
    """Group the trainable rows by vocabulary block, keyed by the block's first column.

    Each value has two rows: the indices into `ids` that fall into the block, and their columns within the block.
    """
    pairs: dict[int, list[tuple[int, int]]] = {}
    for number, row in enumerate(ids):
        pairs.setdefault(row - row % columns, []).append((number, row % columns))
    return {first: torch.tensor(listed).T.contiguous().to(device, non_blocking=True) for first, listed in pairs.items()}


@contextlib.contextmanager
def _standing_in(weight: Tensor, rows: Tensor, ids: tuple[int, ...]) -> Iterator[None]:
    """Temporarily write the trainable rows into the frozen weight, which avoids copying the whole weight."""
    if not ids:
        yield
        return
    index = torch.tensor(ids).to(weight.device, non_blocking=True)
    before = weight.index_select(0, index)
    weight.data.index_copy_(0, index, rows)
    try:
        yield
    finally:
        weight.data.index_copy_(0, index, before)


class _Block(NamedTuple):
    """Some columns of a chunk's logits, in fp32 and in plain torch."""

    logsumexp: Tensor
    of_target: Tensor  # its logit, or 0 if it is not among these columns
    exponentials: Tensor  # of the logits less `top`
    top: Tensor  # each row's largest logit
    column: Tensor  # the target's, if it is among these
    has_target: Tensor
    slope: Tensor | None  # of the soft cap
    moments: Tensor | None  # with x the logits less `top`: the sums of x * exp(x), of exp(2 x) and of the logits

    @classmethod
    def of(cls, logits: Tensor, target: Tensor, sweep: Sweep) -> "_Block":
        """Compute a block's softmax statistics from its `logits`, which may be overwritten."""
        transform, moments = sweep.transform, None
        logits, slope = logits.to(torch.promote_types(logits.dtype, torch.float32)), None
        if transform.cap is not None:
            slope = 1 - logits.mul_(transform.scale / transform.cap).tanh_().square()
            logits *= transform.cap
        elif transform.scale != 1:
            logits *= transform.scale
        column = target.clamp(0, logits.shape[1] - 1)[:, None]
        has_target, top = column == target[:, None], logits.amax(1)
        of_target = (logits.gather(1, column) * has_target)[:, 0]
        if sweep.wants_moments:
            total, shifted = logits.sum(1), logits.sub_(top[:, None])
            logits = shifted.exp()
            moments = torch.stack(
                [shifted.mul_(logits).sum(1), torch.linalg.vector_norm(logits, dim=1).square(), total]
            )
        else:
            logits.sub_(top[:, None]).exp_()
        return cls(top + logits.sum(1).log(), of_target, logits, top, column, has_target, slope, moments)

    def gradient(self, logsumexp: Tensor) -> Tensor:
        """Return the loss's gradient with respect to the block's logits, without the transform's scale factor."""
        grad = self.exponentials.mul_((self.top - logsumexp).exp()[:, None])
        grad.scatter_(1, self.column, grad.gather(1, self.column) - self.has_target.to(grad.dtype))
        return grad if self.slope is None else grad.mul_(self.slope)


class _KernelBlock(NamedTuple):
    """The GPU version of `_Block`. The logits stay in their dtype, and their gradient overwrites them."""

    logsumexp: Tensor
    of_target: Tensor
    top: Tensor
    moments: Tensor | None
    logits: Tensor
    target: Tensor
    transform: LogitTransform

    @classmethod
    def of(cls, logits: Tensor, target: Tensor, sweep: Sweep) -> "_KernelBlock":
        from moe_kernels.triton_kernels.cross_entropy import logit_moments, logit_statistics

        transform = sweep.transform
        logsumexp, of_target, top = logit_statistics(logits, target, transform.scale, transform.cap)
        moments = logit_moments(logits, top, transform.scale, transform.cap) if sweep.wants_moments else None
        return cls(logsumexp, of_target, top, moments, logits, target, transform)

    def gradient(self, logsumexp: Tensor) -> Tensor:
        from moe_kernels.triton_kernels.cross_entropy import overwrite_with_gradient

        overwrite_with_gradient(self.logits, self.target, logsumexp, self.transform.scale, self.transform.cap)
        return self.logits


def _multiply_into(total: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right, beta=int(add))
    elif total.is_cuda and torch.version.hip is None and torch.cuda.get_device_capability(total.device)[0] >= 8:
        torch.addmm(total, left, right, total.dtype, beta=int(add), out=total)  # cuBLAS sums into fp32 itself
    elif add:
        total.add_(left @ right)
    else:
        total.copy_(left @ right)
