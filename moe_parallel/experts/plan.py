"""The dispatch plan: each token goes once to every rank that owns one of its experts.

With experts 0 and 1 on rank 0, and 2 and 3 on rank 1:

    rank 0's tokens    sent to rank 0    sent to rank 1    results
    a -> 0, 1          a (0, 1)                            a = a0
    b -> 1, 3          b (1, -)          b (-, 1)          b = b0 + b1
    c -> 2, 3                            c (0, 1)          c = c1

A token carries its routing, in the owner's numbering. The owner weights and sums its experts' outputs, and answers.
Under expert tensor parallelism `experts_per_rank` is None: every rank owns a part of each, and gets every token.

Shapes: T tokens, K choices a token, N ranks, S tokens sent.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_parallel import _compat
from moe_parallel.experts.all_to_all import wait_all_to_all


class DispatchPlan(NamedTuple):
    token: Tensor  # [S] the tokens to send, grouped by destination
    expert_index: Tensor  # [S, K] their experts' local ids there. From experts_per_rank up, an id is another rank's.
    own_index: Tensor  # [T, K] the same for this rank's tokens, if they stay here
    input_splits: list[int]  # tokens for each rank
    output_splits: list[int]  # tokens from each rank
    num_pairs: int  # of a received token and an expert of this rank
    own_pairs: int  # of a token that stays and an expert of this rank


def make_plan(expert_index: Tensor, experts_per_rank: int | None, group: ProcessGroup, keeps_own: bool) -> DispatchPlan:
    """With `keeps_own`, a rank sends itself no tokens."""
    ranks = group.size()
    counts = _count(expert_index, experts_per_rank, ranks)
    incoming = wait_all_to_all(_compat.start_all_to_all(counts, [1] * ranks, [1] * ranks, group), [])
    own_rank = group.rank() if keeps_own else None
    sizes, token, sent_index, own_index = _plan(expert_index, counts, *incoming, experts_per_rank, own_rank)
    *splits, num_pairs, own_pairs = sizes.tolist()
    for size in (*splits, num_pairs, own_pairs):
        _compat.assume(size >= 0)
    input_splits, output_splits = splits[:ranks], splits[ranks:]
    _compat.assume(token.shape[0] == sum(input_splits))
    return DispatchPlan(token, sent_index, own_index, input_splits, output_splits, num_pairs, own_pairs)


def _choices_by_rank(expert_index: Tensor, experts_per_rank: int | None, ranks: int) -> Tensor:
    """How many of each token's experts each rank owns, [N, T]."""
    if experts_per_rank is None:
        return expert_index.new_full((ranks, len(expert_index)), expert_index.shape[1], dtype=torch.int64)
    owner = expert_index.T.long() // experts_per_rank
    return owner.new_zeros(ranks, owner.shape[1]).scatter_add_(0, owner, torch.ones_like(owner))


@torch.library.custom_op("moe_parallel::count", mutates_args=())
def _count(expert_index: Tensor, experts_per_rank: int | None, ranks: int) -> Tensor:
    """The tokens and the pairs that each rank will get from this one, [N, 2]."""
    choices = _choices_by_rank(expert_index, experts_per_rank, ranks)
    return torch.stack([choices.count_nonzero(dim=1), choices.sum(dim=1)], dim=1)


@_count.register_fake
def _(expert_index: Tensor, experts_per_rank: int | None, ranks: int) -> Tensor:
    return expert_index.new_empty(ranks, 2, dtype=torch.int64)


@torch.library.custom_op("moe_parallel::plan", mutates_args=())
def _plan(
    expert_index: Tensor,
    counts: Tensor,
    incoming: Tensor,
    wait_dependency: Tensor,
    experts_per_rank: int | None,
    own: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    def numbered(index: Tensor, rank: Tensor | int) -> Tensor:
        if experts_per_rank is None:
            return index.to(torch.int32, copy=True).contiguous()
        index = index - rank * experts_per_rank
        return index.masked_fill_(index < 0, experts_per_rank).int().contiguous()

    wanted = _choices_by_rank(expert_index, experts_per_rank, len(counts))
    own_index = numbered(expert_index[:0] if own is None else expert_index, own or 0)
    # The layer's one host sync. The sizes stay on the CPU, where the backward and a recompute read them for free.
    sent, received = torch.stack([counts, incoming]).tolist()
    own_pairs = 0 if own is None else sent[own][1]
    if own is not None:
        sent[own] = received[own] = [0, 0]
        wanted[own].zero_()
    sizes = [*(rows for rows, _ in sent + received), sum(pairs for _, pairs in received), own_pairs]
    rank, token = torch.nonzero_static(wanted, size=sum(sizes[: len(sent)])).unbind(1)
    token = token.clone(memory_format=torch.contiguous_format)
    return torch.tensor(sizes, device="cpu"), token, numbered(expert_index[token], rank[:, None]), own_index


@_plan.register_fake
def _(
    expert_index: Tensor,
    counts: Tensor,
    incoming: Tensor,
    wait_dependency: Tensor,
    experts_per_rank: int | None,
    own: int | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, (tokens, top_k) = torch.library.get_ctx().new_dynamic_size(), expert_index.shape
    return (
        torch.empty(2 * counts.shape[0] + 2, dtype=torch.int64, device="cpu"),
        expert_index.new_empty(rows, dtype=torch.int64),
        expert_index.new_empty(rows, top_k, dtype=torch.int32),
        expert_index.new_empty(0 if own is None else tokens, top_k, dtype=torch.int32),
    )
