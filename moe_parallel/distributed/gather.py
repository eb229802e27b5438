"""Bringing blocks of sharded tensors to rank 0, and to no other rank."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from moe_parallel.distributed.agreement import Lockstep
from moe_parallel.distributed.process_group import get_rank
from moe_parallel.distributed.shards import Box, local, local_pieces


class Gatherer:
    """Gathers blocks of sharded tensors to rank 0.

    All ranks build one over the same tensors, and then call `fetch` with the same arguments in the same order.
    """

    def __init__(
        self, tensors: dict[str, Tensor], lockstep: Lockstep | None = None, on_host: dict[str, Tensor] | None = None
    ) -> None:
        """Find which rank holds each block. `on_host` has this rank's shards of the offloaded tensors."""
        self.tensors, self.lockstep, self.on_host = tensors, lockstep or Lockstep(), on_host or {}
        self.rank = get_rank()
        mine = {name: list(local_pieces(tensor)) for name, tensor in tensors.items()}
        everyones: list[Any] = [mine]
        if any(isinstance(tensor, DTensor) for tensor in tensors.values()):
            everyones *= dist.get_world_size()
            dist.all_gather_object(everyones, mine)
        # Of the ranks that hold the same block, the lowest sends it.
        self.holders = {
            name: {box: rank for rank, boxes in reversed(list(enumerate(everyones))) for box in boxes[name]}
            for name in tensors
        }

    def fetch(
        self, name: str, box: Box | None = None, dtype: torch.dtype | None = None, onto: torch.device | str = "cpu"
    ) -> Tensor:
        """Return the block, or the whole tensor: on the device `onto` on rank 0, and on the meta device elsewhere."""
        tensor = self.tensors[name]
        pieces, device = local_pieces(tensor, self.on_host.get(name)), local(tensor).device
        if name in self.on_host and isinstance(tensor, DTensor):
            device = torch.device(tensor.device_mesh.device_type)
        box, dtype = box or Box.whole(tensor.shape), dtype or tensor.dtype
        result = torch.empty(box.shape, dtype=dtype, device=onto if self.rank == 0 else "meta")
        blocks = [(held, rank, shared) for held, rank in self.holders[name].items() if (shared := held.overlap(box))]
        # Whatever may run out of memory comes before the transfers, which the other ranks wait for.
        own = {held: pieces[held][shared.index(within=held)] for held, rank, shared in blocks if rank == self.rank}
        if self.rank:
            own = {held: block.to(device, dtype).contiguous() for held, block in own.items()}
        largest = max((math.prod(shared.shape) for _, rank, shared in blocks if rank), default=0)
        buffer = torch.empty(0 if self.rank else largest, dtype=dtype, device=device)
        with self.lockstep.step():
            for held, rank, shared in blocks:
                if self.rank == rank == 0:
                    result[shared.index(within=box)] = own[held]
                elif self.rank == rank:
                    _transfer(dist.isend, own[held], 0)
                elif self.rank == 0:
                    received = buffer[: math.prod(shared.shape)].view(shared.shape)
                    _transfer(dist.irecv, received, rank)
                    result[shared.index(within=box)] = received
        return result


def _transfer(operation: Callable[..., Any], tensor: Tensor, peer: int) -> None:
    """Send or receive a tensor with `batch_isend_irecv`, and wait for it.

    A batched operation uses the connections that `join_process_group` has made. A lone send may create a new
    communicator.
    """
    for work in dist.batch_isend_irecv([dist.P2POp(operation, tensor, peer)]):
        work.wait()
