"""The boundaries of a packed batch's examples, and reading them from each form of input that a caller may give."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from moe_parallel.data.prefixes import Branch, Forest
from moe_parallel.models.paths import Path, Paths, each_path, groups_of

KEYWORD = "example_boundaries"  # under which a hybrid passes its `Boundaries` on to its layers


HALO = 7  # how many of a branch's ancestors a convolution may reach


class Halos(NamedTuple):
    """The input of a convolution over a prefix tree: each branch as an example, preceded by its last few ancestors."""

    tokens: Tensor  # where each of that sequence's tokens is in the batch
    seq_idx: Tensor
    own: Tensor  # where each of the batch's tokens is in that sequence


@dataclass(frozen=True)
class Boundaries:
    """A `PackedBatch` in the forms that the kernels of recurrent blocks take."""

    cu_seqlens: Tensor  # on the device
    host_cu_seqlens: Tensor  # the same on the CPU, where reading it takes no sync
    seq_idx: Tensor  # [batch, tokens]: the number of each token's example
    # Where prefixes are shared, each branch counts as an example, and these lead to its ancestors.
    paths: Paths | None = None
    halos: Halos | None = None

    def each_path(self) -> list[Path]:
        tokens, _, bounds = self.paths or (None, None, None)
        return each_path(self.host_cu_seqlens, tokens, bounds)


@dataclass(frozen=True)
class PackedBatch:
    """The boundaries of a batch's examples. The sequences count as concatenated, and each one starts an example."""

    starts: Tensor  # [batch, tokens], on the CPU: whether a token is its example's first
    forest: Forest | None = None  # if the batch is its computed tokens. Each branch then counts as an example.

    @classmethod
    def of_forest(cls, forest: Forest) -> Self:
        return cls(cls.of_lengths([branch.length for branch in forest.branches]).starts, forest)

    @classmethod
    def unpacked(cls, shape: torch.Size) -> Self:
        """Return a batch that has one example in each sequence."""
        return cls._of_restarts(torch.zeros(shape[0], shape[1] - 1, dtype=torch.bool, device="cpu"), None)

    @classmethod
    def of_lengths(cls, lengths: Sequence[int]) -> Self:
        """Return one sequence of examples with these lengths."""
        return cls(torch.cat([torch.arange(length, device="cpu") == 0 for length in lengths])[None])

    @classmethod
    def of_labelled(cls, batch: Mapping[str, Any]) -> Self | None:
        """Read the boundaries from a loss's batch. Return None if it has no `position_ids` or is only padded."""
        mask, positions = batch.get("attention_mask"), _token_positions(batch)
        if positions is None or (mask is not None and (not isinstance(mask, Tensor) or mask.ndim > 2)):
            return None
        restarts = positions.cpu().expand_as(batch["labels"]).diff() != 1
        is_padded = mask is not None and not (mask := mask.cpu().bool()).all()
        if mask is not None and is_padded and not (restarts & mask[:, 1:] & mask[:, :-1]).any():
            return None
        return cls._of_restarts(restarts, mask if is_padded else None)

    @classmethod
    def of_decoder_inputs(cls, inputs: Mapping[str, Any], shape: torch.Size, at_gaps: bool = False) -> Self | None:
        """Read the boundaries from a decoder's inputs, or return None if they are not packed.

        This takes a host sync. With no cache, transformers' attention also starts an example where the positions skip
        forward. A hybrid makes no cache in training, so its recurrent blocks have to start an example there too, which
        `at_gaps` asks for.
        """
        mask, positions = inputs.get("attention_mask"), _token_positions(inputs)
        if (cu_seqlens := inputs.get("cu_seq_lens_q")) is not None:
            restarts = torch.isin(torch.arange(shape.numel(), device="cpu"), cu_seqlens.cpu()).view(shape)[:, 1:]
        elif (seq_idx := inputs.get("seq_idx")) is not None:
            restarts = seq_idx.cpu().diff() != 0
        elif mask is None and positions is not None:
            steps = positions.cpu().expand(shape).diff()
            restarts = steps != 1 if at_gaps else steps < 1
        else:
            return None
        return cls._of_restarts(restarts, mask) if restarts.any() else None

    @classmethod
    def of_padded(cls, mask: Tensor) -> Self | None:
        """Take the padding before each sequence as an example of its own. Return None if a sequence has a gap."""
        starts = F.pad(mask.cpu().int(), (1, 0)).diff() == 1
        return None if (starts.sum(1) > 1).any() else cls._of_restarts(starts[:, 1:], None)

    @classmethod
    def _of_restarts(cls, restarts: Tensor, mask: Any) -> Self:
        """Build a batch from `restarts`, which is `starts` without each sequence's first token.

        Each stretch of padding in `mask` becomes an example of its own.
        """
        if isinstance(mask, Tensor) and mask.ndim == 2:
            restarts = restarts | (mask.cpu().int().diff() != 0)
        return cls(F.pad(restarts, (1, 0), value=True))

    @property
    def has_several_in_a_sequence(self) -> bool:
        return bool(self.starts[:, 1:].any())

    @property
    def cu_seqlens(self) -> Tensor:
        """Where each example starts and the last one ends, on the CPU."""
        return F.pad(self.starts.flatten().nonzero()[:, 0], (0, 1), value=self.starts.numel()).int()

    @property
    def example_numbers(self) -> Tensor:
        """The number of each token's example, as [batch, tokens]."""
        return (self.starts.flatten().cumsum(0) - 1).view(self.starts.shape)

    @property
    def positions(self) -> Tensor:
        """Each token's place within its example, as [batch, tokens]."""
        places = torch.arange(self.starts.shape[1], device="cpu")
        return places - (places * self.starts).cummax(1).values

    def padded(self, extra: int) -> Self:
        """Return the batch with `extra` more tokens in each sequence's last example."""
        return type(self)(F.pad(self.starts, (0, extra)), self.forest)

    @property
    def branches(self) -> list[Branch]:
        """The examples as branches, with any padding in the last one."""
        lengths = self.cu_seqlens.diff().tolist()
        ancestors = (
            [branch.ancestors for branch in self.forest.branches] if self.forest else [np.arange(0)] * len(lengths)
        )
        return list(map(Branch, ancestors, lengths))

    def boundaries(self, device: torch.device) -> Boundaries:
        cu_seqlens, seq_idx = self.cu_seqlens, self.example_numbers.int()
        return Boundaries(
            cu_seqlens.to(device, non_blocking=True, copy=True),
            cu_seqlens,
            seq_idx.to(device, non_blocking=True),
            Paths.of(self.branches, device) if self.forest else None,
            self._halos(device) if self.forest else None,
        )

    def _halos(self, device: torch.device) -> Halos:
        paths = Paths.of([Branch(ancestors[-HALO:], length) for ancestors, length in self.branches], device)
        [group] = groups_of(self.cu_seqlens, paths.host_bounds, len(paths.tokens))
        seq_idx = torch.repeat_interleave(paths.host_bounds.diff())[None]
        return Halos(paths.tokens, seq_idx.to(device, non_blocking=True), group.own_places(device))


_current: ContextVar[PackedBatch | None] = ContextVar("packed_batch", default=None)


@contextlib.contextmanager
def running_packed(batch: PackedBatch | None) -> Iterator[None]:
    """Make `batch` the current packed batch for a model's attention and other wrappers, within this context."""
    token = _current.set(batch)
    try:
        yield
    finally:
        _current.reset(token)


def current_packed_batch() -> PackedBatch | None:
    return _current.get()


def _token_positions(inputs: Mapping[str, Any]) -> Tensor | None:
    """Return the position ids that count tokens. Under M-RoPE, they are the first of the four kinds."""
    positions = inputs.get("position_ids")
    if positions is not None and positions.ndim == 3 and len(positions) == 4:
        return positions[0]
    return positions if positions is not None and positions.ndim == 2 else None
