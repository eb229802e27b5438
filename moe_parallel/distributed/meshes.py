"""The device meshes and process groups of a layout."""

from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch.distributed import DeviceMesh, ProcessGroup, init_device_mesh

from moe_parallel.distributed.layout import Layout, relay_size
from moe_parallel.distributed.process_group import inherit_timeout, ranks_per_node
from moe_parallel.errors import UsageError

_HOPS = ("expert_across_nodes", "expert_within_node")


@dataclass(frozen=True)
class Axis:
    """The meshes of the parameters that one kind of parallelism splits."""

    split: DeviceMesh  # 1-D: the ranks that hold different parts
    fsdp: DeviceMesh  # FSDP2's mesh over the ranks that hold the same part
    whole: DeviceMesh  # all ranks, `split` last: for the parts that FSDP2 does not manage


@dataclass(frozen=True)
class Meshes:
    layout: Layout
    dense: DeviceMesh  # FSDP2's mesh for all that no axis splits
    expert: Axis
    tensor: Axis | None
    groups: dict[str, ProcessGroup]  # for activations, by kind: "expert" with its hops, "tensor" and "context"

    @property
    def expert_hops(self) -> tuple[ProcessGroup, ...]:
        """The groups across nodes and within this node through which the expert group relays its tokens, if it does."""
        return tuple(self.groups[kind] for kind in _HOPS if kind in self.groups)


def build_meshes(layout: Layout, world_size: int, device_type: str, beside: Meshes | None = None) -> Meshes:
    """Build the device meshes and process groups of a layout.

    `beside` gives another model's meshes to share. The two layouts may differ only in how they split the experts.
    """
    ranks = world_size // layout.replicate
    outer = {"replicate": layout.replicate} if layout.replicate > 1 else {}

    def axis(name: str, degree: int) -> Axis:
        whole = _mesh(device_type, {**outer, f"{name}_shard": ranks // degree, name: degree})
        return Axis(whole[name], whole[(*outer, f"{name}_shard")], whole)

    if beside and layout.expert == beside.layout.expert:
        return replace(beside, layout=layout)
    if beside:
        own = {kind: group for kind, group in beside.groups.items() if not kind.startswith("expert")}
        own |= _expert_groups(layout.expert or 1)
        return replace(beside, layout=layout, expert=axis("expert", layout.expert or 1), groups=own)
    tensor = axis("tensor", layout.tensor) if layout.tensor > 1 else None
    dense, expert = _mesh(device_type, {**outer, "shard": ranks}), axis("expert", layout.expert or 1)
    members = {"tensor": (layout.tensor, 1), "context": (layout.context, layout.tensor)}
    groups = {kind: group for kind, sizes in members.items() if (group := activation_group(kind, *sizes))}
    return Meshes(layout, dense, expert, tensor, _expert_groups(layout.expert or 1) | groups)


def build_flat_meshes(layout: Layout, world_size: int, device_type: str, key_dp: str, key_ep: str) -> Meshes:
    """Build the meshes of `shard_moe`: one 2-D mesh, which the experts and the user's own FSDP2 share."""
    if key_dp == key_ep:
        raise UsageError(f"key_dp and key_ep are both {key_dp!r}. Give the mesh's two dimensions different names.")
    degree = layout.expert or 1
    mesh = _mesh(device_type, {key_dp: world_size // degree, key_ep: degree})
    return Meshes(layout, mesh, Axis(mesh[key_ep], mesh[key_dp], mesh), None, _expert_groups(degree))


def _expert_groups(degree: int) -> dict[str, ProcessGroup]:
    local = relay_size(degree, ranks_per_node())
    members = {"expert": (degree, 1)}
    if local > 1:
        members |= dict(zip(_HOPS, [(degree // local, local), (local, 1)], strict=True))
    return {kind: group for kind, sizes in members.items() if (group := activation_group(kind, *sizes))}


def activation_group(kind: str, size: int, stride: int = 1) -> ProcessGroup | None:
    """Create a process group for activations alone, or return None if `size` is 1.

    In a mesh's group, the activations' collectives would queue behind FSDP2's prefetch.
    """
    if size == 1:
        return None
    members = torch.arange(dist.get_world_size(), device="cpu").view(-1, size, stride).mT.flatten(0, 1).tolist()
    group = dist.new_subgroups_by_enumeration(members, group_desc=kind)[0]
    inherit_timeout([group])
    return group


def _mesh(device_type: str, sizes: dict[str, int]) -> DeviceMesh:
    mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    inherit_timeout(mesh.get_all_groups())
    return mesh
