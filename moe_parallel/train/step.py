"""The forward and the backward of a step's micro-batches."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from moe_parallel.data.loader import Step
from moe_parallel.errors import UsageError
from moe_parallel.loss.aux_loss import load_balancing_loss_share
from moe_parallel.loss.causal_lm import model_inputs, normalize_loss
from moe_parallel.loss.cross_entropy import summed_cross_entropy
from moe_parallel.loss.head import reduce_at_head
from moe_parallel.models.structure import top_k_of
from moe_parallel.models.wrappers import Model
from moe_parallel.parallel.fsdp import no_sync
from moe_parallel.state import get_state


def accumulate_gradients(model: Model, step: Step, aux_coef: float, loss_scale: float = 1.0) -> Tensor:
    """Add the gradient of the step's loss, and return that loss and the auxiliary one.

    The loss is the mean over the target tokens of all ranks and micro-batches. The auxiliary loss is the mean over the
    micro-batches.
    """
    shares, has_room = [], not get_state(model).reshards_after_forward
    for batch in step.batches:
        with no_sync(model) if has_room and batch is not step.batches[-1] else contextlib.nullcontext():
            with record_function("forward"):
                reduced = reduce_at_head(model, model_inputs(batch), summed_cross_entropy, router_logits=aux_coef > 0)
                loss, aux_loss = normalize_loss(reduced.value, step.num_targets), torch.zeros_like(reduced.value)
                if aux_coef:
                    aux_loss = _aux_loss(model, reduced.router_logits, batch["attention_mask"]) / len(step.batches)
            with record_function("backward"):
                # The ranks' shares add up to the loss, and their gradients are averaged.
                ((loss + aux_coef * aux_loss) * (dist.get_world_size() * loss_scale)).backward()
        shares.append(torch.stack([loss, aux_loss]).detach())
    losses = torch.stack(shares).sum(0)
    dist.all_reduce(losses)
    return losses


def _aux_loss(model: Model, router_logits: Any, mask: Tensor) -> Tensor:
    if not router_logits:
        raise UsageError("This model does not return its router logits. Set --router_aux_loss_coef 0.")
    return load_balancing_loss_share(router_logits, mask, top_k_of(model.config.get_text_config()))
