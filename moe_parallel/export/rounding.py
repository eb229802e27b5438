"""Rounding fine-tuned weights to a format so that the fine-tune survives.

A fine-tune moves most weights by much less than the gap between two values of the format. If the base was in that
format already, rounding to the nearest value puts those weights back where they were. Stochastic rounding keeps the
update on average, but on a large update it has twice the squared error of rounding to the nearest.

So each weight starts at its nearest value, and some move on to their other neighbour at random: just enough of them
for each row to have its whole update. That is stochastic rounding for a small update, and nearly plain rounding for a
large one.
"""

import functools
import math
import random
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moe_kernels import codecs

# Of a matrix's rows, which are rounded together: few enough for a core's cache, or enough to keep a GPU busy.
_STRIP_OF_A_CORE, _LARGEST_STRIP = 2**17, 2**22
_PERIOD = 1_000_003  # of the random numbers. It is a prime, so that no two rows of a matrix get the same.
_EXPONENT_MASK = 0x7F800000


class Place(NamedTuple):
    """Identifies the weights that are being rounded. Together with the seed, it decides their random numbers."""

    matrix: str
    row: int = 0  # the first


class Nearest(NamedTuple):
    """The value of a format that is nearest to each weight."""

    values: Tensor
    gaps: Tensor  # to the value on the weight's other side


@dataclass(frozen=True)
class FloatGrid:
    """The values of a floating-point format. They are evenly spaced below `smallest_normal`, like integers."""

    eps: float
    smallest_normal: float
    lowest: float
    highest: float

    def nearest(self, weights: Tensor) -> Nearest:
        power_of_two = (weights.view(torch.int32) & _EXPONENT_MASK).view(torch.float32)
        gaps = power_of_two.clamp_(min=self.smallest_normal).mul_(self.eps)
        return Nearest((weights / gaps).round_().mul_(gaps), gaps)


@dataclass(frozen=True)
class TableGrid:
    """The values of a format that lists them, such as NF4."""

    table: Tensor  # sorted
    lowest: float
    highest: float

    def nearest(self, weights: Tensor) -> Nearest:
        table = self.table.to(weights.device)
        index = torch.bucketize(weights.contiguous(), table[1:-1], right=True)
        below, above = table[index], table[index + 1]
        return Nearest(below.where(weights - below < above - weights, above), above - below)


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
    """Return the values divided by their scales, clipped to the grid."""
    return (values / scales).nan_to_num_(0).clamp_(grid.lowest, grid.highest)


def keep_update(tuned: Tensor, update: Tensor, scales: Tensor | float, grid: Grid, uniform: Tensor) -> Tensor:
    """Round a matrix, divided by its `scales`, to the grid, so that each row keeps its `update` on average.

    `uniform` has a random number below 1 for each weight.
    """
    units = in_units(tuned, scales, grid)
    values, gaps = grid.nearest(units)
    # Along the update: what each row has lost by rounding and clipping, and what each weight can give back on average.
    lost = (values * scales).sub_(tuned).mul_(update).sum(1, keepdim=True).neg_()
    offsets = units.sub_(values)
    regained = (offsets * update).mul_(scales).mul_(lost.sign()).clamp_(min=0)
    # At a rate of 1 a weight moves as often as under stochastic rounding.
    rate = (lost.abs() / regained.sum(1, keepdim=True)).nan_to_num_(0).clamp_(max=2)
    moves = regained.sign_().mul_(rate).mul_(offsets.abs()).gt_(uniform * gaps)
    return values.addcmul_(moves, gaps.copysign_(offsets))


class Rounder:
    """Rounds an export's updated weights on `device`, and counts how much of the update they keep."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed, self.device = seed, device
        self._sums = torch.zeros(2, dtype=torch.float64, device=device)

    @property
    def kept_share(self) -> float | None:
        """The projection of the rounded weights' change onto their update, or None if none has had an update."""
        squared_update, lost = self._sums.tolist()
        return 1 - lost / squared_update if squared_update else None

    def strips(self, rows: int, columns: int, multiple: int = 1) -> list[slice]:
        """Cut a matrix into strips of a bounded size, whose heights are a `multiple` of a number."""
        size = _STRIP_OF_A_CORE * torch.get_num_threads() if self.device.type == "cpu" else _LARGEST_STRIP
        height = max(min(size, _LARGEST_STRIP) // (columns * multiple), 1) * multiple
        return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]

    def round(self, place: Place, base: Tensor, tuned: Tensor, grid: Grid, scales: Tensor | None = None) -> Tensor:
        """Return the grid's value for each `tuned` weight divided by its scale.

        The matrices are in fp32 on the device.
        """
        start, rounded = random.Random(f"{self.seed} {place.matrix}").randrange(_PERIOD), []
        for rows in self.strips(*tuned.shape):
            new, scale = tuned[rows], 1.0 if scales is None else scales[rows]
            first = (start + (place.row + rows.start) * tuned.shape[1]) % _PERIOD
            update, uniform = new - base[rows], self._uniform[first : first + new.numel()].view(new.shape)
            rounded.append(keep_update(new, update, scale, grid, uniform))
            error = (rounded[-1] * scale).sub_(new).mul_(update)
            self._sums += torch.stack([update.square_().sum(1), -error.sum(1)]).sum(1, dtype=torch.float64)
        return rounded[0] if len(rounded) == 1 else torch.cat(rounded)

    def round_into(self, out: Tensor, place: Place, base: Tensor, tuned: Tensor) -> None:
        """Write the `tuned` fp32 matrix to `out` in its dtype. `base` may be `out` itself."""
        if out.dtype.itemsize > 2 or out.is_meta:
            out.copy_(tuned)
            return
        for rows in self.strips(*out.shape):
            old, new = (each[rows].to(self.device, torch.float32).contiguous() for each in (base, tuned))
            out[rows] = self.round(place._replace(row=place.row + rows.start), old, new, grid_of(out.dtype))

    @functools.cached_property
    def _uniform(self) -> Tensor:
        """Random numbers that are the same on any device. Each matrix reads them from an offset of its own."""
        period = torch.rand(
            _PERIOD, generator=torch.Generator().manual_seed(self.seed), dtype=torch.float32, device="cpu"
        )
        return period.to(self.device).repeat(math.ceil(_LARGEST_STRIP / _PERIOD) + 1)
