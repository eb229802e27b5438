"""The embedding and head rows of new tokens, which start as the mean of the rows of the tokens before them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moe_parallel.distributed.shards import Box

_ELEMENTS_AT_A_TIME = 2**22

Read = Callable[[Box, Tensor], Tensor]  # fills a tensor with a block of the stored one


@dataclass(eq=False)
class NewRows:
    """The new tokens' rows of one tensor, which are filled with the mean of the old rows as the tensor is read."""

    stored_shape: tuple[int, ...]
    ids: tuple[int, ...]
    _mean: Tensor | None = field(default=None, init=False)

    def read(self, read_stored: Read, box: Box, out: Tensor) -> Tensor:
        if stored := box.overlap(Box.whole(self.stored_shape)):
            read_stored(stored, out[stored.index(within=box)])
        if rows := [token - box.start[0] for token in self.ids if box.start[0] <= token < box.stop[0]]:
            mean = self._mean_of_old_rows(read_stored)[box.index()[1:]].to(out)
            out.index_copy_(0, torch.tensor(rows, device=out.device), mean.expand(len(rows), *mean.shape))
        return out

    def _mean_of_old_rows(self, read_stored: Read) -> Tensor:
        if self._mean is None:
            count, rest = min(*self.ids, self.stored_shape[0]), self.stored_shape[1:]
            total = torch.zeros(rest, dtype=torch.float64)
            step = max(1, _ELEMENTS_AT_A_TIME // total.numel())
            for first in range(0, count, step):
                block = Box.whole((min(step, count - first), *rest)).moved(0, first)
                total += read_stored(block, torch.empty(block.shape, dtype=torch.float64)).sum(0)
            self._mean = (total / count).float()
        return self._mean
