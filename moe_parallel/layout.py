"""From degrees of parallelism to device meshes: the only place that knows rank arithmetic.

Ranks are laid out as (replicate, expert_shard, expert), the last varying fastest, so that the ranks that exchange
tokens are neighbours. With 8 ranks and `Layout(expert=2, replicate=2)`:

    rank                0 1 2 3   4 5 6 7
    copy of the model   0 0 0 0   1 1 1 1
    dense shard         0 1 2 3   0 1 2 3
    half of experts     0 1 0 1   0 1 0 1
    shard of that half  0 0 1 1   0 0 1 1
"""

from dataclasses import dataclass, fields, replace

import torch.distributed as dist
from torch.distributed import DeviceMesh, ProcessGroup, init_device_mesh

from moe_parallel.messages import UsageError, either


@dataclass(frozen=True)
class Layout:
    """How a model is spread over the ranks. FSDP2 takes the ranks that are left.

    Args:
        expert: how many ranks share out a layer's experts. None takes as many as fit, and 1 is plain FSDP2.
        replicate: how many whole copies of the model there are (hybrid sharding).

    The other fields are reserved, and refused at any value but their default.
    """

    expert: int | None = None
    replicate: int = 1
    tensor: int = 1
    context: int = 1
    split_experts: bool = False
    sequence_parallel: bool = False
    loss_parallel: bool = False

    def __post_init__(self) -> None:
        for name, degree in (("expert", 1 if self.expert is None else self.expert), ("replicate", self.replicate)):
            if type(degree) is not int or degree < 1:
                raise UsageError(f"The {name} degree must be a whole number from 1 up, not {degree!r}.")
        for field in fields(self)[2:]:
            if getattr(self, field.name) != field.default:
                raise UsageError(f"This version does not support Layout({field.name}=...). Leave it out.")


@dataclass(frozen=True)
class Meshes:
    dense: DeviceMesh  # FSDP2's mesh for all but the experts
    expert: DeviceMesh  # 1-D: the ranks that exchange tokens
    expert_fsdp: DeviceMesh  # FSDP2's mesh over the ranks that own the same experts
    expert_whole: DeviceMesh  # all ranks, "expert" last: for experts that FSDP2 does not manage


def resolve(layout: Layout, world_size: int, num_experts: int) -> Layout:
    """Check the degrees against the ranks and fill in the expert degree. `num_experts` is 0 for a dense model."""
    if world_size % layout.replicate:
        raise UsageError(
            f"--replicate_degree {layout.replicate} does not divide the {world_size} ranks. "
            f"Use {either(_divisors(world_size))}."
        )
    ranks = world_size // layout.replicate
    if layout.expert is None:
        return replace(layout, expert=max(degree for degree in _divisors(ranks) if degree <= max(num_experts, 1)))
    if ranks % layout.expert:
        scope = " of each replica" if layout.replicate > 1 else ""
        raise UsageError(
            f"--expert_degree {layout.expert} does not divide the {ranks} ranks{scope}. Use {either(_divisors(ranks))}."
        )
    if layout.expert > 1 and not num_experts:
        raise UsageError(f"--expert_degree is {layout.expert}, but the model has no experts. Leave it out.")
    return layout


def ranks_needed(layout: Layout) -> int:
    """The fewest ranks on which a layout can run."""
    return (layout.expert or 1) * layout.replicate


def build_meshes(layout: Layout, world_size: int, device_type: str) -> Meshes:
    degree, ranks = layout.expert or 1, world_size // layout.replicate
    outer = {"replicate": layout.replicate} if layout.replicate > 1 else {}
    whole = _mesh(device_type, {**outer, "expert_shard": ranks // degree, "expert": degree})
    dense = _mesh(device_type, {**outer, "shard": ranks})
    return Meshes(dense, whole["expert"], whole[(*outer, "expert_shard")], whole)


def build_flat_mesh(degree: int, world_size: int, device_type: str, key_dp: str, key_ep: str) -> DeviceMesh:
    """The 2-D mesh of `shard_moe`, which experts and the user's own FSDP2 share."""
    if key_dp == key_ep:
        raise UsageError(f"key_dp and key_ep are both {key_dp!r}. Give the mesh's two dimensions different names.")
    return _mesh(device_type, {key_dp: world_size // degree, key_ep: degree})


def exchange_group(mesh: DeviceMesh) -> ProcessGroup | None:
    """A group of the expert mesh's ranks for tokens alone, which would queue behind FSDP2's prefetch in its group."""
    return dist.new_subgroups(mesh.size())[0] if mesh.size() > 1 else None


def experts_per_rank(num_experts: int, degree: int) -> int:
    """Experts are split as `torch.chunk` splits, so the last ranks may own fewer than this, or none."""
    return -(-num_experts // degree)


def _mesh(device_type: str, sizes: dict[str, int]) -> DeviceMesh:
    return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
