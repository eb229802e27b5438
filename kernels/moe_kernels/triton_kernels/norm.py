"""The sum of the squares of many tensors in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.triton_kernels import launch, tensor_table
from moe_kernels.triton_kernels.tensor_table import Entry

DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


def sum_of_squares(tensors: list[Tensor]) -> Tensor:
    """Return the sum of the squares of all the tensors' elements. Chunks are summed in fp32, and their sums in fp64.

    The tensors must be contiguous, not empty, and have a dtype in `DTYPES`.
    """
    sums = []
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        for grid, table in tensor_table.tables([Entry([tensor]) for tensor in tensors if tensor.dtype == dtype]):
            sums.append(tensors[0].new_empty(grid, dtype=torch.float32))
            launch.launch(_sum_of_squares, grid, sums=sums[-1], **table, DTYPE=DTYPES[dtype])
    return torch.cat(sums).sum(dtype=torch.float64)


@triton.jit(do_not_specialize=["num_lines"])
def _sum_of_squares(
    sums,
    table,
    num_lines,
    DTYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    line, start, length = tensor_table.find_chunk(table, num_lines, COLUMNS, BLOCK * BLOCKS, ALIGNED)
    source = tensor_table.address(line, 0, start, DTYPE, ALIGNED)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, length, BLOCK):
        at = first + tl.arange(0, BLOCK)
        values = tl.load(source + at, mask=at < length, other=0).to(tl.float32)
        total += values * values
    tl.store(sums + tl.program_id(0), tl.sum(total))
