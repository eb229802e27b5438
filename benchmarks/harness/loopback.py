"""One process as rank 0 of many. Its collectives go nowhere, and what they return is made from its own data.

The all-to-all is looped back: from each rank comes what would have gone to it. So this rank's experts get as many
tokens as an average rank's, and a step has the kernels and the memory of a real one, with no time on the wire.
"""

import warnings
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch.testing._internal.distributed.fake_pg import FakeStore

from moe_kernels import fused
from moe_parallel.experts import plan

_LIBRARY = torch.library.Library("c10d", "IMPL")
_place_tokens, _spread = plan.place_tokens, fused.spread


class _Routing:
    """Renumbers the expert indices of looped-back tokens.

    A token that was meant for another rank names that rank's experts. As it comes back, the indices are shifted to this
    rank's experts.
    """

    def __init__(self) -> None:
        self.experts_per_rank = 0  # stays so where every rank has a slice of every expert
        self.field: Tensor | None = None  # the experts' indices, in the buffer that is sent next

    def place_tokens(self, expert_index: Tensor, share: int, *settings: Any) -> tuple[Tensor, Tensor]:
        self.experts_per_rank = share
        return _place_tokens(expert_index, share, *settings)

    def spread(self, sources: list[Tensor], position: Tensor, targets: list[Tensor]) -> None:
        self.field = next((target for target in targets if target.dtype == torch.int32), None)
        _spread(sources, position, targets)

    def renumber(self, sent: Tensor, splits: list[int]) -> None:
        """Renumber the rows of the chunk that is being `sent`, if it is of the buffer with the indices."""
        if self.field is None or self.field.untyped_storage().data_ptr() != sent.untyped_storage().data_ptr():
            return
        *of_ranks, later = self.field.data.split([*splits, len(self.field) - sum(splits)])
        self.field = later if len(later) else None
        for rank, rows in enumerate(of_ranks):
            rows.sub_(rank * self.experts_per_rank)


_ROUTING = _Routing()


def join_as_rank_zero(world_size: int) -> None:
    """Join a fake process group as rank 0, with looped-back collectives. No real collective can run afterwards."""
    kernels = {
        "alltoall_base_": _all_to_all,
        "_allgather_base_": _all_gather,
        "_reduce_scatter_base_": _reduce_scatter,
        "allgather_into_tensor_coalesced_": lambda *args: _for_each(_all_gather, *args),
        "reduce_scatter_tensor_coalesced_": lambda *args: _for_each(_reduce_scatter, *args),
    }
    with warnings.catch_warnings(action="ignore"):  # of overriding torch's kernels
        for name, kernel in kernels.items():
            for key in ("CPU", "CUDA"):
                _LIBRARY.impl(name, kernel, key)
    mock.patch.object(plan, "place_tokens", _ROUTING.place_tokens).start()
    mock.patch.object(fused, "spread", _ROUTING.spread).start()
    dist.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())


def _done() -> Any:
    return FakeWork().boxed()


def _all_to_all(output: Tensor, sent: Tensor, group: Any, received: list[int], splits: list[int], *rest: Any) -> Any:
    _ROUTING.renumber(sent, splits)
    output.detach().copy_(sent)
    return _done()


def _all_gather(output: Tensor, shard: Tensor, *settings: Any) -> tuple[Tensor, Any]:
    """Fill every rank's shard with this rank's. FSDP2 gathers in place, so the first may be `shard` itself."""
    shards = output.detach().view(-1, shard.numel())
    shards[0].copy_(shard.detach().flatten())
    shards[1:].copy_(shards[0])
    return output, _done()


def _reduce_scatter(output: Tensor, whole: Tensor, *settings: Any) -> tuple[Tensor, Any]:
    output.detach().view(-1).copy_(whole.detach().flatten()[: output.numel()])
    return output, _done()


def _for_each(collective: Any, outputs: list[Tensor], inputs: list[Tensor], *settings: Any) -> Any:
    for pair in zip(outputs, inputs, strict=True):
        collective(*pair)
    return _done()
