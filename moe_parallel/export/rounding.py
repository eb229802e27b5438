"""Rounding fine-tuned weights to a format so that the fine-tune survives.

A fine-tune moves most weights by much less than the gap between two values of the format. If the base was in that
format already, rounding to the nearest value puts those weights back where they were.
"""

import functools
import math
import random
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moe_kernels import codecs

ELEMENTS_OF_A_STRIP = 2**17  # of a matrix's rows, which are rounded together
_EXPONENT_MASK = 0x7F800000


class Cell(NamedTuple):
    """The two neighbouring values of a format between which each weight lies."""

    lower: Tensor
    gap: Tensor


@dataclass(frozen=True)
class FloatGrid:
    """The values of a floating-point format. They are evenly spaced below `smallest_normal`, like integers."""

    eps: float
    smallest_normal: float
    lowest: float
    highest: float

    def cell(self, values: Tensor) -> Cell:
        power_of_two = (values.view(torch.int32) & _EXPONENT_MASK).view(torch.float32)
        gap = power_of_two.clamp_(min=self.smallest_normal).mul_(self.eps)
        return Cell((values / gap).floor_().mul_(gap), gap)


@dataclass(frozen=True)
class TableGrid:
    """The values of a format that lists them, such as NF4."""

    table: Tensor  # sorted
    lowest: float
    highest: float

    def cell(self, values: Tensor) -> Cell:
        table = self.table.to(values.device)
        index = torch.bucketize(values.contiguous(), table[1:-1], right=True)
        return Cell(table[index], table.diff()[index])


Grid = FloatGrid | TableGrid


@functools.cache
def grid_of(code: str | torch.dtype) -> Grid:
    """Return the values of a float dtype, or of one of the codes of `WeightFormat`."""
    if code in ("nf4", "fp4"):
        return TableGrid(codecs.code_values(str(code)).unique(), -1, 1)
    if code in ("e2m1", "int4"):
        return FloatGrid(1 / 2, 1, -6, 6) if code == "e2m1" else FloatGrid(1 / 8, 8, -8, 7)
    limits = torch.finfo(codecs.FLOAT8[code] if isinstance(code, str) else code)
    # A smaller gap than this would be a subnormal number in fp32, which some devices flush to zero.
    return FloatGrid(limits.eps, max(limits.smallest_normal, 2.0**-100), limits.min, limits.max)


def in_units(values: Tensor, scales: Tensor | float, grid: Grid) -> Tensor:
    """Return the values over their scales, clipped to the grid."""
    return (values / scales).nan_to_num_(0).clamp_(grid.lowest, grid.highest)


def nearest(units: Tensor, grid: Grid) -> Tensor:
    lower, gap = grid.cell(units)
    return lower.addcmul_(gap, (units - lower).div_(gap).round_())


class Kept(NamedTuple):
    """What the rounded weights have of their update. Both are relative to the update's own size."""

    share: float  # the projection of their change onto the update
    noise: float  # the norm of their difference from the unrounded weights


class Rounder:
    """Rounds an export's updated weights on `device`, and counts how much of the update they keep."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed, self.device = seed, device
        self._sums = torch.zeros(3, dtype=torch.float64, device=device)

    @property
    def kept(self) -> Kept | None:
        """What has been kept so far, or None if no update has been rounded."""
        squared_update, lost, squared_error = self._sums.tolist()
        return Kept(1 - lost / squared_update, math.sqrt(squared_error / squared_update)) if squared_update else None

    def round(self, place: object, base: Tensor, tuned: Tensor, grid: Grid, scales: Tensor | float = 1.0) -> Tensor:
        """Return the grid's value for each `tuned` weight over its scale. All tensors are fp32 matrices on the device.

        `place` says which rows of which matrix these are, and decides their random numbers together with the seed.
        """
        generator = torch.Generator().manual_seed(random.Random(f"{self.seed} {place}").getrandbits(63))
        update = tuned - base
        values = keep_update(tuned, update, scales, grid, generator)
        error = tuned - values * scales
        self._sums += torch.stack([(a * b).sum() for a, b in ((update, update), (error, update), (error, error))])
        return values

    def round_into(self, out: Tensor, place: object, base: Tensor, tuned: Tensor) -> None:
        """Write the `tuned` fp32 matrix to `out` in its dtype. `base` may be `out` itself."""
        if out.dtype.itemsize > 2 or out.is_meta:
            out.copy_(tuned)
            return
        for rows in strips(*out.shape):
            old, new = base[rows].to(self.device, torch.float32), tuned[rows].to(self.device)
            out[rows] = self.round((place, rows.start), old, new, grid_of(out.dtype))


def strips(rows: int, columns: int, multiple: int = 1) -> list[slice]:
    """Cut a matrix into strips of a bounded size, whose heights are a `multiple` of a number."""
    height = max(ELEMENTS_OF_A_STRIP // (columns * multiple), 1) * multiple
    return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]


def keep_update(
    tuned: Tensor, update: Tensor, scales: Tensor | float, grid: Grid, generator: torch.Generator
) -> Tensor:
    units = in_units(tuned, scales, grid)
    return nearest(units, grid)
