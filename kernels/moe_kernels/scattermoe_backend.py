"""The `scattermoe` backend: every matmul, LoRA's included, runs on the scattermoe package.

Its `parallel_linear` is called outside autograd, because that function's backward would compute a gradient for frozen
weights too.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import torch
from scattermoe import parallel_linear
from scattermoe.kernels.ops import group_bwd_W
from torch import Tensor

from moe_kernels import blockwise
from moe_kernels.blocks import MixedBlock, TokenSums, mixed_blocks
from moe_kernels.interface import Experts, Pairs, Saved


def forward(x: Tensor, pairs: Pairs, experts: Experts, saved: Saved | None, out: TokenSums | None) -> None:
    blockwise.forward(mixed_blocks(ScatterBlock, pairs, experts), x, pairs, experts, saved, out)


def backward(
    grad: Tensor,
    x: Tensor,
    pairs: Pairs,
    experts: Experts,
    saved: Saved,
    grads: dict[str, Tensor],
    grad_x: TokenSums | None,
) -> None:
    blockwise.backward(mixed_blocks(ScatterBlock, pairs, experts), grad, x, pairs, experts, saved, grads, grad_x)


def weight_gradients(
    grad: Tensor, x: Tensor, pairs: Pairs, experts: Experts, terms: dict[str, Tensor], grads: dict[str, Tensor]
) -> None:
    blockwise.weight_gradients(partial(mixed_blocks, ScatterBlock), grad, x, pairs, experts, terms, grads)


@dataclass(frozen=True)
class ScatterBlock(MixedBlock):
    @cached_property
    def routing(self) -> tuple[Tensor, Tensor, Tensor]:
        """The result that `flatten_sort_count` would give for rows that are already sorted."""
        return self.expert_of_each_row(), torch.arange(len(self), device=self.ends.device), self.ends.long()

    def product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        with torch.no_grad():
            return parallel_linear(rows, matrices.to(rows.dtype), 1, *self.routing, grouped_in=True, grouped_out=True)

    def outer(self, left: Tensor, right: Tensor, total: Tensor) -> None:
        self.write_or_add(total, group_bwd_W(left, right, self.routing[2], len(total))[0].mT)
