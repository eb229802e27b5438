"""Reducing the gradients of whole replicas, which FSDP2 does not manage, off the critical path.

A weight passes two autograd nodes. The one next to its use starts the all-reduce, and the other waits for it. Autograd
runs the nodes that were made last first. So the waiting node is made a layer ahead, and a backward lies between.

    forward     wait[n]  layer n-1  start[n]  layer n
    backward    layer n  start[n]  layer n-1  wait[n]
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from moe_parallel.distributed.local_weights import NEXT_USE, LocalWeight, use_of
from moe_parallel.distributed.shards import local


@dataclass(eq=False)
class ReplicaReducer:
    """All-reduces the gradients of one model's replicated parameters, overlapped with the backward."""

    is_held: bool = False
    unreduced: set[int] = field(default_factory=set)  # the ids of the parameters whose `grad` is this rank's alone

    def prepare(self, parameters: Iterable[DTensor]) -> None:
        """Create the waiting autograd node for the next use of each parameter that is replicated and trainable."""
        for parameter in parameters:
            NEXT_USE.pop(parameter, None)
            if parameter.requires_grad and torch.is_grad_enabled():
                part, use = use_of(parameter)
                if use.copies:
                    reduction = _Reduction(self, parameter, self.is_held)
                    NEXT_USE[parameter] = functools.partial(_Start.apply, _Wait.apply(part, reduction), reduction)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep the gradients of this context's forwards on this rank, like `no_sync`.

        The backward of the next forward outside the context reduces them.
        """
        before, self.is_held = self.is_held, True
        try:
            yield
        finally:
            self.is_held = before


@dataclass
class _Reduction:
    reducer: ReplicaReducer
    parameter: DTensor
    is_held: bool
    total: Tensor | None = None
    work: Any = None

    def start(self, grad: Tensor, use: LocalWeight) -> None:
        """Start the gradient's all-reduce, or only keep the gradient if the reduction is held.

        A held gradient is scaled so that its mean over the replicas is the true gradient, as for a reduced one.
        """
        copies, key = math.prod(group.size() for group in use.copies), id(self.parameter)
        if self.is_held:
            self.reducer.unreduced.add(key)
            self.total = grad if copies == use.divisor else grad * (copies / use.divisor)
            return
        wide = torch.promote_types(grad.dtype, torch.float32)
        self.total = grad.to(wide, copy=True, memory_format=torch.contiguous_format).div_(use.divisor)
        if key in self.reducer.unreduced and self.parameter.grad is not None:
            self.total.add_(local(self.parameter.grad), alpha=1 / copies)
            local(self.parameter.grad).zero_()
        self.reducer.unreduced.discard(key)
        for group in use.copies[:-1]:
            dist.all_reduce(self.total, group=group)
        self.work = dist.all_reduce(self.total, group=use.copies[-1], async_op=True)

    def finish(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        total, self.total, self.work = self.total, None, None
        assert total is not None
        return total.to(self.parameter.dtype)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, reduction: _Reduction, use: LocalWeight) -> Tensor:
        ctx.reduction, ctx.use = reduction, use
        return part.view_as(part)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        ctx.reduction.start(grads[0], ctx.use)
        return grads[0].new_zeros(()).expand_as(grads[0]), None, None  # the values go by way of the reduction


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, reduction: _Reduction) -> Tensor:
        ctx.reduction = reduction
        return part.view_as(part)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return ctx.reduction.finish(), None
