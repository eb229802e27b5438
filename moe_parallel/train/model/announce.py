"""Logging a run's model, layout, memory plan and trainable parameters before it loads its weights."""

import socket

import torch
import torch.distributed as dist

from moe_parallel.data.batching.loader import Loader
from moe_parallel.distributed.layout import as_flags
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.distributed.shards import local
from moe_parallel.errors import counted, logger, warn
from moe_parallel.experts.module import sharded_experts
from moe_parallel.lora.kinds import describe_trainable
from moe_parallel.models.adapted import is_adapted
from moe_parallel.models.attention.choice import chosen_kernels
from moe_parallel.models.moe.frozen import frozen_weights
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.parallel.compile import compiler_of
from moe_parallel.planner.memory_plan import GIB, memory_plan_of
from moe_parallel.pretrained.spec import spec_of
from moe_parallel.state import get_state
from moe_parallel.train.launch.ranks import LESS_MEMORY
from moe_parallel.train.model.sharding import ways_to_fit


def announce_model(model: Model) -> None:
    state, spec = get_state(model), spec_of(model)
    assert spec.source is not None and spec.dtype is not None
    stored, computed = (str(dtype).removeprefix("torch.") for dtype in (spec.dtype, state.compute_dtype))
    is_widened = state.compute_dtype.itemsize > spec.dtype.itemsize
    commit = f" at commit {spec.source.commit[:10]}" if spec.source.commit else ""
    logger.info(
        f"Model: {spec.source}{commit}, with {stored} weights. Computation is in {computed}"
        + (f", because this device has no {stored} instructions." if is_widened else ".")
    )
    experts = sharded_experts(model)
    ranks = counted(dist.get_world_size(), f"{state.device.type.upper()} rank")
    logger.info(
        f"Layout: {ranks}, with {as_flags(state.layout)}. "
        + (f"The experts use the {experts[0].backend} backend." if experts else "No experts are sharded.")
    )
    _say_if_gpus_are_idle(state.device)
    if kernels := chosen_kernels(unwrap(model), state.device, state.compute_dtype):
        logger.info(f"Attention over packed sequences uses {' and '.join(kernel.title for kernel in kernels)}.")
    if frozen := frozen_weights(model).values():
        formats = dict.fromkeys(weight.format.title if weight.format else stored for weight in frozen)
        size = sum(local(part).nbytes for weight in frozen for part in weight.parts().values())
        place = ", in host memory" if "experts" in state.config.offload else ""
        logger.info(f"Frozen experts: {' and '.join(formats)}, {size / GIB:.1f} GiB per rank{place}.")
    plan = memory_plan_of(model)
    assert plan is not None and plan.memory is not None
    logger.info(
        f"Memory: each rank needs about {plan.memory.peak / GIB:.1f} GiB, and has {plan.usable / GIB:.1f} GiB "
        f"available. Activation checkpointing: {plan.describe()}."
    )
    compiled = "compiled" if compiler_of(model) else "not compiled"
    unsharded = " FSDP keeps the weights gathered and reduces the gradients once per step (no_sync)."
    logger.info(
        f"The layers are {'compiled as one graph' if state.config.uses_simple_fsdp else compiled}."
        + ("" if plan.reshard_after_forward else unsharded)
    )
    if not plan.memory.fits(plan.usable):
        verdict = "will not" if plan.memory.peak > plan.usable else "may not"
        warn(
            f"This run {verdict} fit in memory. {ways_to_fit(plan)}{LESS_MEMORY} To list the layouts that fit, run "
            "moe-parallel plan."
        )
    if (chunks := state.config.dispatch_chunks) != 1 and state.layout.expert != 1:
        logger.info(f"The experts' all-to-alls are pipelined in {chunks} chunks.")
    logger.info(f"{'LoRA' if is_adapted(model) else 'This run'} trains {describe_trainable(model)}.")


def _say_if_gpus_are_idle(device: torch.device) -> None:
    if device.type == "cpu":
        return
    visible = torch.get_device_module(device.type).device_count()
    if (used := gather_objects(host := socket.gethostname()).count(host)) < visible:
        logger.info(
            f"This run uses {used} of the {visible} GPUs that are visible on this node. To use them all, start it with "
            f"torchrun --nproc_per_node {visible}."
        )


def announce(model: Model, loader: Loader, steps: int) -> None:
    announce_model(model)
    logger.info(f"Training for {steps:,} steps at a global batch size of {loader.global_batch_size:,}.")
    if loader.merge_up_to and loader.merge_up_to > (get_state(model).config.max_tokens or 0):
        logger.info(f"A step's micro-batches are merged into packed sequences of up to {loader.merge_up_to:,} tokens.")
