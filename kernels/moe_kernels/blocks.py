"""Splitting the pairs into blocks of bounded size, with no host sync, so that skewed routing takes no extra memory."""

from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from moe_kernels import fused
from moe_kernels.interface import Experts, Pairs, Weight
from moe_kernels.quantized import QuantizedWeight

# The most elements in one temporary.
CPU_BLOCK_ELEMENTS = 2**23
GPU_BLOCK_ELEMENTS = 2**29
# Set while another stream's kernels have to run beside ours. A persistent grid would hold every multiprocessor until
# its matmul ends, so our Triton kernels then give each tile a program of its own.
SHARES_THE_CARD: ContextVar[bool] = ContextVar("shares_the_card", default=False)


class TokenSums:
    """An accumulator that sums each token's rows, times `scale`, into `out` [T, H] as the blocks produce them.

    A single block writes `out` directly. The rows of several blocks are summed in fp32.
    """

    def __init__(self, out: Tensor, scale: float = 1.0) -> None:
        self.out, self.scale, self.wide = out, scale, torch.promote_types(out.dtype, torch.float32)
        self.partial: Tensor | None = None

    def combine(self, rows: Tensor, position: Tensor, first: int, is_last: bool) -> None:
        """Add the rows from `first` on to their tokens' sums. A token may have several of these rows."""
        target = self.out if is_last else self._new_partial() if self.partial is None else self.partial
        fused.combine(rows, position, first=first, scale=self.scale, base=self.partial, out=target)
        self.partial = target

    def index_add(self, rows: Tensor, token: Tensor) -> None:
        """Add rows that each belong to a different token to those tokens' sums."""
        if self.partial is None:
            self.partial = self._new_partial().zero_()
        self.partial.index_add_(0, token, rows.to(self.wide), alpha=self.scale)

    def finish(self) -> None:
        if self.partial is None:
            self.out.zero_()
        elif self.partial is not self.out:
            self.out.copy_(self.partial)

    def _new_partial(self) -> Tensor:
        return self.out if self.out.dtype == self.wide else self.out.new_empty(self.out.shape, dtype=self.wide)


@dataclass(frozen=True)
class MixedBlock:
    """A block with pairs of several experts, whose counts stay on the device.

    A backend's subclass adds `outer`, and either `product` or `matmul`.
    """

    span: slice
    ends: Tensor  # within the block. The last is its length, so no row is left to no expert, and unwritten.
    pairs: Pairs  # of all blocks

    def __len__(self) -> int:
        return self.span.stop - self.span.start

    @property
    def own(self) -> slice:
        return slice(0, len(self))

    def product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        raise NotImplementedError

    def matmul(self, rows: Tensor, matrices: Weight, add_to: Tensor | None = None) -> Tensor:
        product = self.product(rows, matrices) if isinstance(matrices, Tensor) else self._dequantizing(rows, matrices)
        return product if add_to is None else add_to.add_(product)

    def _dequantizing(self, rows: Tensor, matrices: QuantizedWeight) -> Tensor:
        """Multiply the rows by quantized matrices, dequantizing a few experts at a time.

        Unless all experts are dequantized at once, finding their rows takes a host sync.
        """
        chunks = list(matrices.chunks())
        if len(chunks) == 1:
            return self.product(rows, matrices.dequantize(rows.dtype))
        out = rows.new_empty(len(rows), matrices.shape[2])
        for experts in chunks:
            start, stop = self._bounds[experts.start], self._bounds[experts.stop]
            if start < stop:
                span = slice(self.span.start + start, self.span.start + stop)
                part = type(self)(span, self.ends[experts] - start, self.pairs)
                out[start:stop] = part.product(rows[start:stop], matrices.select(experts).dequantize(rows.dtype))
        return out

    @cached_property
    def _bounds(self) -> list[int]:
        return [0, *self.ends.tolist()]

    def expert_of_each_row(self) -> Tensor:
        rows = torch.arange(len(self), device=self.ends.device, dtype=self.ends.dtype)
        return torch.searchsorted(self.ends, rows, right=True)

    def pick(self, vectors: Tensor) -> Tensor:
        return vectors[self.expert_of_each_row()]

    def scatter(self, rows: Tensor, token: Tensor, sums: TokenSums) -> None:
        sums.combine(rows, self.pairs.position, self.span.start, is_last=self.span.stop == len(self.pairs.token))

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
    total, size = len(pairs.token), most_rows(pairs, experts)
    for start in range(0, total, size):
        span = slice(start, min(start + size, total))
        yield cls(span, pairs.ends if total <= size else (pairs.ends - start).clamp_(0, span.stop - start), pairs)


def is_transposed(matrices: Tensor) -> bool:
    """Whether a stack of matrices is stored with its last two dimensions transposed."""
    return matrices.ndim == 3 and not matrices.is_contiguous() and matrices.mT.is_contiguous()


def fill(target: Tensor, values: Tensor) -> None:
    """Write `values` to `target`, if possible by taking over their memory. The caller must not use `values` again."""
    alike = values.shape == target.shape and values.dtype == target.dtype and values.stride() == target.stride()
    # A bias's gradient comes as a view with one column, and has to be written through.
    is_all_of_its_memory = all(each.untyped_storage().nbytes() == each.nbytes for each in (target, values))
    if alike and values.shape[-1] > 1 and is_all_of_its_memory:
        target.set_(values)  # type: ignore[call-overload]
    else:
        target.copy_(values)


def padded(tensor: Tensor, multiple: int, dims: int) -> Tensor:
    """Pad the last `dims` dimensions with zeros to multiples. A tensor that needs none keeps its strides."""
    padding = [amount for size in reversed(tensor.shape[-dims:]) for amount in (0, -size % multiple)]
    return torch.nn.functional.pad(tensor, padding).contiguous() if any(padding) else tensor
