"""The paths of a packed sequence's branches, in the form that the operations which mix tokens take.

A branch is computed like a packed example, but it also sees its ancestors, which are stored elsewhere in the sequence.
An operation gathers them for a few branches at a time, and again in its backward, so that its memory stays linear.

Shapes: T tokens, N branches, P tokens in all paths.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from moe_parallel.data.prefixes import Branch


@dataclass(kw_only=True)
class ByLength:
    """A stand-in for an input with an entry for each query and key, such as a mask. It is made for each example."""

    of_length: Callable[[int], Any]


class Paths(NamedTuple):
    tokens: Tensor  # [P]: each branch's ancestors, and then its own tokens. It is unused if no branch has ancestors.
    bounds: Tensor  # [N + 1]: where each path starts in `tokens`, and the last one ends
    host_bounds: Tensor  # the same on the CPU

    @classmethod
    def of(cls, branches: Sequence[Branch], device: torch.device) -> Self:
        """Return the paths of branches that lie end to end in a sequence."""
        starts = itertools.accumulate((branch.length for branch in branches), initial=0)
        parts = [
            np.r_[ancestors, start : start + length]
            for (ancestors, length), start in zip(branches, starts, strict=False)
        ]
        bounds = torch.from_numpy(np.cumsum([0, *map(len, parts)], dtype=np.int32))
        tokens = torch.from_numpy(np.concatenate(parts))
        return cls(tokens.to(device, non_blocking=True), bounds.to(device, non_blocking=True, copy=True), bounds)

    @classmethod
    def without_ancestors(cls, host_cu_seqlens: Tensor, device: torch.device) -> Self:
        """Return the paths of plain examples. They are tensors too, so that one compiled graph serves all batches."""
        bounds = host_cu_seqlens.to(device, non_blocking=True, copy=True)
        return cls(torch.empty(2, dtype=torch.int64, device=device), bounds, host_cu_seqlens.clone())


class Path(NamedTuple):
    """One example, or one branch after its ancestors. A token's depth is its place within the path."""

    start: int  # the row of its first own token in the flattened batch
    ancestors: int
    length: int  # with the ancestors
    tokens: Tensor | None  # the row of each token, if the batch shares prefixes

    def own_rows(self, first: int, last: int) -> slice:
        """Return the rows of the branch's own tokens between these depths."""
        return slice(self.start + first - self.ancestors, self.start + last - self.ancestors)

    def rows(self, first: int, last: int) -> slice | Tensor:
        """Return the rows of the tokens between these depths, as a slice if they are consecutive."""
        return self.own_rows(first, last) if self.tokens is None or first >= self.ancestors else self.tokens[first:last]


def each_path(host_cu_seqlens: Tensor, tokens: Tensor | None, host_bounds: Tensor | None) -> list[Path]:
    """Return the paths of a batch. `tokens` and `host_bounds` are those of its `Paths`, if it shares prefixes."""
    own = itertools.pairwise(host_cu_seqlens.tolist())
    whole = itertools.pairwise((host_cu_seqlens if host_bounds is None else host_bounds).tolist())
    return [
        Path(start, last - first - (stop - start), last - first, None if tokens is None else tokens[first:last])
        for (start, stop), (first, last) in zip(own, whole, strict=True)
    ]


def has_ancestors(host_cu_seqlens: Tensor, host_bounds: Tensor | None) -> bool:
    return host_bounds is not None and bool(host_bounds[-1] > host_cu_seqlens[-1])


class Group(NamedTuple):
    """Consecutive branches whose paths are gathered together."""

    edges: slice  # their part of `cu_seqlens` and of `Paths.bounds`
    bounds: list[int]  # that part of `cu_seqlens`
    path_bounds: list[int]  # that part of `Paths.bounds`

    @property
    def own(self) -> slice:
        """The branches' own tokens in the sequence."""
        return slice(self.bounds[0], self.bounds[-1])

    @property
    def gathered(self) -> slice:
        """The branches' paths in `Paths.tokens`."""
        return slice(self.path_bounds[0], self.path_bounds[-1])

    def own_places(self, device: torch.device) -> Tensor:
        """Return where the branches' own tokens are among the gathered ones."""
        stops, lengths = np.array(self.path_bounds[1:]) - self.path_bounds[0], np.diff(self.bounds)
        places = np.concatenate([np.arange(stop - length, stop) for stop, length in zip(stops, lengths, strict=True)])
        return torch.from_numpy(places).to(device, non_blocking=True)


def groups_of(host_cu_seqlens: Tensor, host_bounds: Tensor, most_tokens: int) -> Iterator[Group]:
    """Yield groups of branches that each gather at most `most_tokens`, or else one path."""
    bounds, path_bounds, first = host_cu_seqlens.tolist(), host_bounds.tolist(), 0
    for stop in range(1, len(bounds)):
        if stop == len(bounds) - 1 or path_bounds[stop + 1] - path_bounds[first] > most_tokens:
            edges, first = slice(first, stop + 1), stop
            yield Group(edges, bounds[edges], path_bounds[edges])


def from_zero(bounds: Sequence[int]) -> list[int]:
    return [bound - bounds[0] for bound in bounds]
