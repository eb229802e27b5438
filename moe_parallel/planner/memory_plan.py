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
    recompute: str
    stays_gathered: bool = False
    memory: Memory | None = None  # by the estimate, if there is one
    least: int = 0  # the peak with no tokens at all
    usable: int = 0  # bytes on the rank that has the fewest


def plan_memory(model: ModelProfile, run: Workload, usable: int) -> MemoryPlan:
    """Where `run.recompute` is "auto", the fastest mode that fits, or else the leanest."""
    modes = ["none", "selective", "full"] if run.recompute == "auto" else [run.recompute]
    if run.recompute == "auto" and not getattr(model.base, "supports_gradient_checkpointing", False):
        modes = ["none"]
    runs = [dataclasses.replace(run, recompute=mode) for mode in modes]
    run = next((run for run in runs if estimate(model, run).fits(usable)), runs[-1])
    # Only where that fits with ease, since it saves little.
    stays = estimate(model, gathered := dataclasses.replace(run, stays_gathered=True)).fits(usable / 2)
    least = estimate(model, dataclasses.replace(run, tokens=0, accumulation=1)).peak
    return MemoryPlan(run.recompute, stays, estimate(model, gathered if stays else run), least, usable)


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
