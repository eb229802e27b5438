"""Sending each token once to every rank that owns one of its experts, and bringing the results back.

With experts 0 and 1 on rank 0, and 2 and 3 on rank 1:

    rank 0's tokens    rows to rank 0    rows to rank 1    results
    a -> 0, 1          a (0, 1)                            a = a0
    b -> 1, 3          b (1, -)          b (-, 1)          b = b0 + b1
    c -> 2, 3                            c (0, 1)          c = c1

A row carries its routing, in the owner's numbering. The owner weights and sums its experts' outputs before it answers.
Every rank joins every exchange, even with no rows to send: a rank that skipped one would hang the others.

Shapes: T tokens, K choices a token, N ranks, S rows sent, H hidden size.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from moe_kernels import sum_rows, take_rows
from moe_parallel import private


class Plan(NamedTuple):
    token: Tensor  # [S] the token in each row to send, grouped by destination
    expert_index: Tensor  # [S, K] its experts as the destination numbers them, and past them where they are elsewhere
    send: list[int]  # rows for each rank
    receive: list[int]  # rows from each rank
    num_pairs: int  # pairs of a received row and an expert of this rank
    num_tokens: int


def make_plan(expert_index: Tensor, experts_per_rank: int, group: ProcessGroup) -> Plan:
    ranks = group.size()
    counts = _count(expert_index, experts_per_rank, ranks)
    incoming = private.all_to_all(counts, [1] * ranks, [1] * ranks, group)
    sizes, token, local_index = _plan(expert_index, counts, incoming, experts_per_rank)
    *rows, num_pairs = sizes.tolist()
    for size in (*rows, num_pairs):
        private.assume(size >= 0)
    private.assume(token.shape[0] == sum(rows[:ranks]))
    return Plan(token, local_index, rows[:ranks], rows[ranks:], num_pairs, expert_index.shape[0])


def dispatch(x: Tensor, routing_weight: Tensor, plan: Plan, group: ProcessGroup) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rows that this rank's experts have to serve, their expert indices and their routing weights."""
    # The indices ride with the weights as floats, which are exact up to 2**24.
    weight = take_rows(routing_weight.to(torch.promote_types(x.dtype, torch.float32)), plan.token)
    routing = torch.cat([weight, plan.expert_index.to(weight.dtype)], dim=1)
    routing = _Exchange.apply(routing, plan.receive, plan.send, group)
    rows = _Exchange.apply(take_rows(x, plan.token), plan.receive, plan.send, group)
    top_k = routing_weight.shape[1]
    return rows, routing[:, top_k:].int(), routing[:, :top_k]


def combine(rows: Tensor, plan: Plan, group: ProcessGroup) -> Tensor:
    """Send the results back, and sum each token's."""
    return sum_rows(_Exchange.apply(rows, plan.send, plan.receive, group), plan.token, plan.num_tokens)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, receive: list[int], send: list[int], group: ProcessGroup) -> Tensor:
        ctx.receive, ctx.send, ctx.group = receive, send, group
        return private.all_to_all(rows, receive, send, group)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return private.all_to_all(grads[0], ctx.send, ctx.receive, ctx.group), None, None, None


def _choices_by_rank(expert_index: Tensor, experts_per_rank: int, ranks: int) -> Tensor:
    """How many of each token's experts each rank owns, [N, T]."""
    owner = expert_index.T.long() // experts_per_rank
    return owner.new_zeros(ranks, owner.shape[1]).scatter_add_(0, owner, torch.ones_like(owner))


@torch.library.custom_op("moe_parallel::count", mutates_args=())
def _count(expert_index: Tensor, experts_per_rank: int, ranks: int) -> Tensor:
    """The rows and the pairs that each rank will get from this one, [N, 2]."""
    choices = _choices_by_rank(expert_index, experts_per_rank, ranks)
    return torch.stack([choices.count_nonzero(dim=1), choices.sum(dim=1)], dim=1)


@_count.register_fake
def _(expert_index: Tensor, experts_per_rank: int, ranks: int) -> Tensor:
    return expert_index.new_empty(ranks, 2, dtype=torch.int64)


@torch.library.custom_op("moe_parallel::plan", mutates_args=())
def _plan(
    expert_index: Tensor, counts: Tensor, incoming: Tensor, experts_per_rank: int
) -> tuple[Tensor, Tensor, Tensor]:
    ranks = len(counts)
    wanted = _choices_by_rank(expert_index, experts_per_rank, ranks)
    # The layer's one host sync. The sizes stay on the CPU, where the backward and a recompute read them for free.
    sizes = torch.cat([counts[:, 0], incoming[:, 0], incoming[:, 1].sum(0, keepdim=True)]).cpu()
    rank, token = torch.nonzero_static(wanted, size=int(sizes[:ranks].sum())).unbind(1)
    local_index = expert_index[token] - rank[:, None] * experts_per_rank
    local_index = local_index.masked_fill_(local_index < 0, experts_per_rank).int()
    return sizes, token.clone(memory_format=torch.contiguous_format), local_index.contiguous()


@_plan.register_fake
def _(expert_index: Tensor, counts: Tensor, incoming: Tensor, experts_per_rank: int) -> tuple[Tensor, Tensor, Tensor]:
    rows = torch.library.get_ctx().new_dynamic_size()
    return (
        torch.empty(2 * counts.shape[0] + 1, dtype=torch.int64, device="cpu"),
        expert_index.new_empty(rows, dtype=torch.int64),
        expert_index.new_empty(rows, expert_index.shape[1], dtype=torch.int32),
    )
