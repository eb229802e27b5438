"""FSDP2's two collectives for gloo, as direct sends. gloo's own go through copies, and take four times as long."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_parallel import _compat


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        parts = output_tensor.view(group.size(), -1)
        parts[group.rank()].copy_(input_tensor)
        for step in range(1, group.size()):
            _shift(input_tensor, parts[(group.rank() - step) % group.size()], step, group)


class ReduceScatter(_Collective):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        if op != dist.ReduceOp.SUM:
            raise NotImplementedError(f"This reduce-scatter sums, and cannot take {op}.")
        parts = input_tensor.view(group.size(), -1)
        for step in range(1, group.size()):
            # The part that was sent in the step before is free to receive into.
            received = output_tensor if step == 1 else parts[(group.rank() + step - 1) % group.size()]
            _shift(parts[(group.rank() + step) % group.size()], received, step, group)
            output_tensor += parts[group.rank()] if step == 1 else received


def _shift(sent: Tensor, received: Tensor, step: int, group: Any) -> None:
    """Send to the rank `step` ahead, and receive from the one `step` behind."""
    sending = dist.isend(sent, group=group, group_dst=(group.rank() + step) % group.size())
    receiving = dist.irecv(received, group=group, group_src=(group.rank() - step) % group.size())
    for work in filter(None, (receiving, sending)):
        # By default a send keeps the timeout that its group was created with.
        work.wait(_compat.group_timeout(group))
