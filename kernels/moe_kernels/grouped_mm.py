"""The `grouped_mm` backend: torch's grouped matmul where it has a kernel, and elsewhere one expert at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_kernels import blockwise
from moe_kernels.blocks import MixedBlock, TokenSums, is_transposed, mixed_blocks, most_rows, padded
from moe_kernels.interface import Experts, Pairs, Saved, Weight

_CPU_ROWS = 32


def forward(x: Tensor, pairs: Pairs, experts: Experts, saved: Saved | None, out: TokenSums | None) -> None:
    blockwise.forward(_blocks(pairs, experts, x.dtype), x, pairs, _with_cast_adapters(experts, x.dtype), saved, out)


def backward(
    grad: Tensor,
    x: Tensor,
    pairs: Pairs,
    experts: Experts,
    saved: Saved,
    grads: dict[str, Tensor],
    grad_x: TokenSums | None,
) -> None:
    experts = _with_cast_adapters(experts, x.dtype)
    blockwise.backward(_blocks(pairs, experts, x.dtype), grad, x, pairs, experts, saved, grads, grad_x)


def weight_gradients(
    grad: Tensor, x: Tensor, pairs: Pairs, experts: Experts, terms: dict[str, Tensor], grads: dict[str, Tensor]
) -> None:
    blockwise.weight_gradients(
        partial(_blocks, dtype=x.dtype, may_overlap=False), grad, x, pairs, experts, terms, grads
    )


def _with_cast_adapters(experts: Experts, dtype: torch.dtype) -> Experts:
    """Cast LoRA's small factors for all experts at once, instead of one expert at a time."""
    up, down = (
        replace(part, lora=part.lora and replace(part.lora, a=part.lora.a.to(dtype), b=part.lora.b.to(dtype)))
        for part in (experts.up, experts.down)
    )
    return replace(experts, up=up, down=down)


def _blocks(pairs: Pairs, experts: Experts, dtype: torch.dtype, may_overlap: bool = True) -> Iterator[blockwise.Block]:
    if has_native_kernel(pairs.ends.device, dtype):
        return mixed_blocks(GroupedBlock, pairs, experts)
    return _expert_blocks(pairs, most_rows(pairs, experts), may_overlap and pairs.ends.is_cpu and dtype.itemsize == 2)


def has_native_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch has a grouped matmul kernel for this device and dtype.

    Without one, torch loops over the experts in every matmul, with a host sync each time. Our own loop syncs once, and
    on a CPU it keeps an expert's rows in cache from the gather to the scatter.
    """
    nvidia = device.type == "cuda" and torch.version.hip is None
    return nvidia and dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _expert_blocks(pairs: Pairs, size: int, rounds_up: bool) -> Iterator["ExpertBlock"]:
    """Yield each expert's blocks. With `rounds_up`, a block includes neighbouring rows to reach `_usual_number`."""
    begin, scratch, total = 0, _Scratch(), len(pairs.token)
    for expert, end in enumerate(pairs.ends.tolist()):
        # An idle expert gets one empty block, which writes its zero gradients.
        for start in range(begin, max(end, begin + 1), size):
            count = min(size, end - start)
            rows = min(_usual_number(count), total) if rounds_up else count
            first = min(start, total - rows)
            own = slice(start - first, start - first + count)
            yield ExpertBlock(slice(first, first + rows), own, expert, start == begin, scratch)
        begin = end


def _usual_number(rows: int) -> int:
    """Round a number of rows up, so that few distinct shapes occur.

    On a CPU, oneDNN compiles a 16-bit matmul for each new shape, which takes longer than the extra rows.
    """
    return rows if rows < _CPU_ROWS else rows + -rows % _CPU_ROWS


def _in_a_usual_number(rows: Tensor) -> Tensor:
    """Return the rows, with rows of zeros added if a CPU would have to compile a matmul for their number."""
    missing = _usual_number(len(rows)) - len(rows)
    return F.pad(rows, (0, 0, 0, missing)) if missing and rows.is_cpu and rows.dtype.itemsize == 2 else rows


class _Scratch:
    """A reusable buffer for one matrix. On a CPU, new memory would take longer to page in than to fill."""

    def __init__(self) -> None:
        self.memory: Tensor | None = None

    def shaped_like(self, matrix: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a view of the buffer with the shape of `matrix` and the same innermost dimension."""
        if self.memory is None or len(self.memory) < matrix.numel():
            self.memory = matrix.new_empty(matrix.numel(), dtype=dtype)
        room = self.memory[: matrix.numel()]
        return room.view(matrix.T.shape).T if matrix.stride(0) < matrix.stride(1) else room.view(matrix.shape)


@dataclass(frozen=True)
class ExpertBlock:
    """A block with the pairs of one expert. Weights are cast or dequantized one expert at a time."""

    span: slice
    own: slice
    expert: int
    first: bool
    scratch: _Scratch

    def matmul(self, rows: Tensor, matrices: Weight, add_to: Tensor | None = None) -> Tensor:
        if not len(rows):
            return rows.new_empty(0, matrices.shape[2])
        if isinstance(matrices, Tensor):
            matrix = matrices[self.expert]
        else:
            matrix = matrices.select(slice(self.expert, self.expert + 1)).dequantize(matrices.format.dtype)[0]
        if matrix.dtype != rows.dtype:
            matrix = self.scratch.shaped_like(matrix, rows.dtype).copy_(matrix)
        return rows @ matrix if add_to is None else add_to.addmm_(rows, matrix)

    def outer(self, left: Tensor, right: Tensor, total: Tensor) -> None:
        target, left, right = total[self.expert], _in_a_usual_number(left), _in_a_usual_number(right)
        if target.dtype == left.dtype:
            target.addmm_(left.T, right, beta=0 if self.first else 1)
            return
        product = torch.mm(left.T, right, out=self.scratch.shaped_like(target, left.dtype))
        if self.first:
            target.copy_(product)
        else:
            target.add_(product)

    def pick(self, vectors: Tensor) -> Tensor:
        return vectors[self.expert]

    def scatter(self, rows: Tensor, token: Tensor, sums: TokenSums) -> None:
        sums.index_add(rows[self.own], token[self.own])


@dataclass(frozen=True)
class GroupedBlock(MixedBlock):
    """A block that runs on torch's `grouped_mm`.

    That kernel needs strides that are multiples of 16 bytes, so other sizes, such as most LoRA ranks, are padded to
    multiples of 8.
    """

    def product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        aligned = padded(matrices.to(rows.dtype), 8, dims=2)
        return F.grouped_mm(padded(rows, 8, dims=1), aligned, offs=self.ends)[:, : matrices.shape[2]]

    def outer(self, left: Tensor, right: Tensor, total: Tensor) -> None:
        left, right = padded(left, 8, dims=1), padded(right, 8, dims=1)
        if is_transposed(total):
            product = F.grouped_mm(right.T, left, offs=self.ends).mT
        else:
            product = F.grouped_mm(left.T, right, offs=self.ends)
        if product.is_cuda and torch.cuda.get_device_capability(product.device)[0] >= 10:
            # There CUTLASS writes whatever its accumulator held for a group with no rows.
            idle = self.ends.diff(prepend=self.ends.new_zeros(1)) == 0
            product.masked_fill_(idle[:, None, None], 0)
        self.write_or_add(total, product[:, : total.shape[1], : total.shape[2]])
