"""The parameters that EP or TP splits, and the dimension along which FSDP2 shards their replicas."""

from typing import NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import Placement

from moe_parallel import _compat
from moe_parallel.distributed.meshes import Axis, Meshes
from moe_parallel.errors import some, warn
from moe_parallel.experts.module import sharded_experts


class Split(NamedTuple):
    axis: Axis
    placement: Placement

    @property
    def shards(self) -> int:
        """How many ranks of a replica hold the same part."""
        return self.axis.fsdp.shape[-1]

    def shard_dim(self, parameter: Tensor) -> int | None:
        """Return a dimension that FSDP2 can shard and that is not split already, or None if there is none.

        FSDP2 shards unevenly only on dimension 0.
        """
        free = (dim for dim in range(parameter.ndim) if dim != getattr(self.placement, "dim", None))
        return next((dim for dim in free if dim == 0 or parameter.shape[dim] % self.shards == 0), None)


Splits = dict[nn.Parameter, Split]


def expert_splits(model: nn.Module, meshes: Meshes) -> Splits:
    """Return how each parameter of the experts is split over the expert axis.

    At expert degree 1, the parameters that FSDP2 can shard are left out, and are sharded with the rest of the model.
    """
    named = ((experts, *pair) for experts in sharded_experts(model) for pair in experts.named_parameters())
    splits = {parameter: Split(meshes.expert, experts.placement(name)) for experts, name, parameter in named}
    if meshes.expert.split.size() == 1 and meshes.expert.fsdp.size() > 1:
        return {parameter: split for parameter, split in splits.items() if not fsdp_can_shard(parameter)}
    return splits


def fsdp_can_shard(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or _compat.FSDP_SHARDS_INTEGERS


def replace_parameters(model: nn.Module, new: dict[nn.Parameter, nn.Parameter]) -> None:
    """Replace the parameters in every module that holds them, so that tied weights stay tied."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in new:
                module.register_parameter(name, new[parameter])


def warn_of_whole_replicas(model: nn.Module, whole: Splits, cause: str = "no dimension divides by that") -> None:
    named = [(name, p) for name, p in model.named_parameters() if p in whole and whole[p].shards > 1]
    if named:
        warn(
            f"{some(f'{name} {list(p.shape)}' for name, p in named)} cannot be sharded over their "
            f"{whole[named[0][1]].shards} replicas, because {cause}. Each replica holds them whole, which takes more "
            "memory. A higher expert or tensor degree avoids it."
        )
