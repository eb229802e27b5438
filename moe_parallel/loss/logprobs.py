"""Each target's log-probability, for preference tuning and RL, with no full logits.

Shapes: B sequences of T tokens, N of this rank's targets, H hidden size.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moe_parallel.distributed.collectives import all_reduce
from moe_parallel.errors import UsageError
from moe_parallel.loss.chunks import (
    as_matmul,
    in_dtype_of_head,
    is_likeliest,
    losses_of_logits,
    map_checkpointed,
    tokens_at_a_time,
)
from moe_parallel.loss.head import Head, reduce_at_head
from moe_parallel.loss.linear_head import Operands, Sweep, sweep_logits
from moe_parallel.models.packing.apply import without_padding
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.state import get_state


class Statistics(NamedTuple):
    """Statistics of each next-token distribution, with no gradient."""

    is_likeliest: Tensor  # whether the target is
    entropy: Tensor
    log_sum_of_squares: Tensor  # of the probabilities
    mean_logit: Tensor


class Scores(NamedTuple):
    """The result of `score_tokens`. The log-probabilities and statistics are [B, T - 1], and 0 without a target."""

    logprobs: Tensor
    statistics: Statistics | None
    router_logits: Any  # of each MoE layer, if they were asked for
    router_mask: Tensor  # how often each of their tokens occurs in the batch


def token_logprobs(
    model: nn.Module, batch: Mapping[str, Any], *, temperature: float = 1.0, share_prefixes: bool = True
) -> Tensor:
    """Run the model on a batch, and return the log-probability of each target token, with gradients.

    Every rank of a tensor or context group gets the whole result.

    Args:
        model: A causal language model.
        batch: The model's inputs and `labels`, as in `causal_lm_loss`. The batch may be packed, or padded on either
            side. Padding is not computed.
        temperature: The number that the logits are divided by.
        share_prefixes: If several examples start with the same tokens, such as the prompt of a preference pair, compute
            that prefix only once.

    Returns:
        An fp32 tensor with the log-probability of each token of `labels[:, 1:]`. It is 0 where the label is -100, and
            at the first token of each packed example.
    """
    return score_tokens(model, batch, temperature, share_prefixes=share_prefixes).logprobs


def score_tokens(
    model: Model,
    batch: Mapping[str, Any],
    temperature: float,
    *,
    wants_statistics: bool = False,
    router_logits: bool = False,
    forward: Callable[..., Any] | None = None,
    share_prefixes: bool = True,
) -> Scores:
    """Return the targets' log-probabilities, and on request their `Statistics` and the router logits.

    `router_logits` and `forward` are as for `reduce_at_head`.
    """
    if not 0 < temperature < math.inf:
        raise UsageError(f"temperature is {temperature}. Give a number above 0.")
    run, places = without_padding(unwrap(model), batch)
    reducer = functools.partial(_scores_of_targets, temperature, wants_statistics)
    reduced = reduce_at_head(model, run, reducer, router_logits, forward, share_prefixes)
    device, shape = reduced.value.device, batch["labels"].shape
    positions = reduced.positions if places is None else places.to(device, non_blocking=True)[reduced.positions]
    values = reduced.value if reduced.rows is None else reduced.value.index_select(1, reduced.rows)
    whole = values.new_zeros(len(values), shape.numel()).index_copy(1, positions, values)
    for group in _groups_that_share_out_targets(model):
        whole = all_reduce(whole, group)
    logprobs, *others = whole.unflatten(1, shape)[..., :-1]
    statistics = Statistics(others[0] > 0, *(each.detach() for each in others[1:])) if others else None
    mask = reduced.router_mask
    return Scores(
        logprobs, statistics, reduced.router_logits, torch.ones(run["labels"].shape) if mask is None else mask
    )


def _groups_that_share_out_targets(model: Model) -> list[ProcessGroup]:
    state = get_state(model)
    kinds = ("context",) if state.layout.loss_parallel else ("tensor", "context")
    return [state.meshes.groups[kind] for kind in kinds if state.meshes and kind in state.meshes.groups]


def _scores_of_targets(
    temperature: float, wants_statistics: bool, head: Head, hidden: Tensor, targets: Tensor
) -> Tensor:
    """Return the log-probabilities [1, N], with any `Statistics` stacked below them. This is the `Reducer`."""
    head = replace(head, transform=head.transform.at_temperature(temperature))
    hidden, targets = in_dtype_of_head(head, hidden), targets - head.first_row
    if matmul := as_matmul(head, hidden):
        operands, sweep = matmul
        sweep = replace(sweep, wants_moments=wants_statistics)
        losses, sums = _LinearTokenLosses.apply(*operands, targets, sweep, torch.is_grad_enabled())
    else:
        chunks = zip(*(each.split(tokens_at_a_time(head, hidden)) for each in (hidden, targets)), strict=True)
        of_chunks = map_checkpointed(head, functools.partial(_chunk_losses, head.group, wants_statistics), chunks)
        losses, sums = (torch.cat(each, dim=-1) for each in zip(*of_chunks, strict=True))
    if head.group is not None:
        # Each rank's part has the gradient of the whole, which the backward of the sum hands to all.
        losses, sums = all_reduce(losses, head.group), all_reduce(sums, head.group) if wants_statistics else sums
    if not wants_statistics:
        return -losses[None]
    hits, negative_entropy, squares, total = sums
    return torch.stack([-losses, hits, -negative_entropy, squares.log(), total / head.vocab_size])


def _chunk_losses(
    group: ProcessGroup | None, wants_statistics: bool, logits: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a chunk's token losses and the sums for its `Statistics`, as `_LinearTokenLosses` does, for any head."""
    losses, logsumexp = losses_of_logits(group, logits, targets)
    if not wants_statistics:
        return losses, losses.new_empty(0, len(losses))
    with torch.no_grad():
        logprobs = logits - logsumexp[:, None]
        sums = [(logprobs.exp() * logprobs).sum(1), (2 * logprobs).exp().sum(1), logits.sum(1)]
    return losses, torch.stack([is_likeliest(group, logits, targets), *sums])


