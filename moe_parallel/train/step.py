"""The forward and backward passes of a step's micro-batches."""

import contextlib
import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from moe_parallel.data.batching.loader import Step
from moe_parallel.errors import UsageError
from moe_parallel.loss.causal_lm import model_inputs, normalize_loss
from moe_parallel.loss.cross_entropy import summed_cross_entropy
from moe_parallel.loss.head import reduce_at_head
from moe_parallel.loss.routers import RouterLossWeights, add_router_losses
from moe_parallel.models.wrappers import Model
from moe_parallel.parallel.fsdp import keeping_frozen_weights, no_replica_sync, no_sync
from moe_parallel.state import get_state


def accumulate_gradients(
    model: Model,
    step: Step,
    aux_coef: float,
    loss_scale: float = 1.0,
    *,
    z_coef: float = 0.0,
    after_forward: Callable[[Tensor], None] | None = None,
) -> Tensor:
    """Add the gradient of the step's loss, and return that loss, the auxiliary one, the z-loss and the token accuracy.

    The loss is the mean over the target tokens of all ranks and micro-batches, and the z-loss over all their tokens.
    The auxiliary loss is the mean over the micro-batches. `after_forward` gets how often each of a micro-batch's
    computed tokens counts, which is 0 for padding.
    """
    shares, has_room = [], not get_state(model).reshards_after_forward
    accumulating = no_sync if has_room else no_replica_sync
    finishing = keeping_frozen_weights if has_room else contextlib.nullcontext
    num_tokens = _count_tokens(step, get_state(model).device) if z_coef else 0
    weights = RouterLossWeights(
        aux_coef=aux_coef or None, z_coef=z_coef, micro_batches=len(step.batches), num_tokens=num_tokens
    )
    for batch in step.batches:
        with finishing(model) if batch is step.batches[-1] else accumulating(model):
            with record_function("forward"):
                wants_logits = bool(aux_coef or z_coef)
                correct = torch.zeros((), device=get_state(model).device)
                reducer = functools.partial(summed_cross_entropy, correct=correct)
                reduced = reduce_at_head(model, model_inputs(batch), reducer, router_logits=wants_logits)
                if wants_logits and not reduced.router_logits:
                    raise UsageError(
                        "This model does not return its router logits. Leave out --router_aux_loss_coef and "
                        "--router_z_loss_coef."
                    )
                mask = batch["attention_mask"] if reduced.router_mask is None else reduced.router_mask
                loss = normalize_loss(reduced.value, step.num_targets)
                total, aux_loss, z_loss = add_router_losses(loss, model, reduced.router_logits, mask, weights)
                if after_forward:
                    after_forward(mask)
            with record_function("backward"):
                # The ranks' shares add up to the loss, and their gradients are averaged.
                (total * (dist.get_world_size() * loss_scale)).backward()
        shares.append(torch.stack([loss, aux_loss, z_loss, normalize_loss(correct, step.num_targets)]).detach())
    losses = torch.stack(shares).sum(0)
    dist.all_reduce(losses)
    return losses


def _count_tokens(step: Step, device: torch.device) -> Tensor:
    """Return the number of non-padding tokens in the step, summed over all ranks.

    Each rank of a tensor- or context-parallel group counts the shared batch, since each has all its router logits.
    """
    count = torch.full((), sum(int(batch["attention_mask"].sum()) for batch in step.batches), device=device)
    dist.all_reduce(count)
    return count
