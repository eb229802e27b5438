"""One low-rank delta, and the changes of its form that leave the delta as it is."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Factors:
    """The low-rank delta `scale * b @ a` of one matrix, or of each expert's matrix in a stack."""

    a: Tensor  # [..., rank, in]
    b: Tensor  # [..., out, rank]
    scale: float

    @classmethod
    def zeros(cls, like: "Factors", outputs: int, inputs: int) -> "Factors":
        """Return an all-zero adapter with the same number of experts, rank and scale as `like`."""
        experts = like.a.shape[:-2]
        return cls(
            like.a.new_zeros(*experts, like.rank, inputs), like.b.new_zeros(*experts, outputs, like.rank), like.scale
        )

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    def expert(self, number: int) -> "Factors":
        return Factors(self.a[number], self.b[number], self.scale)

    def rows(self, rows: slice) -> "Factors":
        """Return the delta of the given output rows. The result shares A with this delta."""
        return Factors(self.a, self.b[..., rows, :], self.scale)

    def transposed(self) -> "Factors":
        return Factors(self.b.mT, self.a.mT, self.scale)

    def with_rank(self, rank: int) -> "Factors":
        """Return the same delta with its factors zero-padded to `rank`."""
        if rank == self.rank:
            return self
        return Factors(F.pad(self.a, (0, 0, 0, rank - self.rank)), F.pad(self.b, (0, rank - self.rank)), self.scale)

    def without_padding(self) -> "Factors":
        """Return the delta of a single matrix without the trailing rank dimensions in which both factors are zero."""
        used = (self.a.any(dim=1) | self.b.any(dim=0)).nonzero()
        rank = int(used[-1]) + 1 if len(used) else 0
        return Factors(self.a[:rank], self.b[:, :rank], self.scale)

    def with_scale(self, scale: float) -> "Factors":
        """Return the same delta with another scale. The ratio of the two scales is folded into B, in fp32."""
        return self if scale == self.scale else Factors(self.a, self.b.float() * (self.scale / scale), scale)


def join_rows(parts: Sequence[tuple[slice, Factors]], outputs: int) -> Factors:
    """Join deltas that each cover some output rows into one delta.

    If all parts share A, the result keeps their rank. Otherwise its rank is the sum of their ranks.
    """
    first = parts[0][1]
    parts = [(rows, part.with_scale(first.scale)) for rows, part in parts]
    shares_a = not first.a.is_meta and all(torch.equal(part.a, first.a) for _, part in parts)
    a = first.a if shares_a else torch.cat([part.a for _, part in parts])
    b, start = first.b.new_zeros(outputs, len(a)), 0
    for rows, part in parts:
        b[rows, start : start + part.rank] = part.b
        start += 0 if shares_a else part.rank
    return Factors(a, b, first.scale)
