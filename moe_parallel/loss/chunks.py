"""Computing a head's logits for one chunk of tokens at a time, either as a matmul or through the head's forward."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from moe_kernels import fused
from moe_parallel.distributed.collectives import all_gather, raw_all_gather
from moe_parallel.distributed.local_weights import to_local_weight
from moe_parallel.loss.head import Head
from moe_parallel.loss.linear_head import Operands, Sweep
from moe_parallel.models.patching import override_attrs
from moe_parallel.models.vocabulary import rows_within, without_token_rows
from moe_parallel.planner.memory import logits_at_a_time

T = TypeVar("T")


def tokens_at_a_time(head: Head, hidden: Tensor, fused_itemsize: int | None = None) -> int:
    columns = -(-head.vocab_size // (head.group.size() if head.group else 1))
    trains = without_token_rows(head.module).weight.requires_grad
    return max(1, logits_at_a_time(hidden.device.type, fused_itemsize, trains) // columns)


def in_dtype_of_head(head: Head, hidden: Tensor) -> Tensor:
    """Cast fp32 hidden states, which a LayerNorm gives under autocast, to the dtype of the head's weight.

    They are left as they are if autocast is still on or the weight is a DTensor.
    """
    weight = without_token_rows(head.module).weight
    is_cast_anyway = type(weight) is DTensor or torch.is_autocast_enabled(hidden.device.type)
    return hidden if hidden.dtype != torch.float32 or is_cast_anyway else hidden.to(weight.dtype)


def as_matmul(head: Head, hidden: Tensor) -> tuple[Operands, Sweep] | None:
    """Return the operands and the `Sweep` of a head that is a plain matmul, or None for any other head.

    Under autocast, the operands have the autocast dtype.
    """
    layer, device_type = without_token_rows(head.module), hidden.device.type
    forward = head.forward if layer is head.module else layer.forward
    is_linear = isinstance(layer, nn.Linear) if head.group else getattr(forward, "__func__", None) is nn.Linear.forward
    if not is_linear or layer.bias is not None:
        return None
    if torch.is_autocast_enabled(device_type):
        hidden = hidden.to(torch.get_autocast_dtype(device_type))
    elif not head.group and layer.weight.dtype != hidden.dtype:
        return None
    weight = to_local_weight(layer.weight).to(hidden.dtype)
    # The ranks of a group must cut the same chunks, whether or not Triton works on each.
    chunk_size = tokens_at_a_time(head, hidden, hidden.itemsize if not head.group and fused.fuses(hidden) else None)
    row_ids, rows = rows_within(head.module, head.first_row, len(weight))
    sweep = Sweep(transform=head.transform, chunk_size=chunk_size, group=head.group, row_ids=row_ids)
    return Operands(hidden, weight, rows.to(hidden)), sweep


def map_checkpointed(head: Head, function: Callable[..., T], chunks: Iterable[tuple[Tensor, ...]]) -> list[T]:
    """Return `function(logits, *others)` for each chunk, which has the hidden states and then the others.

    The backward recomputes the logits.
    """
    forward = head.vocab_shard.forward if head.vocab_shard else head.forward
    # Once for all chunks, whose number differs between ranks. And in graph mode nothing else keeps them gathered.
    weights = {
        (module, name): to_local_weight(getattr(module, name))
        for module in head.module.modules()
        for name, _ in module.named_parameters(recurse=False)
    }

    def of_chunk(hidden: Tensor, *others: Tensor) -> T:
        with override_attrs(weights):
            logits = head.transform(forward(hidden).float())
        return function(logits, *others)

    return [checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks]


def losses_of_logits(group: ProcessGroup | None, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's loss and its logsumexp.

    If `group` shards the vocabulary, the ranks' losses add up to the token's loss.
    """
    logsumexp = logits.logsumexp(1)
    if group is not None:
        logsumexp = all_gather(logsumexp[None], 0, group).logsumexp(0)
    of_target, _ = _logits_of_targets(logits, targets)
    return logsumexp / (group.size() if group else 1) - of_target, logsumexp


@torch.no_grad()
def is_likeliest(group: ProcessGroup | None, logits: Tensor, targets: Tensor) -> Tensor:
    """Whether no token is likelier than the target. In a `group`, only the rank with the target's row gives True."""
    top = logits.amax(1) if group is None else raw_all_gather(logits.amax(1)[None], group).amax(0)
    of_target, is_here = _logits_of_targets(logits, targets)
    return (of_target >= top) & is_here


def _logits_of_targets(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each target's logit, and whether the target is in this rank's shard. If it is not, the logit is 0."""
    column = targets.clamp(0, logits.shape[1] - 1)
    is_here = column == targets
    return logits.gather(1, column[:, None])[:, 0] * is_here, is_here
