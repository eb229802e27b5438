"""The dispatch plan: each token goes once to every rank that owns one of its experts.

With experts 0 and 1 on rank 0, and 2 and 3 on rank 1:

    rank 0's tokens    sent to rank 0    sent to rank 1    results
    a -> 0, 1          a                                   a = a0
    b -> 1, 3          b                 b                 b = b0 + b1
    c -> 2, 3                            c                 c = c1

The buffer is a, b, b, c. So `position`, which names each token's rows in it, is (0, -1), (1, 2), (3, -1). With several
chunks, the buffer has such a run of rows for each chunk of the tokens.

A token carries its routing. The owner weights and sums the outputs of its own experts, and answers.
Under expert tensor parallelism `experts_per_rank` is None: every rank owns a part of each, and gets every token.

Where the group spans nodes, a token takes two hops. It goes once to each node that it needs, to the rank there that has
its sender's local index. That rank relays it to the owners on its node, and sums their answers.

Shapes: T tokens, K choices a token, C chunks, M ranks in the first hop, L ranks in the relay.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_kernels.sorting import place_tokens
from moe_parallel import _compat
from moe_parallel.experts.all_to_all import Splits, start_all_to_all

# Nothing hides the first chunk's dispatch or the last one's combine, so the others are this many times as large.
_MIDDLE_CHUNK = 2


class Route(NamedTuple):
    """The ranks that a token passes on its way to its experts. The fields are arguments of custom operations."""

    groups: str  # the names of the expert group and, for two hops, of the group across nodes and the one within a node
    experts_per_rank: int | None

    def hops(self) -> tuple[ProcessGroup, ProcessGroup, ProcessGroup | None]:
        """Return the whole expert group, the group of the first hop, and that of the relay if there is one."""
        whole, *hops = map(_compat.group_named, self.groups.split(","))
        return (whole, hops[0], hops[1]) if hops else (whole, whole, None)

    def targets(self, expert_index: Tensor, ranks: int, ranks_in_each: int) -> tuple[Tensor, int]:
        """Return the ids that each token needs among `ranks` ranks, and how many ids `ranks_in_each` ranks share."""
        if self.experts_per_rank is not None:
            return expert_index, self.experts_per_rank * ranks_in_each
        every_one = torch.arange(ranks // ranks_in_each, device=expert_index.device)
        return every_one.expand(len(expert_index), -1), 1


ROUTE_SCHEMA = "str groups, int? experts_per_rank"


class Chunk(NamedTuple):
    """The sizes of one chunk of the tokens, as this rank sends and receives it."""

    first: Splits
    relay: Splits | None
    num_pairs: int  # of a received token and an expert of this rank

    @property
    def num_rows(self) -> int:
        """The number of tokens that reach this rank's experts."""
        return sum((self.relay or self.first).received)


class DispatchPlan(NamedTuple):
    """Where each token goes in the all-to-alls. The forward makes the plan. The backward and a recompute reuse it."""

    position: Tensor  # [T, K], or [T, M] if every rank gets every token
    # [C, 3 + 2M + 2L], on the CPU, where it is read without a sync. For each chunk: the rows that the first hop brings,
    # the rows and the pairs that reach the experts, and the rows sent to and received from each rank of each hop.
    sizes: Tensor

    def chunks(self, route: Route) -> list[Chunk]:
        first = route.hops()[1].size()
        found = []
        for _, _, num_pairs, *splits in self.sizes.tolist():
            own, relayed = splits[: 2 * first], splits[2 * first :]
            found.append(Chunk(Splits.halves_of(own), Splits.halves_of(relayed) if relayed else None, num_pairs))
        return found


def chunk_shares(chunks: int) -> list[float]:
    """Return each chunk's share of the tokens."""
    sizes = [_MIDDLE_CHUNK if 0 < number < chunks - 1 else 1 for number in range(chunks)]
    return [size / sum(sizes) for size in sizes]


