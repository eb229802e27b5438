"""The dispatch plan: each token goes once to every rank that owns one of its experts.

With experts 0 and 1 on rank 0, and 2 and 3 on rank 1:

    rank 0's tokens    sent to rank 0    sent to rank 1    results
    a -> 0, 1          a                                   a = a0
    b -> 1, 3          b                 b                 b = b0 + b1
    c -> 2, 3                            c                 c = c1

The buffer is a, b, b, c. So `position`, which names each token's rows in it, is (0, -1), (1, 2), (3, -1).

A token carries its routing. The owner weights and sums the outputs of its own experts, and answers.
Under expert tensor parallelism `experts_per_rank` is None: every rank owns a part of each, and gets every token.

Shapes: T tokens, K choices a token, N ranks.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_kernels.sorting import place_tokens
from moe_parallel import _compat
from moe_parallel.experts.all_to_all import wait_all_to_all


class DispatchPlan(NamedTuple):
    """Where each token goes in the all-to-all. The forward makes the plan. The backward and a recompute reuse it."""

    position: Tensor  # [T, K], or [T, N] if every rank gets every token
    expert_index: Tensor  # [T, K] int32
    first_expert: int  # that this rank owns
    input_splits: list[int]  # tokens for each rank
    output_splits: list[int]  # tokens from each rank
    num_pairs: int  # of a received token and an expert of this rank
    own_pairs: int  # of a token that stays and an expert of this rank


def make_plan(expert_index: Tensor, experts_per_rank: int | None, group: ProcessGroup, keeps_own: bool) -> DispatchPlan:
    """Exchange token counts over the group, and return the plan. With `keeps_own`, a rank sends itself no tokens."""
    ranks, own_rank = group.size(), group.rank() if keeps_own else None
    position, counts = _place(expert_index, experts_per_rank, ranks, own_rank)
    in_flight = _compat.start_all_to_all(counts, [1] * ranks, [1] * ranks, group)
    sent_index = expert_index.int()
    *splits, num_pairs, own_pairs = _read_sizes(counts, *wait_all_to_all(in_flight, []), own_rank).tolist()
    for size in (*splits, num_pairs, own_pairs):
        _compat.assume(size >= 0)
    first_expert = (experts_per_rank or 0) * group.rank()
    return DispatchPlan(position, sent_index, first_expert, splits[:ranks], splits[ranks:], num_pairs, own_pairs)


@torch.library.custom_op("moe_parallel::plan", mutates_args=())
def _place(expert_index: Tensor, experts_per_rank: int | None, ranks: int, own: int | None) -> tuple[Tensor, Tensor]:
    """Return `position`, and the tokens and the pairs that each rank will get from this one, [N, 2]."""
    if experts_per_rank is not None:
        return place_tokens(expert_index, experts_per_rank, ranks, own)
    (tokens, top_k), others = expert_index.shape, ranks if own is None else ranks - 1
    position = expert_index.new_full((tokens, ranks), -1, dtype=torch.int32)
    position[:, :others] = torch.arange(others * tokens, device=position.device).view(others, tokens).T
    counts = expert_index.new_full((ranks, 2), tokens, dtype=torch.int64)
    counts[:, 1] *= top_k
    if own is not None:
        counts[own, 0].zero_()
    return position, counts


@_place.register_fake
def _(expert_index: Tensor, experts_per_rank: int | None, ranks: int, own: int | None) -> tuple[Tensor, Tensor]:
    tokens, top_k = expert_index.shape
    position = expert_index.new_empty(tokens, ranks if experts_per_rank is None else top_k, dtype=torch.int32)
    return position, expert_index.new_empty(ranks, 2, dtype=torch.int64)


@torch.library.custom_op("moe_parallel::read_sizes", mutates_args=())
def _read_sizes(counts: Tensor, incoming: Tensor, wait_dependency: Tensor, own: int | None) -> Tensor:
    """Copy the all-to-all's split sizes and pair counts to the CPU, which is the layer's only host sync.

    The sizes stay on the CPU, where the backward and a recompute read them without a sync.
    """
    sent, received = torch.stack([counts, incoming]).tolist()
    own_pairs = 0 if own is None else sent[own][1]
    num_pairs = sum(pairs for _, pairs in received) - own_pairs
    return torch.tensor([*(rows for rows, _ in sent + received), num_pairs, own_pairs], device="cpu")


@_read_sizes.register_fake
def _(counts: Tensor, incoming: Tensor, wait_dependency: Tensor, own: int | None) -> Tensor:
    return torch.empty(2 * counts.shape[0] + 2, dtype=torch.int64, device="cpu")
