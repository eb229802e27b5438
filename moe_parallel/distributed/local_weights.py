"""From a parameter on a mesh to the plain tensor that this rank computes with, and from its gradient back.

The gradient is summed over the parameter's copies and divided by the ranks of its mesh. Ranks that FSDP2 manages do not
show in a gathered parameter's mesh: FSDP2 averages over those.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor, Shard
from torch.utils.weak import WeakIdKeyDictionary

from moe_parallel.distributed.collectives import pad_to, raw_all_gather, raw_all_reduce, raw_reduce_scatter

ModuleAttr = tuple[nn.Module, str]

# For a parameter's next use alone, what makes its local weight in the place of `to_local_weight`. replicas.py fills it.
NEXT_USE = WeakIdKeyDictionary()


class LocalWeight(NamedTuple):
    """Turns a parameter's local shard into the weight to compute with.

    It holds all that a compiled graph needs to know of the parameter's mesh.
    """

    copies: tuple[ProcessGroup, ...]  # the groups whose ranks hold the same part
    divisor: int
    dtype: torch.dtype | None = None
    shards: ProcessGroup | None = None  # the group to gather from, along `dim`, up to `length`
    dim: int = 0
    length: int = 0

    def __call__(self, part: Tensor) -> Tensor:
        if not (self.copies or self.shards or self.divisor > 1):
            return part.to(self.dtype or part.dtype)
        return _ToLocal.apply(part, self)


def use_of(
    parameter: DTensor, prescaled: bool = False, gathers: int | None = None, dtype: torch.dtype | None = None
) -> tuple[Tensor, LocalWeight]:
    """Return this rank's shard, and the `LocalWeight` that turns it into the tensor to compute with.

    Args:
        prescaled: the gradient comes divided by the size of the mesh's last dimension, as the experts' does.
        gathers: the dimension of the mesh whose shards are to be gathered.
    """
    part, mesh = parameter.to_local(), parameter.device_mesh
    sizes = mesh.shape  # read once, since a mesh works out each size anew, and this runs for every weight in every step
    dims = [dim for dim, placement in enumerate(parameter.placements) if placement.is_replicate() and sizes[dim] > 1]
    copies = tuple(mesh.get_group(dim) for dim in dims if part.numel() or gathers is not None)
    use = LocalWeight(copies, math.prod(sizes[:-1] if prescaled else sizes), dtype)
    if gathers is None or sizes[gathers] == 1 or not isinstance(shard := parameter.placements[gathers], Shard):
        return part, use
    length = parameter.shape[shard.dim]
    # Padded here, so that every rank's graph has the same shapes.
    part = pad_to(part, shard.dim, -(-length // sizes[gathers]))
    return part, use._replace(shards=mesh.get_group(gathers), dim=shard.dim, length=length)


def to_local_weight(parameter: Tensor, prescaled: bool = False) -> Tensor:
    if not isinstance(parameter, DTensor):
        return parameter
    part, use = use_of(parameter, prescaled)
    if not torch.compiler.is_compiling() and torch.is_grad_enabled() and parameter in NEXT_USE:
        return NEXT_USE.pop(parameter)(use)
    return use(part)


def distributed_parameters(module: nn.Module) -> dict[ModuleAttr, DTensor]:
    owned = ((owner, *named) for owner in module.modules() for named in owner.named_parameters(recurse=False))
    return {(owner, name): parameter for owner, name, parameter in owned if isinstance(parameter, DTensor)}


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, use: LocalWeight) -> Tensor:
        ctx.use, ctx.dtype, ctx.padded = use, part.dtype, part.shape[use.dim] * (use.shards.size() if use.shards else 1)
        part = part.to(use.dtype or part.dtype)
        if use.shards is not None:
            part = raw_all_gather(part.movedim(use.dim, 0), use.shards)[: use.length].movedim(0, use.dim)
        # torch 2.11 compiles a zero gradient for a result that is also an earlier one. The compiler drops the copy.
        if torch.compiler.is_compiling():
            return part.clone(memory_format=torch.contiguous_format)
        return part.view_as(part).contiguous()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        use, grad = ctx.use, grads[0]
        if use.shards or use.copies:
            grad = grad.to(torch.promote_types(grad.dtype, torch.float32))
        if use.shards:
            grad = raw_reduce_scatter(pad_to(grad, use.dim, ctx.padded).movedim(use.dim, 0), use.shards).movedim(
                0, use.dim
            )
        for group in use.copies:
            grad = raw_all_reduce(grad, group)
        return (grad / use.divisor).to(ctx.dtype).contiguous(), None
