"""The `megablocks` backend: MegaBlocks' block-sparse dropless MoE, on its kernels in the stanford-stk package.

Each expert's rows are padded to whole blocks. A product over all experts is then one matmul with a block-diagonal
matrix of [padded rows, E * width], in which a row has values only in its own expert's columns.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import stk
import torch
from torch import Tensor

from moe_kernels import blockwise
from moe_kernels.blocks import MixedBlock, TokenSums, mixed_blocks, padded
from moe_kernels.interface import Experts, Pairs, Saved

try:
    from megablocks.backend import kernels as megablocks_kernels
except ImportError:  # it needs a compiled extension, which recent CUDA releases do not build
    megablocks_kernels = None

BLOCK = 128


def forward(x: Tensor, pairs: Pairs, experts: Experts, saved: Saved | None, out: TokenSums | None) -> None:
    blockwise.forward(mixed_blocks(SparseBlock, pairs, experts), x, pairs, experts, saved, out)


def backward(
    grad: Tensor,
    x: Tensor,
    pairs: Pairs,
    experts: Experts,
    saved: Saved,
    grads: dict[str, Tensor],
    grad_x: TokenSums | None,
) -> None:
    blockwise.backward(mixed_blocks(SparseBlock, pairs, experts), grad, x, pairs, experts, saved, grads, grad_x)


def weight_gradients(
    grad: Tensor, x: Tensor, pairs: Pairs, experts: Experts, terms: dict[str, Tensor], grads: dict[str, Tensor]
) -> None:
    blockwise.weight_gradients(partial(mixed_blocks, SparseBlock), grad, x, pairs, experts, terms, grads)


@dataclass(frozen=True)
class _Padding:
    expert: Tensor  # of each row
    position: Tensor  # of each row among the padded ones
    ends: Tensor  # of each expert's padded rows
    total: int


@dataclass(frozen=True)
class SparseBlock(MixedBlock):
    @cached_property
    def padding(self) -> _Padding:
        counts = self.ends.diff(prepend=self.ends.new_zeros(1))
        sizes = (counts + BLOCK - 1) // BLOCK * BLOCK
        ends, expert = sizes.cumsum(0, dtype=torch.int32), self.expert_of_each_row()
        position = torch.arange(len(expert), device=expert.device) + (ends - sizes - self.ends + counts)[expert]
        # The exact total would take a host sync. The last expert takes the spare rows of this bound, which are zero.
        total = (len(expert) + min(len(ends), len(expert)) * (BLOCK - 1)) // BLOCK * BLOCK
        ends[-1:].fill_(total)
        return _Padding(expert, position, ends, total)

    def product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        stack, rows = padded(matrices.to(rows.dtype), BLOCK, dims=2), self._pad(rows)
        if stack.mT.is_contiguous():
            topology = self._sparse(rows.new_empty(len(rows), stack.shape[2], device="meta"))
            blocks = stk.ops.sdd(rows, stack.mT.flatten(0, 1).T, topology).data
            product = blocks.unflatten(0, (len(rows) // BLOCK, -1)).transpose(1, 2).reshape(len(rows), -1)
        else:
            product = stk.ops.dsd(self._sparse(rows), stack.contiguous().flatten(0, 1))
        return self._unpad(product)[:, : matrices.shape[2]]

    def outer(self, left: Tensor, right: Tensor, total: Tensor) -> None:
        product = stk.ops.dsd(self._sparse(self._pad(left)).t(), self._pad(right)).unflatten(0, (len(total), -1))
        self.write_or_add(total, product[:, : total.shape[1], : total.shape[2]])

    def _sparse(self, rows: Tensor) -> Any:
        """Return the padded rows as a block-diagonal sparse matrix.

        The indices are int32, because with int16 indices stk gives wrong results from 32,768 rows on.
        """
        height, width = len(rows) // BLOCK, rows.shape[1] // BLOCK
        down = torch.arange(height + 1, device=self.ends.device, dtype=torch.int32)
        across = torch.arange(width, device=self.ends.device, dtype=torch.int32)
        expert = torch.searchsorted(self.padding.ends, down[:-1] * BLOCK, right=True, out_int32=True)
        data = rows.view(height, BLOCK, width, BLOCK).transpose(1, 2).contiguous().view(-1, BLOCK, BLOCK)
        row_indices = down[:-1, None].expand(height, width).flatten().contiguous()
        column_indices = (expert[:, None] * width + across).flatten()
        columns, order = column_indices.sort(stable=True)
        every_column = torch.arange(len(self.ends) * width + 1, device=self.ends.device, dtype=torch.int32)
        transposed = row_indices[order], torch.searchsorted(columns, every_column, out_int32=True), order.int()
        size = (len(rows), len(self.ends) * rows.shape[1])
        return stk.Matrix(size, data, row_indices, column_indices, down * width, *transposed)

    def _pad(self, rows: Tensor) -> Tensor:
        rows = padded(rows, BLOCK, dims=1).contiguous()
        if megablocks_kernels:
            return megablocks_kernels.padded_gather(rows, *self._bins(), 1)
        return rows.new_zeros(self.padding.total, rows.shape[1]).index_copy_(0, self.padding.position, rows)

    def _unpad(self, rows: Tensor) -> Tensor:
        if megablocks_kernels:
            return megablocks_kernels.padded_scatter(rows.contiguous(), *self._bins(), 1)
        return rows.index_select(0, self.padding.position)

    def _bins(self) -> tuple[Tensor | None, ...]:
        order = torch.arange(len(self), device=self.ends.device, dtype=torch.int32)
        return order, self.padding.expert.int(), None, self.ends, self.padding.ends
