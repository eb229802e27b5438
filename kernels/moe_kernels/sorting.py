"""Sorting the routing: by one counting sort in Triton on a GPU, and by torch's stable sort elsewhere."""

import torch
from torch import Tensor

from moe_kernels import fused
from moe_kernels.interface import Pairs


def empty_pairs(expert_index: Tensor, routing_weight: Tensor, num_experts: int, num_pairs: int) -> Pairs:
    def integers(*shape: int) -> Tensor:
        return expert_index.new_empty(shape, dtype=torch.int32)

    weight = routing_weight.new_empty(num_pairs)
    return Pairs(integers(num_pairs), weight, integers(*expert_index.shape), integers(num_experts))


def sort_pairs(expert_index: Tensor, routing_weight: Tensor, num_experts: int, num_pairs: int) -> Pairs:
    """Sort the (token, expert) pairs by expert, and then by token.

    An index that is negative, or is `num_experts` or more, makes no pair.
    """
    pairs = empty_pairs(expert_index, routing_weight, num_experts, num_pairs)
    if num_pairs and fused.fuses(routing_weight):
        from moe_kernels.triton_kernels import counting_sort

        counting_sort.sort_pairs(pairs, expert_index, routing_weight)
        return pairs
    order, position, ends = _stable_sort(expert_index, num_experts)
    slot = order[:num_pairs]
    return Pairs((slot // expert_index.shape[1]).int(), routing_weight.flatten()[slot], position, ends)


def merge_chunks(pairs: Pairs, num_experts: int) -> tuple[Pairs, Tensor | None]:
    """Sort by expert the pairs of several chunks, each of which is sorted by expert already.

    Return them with the earlier place of each pair, or with None if there is one chunk.
    """
    if len(pairs.ends) == num_experts:
        return pairs, None
    rows = torch.arange(len(pairs.token), device=pairs.ends.device, dtype=pairs.ends.dtype)
    order, _, ends = _stable_sort(torch.searchsorted(pairs.ends, rows, right=True) % num_experts, num_experts)
    return pairs._replace(token=pairs.token[order], ends=ends), order


def place_tokens(expert_index: Tensor, share: int, groups: int) -> tuple[Tensor, Tensor]:
    """Give each token one row for each group of `share` experts that it chooses from.

    The rows are sorted by group. Return `position` [T, K], in which a token's first choice in a group has that row and
    its other choices -1, and each group's numbers of rows and of choices, [groups, 2]. A choice outside all groups has
    no row.
    """
    if fused.fuses(expert_index):
        from moe_kernels.triton_kernels import counting_sort

        return counting_sort.place_tokens(expert_index, share, groups)
    group = expert_index.long() // share
    group.masked_fill_((group < 0) | (group > groups), groups)
    has_no_row = (group[:, :, None] == group[:, None, :]).tril(-1).any(dim=-1)
    _, position, ends = _stable_sort(group.masked_fill(has_no_row, groups), groups)
    choices = group.new_zeros(groups + 1).index_add_(0, group.flatten(), torch.ones_like(group).flatten())
    return position, torch.stack([ends.diff(prepend=ends.new_zeros(1)).long(), choices[:-1]], dim=1)


def _stable_sort(keys: Tensor, buckets: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the flat places in sorted order, each key's place in that order or -1, and where each bucket ends."""
    flat = keys.flatten().int()
    ordered, order = flat.masked_fill(flat < 0, buckets).sort(stable=True)
    numbers = torch.arange(max(len(flat), buckets), device=keys.device, dtype=torch.int32)
    places = numbers[: len(flat)].masked_fill(ordered >= buckets, -1)
    position = places.new_empty(keys.shape)
    position.view(-1).scatter_(0, order, places)
    return order, position, torch.searchsorted(ordered, numbers[:buckets], right=True, out_int32=True)
