"""Tokenized examples, and a memory-mapped sequence of them."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

IGNORE = -100


class ImageRef(NamedTuple):
    """A reference to an example's image, which is decoded only when a batch is made."""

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
        """The number of trained tokens. The first token never counts, because nothing predicts it."""
        return int(np.count_nonzero(self.labels[1:] != IGNORE))


@dataclass(frozen=True)
class Examples(Sequence[Example]):
    """A memory-mapped sequence of examples.

    Only a few numbers for each example are in memory. An example's tokens are read when it is indexed.
    """

    blocks: list[Example]  # runs of examples, end to end
    block: np.ndarray
    start: np.ndarray  # within its block
    whole_lengths: np.ndarray
    whole_targets: np.ndarray
    is_text: np.ndarray  # whether it is a plain text that is trained throughout
    continues: np.ndarray  # whether it is a later piece of an example that was split
    rows: np.ndarray  # its entry in `places`
    places: pa.ChunkedArray  # memory-mapped, each as "train.jsonl, line 212"
    max_length: int | None = None
    images: "StoredImages | None" = None  # if any example has one

    def __len__(self) -> int:
        return len(self.block)

    def __getitem__(self, index: Any) -> Any:
        start = int(self.start[index])
        example = self.blocks[self.block[index]].cut(start, start + int(self.lengths[index]))
        if self.continues[index]:  # its first token is a target of the piece before it
            example = replace(example, labels=np.r_[np.int32(IGNORE), example.labels[1:]])
        if self.images is None:
            return example
        return replace(example, images=tuple(image for image in self.images[index] if image.stop <= len(example)))

    def place_of(self, index: Any) -> str:
        return self.places[int(self.rows[index])].as_py()

    def select(self, indices: np.ndarray) -> "Examples":
        names = ("block", "start", "whole_lengths", "whole_targets", "is_text", "continues", "rows")
        selected = {name: getattr(self, name)[indices] for name in names}
        return replace(self, **selected, images=self.images and self.images.select(indices))

    def split(self, is_split: np.ndarray, length: int) -> "Examples":
        """Cut the examples in `is_split` into pieces of at most `length` tokens, and drop pieces with no target.

        A piece starts with the last token of the previous piece, so that every target is predicted exactly once.
        """
        if not is_split.any():
            return self
        counts = np.where(is_split, -(-(self.whole_lengths - 1) // (length - 1)), 1)
        owners = np.repeat(np.arange(len(self)), counts)
        offsets = (np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]) * (length - 1)
        pieces, is_piece = self.select(owners), is_split[owners]
        lengths = np.where(is_piece, np.minimum(pieces.whole_lengths - offsets, length), pieces.whole_lengths)
        has_gaps = is_piece & (pieces.whole_targets < pieces.whole_lengths - 1)
        targets = np.where(is_piece, lengths - 1, pieces.whole_targets)
        pieces = replace(pieces, start=pieces.start + offsets, whole_lengths=lengths, continues=offsets > 0)
        for index in np.flatnonzero(has_gaps):
            targets[index] = pieces[index].num_targets
        return replace(pieces, whole_targets=targets).select(np.flatnonzero(~is_piece | (targets > 0)))

    def cut_to(self, max_length: int | None) -> "Examples":
        return replace(self, max_length=max_length)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """Each example's length after truncation, which cuts before an image that does not fit whole."""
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

    def digest(self) -> str:
        """Return a hash of the content and the size limit of every stored image, regardless of `select`."""
        checksums = (each for chunk in self.column.chunks for each in chunk.field("checksum").to_pylist())
        return xxhash.xxh3_64_hexdigest("".join(checksums).encode())

    def files(self) -> Iterator[tuple[str, str, str]]:
        """Yield the path, the stamp and the row's place of every image that has a file, regardless of `select`."""
        for chunk in self.column.chunks:
            columns = (chunk.field(name).to_pylist() for name in ("path", "stamp", "place"))
            yield from (each for each in zip(*columns, strict=True) if each[0])


def join(examples: Sequence[Example]) -> Example:
    """Concatenate the examples. No example's last token is trained to predict the next example's first token."""
    input_ids, labels = (np.concatenate([getattr(e, name) for e in examples]) for name in ("input_ids", "labels"))
    labels[np.cumsum([0, *map(len, examples[:-1])])] = IGNORE
    return Example(input_ids, labels)


@dataclass(frozen=True)
class Tokens:
    input_ids: list[int]
    labels: list[int]  # unshifted
    images: tuple[Any, ...] = ()  # an `ImageRef` for each
