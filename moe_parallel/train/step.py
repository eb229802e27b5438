"""One step of training."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from moe_parallel.data.loader import Step
from moe_parallel.errors import UsageError, some, warn
from moe_parallel.loss.aux_loss import load_balancing_loss_share
from moe_parallel.loss.causal_lm import forward_with_loss, model_inputs
from moe_parallel.models.structure import top_k_of
from moe_parallel.optim.adamw import AdamW
from moe_parallel.optim.grad_norm import clip_factor, total_norm
from moe_parallel.parallel.speed import accumulating


def train_step(
    model: Any, optimizer: AdamW, step: Step, aux_coef: float, max_grad_norm: float, loss_scale: float = 1.0
) -> dict[str, Any]:
    """Take one step, unless it has no targets or its gradient is not finite. Return its metrics."""
    losses = accumulate_gradients(model, step, aux_coef, loss_scale)
    named = [
        pair for group in optimizer.param_groups for pair in zip(group["param_names"], group["params"], strict=True)
    ]
    if idle := [name for name, parameter in named if parameter.grad is None]:
        warn(f"The loss does not depend on {some(idle)}, so they are not trained.")
    with record_function("gradient norm"):
        norm = total_norm([parameter.grad for _, parameter in named if parameter.grad is not None]) / loss_scale
    factor = clip_factor(norm, max_grad_norm or math.inf) / loss_scale
    # The device decides whether to skip, so the host reads nothing back until all the step's work is launched.
    optimizer.step(factor.where(norm.isfinite() & (step.num_targets > 0), math.nan))
    loss, aux_loss, grad_norm = torch.cat([losses, norm[None]]).tolist()
    values: dict[str, Any] = {"loss": loss, **({"aux_loss": aux_loss} if aux_coef else {}), "grad_norm": grad_norm}
    if not (step.num_targets and math.isfinite(grad_norm)):
        values["skipped"] = True
        optimizer.uncount_step()
    optimizer.zero_grad()
    return values


def accumulate_gradients(model: Any, step: Step, aux_coef: float, loss_scale: float = 1.0) -> Tensor:
    """Add the gradient of the step's loss, and return that loss and the auxiliary one.

    The loss is the mean over the target tokens of all ranks and micro-batches. The auxiliary loss is the mean over the
    micro-batches.
    """
    shares = []
    for batch in step.batches:
        with accumulating(model, last=batch is step.batches[-1]):
            with record_function("forward"):
                summed, _, router_logits = forward_with_loss(model, model_inputs(batch), router_logits=aux_coef > 0)
                loss, aux_loss = summed / max(step.num_targets, 1), torch.zeros_like(summed)
                if aux_coef:
                    aux_loss = _aux_loss(model, router_logits, batch["attention_mask"]) / len(step.batches)
            with record_function("backward"):
                # The ranks' shares add up to the loss, and their gradients are averaged.
                ((loss + aux_coef * aux_loss) * (dist.get_world_size() * loss_scale)).backward()
        shares.append(torch.stack([loss, aux_loss]).detach())
    losses = torch.stack(shares).sum(0)
    dist.all_reduce(losses)
    return losses


def _aux_loss(model: Any, router_logits: Any, mask: Tensor) -> Tensor:
    if not router_logits:
        raise UsageError("This model does not return its router logits. Set --router_aux_loss_coef 0.")
    return load_balancing_loss_share(router_logits, mask, top_k_of(model.config.get_text_config()))
