"""Expert load balancing, as in EPLB: which rank should own which expert, so that the ranks have an even load.

E is the number of experts.
"""

import torch
from torch import Tensor

from moe_parallel.distributed.layout import experts_per_rank


def default_owners(num_experts: int, ranks: int) -> Tensor:
    return torch.arange(num_experts, device="cpu") // experts_per_rank(num_experts, ranks)


def slots_of(owners: Tensor, ranks: int) -> Tensor:
    """Return the slot in which each expert is stored.

    An expert that is on its default rank keeps its slot, so that few experts have to move.
    """
    slots = torch.arange(len(owners), device="cpu")
    away = slots[owners != default_owners(len(owners), ranks)]
    slots[away[owners[away].argsort(stable=True)]] = away
    return slots


def imbalance(load: Tensor, owners: Tensor, ranks: int) -> float:
    """Return the busiest rank's load divided by the mean load."""
    return float(load.new_zeros(ranks).index_add(0, owners, load).max() * ranks / load.sum().clamp(min=1e-9))


def rebalanced(owners: Tensor, load: Tensor, ranks: int, least_gain: float) -> Tensor:
    """Return an assignment of experts to ranks that evens out `load` [E], found by swapping experts.

    Return `owners` itself if the imbalance would fall by less than `least_gain`.
    """
    load = load.double() * ranks / load.sum().clamp(min=1)  # in fp32, rounding could pass for a gain for ever
    starts = owners.clone(), _heaviest_first(load, owners, ranks)
    best = min(
        (_even_out_load(start, load, ranks) for start in starts), key=lambda o: round(imbalance(load, o, ranks), 2)
    )
    return best if imbalance(load, best, ranks) <= imbalance(load, owners, ranks) - least_gain else owners


def _heaviest_first(load: Tensor, start: Tensor, ranks: int) -> Tensor:
    owners, totals, room = start.clone(), load.new_zeros(ranks), start.bincount(minlength=ranks)
    for expert in load.argsort(descending=True, stable=True).tolist():
        owners[expert] = rank = int(totals.masked_fill(room == 0, torch.inf).argmin())
        totals[rank] += load[expert]
        room[rank] -= 1
    return owners


def _loads_after_swaps(owners: Tensor, load: Tensor, ranks: int) -> tuple[Tensor, Tensor]:
    """Return the load of each expert's owner now [E, 1], and after swapping that expert with each other one [E, E]."""
    now = load.new_zeros(ranks).index_add(0, owners, load)[owners, None]
    return now, now + load[None] - load[:, None]


def _even_out_load(owners: Tensor, load: Tensor, ranks: int) -> Tensor:
    while True:
        now, after = _loads_after_swaps(owners, load, ranks)
        change = after.square() - now.square()
        if not _swap_best(owners, change + change.T, 1e-7):
            return owners


def _swap_best(owners: Tensor, change: Tensor, least: float) -> bool:
    """Make the swap that lowers the cost the most, if by more than `least`, and return whether it was made."""
    change = change.masked_fill(owners[:, None] == owners[None], 0)
    first, second = divmod(int(change.argmin()), len(owners))
    if improves := bool(change[first, second] < -least):
        owners[[first, second]] = owners[[second, first]]
    return improves
