"""Tokenized examples, and a memory-mapped sequence of them."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from moe_parallel.data.shapes import IGNORE


class ImageRef(NamedTuple):
    """An example's image, which is decoded only when a batch is made."""

    path: str  # of its file. Where there is none, `data` has what that would.
    data: Any
    start: int  # its tokens in the example
    stop: int
    place: str  # of its row, for a message
    checksum: str
    stamp: str  # of its file


@dataclass(frozen=True)
class Example:
    input_ids: np.ndarray
    labels: np.ndarray  # unshifted, and IGNORE where there is no loss
    images: tuple[ImageRef, ...] = ()

    def __len__(self) -> int:
        return len(self.input_ids)

    def cut(self, start: int, stop: int | None) -> "Example":
        return Example(self.input_ids[start:stop], self.labels[start:stop])

    @property
    def num_targets(self) -> int:
        """Nothing predicts the first token."""
        return int(np.count_nonzero(self.labels[1:] != IGNORE))


@dataclass(frozen=True)
class Examples(Sequence[Example]):
    """Only the four numbers of each example are in memory. Its tokens are read when it is asked for."""

    blocks: list[Example]  # runs of examples, end to end
    block: np.ndarray
    start: np.ndarray  # within its block
    whole_lengths: np.ndarray
    whole_targets: np.ndarray
    max_length: int | None = None
    images: "StoredImages | None" = None  # if any example has one

    def __len__(self) -> int:
        return len(self.block)

    def __getitem__(self, index: Any) -> Any:
        start = int(self.start[index])
        example = self.blocks[self.block[index]].cut(start, start + int(self.lengths[index]))
        if self.images is None:
            return example
        return replace(example, images=tuple(image for image in self.images[index] if image.stop <= len(example)))

    def select(self, indices: np.ndarray) -> "Examples":
        names = ("block", "start", "whole_lengths", "whole_targets")
        selected = {name: getattr(self, name)[indices] for name in names}
        return replace(self, **selected, images=self.images and self.images.select(indices))

    def cut_to(self, max_length: int | None) -> "Examples":
        return replace(self, max_length=max_length)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """An example is cut before an image that does not fit whole."""
        if self.max_length is None:
            return self.whole_lengths
        lengths = np.minimum(self.whole_lengths, self.max_length)
        if self.images is not None:
            for index in np.flatnonzero((lengths < self.whole_lengths) & (self.images.counts > 0)):
                lengths[index] = min(
                    [lengths[index], *(i.start for i in self.images[index] if i.stop > lengths[index])]
                )
        return lengths

    @property
    def has_images(self) -> bool:
        return self.images is not None and bool(self.images.counts.any())

    @functools.cached_property
    def targets(self) -> np.ndarray:
        targets = self.whole_targets.copy()
        for index in np.flatnonzero(self.lengths < self.whole_lengths):
            targets[index] = self[index].num_targets
        return targets


@dataclass(frozen=True)
class StoredImages:
    """Each example's images, in a memory-mapped column of `ImageRef`'s fields."""

    column: pa.ChunkedArray
    firsts: np.ndarray
    counts: np.ndarray

    def __getitem__(self, example: Any) -> list[ImageRef]:
        stored = (self.column[int(self.firsts[example]) + number] for number in range(self.counts[example]))
        return [
            ImageRef(**{name: value.as_buffer() if name == "data" else value.as_py() for name, value in each.items()})
            for each in stored
        ]

    def select(self, indices: np.ndarray) -> "StoredImages":
        return StoredImages(self.column, self.firsts[indices], self.counts[indices])

    def files(self) -> Iterator[tuple[str, str, str]]:
        """The path, the stamp and the row's place of every image that has a file, whatever has been selected."""
        for chunk in self.column.chunks:
            columns = (chunk.field(name).to_pylist() for name in ("path", "stamp", "place"))
            yield from (each for each in zip(*columns, strict=True) if each[0])


def join(examples: Sequence[Example]) -> Example:
    """End to end. No example's last token is trained to predict the next one's first."""
    input_ids, labels = (np.concatenate([getattr(e, name) for e in examples]) for name in ("input_ids", "labels"))
    labels[np.cumsum([0, *map(len, examples[:-1])])] = IGNORE
    return Example(input_ids, labels)
