"""Collectives under autograd, each with its exact adjoint as its backward.

So a backward gives every copy of a tensor its own share of the gradient of all ranks' losses, and one rule is right for
every parameter at every layout: sum the gradients of its copies, and divide by the number of ranks.

A compiled graph gets functional collectives, which the compiler can see and order. Eager code gets the plain ones,
which an eager recompute repeats.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_parallel import _compat

# Older releases of torch have only the second names, which newer ones deprecate.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def all_reduce(tensor: Tensor, group: ProcessGroup) -> Tensor:
    return _Collective.apply(tensor, group, raw_all_reduce, raw_all_reduce)


def all_gather(tensor: Tensor, dim: int, group: ProcessGroup, length: int | None = None) -> Tensor:
    """Concatenate the ranks' shards along `dim`.

    The shards have equal sizes, or are the `torch.chunk`s of a dimension of size `length`.
    """
    if length is not None:
        tensor = pad_to(tensor, dim, -(-length // group.size()))
    whole = _Collective.apply(tensor.movedim(dim, 0), group, raw_all_gather, raw_reduce_scatter).movedim(0, dim)
    return whole if length is None else whole.narrow(dim, 0, length)


def reduce_scatter(tensor: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    return _Collective.apply(tensor.movedim(dim, 0), group, raw_reduce_scatter, raw_all_gather).movedim(0, dim)


def all_to_all(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Send `tensor[n]` to rank n, and return a tensor whose entry n is what rank n sent."""
    return _Collective.apply(tensor, group, _raw_all_to_all, _raw_all_to_all)


def local_chunk(length: int, group: ProcessGroup) -> slice:
    size = -(-length // group.size())
    return slice(min(size * group.rank(), length), min(size * (group.rank() + 1), length))


def pad_to(tensor: Tensor, dim: int, length: int, value: float = 0) -> Tensor:
    if tensor.shape[dim] == length:
        return tensor
    later = tensor.ndim - 1 - dim % tensor.ndim
    return F.pad(tensor, (0, 0) * later + (0, length - tensor.shape[dim]), value=value)


def raw_all_reduce(tensor: Tensor, group: ProcessGroup) -> Tensor:
    if torch.compiler.is_compiling():
        return _compat.functional(group, "all_reduce", tensor, "sum")
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def raw_all_gather(tensor: Tensor, group: ProcessGroup) -> Tensor:
    if torch.compiler.is_compiling():
        return _compat.functional(group, "all_gather_into_tensor", tensor, group.size())
    whole = tensor.new_empty(tensor.shape[0] * group.size(), *tensor.shape[1:])
    _all_gather(whole, tensor.contiguous(), group=group)
    return whole


def raw_reduce_scatter(tensor: Tensor, group: ProcessGroup) -> Tensor:
    if torch.compiler.is_compiling():
        return _compat.functional(group, "reduce_scatter_tensor", tensor, "sum", group.size())
    part = tensor.new_empty(tensor.shape[0] // group.size(), *tensor.shape[1:])
    _reduce_scatter(part, tensor.contiguous(), group=group)
    return part


def _raw_all_to_all(tensor: Tensor, group: ProcessGroup) -> Tensor:
    if torch.compiler.is_compiling():
        return _compat.functional(group, "all_to_all_single", tensor, [1] * group.size(), [1] * group.size())
    received = tensor.new_empty(tensor.shape)
    dist.all_to_all_single(received, tensor.contiguous(), group=group)
    return received


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: ProcessGroup, operation: Any, adjoint: Any) -> Tensor:
        ctx.group, ctx.adjoint = group, adjoint
        return operation(tensor, group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.adjoint(grads[0], ctx.group), None, None, None
