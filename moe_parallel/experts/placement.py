"""Placing expert parameters on a mesh, and getting this rank's part back for the kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import DeviceMesh, ProcessGroup
from torch.distributed.tensor import DTensor, Replicate, Shard

from moe_parallel import private
from moe_parallel.shards import distribute


def place(parameter: Tensor, mesh: DeviceMesh) -> nn.Parameter:
    """Split the experts over the mesh's last dimension, and replicate them over the others."""
    placements = (*[Replicate()] * (mesh.ndim - 1), Shard(0))
    return nn.Parameter(distribute(parameter, mesh, placements), requires_grad=parameter.requires_grad)


def own_experts(parameter: Tensor) -> Tensor:
    """This rank's experts, with a backward that averages their gradient over the ranks that hold a whole copy.

    Copies that FSDP2 manages do not show in the gathered parameter's placements: FSDP2 reduces over those.
    """
    if not isinstance(parameter, DTensor):
        return parameter
    part, mesh = parameter.to_local(), parameter.device_mesh
    for dim, placement in enumerate(parameter.placements):
        if placement.is_replicate() and mesh.size(dim) > 1 and part.requires_grad and part.numel():
            part = _MeanGradient.apply(part, mesh.get_group(dim))
    return part


class _MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return private.all_reduce(grads[0] / ctx.group.size(), ctx.group), None
