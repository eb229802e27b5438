"""One launch for many tensors. A table on the device has their addresses, and each program looks up its own chunk."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, BLOCKS_A_PROGRAM = 1024, 16
_ALIGNMENT = 16  # bytes


class Entry(NamedTuple):
    tensors: list[Tensor]  # contiguous, and of one size that is not 0
    extra: int = 0  # for the kernel's own use


def tables(entries: list[Entry]) -> Iterator[tuple[tuple[int], dict[str, Any]]]:
    """Yield the grid and the arguments of each launch: one for the tensors that take wide loads, and one for the rest.

    A line of a table is the entry's first program, its size, its extra number and its tensors' addresses.
    """
    by_alignment: dict[bool, list[Entry]] = defaultdict(list)
    for entry in entries:
        has_whole_loads = entry.tensors[0].numel() % 8 == 0
        by_alignment[has_whole_loads and all(t.data_ptr() % _ALIGNMENT == 0 for t in entry.tensors)].append(entry)
    for aligned, alike in by_alignment.items():
        lines, programs, device = [], 0, alike[0].tensors[0].device
        for tensors, extra in alike:
            lines.append([programs, tensors[0].numel(), extra, *(tensor.data_ptr() for tensor in tensors)])
            programs += triton.cdiv(tensors[0].numel(), BLOCK * BLOCKS_A_PROGRAM)
        table = torch.tensor(lines, device="cpu", pin_memory=device.type == "cuda").to(device, non_blocking=True)
        constants = {"COLUMNS": table.shape[1], "ALIGNED": aligned, "BLOCK": BLOCK, "BLOCKS": BLOCKS_A_PROGRAM}
        yield (programs,), {"table": table, "num_lines": len(lines), **constants}


@triton.jit
def find_chunk(table, num_lines, COLUMNS: tl.constexpr, CHUNK: tl.constexpr, ALIGNED: tl.constexpr):
    """Return this program's line, where its chunk starts in that line's tensors, and the chunk's length."""
    low, high = 0, num_lines
    while high - low > 1:
        middle = (low + high) // 2
        is_later = tl.load(table + middle * COLUMNS) <= tl.program_id(0)
        low, high = tl.where(is_later, middle, low), tl.where(is_later, high, middle)
    line = table + low * COLUMNS
    start = (tl.program_id(0) - tl.load(line)) * CHUNK
    length = tl.minimum(tl.load(line + 1) - start, CHUNK).to(tl.int32)
    if ALIGNED:
        length = length // 8 * 8  # which changes nothing, and tells the compiler so
    return line, start, length


@triton.jit
def address(line, number: tl.constexpr, start, DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    """Return a pointer to the chunk in one of the line's tensors."""
    pointer = tl.load(line + 3 + number).to(tl.pointer_type(DTYPE)) + start
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer
