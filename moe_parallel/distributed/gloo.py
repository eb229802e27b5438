"""FSDP2's two collectives for gloo, as direct sends. gloo's own versions make copies, and take four times as long."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_parallel import _compat


class AllGather:
    """An all-gather that returns at once, so that a prefetch travels while the layer before it is computed."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> "_Transfers":
        parts, ranks = output_tensor.view(group.size(), -1), group.size()
        parts[group.rank()].copy_(input_tensor)
        works = [_shift(input_tensor, parts[(group.rank() - step) % ranks], step, group) for step in range(1, ranks)]
        return _Transfers([work for pair in works for work in pair], group)


class ReduceScatter:
    """A reduce-scatter that sums in fp32. With a `dtype`, the gradients travel and are returned in that one."""

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        self.dtype = dtype

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=self.dtype or dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        if op != dist.ReduceOp.SUM:
            raise NotImplementedError(f"This reduce-scatter sums, and cannot take {op}.")
        parts, rank, ranks = input_tensor.view(group.size(), -1), group.rank(), group.size()
        # One addition rounds once in any dtype.
        total = parts[rank] if ranks == 2 else parts[rank].to(torch.promote_types(parts.dtype, torch.float32))
        for step in range(1, ranks):
            _Transfers(_shift(parts[(rank + step) % ranks], output_tensor, step, group), group).wait()
            torch.add(total, output_tensor, out=output_tensor if step == ranks - 1 else total)


class _Transfers(dist.Work):
    """Sends and receives that are waited for together."""

    def __init__(self, works: list[Any], group: Any) -> None:
        super().__init__()
        self.works, self.group = works, group

    def wait(self, timeout: Any = None) -> bool:
        while self.works:  # gloo's second wait for a send would never return
            # By default a send keeps the timeout that its group was created with.
            self.works.pop().wait(_compat.group_timeout(self.group))
        return True


def _shift(sent: Tensor, received: Tensor, step: int, group: Any) -> list[Any]:
    """Start sending to the rank `step` ahead, and receiving from the one `step` behind."""
    receiving = dist.irecv(received, group=group, group_src=(group.rank() - step) % group.size())
    sending = dist.isend(sent, group=group, group_dst=(group.rank() + step) % group.size())
    return list(filter(None, (sending, receiving)))
