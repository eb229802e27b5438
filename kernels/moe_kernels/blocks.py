"""Cutting the pairs into blocks of bounded size, with no host sync. Skewed routing costs blocks, and not memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from moe_kernels import fused
from moe_kernels.interface import Experts, Pairs

# The most elements in one temporary.
CPU_BLOCK_ELEMENTS = 2**23
GPU_BLOCK_ELEMENTS = 2**28


@dataclass(frozen=True)
class MixedBlock:
    """Pairs of any experts, whose counts stay on the device. A backend adds `matmul` and `outer`."""

    span: slice
    ends: Tensor  # within the block. The last is its length, so no row is left to no expert, and unwritten.
    slot: Tensor
    top_k: int

    def expert_of_each_row(self) -> Tensor:
        rows = torch.arange(len(self.slot), device=self.ends.device, dtype=self.ends.dtype)
        return torch.searchsorted(self.ends, rows, right=True)

    def pick(self, vectors: Tensor) -> Tensor:
        return vectors[self.expert_of_each_row()]

    def scatter(self, rows: Tensor, token: Tensor, total: Tensor) -> None:
        fused.add_rows(total, rows, self.slot, self.top_k)

    def write_or_add(self, total: Tensor, product: Tensor) -> None:
        if self.span.start == 0:
            fill(total, product)
        else:
            total.add_(product)


B = TypeVar("B", bound=MixedBlock)


def most_rows(pairs: Pairs, experts: Experts) -> int:
    elements = CPU_BLOCK_ELEMENTS if pairs.ends.is_cpu else GPU_BLOCK_ELEMENTS
    rows = max(1, elements // max(experts.up.weight.shape[1:]))
    # Triton compiles anew for a pointer of another alignment, which an odd size would give the later blocks.
    return rows // 128 * 128 or rows


def mixed_blocks(cls: type[B], pairs: Pairs, experts: Experts) -> Iterator[B]:
    total, size = len(pairs.slot), most_rows(pairs, experts)
    for start in range(0, total, size):
        span = slice(start, min(start + size, total))
        yield cls(span, (pairs.ends - start).clamp_(0, span.stop - start), pairs.slot[span], pairs.top_k)


def fill(target: Tensor, values: Tensor) -> None:
    """Write `values`, which the caller is done with, to `target`: if possible by taking over their memory."""
    alike = values.shape == target.shape and values.dtype == target.dtype and values.is_contiguous()
    # A bias's gradient comes as a view with one column, and has to be written through.
    if alike and values.shape[-1] > 1 and values.untyped_storage().nbytes() == values.nbytes:
        target.set_(values)  # type: ignore[call-overload]
    else:
        target.copy_(values)


def padded(tensor: Tensor, multiple: int, dims: int) -> Tensor:
    """Pad the last `dims` dimensions with zeros to multiples. A tensor that needs none keeps its strides."""
    padding = [amount for size in reversed(tensor.shape[-dims:]) for amount in (0, -size % multiple)]
    return torch.nn.functional.pad(tensor, padding).contiguous() if any(padding) else tensor
