"""Copying tokens to rows and summing rows into tokens. Each is the other's backward, and neither uses atomics."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def sum_by_bags(rows: Tensor, token: Tensor, num_tokens: int) -> Tensor:
    """Sum each token's rows in a fixed order and in fp32, where `index_add_` on a GPU would do neither."""
    ordered, order = token.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(num_tokens, device=token.device))
    return F.embedding_bag(order, rows, starts, mode="sum")


@torch.library.custom_op("moe_kernels::take_rows", mutates_args=())
def take_rows(x: Tensor, token: Tensor) -> Tensor:
    """Return `x[token]`."""
    return x.index_select(0, token)


@torch.library.custom_op("moe_kernels::sum_rows", mutates_args=())
def sum_rows(rows: Tensor, token: Tensor, num_tokens: int) -> Tensor:
    """Return `num_tokens` rows, of which row t is the sum of `rows[token == t]`."""
    if not len(rows):
        return rows.new_zeros(num_tokens, rows.shape[1])
    return sum_by_bags(rows, token, num_tokens)


@take_rows.register_fake
def _(x: Tensor, token: Tensor) -> Tensor:
    return x.new_empty(token.shape[0], x.shape[1])


@sum_rows.register_fake
def _(rows: Tensor, token: Tensor, num_tokens: int) -> Tensor:
    return rows.new_empty(num_tokens, rows.shape[1])


def _keep_index(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # Not save_for_backward: a recompute stops at a layer's last saved tensor, and this one would make it run on
    # through the exchange that brings the experts' results back.
    ctx.token, ctx.num_rows = inputs[1], inputs[0].shape[0]


take_rows.register_autograd(
    lambda ctx, grad: (sum_rows(grad, ctx.token, ctx.num_rows), None), setup_context=_keep_index
)
sum_rows.register_autograd(lambda ctx, grad: (take_rows(grad, ctx.token), None, None), setup_context=_keep_index)
