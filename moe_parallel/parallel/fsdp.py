"""FSDP2 over a model: one unit a layer, in which the experts have a mesh of their own."""

import itertools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard

from moe_parallel import private
from moe_parallel.experts.module import sharded_experts
from moe_parallel.experts.placement import place
from moe_parallel.layout import Meshes
from moe_parallel.messages import some, warn
from moe_parallel.parallel import gloo
from moe_parallel.parallel.layers import find_layers
from moe_parallel.shards import box_on_mesh, distribute


def apply_fsdp(model: nn.Module, meshes: Meshes, compute_dtype: torch.dtype, float32: set[nn.Parameter]) -> None:
    """Shard every parameter, the experts' included. Those in `float32` are not cast to `compute_dtype`."""
    layers = find_layers(model)
    ignored, shard_dims = _place_experts(model, meshes)
    expert_mesh_info = private.fsdp_mesh_info(meshes.expert_fsdp) if shard_dims else None

    def placement(parameter: nn.Parameter) -> Any:
        return private.fsdp_placement(shard_dims[parameter], expert_mesh_info) if parameter in shard_dims else None

    def shard(module: nn.Module, dtype: torch.dtype = compute_dtype, reshard: bool = True) -> FSDPModule:
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=module is model)
        placement_fn: Callable[[nn.Parameter], Any] | None = placement if shard_dims else None
        unit = fully_shard(
            module,
            mesh=meshes.dense,
            mp_policy=policy,
            reshard_after_forward=reshard,
            shard_placement_fn=placement_fn,
            ignored_params=ignored,
        )
        # Other reductions become pre-multiplied sums, which have given zeros in bf16 on NCCL.
        unit.set_force_sum_reduction_for_comms(True)
        # FSDP2 takes no custom collectives for a layer with two meshes. Every rank must decide alike.
        two_meshes = (module in layers or not layers) and meshes.expert.size() > 1 and meshes.expert_fsdp.size() > 1
        if meshes.dense.device_type == "cpu" and not two_meshes:
            unit.set_custom_all_gather(cast(Any, gloo.AllGather()))
            unit.set_custom_reduce_scatter(cast(Any, gloo.ReduceScatter()))
        return unit

    # A unit has one dtype. So what stays in fp32 is left whole if it is frozen, and else gets a unit of its own.
    ignored |= {parameter for parameter in float32 if not parameter.requires_grad}
    for module in list(model.modules()):
        if any(parameter in float32 - ignored for parameter in module.parameters(recurse=False)):
            shard(module, torch.float32)

    # The last layer and the root, which holds the head, are the first that the backward needs.
    units = [shard(layer, reshard=layer is not layers[-1]) for layer in layers]
    if (embedding := _untied_embedding(model)) is not None:
        shard(embedding)
    shard(model, reshard=False)

    # Each layer's host sync would stall implicit prefetching. And the implicit order depends on how many meshes a
    # layer has, which differs on ranks that own no expert.
    for earlier, later in itertools.pairwise(units):
        earlier.set_modules_to_forward_prefetch([later])
        later.set_modules_to_backward_prefetch([earlier])
    if units:
        units[0].set_modules_to_backward_prefetch([cast(FSDPModule, model)])


def reshard(model: nn.Module) -> None:
    """A forward with no backward leaves some units gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _place_experts(model: nn.Module, meshes: Meshes) -> tuple[set[nn.Parameter], dict[nn.Parameter, int]]:
    """Split the experts over their mesh. Return those that FSDP2 must ignore, and its dimension for the others."""
    ignored, shard_dims, left_whole = set(), {}, []
    replicas = meshes.expert_fsdp.size()
    shards = meshes.expert_fsdp.shape[-1]
    if meshes.expert.size() == 1 and replicas > 1:
        return set(), {}
    for module in (module for experts in sharded_experts(model) for module in experts.modules()):
        for name, whole in list(module.named_parameters(recurse=False)):
            # FSDP2 shards unevenly only on dimension 0, which the expert mesh has taken.
            dim = next((dim for dim in range(1, whole.ndim) if whole.shape[dim] % shards == 0), None)
            if replicas == 1 or dim is None or not private.FSDP_TAKES_A_MESH_PER_PARAMETER:
                ignored.add(parameter := place(whole, meshes.expert_whole))
                left_whole += [f"{name} {list(whole.shape)}"] * (shards > 1)
            elif box_on_mesh(whole.shape, meshes.expert, (Shard(0),)).shape[0] == 0:
                # FSDP2 cannot gather nothing. This is the placement that it gives on the ranks that own experts.
                placements = (*[Replicate()] * (meshes.expert_whole.ndim - 2), Shard(dim), Shard(0))
                parameter = nn.Parameter(distribute(whole, meshes.expert_whole, placements), whole.requires_grad)
                ignored.add(parameter)
            else:
                shard_dims[parameter := place(whole, meshes.expert)] = dim
            module.register_parameter(name, parameter)
    if left_whole:
        cause = "no dimension divides by that" if private.FSDP_TAKES_A_MESH_PER_PARAMETER else "this torch is too old"
        warn(
            f"The experts' {some(dict.fromkeys(left_whole))} cannot be sharded over their {shards} replicas, because "
            f"{cause}. Each replica holds them whole, which takes more memory. A higher expert degree avoids it."
        )
    return ignored, shard_dims


def _untied_embedding(model: Any) -> nn.Module | None:
    if not hasattr(model, "get_output_embeddings") or (head := model.get_output_embeddings()) is None:
        return None
    embedding = model.get_input_embeddings()
    return embedding if set(embedding.parameters()).isdisjoint(head.parameters()) else None
