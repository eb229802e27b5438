"""Refusing a run whose weights and optimizer state cannot fit, before they are loaded."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from moe_parallel import private
from moe_parallel.devices import free_memory
from moe_parallel.messages import UsageError, either
from moe_parallel.shards import local

GIB = 2**30
# The system kills a process that runs out of host memory, with no message. So on a CPU some is left for activations.
_USABLE_HOST_SHARE = 0.9


def state_bytes(model: nn.Module) -> int:
    """This rank's weights, and for those that train, the gradient and Adam's two moments."""
    return sum(local(p).numel() * p.element_size() * (4 if p.requires_grad else 1) for p in model.parameters())


def gathered_bytes(model: nn.Module, compute_dtype: torch.dtype) -> int:
    """The least that FSDP2 holds beside that: its largest unit gathered, and that unit's fp32 gradient."""
    managed, largest = private.fsdp_managed(model), 0
    seen: set[torch.Tensor] = set()
    for unit in reversed([module for module in model.modules() if isinstance(module, FSDPModule)]):
        own = managed.intersection(unit.parameters()) - seen
        seen |= own
        largest = max(largest, sum(_gathered(p) * (compute_dtype.itemsize + 4 * p.requires_grad) for p in own))
    return largest


def require_memory(model: nn.Module, device: torch.device, compute_dtype: torch.dtype, remedies: list[str]) -> None:
    """Raise, on all ranks, if the sharded meta `model` cannot be trained on some rank's device."""
    needed = state_bytes(model) + gathered_bytes(model, compute_dtype)
    node = os.environ.get("GROUP_RANK", "0") if device.type == "cpu" else str(dist.get_rank())
    reports: list[tuple[str, int, int]] = [(node, 0, 0)] * dist.get_world_size()
    usable = int(free_memory(device) * (_USABLE_HOST_SHARE if device.type == "cpu" else 1))
    dist.all_gather_object(reports, (node, needed, usable))
    for node, _, free in reports:
        if (total := sum(need for other, need, _ in reports if other == node)) > free:
            place = "node" if device.type == "cpu" else "GPU"
            raise UsageError(
                f"The weights, gradients and optimizer state need {total / GIB:.1f} GiB on one {place}, before any "
                f"activations, and {free / GIB:.1f} GiB are usable. Try {either([*remedies, f'more {place}s'])}."
            )


def _gathered(parameter: torch.Tensor) -> int:
    mesh = getattr(parameter, "device_mesh", None)
    split = mesh is not None and "expert" in mesh.mesh_dim_names
    return parameter.numel() // (mesh.shape[-1] if mesh is not None and split else 1)
