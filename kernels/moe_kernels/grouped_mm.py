"""The `grouped_mm` backend: torch's grouped matmul where it has a kernel, and elsewhere one expert at a time."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_kernels import blockwise
from moe_kernels.interface import Experts, Pairs, Saved
from moe_kernels.rows import sum_by_bags

# The most elements in one temporary. Skewed routing then costs more blocks, not more memory.
CPU_BLOCK_ELEMENTS = 2**23
GPU_BLOCK_ELEMENTS = 2**28


def forward(x: Tensor, pairs: Pairs, experts: Experts, saved: Saved | None) -> Tensor:
    return blockwise.forward(_blocks(pairs, experts, x.dtype), x, pairs, experts, saved)


def backward(
    grad: Tensor, x: Tensor, pairs: Pairs, experts: Experts, saved: Saved, wanted: Collection[str]
) -> dict[str, Tensor]:
    return blockwise.backward(_blocks(pairs, experts, x.dtype), grad, x, pairs, experts, saved, wanted)


def _blocks(pairs: Pairs, experts: Experts, dtype: torch.dtype) -> Iterator[blockwise.Block]:
    elements = CPU_BLOCK_ELEMENTS if pairs.ends.is_cpu else GPU_BLOCK_ELEMENTS
    most_rows = max(1, elements // max(experts.up.weight.shape[1:]))
    return (_grouped_blocks if has_native_kernel(pairs.ends.device, dtype) else _expert_blocks)(pairs, most_rows)


def has_native_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Without one, torch loops over the experts in each matmul, with a host sync each time.

    One loop of our own syncs once, and on a CPU it keeps an expert's rows in cache from the gather to the scatter.
    """
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _expert_blocks(pairs: Pairs, most_rows: int) -> Iterator["ExpertBlock"]:
    begin = 0
    for expert, end in enumerate(pairs.ends.tolist()):
        # An idle expert gets one empty block, which writes its zero gradients.
        for start in range(begin, max(end, begin + 1), most_rows):
            yield ExpertBlock(slice(start, min(start + most_rows, end)), expert, first=start == begin)
        begin = end


def _grouped_blocks(pairs: Pairs, most_rows: int) -> Iterator["GroupedBlock"]:
    total = len(pairs.token)
    for start in range(0, total, most_rows):
        stop = min(start + most_rows, total)
        # The last offset is the block's length, so grouped_mm leaves no row unwritten.
        yield GroupedBlock(slice(start, stop), (pairs.ends - start).clamp_(0, stop - start))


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
class GroupedBlock:
    """Pairs of any experts, whose counts stay on the device."""

    span: slice
    ends: Tensor

    def matmul(self, rows: Tensor, matrices: Tensor, add_to: Tensor | None = None) -> Tensor:
        aligned = _aligned(matrices.to(rows.dtype), dims=2)
        product = F.grouped_mm(_aligned(rows, dims=1), aligned, offs=self.ends)[:, : matrices.shape[2]]
        return product if add_to is None else add_to.add_(product)

    def outer(self, left: Tensor, right: Tensor, total: Tensor) -> None:
        product = F.grouped_mm(_aligned(left, dims=1).T, _aligned(right, dims=1), offs=self.ends)
        product = product[:, : total.shape[1], : total.shape[2]]
        if self.span.start == 0:
            total.copy_(product)
        else:
            total.add_(product)

    def pick(self, vectors: Tensor) -> Tensor:
        row = torch.arange(self.span.stop - self.span.start, device=self.ends.device, dtype=self.ends.dtype)
        return vectors[torch.searchsorted(self.ends, row, right=True)]

    def scatter(self, rows: Tensor, token: Tensor, total: Tensor) -> None:
        total += sum_by_bags(rows, token, len(total))


def _aligned(tensor: Tensor, dims: int) -> Tensor:
    """Pad the last `dims` dimensions with zeros to multiples of 8: grouped_mm wants strides of 16 bytes."""
    padding = [amount for size in reversed(tensor.shape[-dims:]) for amount in (0, -size % 8)]
    return F.pad(tensor, padding).contiguous() if any(padding) else tensor
