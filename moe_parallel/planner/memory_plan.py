"""Choosing what to spend a device's memory on, and refusing a run that has too little."""

import bisect
import dataclasses
import itertools
import math
import os
from collections import Counter
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from moe_parallel.config import AC_MODES, LAYER_MODES, RECOMPUTES_EXPERTS
from moe_parallel.distributed.devices import USABLE_HOST_SHARE, free_memory
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.models.patching import find_attached
from moe_parallel.planner.activations import kept_bytes
from moe_parallel.planner.gpus import NCCL_BYTES
from moe_parallel.planner.memory import Memory, estimate, host_bytes
from moe_parallel.planner.profile import ModelProfile, Workload
from moe_parallel.planner.savers import WayToFit
from moe_parallel.state import holder_of

GIB = 2**30


class MemoryPlan(NamedTuple):
    activation_checkpointing: str  # "auto" where the layers have modes of their own, or where nothing is estimated
    reshard_after_forward: bool = True
    layer_modes: tuple[str, ...] = ()
    tokens: int = 0  # the most in a micro-batch
    memory: Memory | None = None  # by the estimate, if there is one
    least: int = 0  # the peak with no tokens at all
    usable: int = 0  # bytes on the rank that has the fewest
    host: dict[str, int] | None = None  # the bytes that a rank offloads, by kind
    savers: tuple[WayToFit, ...] = ()  # where it does not fit
    is_tiled: bool = False

    def applied_to(self, workload: Workload) -> Workload:
        return dataclasses.replace(
            workload,
            activation_checkpointing=self.activation_checkpointing,
            reshard_after_forward=self.reshard_after_forward,
            layer_modes=self.layer_modes,
            is_tiled=self.is_tiled,
            tokens=self.tokens,
        )

    @property
    def modes(self) -> set[str]:
        return set(self.layer_modes or [self.activation_checkpointing])

    @property
    def fits(self) -> bool:
        return self.memory is not None and self.memory.fits(self.usable)

    def describe(self) -> str:
        """Describe the checkpointing, such as "selective" or "attention in 20 layers and selective in 28"."""
        counts = list(Counter(self.layer_modes).items())
        if len(counts) < 2:
            return (counts[0][0] if counts else self.activation_checkpointing) + (", in tiles" * self.is_tiled)
        return f"{counts[0][0]} in {counts[0][1]} layers and {counts[1][0]} in {counts[1][1]}"


def plan_memory(
    model: ModelProfile, workload: Workload, usable: int, merged_tokens: int | None = None, of_host: float = math.inf
) -> MemoryPlan:
    """Choose the activation checkpointing and the micro-batch size for `usable` bytes of memory.

    Under "auto", the plan keeps as many activations as fit, or as few as possible if nothing fits. Micro-batches grow
    to `merged_tokens`, or to half of that and so on, as far as they fit without "auto" recomputing any expert.
    Where recomputing the experts is not enough, the layers run in tiles. `of_host` limits what "auto" offloads.
    """
    tokens = merged_tokens or 0
    while tokens > workload.tokens:
        accumulation = 1 if tokens >= workload.tokens * workload.accumulation else workload.accumulation
        plan = _plan(model, dataclasses.replace(workload, tokens=tokens, accumulation=accumulation), usable, of_host)
        modes = plan.layer_modes or [plan.activation_checkpointing]
        if (
            plan.fits
            and not plan.is_tiled
            and (workload.activation_checkpointing != "auto" or modes[0] not in RECOMPUTES_EXPERTS)
        ):
            return plan
        tokens //= 2
    return _plan(model, workload, usable, of_host)


