"""Sharding a run's model. A model that does not fit in memory is refused, and the error names flags that would help."""

import contextlib
import dataclasses
import warnings

import torch

from moe_parallel.apply import parallelize_model, plan_model
from moe_parallel.config import ParallelConfig
from moe_parallel.errors import UsageError, either
from moe_parallel.models.packing.apply import packing_unsupported_reason
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.options.optim import RouterOptions
from moe_parallel.planner.memory_plan import GIB, MemoryPlan, memory_plan_of
from moe_parallel.pretrained.files import read_stated_format
from moe_parallel.progress import working_on
from moe_parallel.train.model.trainable import Trainable, build_trainable


@working_on("Sharding the model")
def shard_for_run(trainable: Trainable, config: ParallelConfig, device: torch.device) -> Model:
    """Return the parallelized model, with its weights still on the meta device."""
    model, source = build_trainable(trainable), trainable.spec.configs
    if not may_merge(model, trainable.routers):
        config = dataclasses.replace(config, merged_tokens=None)
    if trainable.lora.trains_adapters and not source.is_local and read_stated_format(source):
        _require_room(plan_model(model, config, device), trainable, config, device)  # before sharding downloads it
    parallelize_model(model, config, device)
    if plan := memory_plan_of(model):
        _require_room(plan, trainable, config, device)
    return model


def _require_room(plan: MemoryPlan, trainable: Trainable, config: ParallelConfig, device: torch.device) -> None:
    if plan.least > plan.usable:
        could_take_lora = not (
            trainable.lora.trains_adapters or trainable.routers.router_bias_update_rate or trainable.frozen.given()
        )
        remedies = {
            "--load_model_dtype bfloat16": trainable.spec.dtype != torch.bfloat16,
            "--use_lora all": could_take_lora,
            "--replicate_degree 1": config.layout.replicate > 1,
            "--truncate_model_for_debug": True,
            "more nodes" if device.type == "cpu" else "more GPUs": True,
        }
        helpful = [remedy for remedy, helps in remedies.items() if helps]
        ways = ways_to_fit(plan) or (_ways_with_lora(trainable, config, device) if could_take_lora else "")
        raise UsageError(
            f"The weights, gradients and optimizer state need {plan.least / GIB:.1f} GiB on each rank, before any "
            f"activations, and {plan.usable / GIB:.1f} GiB are usable. {ways}Try {either(helpful)}."
        )


def ways_to_fit(plan: MemoryPlan, **first: str) -> str:
    """Return a sentence that names the cheapest sets of flags with which the run fits, or "" if there are none.

    Each set starts with the flags in `first`.
    """
    ways = [way.describe(**first) for way in plan.savers]
    return f"It would fit with {', or with '.join(ways)}. " if ways else ""


def _ways_with_lora(trainable: Trainable, config: ParallelConfig, device: torch.device) -> str:
    """Say how the run would fit with LoRA. All ranks call it."""
    with contextlib.suppress(UsageError), warnings.catch_warnings(action="ignore"):  # if it takes no such adapters
        with_lora = dataclasses.replace(trainable, lora=dataclasses.replace(trainable.lora, use_lora="all"))
        plan = plan_model(build_trainable(with_lora), config, device)
        return "It would fit with --use_lora all. " if plan.fits else ways_to_fit(plan, use_lora="all")
    return ""


def may_merge(model: Model, routers: RouterOptions) -> bool:
    """Whether a step's result is the same however its examples are split into micro-batches.

    The result differs with an auxiliary loss, which is computed per micro-batch. Merging also requires packing.
    """
    packs = packing_unsupported_reason(unwrap(model)) is None
    return packs and not routers.router_aux_loss_coef
