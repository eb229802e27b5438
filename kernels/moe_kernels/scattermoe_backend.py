"""The `scattermoe` backend: every matmul, LoRA's included, runs on the scattermoe package.

Its `parallel_linear` is called outside autograd, whose backward would compute a gradient for frozen weights too.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import torch
from scattermoe import parallel_linear
from scattermoe.kernels.ops import group_bwd_W
from torch import Tensor

from moe_kernels import blockwise
from moe_kernels.blocks import MixedBlock, mixed_blocks
from moe_kernels.interface import Experts, Pairs, Saved


def forward(x: Tensor, pairs: Pairs, experts: Experts, saved: Saved | None, output: bool = True) -> Tensor:
    return blockwise.forward(mixed_blocks(ScatterBlock, pairs, experts), x, pairs, experts, saved, output)


def backward(
    grad: Tensor, x: Tensor, pairs: Pairs, experts: Experts, saved: Saved, wanted: Collection[str]
) -> dict[str, Tensor]:
    return blockwise.backward(mixed_blocks(ScatterBlock, pairs, experts), grad, x, pairs, experts, saved, wanted)


@dataclass(frozen=True)
class ScatterBlock(MixedBlock):
    @cached_property
    def routing(self) -> tuple[Tensor, Tensor, Tensor]:
        """What `flatten_sort_count` would give for rows that are sorted already."""
        return self.expert_of_each_row(), torch.arange(len(self.slot), device=self.slot.device), self.ends.long()

    def matmul(self, rows: Tensor, matrices: Tensor, add_to: Tensor | None = None) -> Tensor:
        with torch.no_grad():
            product = parallel_linear(
                rows, matrices.to(rows.dtype), 1, *self.routing, grouped_in=True, grouped_out=True
            )
        return product if add_to is None else add_to.add_(product)

    def outer(self, left: Tensor, right: Tensor, total: Tensor) -> None:
        self.write_or_add(total, group_bwd_W(left, right, self.routing[2], len(total))[0].mT)