def make_plan(expert_index: Tensor, route: Route, chunks: int) -> DispatchPlan:
    """Exchange the token counts of all chunks and hops over the group, which is the layer's only host sync."""
    return DispatchPlan(*_plan(expert_index, chunks, *route))


def place_for_relay(expert_index: Tensor, route: Route) -> Tensor:
    """Return the `position` of the tokens that this rank relays within its node. The plan has their counts already."""
    whole, _, relay = route.hops()
    assert relay is not None
    first_of_node = (route.experts_per_rank or 0) * (whole.rank() - relay.rank())
    targets, share = route.targets(expert_index - first_of_node, relay.size(), 1)
    return place_tokens(targets, share, relay.size())[0]


@torch.library.custom_op(
    "moe_parallel::plan",
    mutates_args=(),
    schema=f"(Tensor expert_index, int chunks, {ROUTE_SCHEMA}) -> (Tensor, Tensor)",
)
def _plan(expert_index: Tensor, chunks: int, *fields: Any) -> tuple[Tensor, Tensor]:
    route = Route(*fields)
    whole, first, relay = route.hops()
    local_rank, per_node = (relay.rank(), relay.size()) if relay else (0, 1)

    # Each rank is told what this one has for its whole node: [rows], then the rows and the pairs for each rank there.
    position, counts = _place(expert_index, route, chunks, whole.size(), 1)
    table = counts.view(chunks, first.size(), 2 * per_node)
    if relay:
        position, counts = _place(expert_index, route, chunks, whole.size(), per_node)
        table = torch.cat([counts.view(chunks, -1, 2)[..., :1], table], dim=2)
    told = table.transpose(0, 1)[:, None].expand(-1, per_node, -1, -1).reshape(whole.size(), -1).contiguous()
    heard = start_all_to_all(told, Splits([1] * whole.size(), [1] * whole.size()), whole).wait()
    sent, received = torch.stack([told, heard]).cpu().view(2, first.size(), per_node, chunks, -1).permute(0, 3, 1, 2, 4)

    by_rank = received[..., -2 * per_node :].unflatten(-1, (per_node, 2)).sum(1)  # [C, relay, owner, rows and pairs]
    splits = [sent[:, :, 0, 0], received[:, :, local_rank, 0]]
    if relay:
        splits += [by_rank[:, local_rank, :, 0], by_rank[:, :, local_rank, 0]]
    rows, pairs = by_rank[:, :, local_rank].sum(1).T
    if route.experts_per_rank is None:
        pairs = rows * expert_index.shape[1]
    return position, torch.cat([torch.stack([splits[1].sum(1), rows, pairs], dim=1), *splits], dim=1)


@_plan.register_fake
def _(expert_index: Tensor, chunks: int, *fields: Any) -> tuple[Tensor, Tensor]:
    route, (tokens, top_k) = Route(*fields), expert_index.shape
    _, first, relay = route.hops()
    position = expert_index.new_empty(tokens, top_k if route.experts_per_rank else first.size(), dtype=torch.int32)
    width = 3 + 2 * first.size() + (2 * relay.size() if relay else 0)
    return position, torch.empty(chunks, width, dtype=torch.int64, device="cpu")


def _place(expert_index: Tensor, route: Route, chunks: int, ranks: int, ranks_in_each: int) -> tuple[Tensor, Tensor]:
    """Give each token a row for each set of `ranks_in_each` ranks that it needs, in one sort by chunk and set.

    Every index must be an expert's, as a router's top-k is. A larger one would be counted in the next chunk.
    """
    (targets, share), sets = route.targets(expert_index, ranks, ranks_in_each), ranks // ranks_in_each
    if chunks > 1:
        targets = targets.clone(memory_format=torch.contiguous_format)
        for before in itertools.accumulate(chunk_shares(chunks)[:-1]):
            targets[round(before * len(targets)) :].add_(share * sets)
    return place_tokens(targets, share, chunks * sets)