class _LinearTokenLosses(torch.autograd.Function):
    """Returns each token's loss, and the sums for its `Statistics`.

    A hidden state's gradient is the gradient of its own token's loss, times one scalar. So with a frozen head the
    forward computes that gradient, and the backward only scales it. A trainable head needs those scalars first, so its
    backward recomputes the logits.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor, targets: Tensor, sweep: Sweep, has_backward: bool
    ) -> tuple[Tensor, Tensor]:
        of_hidden, *of_head = ctx.needs_input_grad[:3]
        # In fp16 it would underflow without the loss scale.
        is_early = has_backward and of_hidden and not any(of_head) and hidden.dtype != torch.float16
        with torch.autocast(hidden.device.type, enabled=False):
            swept = sweep_logits(Operands(hidden, weight, rows), targets, sweep, (is_early, False, False))
        ctx.save_for_backward(*([swept.grads[0]] if is_early else [hidden, weight, rows, targets]))
        ctx.sweep, ctx.dtype = replace(sweep, wants_moments=False), hidden.dtype
        sums = swept.losses.new_empty(0, len(hidden))
        if swept.moments is not None:
            sums = torch.cat([swept.is_likeliest[None], swept.moments])
        ctx.mark_non_differentiable(sums)
        return swept.losses, sums

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        factors, saved = grads[0] * ctx.sweep.transform.scale, ctx.saved_tensors
        of_head: list[Tensor | None]
        of_hidden, of_head = saved[0], [None, None]
        if len(saved) > 1:
            with torch.autocast(factors.device.type, enabled=False):
                swept = sweep_logits(Operands(*saved[:3]), saved[3], ctx.sweep, ctx.needs_input_grad[:3], factors)
            of_hidden, *of_head = swept.grads
        found = (None if of_hidden is None else of_hidden * factors[:, None], *of_head)
        return *(None if grad is None else grad.to(ctx.dtype) for grad in found), None, None, None
