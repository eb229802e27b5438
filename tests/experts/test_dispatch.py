import random

import pytest
import torch
import torch.distributed as dist

from moe_parallel.experts import dispatch
from moe_parallel.layout import experts_per_rank
from tests.ranks import on_ranks


def round_trips():
    """Each owner answers with the sum of weight * (expert + 1) * row, which the sender can work out alone."""
    rank, ranks, group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    for seed in range(25):
        shared = random.Random(seed)
        experts = shared.randint(1, 12)
        top_k, per_rank = shared.randint(1, experts), experts_per_rank(experts, ranks)
        torch.manual_seed(seed * ranks + rank)
        tokens = int(torch.randint(6, ())) ** 2
        weight, index = (torch.rand(tokens, experts) + seed % 3 * torch.linspace(1, 0, experts)).topk(top_k)
        x = torch.randn(tokens, 3)

        plan = dispatch.make_plan(index, per_rank, group)
        assert plan.send == [int((index // per_rank == owner).any(1).sum()) for owner in range(ranks)]
        rows, local_index, local_weight = dispatch.dispatch(x, weight, plan, group)
        here = local_index < per_rank
        assert int(here.sum()) == plan.num_pairs
        assert here.any(1).all()
        answer = rows * (here * local_weight * (local_index + rank * per_rank + 1)).sum(1, keepdim=True)
        torch.testing.assert_close(
            dispatch.combine(answer, plan, group), x * (weight * (index + 1)).sum(1, keepdim=True)
        )


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_token_goes_once_to_each_rank_that_needs_it_and_comes_back(ranks):
    on_ranks(ranks, round_trips)
