"""The memory of the weights and the optimizer state, known before they are loaded."""

import os

import torch
import torch.distributed as dist
from torch import nn

from moe_parallel.devices import free_memory, gather
from moe_parallel.messages import UsageError, either
from moe_parallel.parallel.layers import find_layers
from moe_parallel.shards import local

GIB = 2**30
# The system kills a process that runs out of host memory, with no message. So on a CPU some is left for activations.
_USABLE_HOST_SHARE = 0.9


def state_bytes(model: nn.Module) -> int:
    """This rank's weights, and for those that train, the gradient and Adam's two moments."""
    return sum(local(p).numel() * p.element_size() * (4 if p.requires_grad else 1) for p in model.parameters())


def gathered_bytes(model: nn.Module, compute_dtype: torch.dtype) -> list[int]:
    """For each layer and for the rest, the gathered weights and their fp32 gradient."""
    units = [set(layer.parameters()) for layer in find_layers(model)]
    units.append(set(model.parameters()).difference(*units))
    return [sum(_gathered(p) * (compute_dtype.itemsize + 4 * p.requires_grad) for p in unit) for unit in units]


def spare_bytes(model: nn.Module, device: torch.device, compute_dtype: torch.dtype) -> int:
    """What is left for activations on the rank that has the least."""
    return min((free - needed) // ranks for needed, free, ranks in _budgets(model, device, compute_dtype))


def require_memory(model: nn.Module, device: torch.device, compute_dtype: torch.dtype, remedies: list[str]) -> None:
    """Raise, on all ranks, if the sharded meta `model` cannot be trained on some rank's device."""
    for needed, free, _ in _budgets(model, device, compute_dtype):
        if needed > free:
            place = "node" if device.type == "cpu" else "GPU"
            raise UsageError(
                f"The weights, gradients and optimizer state need {needed / GIB:.1f} GiB on one {place}, before any "
                f"activations, and {free / GIB:.1f} GiB are usable. Try {either([*remedies, f'more {place}s'])}."
            )


def _budgets(model: nn.Module, device: torch.device, compute_dtype: torch.dtype) -> list[tuple[int, int, int]]:
    """For each GPU or CPU node: the bytes needed before any activations, those usable, and how many ranks it has."""
    needed = state_bytes(model) + max(gathered_bytes(model, compute_dtype))
    node = os.environ.get("GROUP_RANK", "0") if device.type == "cpu" else str(dist.get_rank())
    usable = int(free_memory(device) * (_USABLE_HOST_SHARE if device.type == "cpu" else 1))
    usable += sum(local(p).nbytes for p in model.parameters() if not p.is_meta and p.device == device)
    reports = gather((node, needed, usable))
    nodes = [[report for report in reports if report[0] == node] for node in {node for node, *_ in reports}]
    return [(sum(r[1] for r in ranks), min(r[2] for r in ranks), len(ranks)) for ranks in nodes]


def _gathered(parameter: torch.Tensor) -> int:
    if (mesh := getattr(parameter, "device_mesh", None)) is None:
        return 0
    if mesh.mesh_dim_names[-1] == "shard":
        return parameter.numel()
    return 0 if mesh.size() == mesh.shape[-1] else parameter.numel() // mesh.shape[-1]
