"""The interface of an attention kernel. All kernels return the logsumexp in one form, so sinks work with each."""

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
    # If the keys are not the queries' own tokens, their boundaries. The causal mask is aligned at the bottom right.
    keys: "Call | None" = None

    @property
    def lengths(self) -> list[int]:
        return [stop - start for start, stop in itertools.pairwise(self.bounds)]

    @property
    def max_seqlen(self) -> int:
        return max(self.lengths)

    @property
    def sizes(self) -> tuple[Tensor, Tensor, int, int]:
        """The `cu_seqlens` of the queries and of the keys, and then their `max_seqlen`, as flash kernels take them."""
        if self.keys is None:
            return self.cu_seqlens, self.cu_seqlens, self.max_seqlen, self.max_seqlen
        # With one query in each sequence, FlashAttention-2 would take a path for decoding, with another layout.
        return self.cu_seqlens, self.keys.cu_seqlens, max(self.max_seqlen, 2), max(self.keys.max_seqlen, 2)


class Kernel(NamedTuple):
    title: str
    # From the query [T, H, D], the key and the value [T, G, D], to the output and its fp32 logsumexp [H, T].
    forward: Callable[[Sequence[Tensor], Call], Sequence[Tensor]]
    # From the output's gradient, those three, the output and its logsumexp, to the gradients of the three.
    backward: Callable[[Sequence[Tensor], Call], Sequence[Tensor]]
    takes_windows: bool = True  # and `Call.keys`
