"""Choosing what to spend a device's memory on, and refusing a run that has too little."""

import dataclasses
import os
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from moe_parallel.distributed.devices import free_memory
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.planner.gpus import NCCL_BYTES
from moe_parallel.planner.memory import Memory, estimate
from moe_parallel.planner.profile import ModelProfile, Workload

GIB = 2**30
# The system kills a process that runs out of host memory, with no message. So on a CPU some is left.
_USABLE_HOST_SHARE = 0.9


class MemoryPlan(NamedTuple):
    activation_checkpointing: str
    reshard_after_forward: bool = True
    memory: Memory | None = None  # by the estimate, if there is one
    least: int = 0  # the peak with no tokens at all
    usable: int = 0  # bytes on the rank that has the fewest

    def applied_to(self, workload: Workload) -> Workload:
        return dataclasses.replace(
            workload,
            activation_checkpointing=self.activation_checkpointing,
            reshard_after_forward=self.reshard_after_forward,
        )


def plan_memory(model: ModelProfile, workload: Workload, usable: int) -> MemoryPlan:
    """Where activation checkpointing is "auto", take the fastest mode that fits, or else the leanest."""

    def memory_of(plan: MemoryPlan) -> Memory:
        return estimate(model, plan.applied_to(workload))

    modes = [workload.activation_checkpointing]
    if modes == ["auto"]:
        can_checkpoint = getattr(model.base, "supports_gradient_checkpointing", False)
        modes = ["none", "selective", "full"] if can_checkpoint else ["none"]
    plans = list(map(MemoryPlan, modes))
    plan = next((plan for plan in plans if memory_of(plan).fits(usable)), plans[-1])
    least = estimate(model, dataclasses.replace(plan.applied_to(workload), tokens=0, accumulation=1)).peak
    # Only where that fits with ease, since it saves little.
    if memory_of(unsharded := plan._replace(reshard_after_forward=False)).fits(usable / 2):
        plan = unsharded
    return plan._replace(memory=memory_of(plan), least=least, usable=usable)


def usable_bytes(model: nn.Module, device: torch.device) -> int:
    """On the rank that has the fewest, counting what the model already takes. A node's CPU ranks share its memory."""
    node = os.environ.get("GROUP_RANK", "0") if device.type == "cpu" else str(dist.get_rank())
    usable = free_memory(device)
    if device.type == "cpu":
        usable = int(usable * _USABLE_HOST_SHARE)
    elif dist.get_world_size() > 1:
        usable = max(usable - NCCL_BYTES, 0)
    taken = sum(p.nbytes for p in model.parameters() if not p.is_meta and p.device == device)
    reports = gather_objects((node, usable, taken))
    return min(usable // sum(other == node for other, *_ in reports) + taken for node, usable, taken in reports)
