"""A stored tensor as a block of one of the model's tensors, which can be read and written by slice."""

from dataclasses import dataclass

from torch import Tensor

from moe_parallel.distributed.shards import Box

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Piece:
    key: str
    target: str
    box: Box
    shape: Shape  # as stored, without the box's leading 1 if it is one of a stack
    transposed: bool = False  # it is stored with its rows and columns swapped
    alternate: int | None = None  # it has only every second of the box's outputs, from this one on

    def locate(self, part: Box, values: Tensor) -> tuple[Box, Tensor]:
        """Return where a `part` of the box is in the stored tensor, and a view of its `values` in the stored layout."""
        index = list(part.index(within=self.box))
        if is_one_of_a_stack := len(index) > len(self.shape):
            index, values = index[1:], values[0]
        if self.transposed:
            index[-2:], values = index[:-3:-1], values.mT
        if self.alternate is not None:
            dim = 0 if is_one_of_a_stack else 1
            skipped = (self.alternate - index[dim].start) % 2
            values, first = values[(*[slice(None)] * dim, slice(skipped, None, 2))], (index[dim].start + skipped) // 2
            index[dim] = slice(first, first + values.shape[dim])
        return Box(tuple(each.start for each in index), tuple(each.stop for each in index)), values
