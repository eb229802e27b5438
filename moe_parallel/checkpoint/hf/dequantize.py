"""Turning a slice of a block-FP8 or MXFP4 tensor back into floats, from no more of the file than that slice needs."""

from collections.abc import Callable

import torch
from torch import Tensor

from moe_parallel.distributed.shards import Box

METHODS = ("fp8", "mxfp4")
FP8_SCALES, MXFP4_VALUES, MXFP4_SCALES = "_scale_inv", "_blocks", "_scales"

Read = Callable[[tuple[slice, ...]], Tensor]

_MXFP4_BLOCK = 32
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def fp8_block(shape: tuple[int, ...], grid: tuple[int, ...], stated: list[int] | None) -> list[int] | None:
    """The rows and columns that share a scale, if `grid` fits. The last block of each may be short."""
    counts = grid[-2:] if len(grid) >= 2 else (1, 1)
    if grid[:-2] != shape[:-2] or (len(grid) == 1 and grid != (1,)):
        return None
    even = [size // count for size, count in zip(shape[-2:], counts, strict=True) if size % count == 0]
    fits = (block for block in (stated or [], even) if len(block) == 2)
    return next(
        (b for b in fits if tuple(-(-size // n) for size, n in zip(shape[-2:], b, strict=True)) == counts), None
    )


def dequantize_fp8(values: Tensor, scales: Tensor, block: list[int], box: Box) -> Tensor:
    """`values` is the box of the stored tensor, and `scales` has all its blocks'. The result is on their device."""
    scales = torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    scales = scales.reshape(1, 1) if scales.ndim < 2 else scales[box.index()[:-2]]
    rows, columns = (
        torch.arange(box.start[dim], box.stop[dim], device=values.device) // block[dim] for dim in (-2, -1)
    )
    return values.float().mul_(scales[..., rows, :][..., columns])


def mxfp4_shape(stored: tuple[int, ...]) -> tuple[int, ...]:
    """[experts, outputs, blocks, bytes] on disk is [experts, inputs, outputs] in the model."""
    return stored[0], stored[2] * _MXFP4_BLOCK, stored[1]


def dequantize_mxfp4(values: Read, scales: Read, box: Box, device: torch.device) -> Tensor:
    (_, inputs, outputs), out = box.index(), torch.empty(box.shape, dtype=torch.bfloat16, device=device)
    blocks, skipped = slice(inputs.start // _MXFP4_BLOCK, -(-inputs.stop // _MXFP4_BLOCK)), inputs.start % _MXFP4_BLOCK
    table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=device)
    for matrix, expert in zip(out, range(box.start[0], box.stop[0]), strict=True):
        index = slice(expert, expert + 1), outputs, blocks
        packed, exponents = values(index)[0].to(device).int(), scales(index)[0].to(device).float() - 127
        # Each byte has two values, the first in its lower half.
        floats = table[torch.stack([packed & 15, packed >> 4], dim=-1)].flatten(2) * exponents.exp2()[..., None]
        matrix.copy_(floats.flatten(1)[:, skipped : skipped + box.shape[1]].T)
    return out