def _plan(model: ModelProfile, workload: Workload, usable: int, of_host: float) -> MemoryPlan:
    def memory_of(plan: MemoryPlan) -> Memory:
        return estimate(model, plan.applied_to(workload))

    def host_holds(plan: MemoryPlan) -> bool:
        return sum(host_bytes(model, plan.applied_to(workload)).values()) <= of_host

    plans = [MemoryPlan(workload.activation_checkpointing)]
    if workload.activation_checkpointing == "auto":
        can_checkpoint = getattr(model.base, "supports_gradient_checkpointing", False)
        plans = _from_fastest_to_leanest(model, workload) if can_checkpoint else [MemoryPlan("none")]
        if can_checkpoint and "activations" in workload.storage.offload:
            # More would take the host's link longer than its recompute takes the GPU.
            plans = [MemoryPlan("auto", layer_modes=("attention",) * len(model.layer_sizes)), MemoryPlan("full")]
        if not model.checkpoints_by_layer:
            plans = [plan for plan in plans if not plan.layer_modes]
    plans = [plan._replace(tokens=workload.tokens) for plan in plans]
    # A layer's first recompute needs room of its own, so the plan with none is tried apart.
    fastest = 0
    if len(plans) > 1 and not memory_of(plans[0]).fits(usable):
        fastest = bisect.bisect(plans, False, 1, len(plans) - 1, key=lambda plan: memory_of(plan).fits(usable))
    plan = plans[fastest]
    if not (memory_of(plan).fits(usable) and host_holds(plan)) or plan.modes == {"full"}:
        # Tiles cost less than repeating the attention of a long example, so each mode is tried with them.
        lean = [each for each in plans if each.modes in ({mode} for mode in RECOMPUTES_EXPERTS)]
        tried = [each._replace(is_tiled=is_tiled) for each in lean for is_tiled in (False, workload.may_tile)]
        tried = [each for each in tried if not each.is_tiled or each.applied_to(workload).tiles > 1]
        plan = next((each for each in tried if memory_of(each).fits(usable) and host_holds(each)), [plan, *tried][-1])
    least = estimate(model, dataclasses.replace(plan.applied_to(workload), tokens=0, accumulation=1)).peak
    # Only where that fits with ease, since it saves little.
    if memory_of(unsharded := plan._replace(reshard_after_forward=False)).fits(usable / 2):
        plan = unsharded
    return plan._replace(
        memory=memory_of(plan), least=least, usable=usable, host=host_bytes(model, plan.applied_to(workload))
    )


def _useful_modes(model: ModelProfile, workload: Workload) -> list[str]:
    """Return the checkpointing modes from the fastest to the smallest, without any that is both slower and larger.

    "projections" sends the tokens again, whereas "selective" repeats the dense matmuls. So "projections" is faster only
    on fast links.
    """
    modes = list(reversed(LAYER_MODES))
    if workload.layout.expert != 1 and (workload.has_slow_links or workload.spans_nodes):
        return [mode for mode in modes if mode != "projections"]
    kept = {mode: sum(kept_bytes(model, sizes, workload, mode) for sizes in model.layer_sizes) for mode in modes}
    if not model.checkpoints_by_layer or kept["projections"] >= kept["none"]:
        return [mode for mode in modes if mode != "projections"]
    return [mode for mode in modes if mode != "selective" or kept[mode] < kept["projections"]]


def _from_fastest_to_leanest(model: ModelProfile, workload: Workload) -> list[MemoryPlan]:
    """Return the checkpointing plans, from the fastest to the one that takes the least memory.

    Each plan moves one more layer to a leaner mode. The first layer moves first, since its activations are held the
    longest.
    """
    plans, layers = [MemoryPlan("none")], len(model.layer_sizes)
    for faster, leaner in itertools.pairwise(_useful_modes(model, workload)):
        for count in range(1, layers + 1):
            is_named = count == layers and leaner in AC_MODES
            modes = (leaner,) * count + (faster,) * (layers - count)
            plans.append(MemoryPlan(leaner) if is_named else MemoryPlan("auto", layer_modes=modes))
    return plans


def usable_bytes(model: nn.Module, device: torch.device) -> int:
    """Return the usable bytes on the rank that has the fewest, including what the model already takes.

    The ranks of a node share that node's host memory.
    """
    node, usable = os.environ.get("GROUP_RANK", "0"), free_memory(device)
    if device.type == "cpu":
        usable = int(usable * USABLE_HOST_SHARE)
    elif dist.get_world_size() > 1:
        usable = max(usable - NCCL_BYTES, 0)
    taken = sum(p.nbytes for p in model.parameters() if not p.is_meta and p.device == device)
    reports = gather_objects((node, usable, taken))
    sharing = Counter(node for node, *_ in reports if device.type == "cpu")
    return min(usable // sharing.get(node, 1) + taken for node, usable, taken in reports)


def memory_plan_of(model: nn.Module) -> MemoryPlan | None:
    """Return the plan that `parallelize_model` has sharded the model by."""
    return find_attached(holder_of(model), MemoryPlan)
