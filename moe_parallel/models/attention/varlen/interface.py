"""What an attention kernel takes and gives. All have one form of logsumexp, so sinks work alike on each."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor


class Call(NamedTuple):
    """The examples' boundaries, the window and the scale of one attention call."""

    cu_seqlens: Tensor  # [N + 1], on the device: where each example starts, and the last one ends
    bounds: list[int]  # the same on the host
    window: int | None  # how many tokens a query sees
    scale: float

    @property
    def lengths(self) -> list[int]:
        return [stop - start for start, stop in itertools.pairwise(self.bounds)]

    @property
    def max_seqlen(self) -> int:
        return max(self.lengths)


class Kernel(NamedTuple):
    title: str
    # From the query [T, H, D], the key and the value [T, G, D], to the output and its fp32 logsumexp [H, T].
    forward: Callable[[Sequence[Tensor], Call], Sequence[Tensor]]
    # From the output's gradient, those three, the output and its logsumexp, to the gradients of the three.
    backward: Callable[[Sequence[Tensor], Call], Sequence[Tensor]]
    takes_windows: bool = True
