"""The `grouped_mm` backend: torch's grouped matmul where it has a kernel, and elsewhere one expert at a time."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_kernels import blockwise
from moe_kernels.blocks import MixedBlock, mixed_blocks, most_rows, padded
from moe_kernels.interface import Experts, Pairs, Saved


def forward(x: Tensor, pairs: Pairs, experts: Experts, saved: Saved | None, output: bool = True) -> Tensor:
    return blockwise.forward(_blocks(pairs, experts, x.dtype), x, pairs, experts, saved, output)


def backward(
    grad: Tensor, x: Tensor, pairs: Pairs, experts: Experts, saved: Saved, wanted: Collection[str]
) -> dict[str, Tensor]:
    return blockwise.backward(_blocks(pairs, experts, x.dtype), grad, x, pairs, experts, saved, wanted)


def _blocks(pairs: Pairs, experts: Experts, dtype: torch.dtype) -> Iterator[blockwise.Block]:
    if has_native_kernel(pairs.ends.device, dtype):
        return mixed_blocks(GroupedBlock, pairs, experts)
    return _expert_blocks(pairs, most_rows(pairs, experts))


def has_native_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Without one, torch loops over the experts in each matmul, with a host sync each time.

    One loop of our own syncs once, and on a CPU it keeps an expert's rows in cache from the gather to the scatter.
    """
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _expert_blocks(pairs: Pairs, size: int) -> Iterator["ExpertBlock"]:
    begin = 0
    for expert, end in enumerate(pairs.ends.tolist()):
        # An idle expert gets one empty block, which writes its zero gradients.
        for start in range(begin, max(end, begin + 1), size):
            yield ExpertBlock(slice(start, min(start + size, end)), expert, first=start == begin)
        begin = end


@dataclass(frozen=True)
class ExpertBlock:
    """Pairs of one expert. Weights of another dtype are cast one expert at a time."""

    span: slice
    expert: int
    first: bool

    def matmul(self, rows: Tensor, matrices: Tensor, add_to: Tensor | None = None) -> Tensor:
        if not len(rows):
            return rows.new_empty(0, matrices.shape[2])
        matrix = matrices[self.expert].to(rows.dtype)
        return rows @ matrix if add_to is None else add_to.addmm_(rows, matrix)

    def outer(self, left: Tensor, right: Tensor, total: Tensor) -> None:
        target = total[self.expert]
        if target.dtype == left.dtype:
            target.addmm_(left.T, right, beta=0 if self.first else 1)
        elif self.first:
            target.copy_(left.T @ right)
        else:
            target.add_(left.T @ right)

    def pick(self, vectors: Tensor) -> Tensor:
        return vectors[self.expert]

    def scatter(self, rows: Tensor, token: Tensor, total: Tensor) -> None:
        total.index_add_(0, token, rows.to(total.dtype))


@dataclass(frozen=True)
class GroupedBlock(MixedBlock):
    """grouped_mm wants strides of 16 bytes, so odd sizes, such as most LoRA ranks, are padded to multiples of 8."""

    def matmul(self, rows: Tensor, matrices: Tensor, add_to: Tensor | None = None) -> Tensor:
        aligned = padded(matrices.to(rows.dtype), 8, dims=2)
        product = F.grouped_mm(padded(rows, 8, dims=1), aligned, offs=self.ends)[:, : matrices.shape[2]]
        return product if add_to is None else add_to.add_(product)

    def outer(self, left: Tensor, right: Tensor, total: Tensor) -> None:
        product = F.grouped_mm(padded(left, 8, dims=1).T, padded(right, 8, dims=1), offs=self.ends)
        if product.is_cuda and torch.cuda.get_device_capability(product.device)[0] >= 10:
            # There CUTLASS writes whatever its accumulator held for a group with no rows.
            idle = self.ends.diff(prepend=self.ends.new_zeros(1)) == 0
            product.masked_fill_(idle[:, None, None], 0)
        self.write_or_add(total, product[:, : total.shape[1], : total.shape[2]])
