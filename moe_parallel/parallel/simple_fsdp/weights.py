"""Parameters that are sharded as FSDP2 would shard them, and gathered by differentiable collectives."""

import contextlib
import math

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from moe_parallel.distributed.local_weights import LocalWeight, ModuleAttr, use_of
from moe_parallel.distributed.meshes import Meshes
from moe_parallel.distributed.shards import place
from moe_parallel.errors import UsageError, setting
from moe_parallel.experts.module import prescaled_owners
from moe_parallel.models.patching import override_attrs
from moe_parallel.parallel.placement import Splits, replace_parameters, warn_of_whole_replicas


class ShardedWeights:
    """A model's parameters, which the constructor shards, and the way to gather each of them."""

    def __init__(
        self, model: nn.Module, meshes: Meshes, splits: Splits, compute_dtype: torch.dtype, float32: set[nn.Parameter]
    ) -> None:
        self.prescaled = prescaled_owners(model)
        new = {parameter: _shard(parameter, meshes, splits) for parameter in model.parameters()}
        warn_of_whole_replicas(model, {p: split for p, split in splits.items() if split.shard_dim(p) is None})
        replace_parameters(model, new)
        self.dtypes: dict[Tensor, torch.dtype] = {new[p]: torch.float32 if p in float32 else compute_dtype for p in new}
        # The kernels cast an expert as they use it, so one that needs no gather is not copied.
        self.uncast = {new[p] for p, split in splits.items() if split.axis is meshes.expert and split.shards == 1}
        self.uncast |= {parameter for parameter in new.values() if not parameter.is_floating_point()}
        self.split = {new[parameter] for parameter in splits}

    def parts(self, parameters: dict[ModuleAttr, DTensor]) -> dict[ModuleAttr, tuple[Tensor, LocalWeight]]:
        found = {}
        for (owner, _), parameter in parameters.items():
            split = parameter in self.split
            dtype = None if parameter in self.uncast else self.dtypes[parameter]
            found[parameter] = use_of(
                parameter, split and owner in self.prescaled, parameter.device_mesh.ndim - 1 - split, dtype
            )
        return {at: found[parameter] for at, parameter in parameters.items()}

    def whole(self, parameters: dict[ModuleAttr, DTensor]) -> dict[ModuleAttr, Tensor]:
        """Gather the parameters and return them. A tied parameter is gathered only once."""
        parts = self.parts(parameters)
        whole = {part: use(part) for part, use in dict(parts.values()).items()}
        return {at: whole[part] for at, (part, _) in parts.items()}

    def gathered(self, parameters: dict[ModuleAttr, DTensor]) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the modules hold these parameters gathered."""
        return override_attrs(self.whole(parameters))


def _shard(parameter: nn.Parameter, meshes: Meshes, splits: Splits) -> nn.Parameter:
    if (split := splits.get(parameter)) is None:
        return place(parameter, meshes.dense, Shard(0) if parameter.ndim else Replicate())
    dim, ranks = split.shard_dim(parameter) if split.shards > 1 else None, split.axis.split.size()
    if split.placement == Shard(0) and -(-len(parameter) // ranks) * (ranks - 1) >= len(parameter):
        raise UsageError(
            f"With {len(parameter)} experts on {ranks} ranks, some own none, and their graphs would differ from the "
            f"others'. Use {setting('expert_degree', math.gcd(len(parameter), ranks))}, or leave "
            f"{setting('fsdp_mode', 'graph')} out."
        )
    return place(parameter, split.axis.whole, Replicate() if dim is None else Shard(dim), split.placement)
