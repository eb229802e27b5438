"""Summing rows into tokens with no atomics."""

import torch
import torch.nn.functional as F
from torch import Tensor


def sum_rows(rows: Tensor, token: Tensor, num_tokens: int) -> Tensor:
    """Row t of the result is the sum of `rows[token == t]`, in a fixed order and in fp32, unlike `index_add_`'s."""
    if not len(rows):
        return rows.new_zeros(num_tokens, rows.shape[1])
    ordered, order = token.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(num_tokens, device=token.device))
    return F.embedding_bag(order, rows.detach(), starts, mode="sum")
