"""Operations on tokens' rows in plain torch: finding their tokens, summing them, and packing them into buffers."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 16  # bytes, of each field of a buffer


def sum_rows(rows: Tensor, token: Tensor, num_tokens: int) -> Tensor:
    """Return, for each token t, the sum of `rows[token == t]`.

    Unlike `index_add_`, this uses no atomics, and sums in a fixed order and in fp32.
    """
    if not len(rows):
        return rows.new_zeros(num_tokens, rows.shape[1])
    ordered, order = token.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(num_tokens, device=token.device))
    return F.embedding_bag(order, rows.detach(), starts, mode="sum")


def token_of_each_row(position: Tensor, first: int, num_rows: int) -> Tensor:
    """Return the token of each of `num_rows` rows, from row `first` on. `position` [T, C] lists each token's rows."""
    row = position.flatten().long() - first
    row.masked_fill_((row < 0) | (row >= num_rows), num_rows)
    token = torch.arange(len(row), device=row.device) // position.shape[1]
    return row.new_empty(num_rows + 1).scatter_(0, row, token)[:-1]


def dense_rows(tensor: Tensor) -> Tensor:
    """Return the tensor with each row contiguous. There may be gaps between rows, as in a field of a buffer."""
    return tensor if tensor.stride(1) == 1 and tensor.stride(0) >= tensor.shape[1] else tensor.contiguous()


def empty_buffer(num_rows: int, like: list[Tensor]) -> Tensor:
    """Allocate a buffer whose rows have one field for each tensor in `like`. It has the first tensor's dtype."""
    return like[0].new_empty(num_rows, field_starts(like)[-1])


def field_starts(like: list[Tensor]) -> list[int]:
    """Return the column of the buffer at which each field starts, followed by the buffer's width."""
    sizes = [-(-tensor.shape[1] * tensor.element_size() // ALIGNMENT) * ALIGNMENT for tensor in like]
    return [size // like[0].element_size() for size in itertools.accumulate([0, *sizes])]


def fields(buffer: Tensor, like: list[Tensor]) -> list[Tensor]:
    """Return views of a buffer, with the widths and dtypes of `like`."""
    if not len(buffer):  # torch cannot view an empty tensor in another dtype
        return [tensor.new_empty(0, tensor.shape[1]) for tensor in like]
    starts = zip(field_starts(like), like, strict=False)
    return [buffer[:, start:].view(tensor.dtype)[:, : tensor.shape[1]] for start, tensor in starts]
