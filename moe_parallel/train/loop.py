"""The training loop."""

import itertools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import get_scheduler

from moe_parallel.data.loader import Loader, Step, prefetched
from moe_parallel.messages import UsageError, notice, some, warn
from moe_parallel.parallel.grad_norm import clip_factor, total_norm
from moe_parallel.train.aux_loss import balance_loss_share
from moe_parallel.train.evaluation import evaluate
from moe_parallel.train.loss import forward_with_loss, model_inputs
from moe_parallel.train.metrics import Metrics
from moe_parallel.train.optimizer import AdamW
from moe_parallel.train.options import Options
from moe_parallel.train.stability import Stability


def train(
    model: Any,
    optimizer: AdamW,
    loader: Loader,
    held_out: Loader | None,
    steps: int,
    options: Options,
    stability: Stability,
    metrics: Metrics,
) -> None:
    schedule = get_scheduler(options.lr_scheduler_type, optimizer, options.num_warmup_steps, steps)
    updates = 0
    for number, step in enumerate(prefetched(itertools.islice(loader, steps), metrics.device), 1):
        learning_rate = schedule.get_last_lr()[0]  # of the first group, which follows --learning_rate
        values = train_step(
            model, optimizer, step, options.router_aux_loss_coef, options.max_grad_norm, stability.scale
        )
        if number < steps:
            schedule.step()
        updates += not values.get("skipped")

        metrics.count(step)
        if held_out and (number == steps or number % (options.eval_steps or steps) == 0):
            with metrics.paused():
                values["eval_loss"] = evaluate(model, held_out, metrics.device)
        if number % options.logging_steps == 0 or number == steps or "eval_loss" in values:
            epoch = number / loader.steps_per_epoch
            metrics.log({"step": number, "epoch": epoch, **values, "learning_rate": learning_rate})
        if not step.num_targets:
            notice(f"Step {number} is skipped: none of its rows has a target.")
        stability.record(number, math.isfinite(values["grad_norm"]))
    metrics.finish()
    if not updates:
        raise UsageError("Every step was skipped, so nothing was learned and nothing is saved. See the reasons above.")


def train_step(
    model: Any, optimizer: AdamW, step: Step, aux_coef: float, max_grad_norm: float, loss_scale: float = 1.0
) -> dict[str, Any]:
    """Take one step, unless it has no targets or its gradient is not finite. Return its metrics."""
    losses = accumulate_gradients(model, step, aux_coef, loss_scale)
    if idle := [name for name, p in model.named_parameters() if p.requires_grad and p.grad is None]:
        warn(f"The loss does not depend on {some(idle)}, so they are not trained.")
    norm = total_norm([p.grad for p in model.parameters() if p.grad is not None]) / loss_scale
    loss, aux_loss, grad_norm = torch.cat([losses, norm[None]]).tolist()
    values: dict[str, Any] = {"loss": loss, **({"aux_loss": aux_loss} if aux_coef else {}), "grad_norm": grad_norm}
    if not (step.num_targets and math.isfinite(grad_norm)):
        values["skipped"] = True
        optimizer.zero_grad()
    optimizer.step(clip_factor(norm, max_grad_norm or math.inf) / loss_scale)
    optimizer.zero_grad()
    return values


def accumulate_gradients(model: Any, step: Step, aux_coef: float, loss_scale: float = 1.0) -> Tensor:
    """Add the gradient of the step's loss, and return that loss and the auxiliary one.

    The loss is the mean over the target tokens of all ranks and micro-batches. The auxiliary loss is the mean over the
    micro-batches.
    """
    shares = []
    for batch in step.batches:
        summed, _, router_logits = forward_with_loss(model, model_inputs(batch), router_logits=aux_coef > 0)
        loss, aux_loss = summed / max(step.num_targets, 1), torch.zeros_like(summed)
        if aux_coef:
            if not router_logits:
                raise UsageError("This model does not return its router logits. Set --router_aux_loss_coef 0.")
            top_k = model.config.get_text_config().num_experts_per_tok
            aux_loss = balance_loss_share(router_logits, batch["attention_mask"], top_k) / len(step.batches)
        # The ranks' shares add up to the loss, and their gradients are averaged.
        ((loss + aux_coef * aux_loss) * (dist.get_world_size() * loss_scale)).backward()
        shares.append(torch.stack([loss, aux_loss]).detach())
    losses = torch.stack(shares).sum(0)
    dist.all_reduce(losses)
    return losses
