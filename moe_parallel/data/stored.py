"""The examples as the token cache stores them, and a memory-mapped sequence of them.

The paths of one conversation are stored as a tree, so that the cache does not grow with the square of the turns.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from moe_parallel.data.examples import IGNORE, Example, ImageRef
from moe_parallel.data.prefixes import SHORTEST_PREFIX, Forest, common_prefix

_ALL_PATHS = -1


class StoredPath(NamedTuple):
    shared: int  # how many of its first tokens are those of the path before it, and are not stored again
    length: int
    targets: int


def as_stored(example: Example) -> tuple[Example, list[StoredPath]]:
    """Return the tokens that each of the example's paths adds to the one before it, end to end, and those paths."""
    if not example.earlier:
        return example, [StoredPath(0, len(example), example.num_targets)]
    paths, stored, images, done = example.paths, list[StoredPath](), list[ImageRef](), 0
    for before, path in zip([None, *paths], paths, strict=False):
        shared = _shared_context(before, path) if before else 0
        images += _moved([image for image in path.images if image.start >= shared], done - shared)
        stored.append(StoredPath(shared, len(path), path.num_targets))
        done += len(path) - shared
    added = [path.cut(own.shared, None) for path, own in zip(paths, stored, strict=True)]
    input_ids, labels = (np.concatenate([getattr(part, name) for part in added]) for name in ("input_ids", "labels"))
    return Example(input_ids, labels, tuple(images)), stored


def _shared_context(before: Example, path: Example) -> int:
    """Return how many tokens at the start of a path are not targets, and are the same in the path before it."""
    shared = min([common_prefix(before.input_ids, path.input_ids), *np.flatnonzero(path.labels != IGNORE)[:1].tolist()])
    own = {(image.start, image.checksum) for image in before.images}
    others = (image for image in path.images if image.stop > shared or (image.start, image.checksum) not in own)
    shared = min([shared, *(image.start for image in others)])
    return shared if shared >= SHORTEST_PREFIX else 0


def _from_stored(tokens: Example, stored: list[list[int]]) -> list[Example]:
    """Rebuild an example's paths from their stored form. This is the inverse of `as_stored`."""
    paths, done = [tokens.cut(0, 0)], 0
    for shared, length, _ in stored:
        before, added = paths[-1], tokens.cut(done, stop := done + length - shared)
        images = [image for image in before.images if image.stop <= shared]
        images += _moved([image for image in tokens.images if done <= image.start < stop], shared - done)
        labels = np.concatenate([np.full(shared, IGNORE, added.labels.dtype), added.labels])
        paths.append(Example(np.concatenate([before.input_ids[:shared], added.input_ids]), labels, tuple(images)))
        done = stop
    return paths[1:]


def _moved(images: Sequence[ImageRef], distance: int) -> list[ImageRef]:
    return [image._replace(start=image.start + distance, stop=image.stop + distance) for image in images]


class TokenBlock(NamedTuple):
    """A run of stored examples, end to end. An example that is trained from some token to its end stores no labels."""

    input_ids: np.ndarray
    bounds: np.ndarray  # where each example's tokens start, and the last one's end
    labels: np.ndarray
    label_bounds: np.ndarray
    untrained: np.ndarray  # how many tokens at the start of each example are no targets

    @classmethod
    def of(cls, input_ids: np.ndarray, labels: np.ndarray, lengths: np.ndarray) -> "TokenBlock":
        bounds = np.cumsum(np.r_[0, lengths], dtype=np.int32)
        owners, places = _repeated(lengths)
        untrained = np.bincount(owners[labels == IGNORE], minlength=len(lengths)).astype(np.int32)
        is_unexpected = labels != np.where(places < untrained[owners], IGNORE, input_ids)
        has_labels = np.bincount(owners[is_unexpected], minlength=len(lengths)) > 0
        label_bounds = np.cumsum(np.r_[0, lengths * has_labels], dtype=np.int32)
        return cls(input_ids, bounds, labels[has_labels[owners]], label_bounds, untrained)

    def example(self, number: int, start: int = 0, stop: int | None = None) -> Example:
        """Return the tokens of an example from `start` to `stop`."""
        input_ids = self.input_ids[self.bounds[number] : self.bounds[number + 1]][start:stop]
        if len(labels := self.labels[self.label_bounds[number] : self.label_bounds[number + 1]]):
            return Example(input_ids, labels[start:stop])
        labels = input_ids.copy()
        labels[: max(self.untrained[number] - start, 0)] = IGNORE
        return Example(input_ids, labels)


@dataclass(frozen=True)
class StoredPaths:
    """The paths of all stored examples, by each example's row."""

    table: np.ndarray  # [paths, 3], with the fields of `StoredPath`
    bounds: np.ndarray  # where each example's paths start, and the last one's end

    def __getitem__(self, row: int) -> list[list[int]]:
        return self.table[self.bounds[row] : self.bounds[row + 1]].tolist()

    def reduced(self, operation: np.ufunc, field: str) -> np.ndarray:
        """Return the sum, the minimum or the maximum of one field over each example's paths."""
        column = self.table[:, StoredPath._fields.index(field)].astype(np.int64)
        return operation.reduceat(column, self.bounds[:-1]) if len(column) else column


@dataclass(frozen=True)
class Examples(Sequence[Example]):
    """A memory-mapped sequence of examples.

    Only a few numbers for each example are in memory. An example's tokens are read when it is indexed.
    """

    blocks: list[TokenBlock]
    block: np.ndarray
    number: np.ndarray  # within its block
    whole_lengths: np.ndarray  # of its longest path
    whole_targets: np.ndarray
    is_text: np.ndarray  # whether it is a plain text that is trained throughout
    path: np.ndarray  # which of the stored example's paths it is, or `_ALL_PATHS` for a whole tree
    offset: np.ndarray  # where it starts in that path, if it is a later piece of an example that was split
    rows: np.ndarray  # its entry in `places` and in `stored_paths`
    places: pa.ChunkedArray  # memory-mapped, each as "train.jsonl, line 212"
    stored_paths: StoredPaths
    max_length: int | None = None
    drops_paths: bool = False  # that pass `max_length`, in the place of truncating them
    images: "StoredImages | None" = None  # if any example has one

    @classmethod
    def of(cls, stored_paths: StoredPaths, **stored: Any) -> "Examples":
        """Return all of the stored examples, whole."""
        counts = np.diff(stored_paths.bounds)
        return cls(
            whole_lengths=stored_paths.reduced(np.maximum, "length"),
            whole_targets=stored_paths.reduced(np.add, "targets"),
            path=np.where(counts > 1, _ALL_PATHS, 0).astype(np.int32),
            offset=np.zeros(len(counts), np.int64),
            rows=np.arange(len(counts)),
            stored_paths=stored_paths,
            **stored,
        )

    def __len__(self) -> int:
        return len(self.block)

    def __getitem__(self, index: Any) -> Any:
        offset, length = int(self.offset[index]), int(self.lengths[index])
        if offset and len(self.stored_paths[self.rows[index]]) == 1:  # a piece of what may be a whole book
            return _without_first_target(
                self.blocks[self.block[index]].example(self.number[index], offset, offset + length)
            )
        whole = self._whole_paths(index)
        paths = [_piece(path, offset, length) for path in whole if not (self.drops_paths and len(path) > length)]
        if len(paths) > 1 and self.lengths[index] < self.whole_lengths[index]:
            paths = [path for path in paths if path.num_targets] or paths[:1]
        return Example.of_paths(paths)

    def _whole_paths(self, index: Any) -> list[Example]:
        stored = self.stored_paths[self.rows[index]]
        tokens = self.blocks[self.block[index]].example(self.number[index])
        tokens = tokens if self.images is None else replace(tokens, images=tuple(self.images[index]))
        if len(stored) == 1:
            return [tokens]
        return (
            _from_stored(tokens, stored)
            if self.is_tree[index]
            else _from_stored(tokens, stored[: self.path[index] + 1])[-1:]
        )

    def images_of(self, index: Any) -> list[ImageRef]:
        """Return the images of an example's paths before any cut, each with its place in its path."""
        return [image for path in self._whole_paths(index) for image in path.images]

    def place_of(self, index: Any) -> str:
        return self.places[int(self.rows[index])].as_py()

    def select(self, indices: np.ndarray) -> "Examples":
        names = ("block", "number", "whole_lengths", "whole_targets", "is_text", "path", "offset", "rows")
        selected = {name: getattr(self, name)[indices] for name in names}
        return replace(self, **selected, images=self.images and self.images.select(indices))

    def as_paths(self, wanted: np.ndarray | bool = True) -> "Examples":
        """Make an example of each path of the `wanted` trees."""
        if not (is_apart := self.is_tree & wanted).any():
            return self
        owners, numbers = _repeated(np.where(is_apart, np.diff(self.stored_paths.bounds)[self.rows], 1))
        paths, is_path = self.select(owners), is_apart[owners]
        _, lengths, targets = self.stored_paths.table[self.stored_paths.bounds[paths.rows] + numbers].T
        return replace(
            paths,
            path=np.where(is_path, numbers, paths.path),
            whole_lengths=np.where(is_path, lengths, paths.whole_lengths),
            whole_targets=np.where(is_path, targets, paths.whole_targets),
        )

    def split(self, is_split: np.ndarray, length: int) -> "Examples":
        """Cut the examples in `is_split` into pieces of at most `length` tokens, and drop pieces with no target.

        A piece starts with the last token of the previous piece, so that every target is predicted exactly once.
        No tree may be among them.
        """
        if not is_split.any():
            return self
        owners, numbers = _repeated(np.where(is_split, -(-(self.whole_lengths - 1) // (length - 1)), 1))
        pieces, is_piece, offsets = self.select(owners), is_split[owners], numbers * (length - 1)
        lengths = np.where(is_piece, np.minimum(pieces.whole_lengths - offsets, length), pieces.whole_lengths)
        has_gaps = is_piece & (pieces.whole_targets < pieces.whole_lengths - 1)
        targets = np.where(is_piece, lengths - 1, pieces.whole_targets)
        pieces = replace(pieces, offset=offsets, whole_lengths=lengths)
        for index in np.flatnonzero(has_gaps):
            targets[index] = pieces[index].num_targets
        return replace(pieces, whole_targets=targets).select(np.flatnonzero(~is_piece | (targets > 0)))

    def cut_to(self, max_length: int | None, drops_paths: bool = False) -> "Examples":
        return replace(self, max_length=max_length, drops_paths=drops_paths)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """The length of each example's longest path after truncation, which never cuts within an image."""
        if self.max_length is None:
            return self.whole_lengths
        lengths = np.minimum(self.whole_lengths, self.max_length)
        if self.images is not None and not self.drops_paths:
            for index in np.flatnonzero((lengths < self.whole_lengths) & (self.images.counts > 0)):
                lengths[index] = min(
                    [lengths[index], *(i.start for i in self.images_of(index) if i.stop > lengths[index])]
                )
        return lengths

    @functools.cached_property
    def is_tree(self) -> np.ndarray:
        return self.path == _ALL_PATHS

    @property
    def shortest_paths(self) -> np.ndarray:
        """The length of each example's shortest path, before any cut."""
        return np.where(self.is_tree, self.stored_paths.reduced(np.minimum, "length")[self.rows], self.whole_lengths)

    @property
    def num_paths(self) -> np.ndarray:
        return self._of_trees[0]

    @property
    def tokens(self) -> np.ndarray:
        """The tokens of all of each example's paths."""
        return self._of_trees[1]

    @property
    def sizes(self) -> np.ndarray:
        """The tokens that each example computes if its paths share their prefixes."""
        return self._of_trees[2]

    @functools.cached_property
    def _of_trees(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each example's `num_paths`, `tokens` and `sizes`, after any cut."""
        counts = np.where(self.is_tree, np.diff(self.stored_paths.bounds)[self.rows], 1)
        if not self.is_tree.any():
            return counts, self.lengths, self.lengths
        total, shared = (self.stored_paths.reduced(np.add, field)[self.rows] for field in ("length", "shared"))
        tokens, sizes = (np.where(self.is_tree, each, self.lengths) for each in (total, total - shared))
        for index in np.flatnonzero(self.is_tree & (self.lengths < self.whole_lengths)):
            forest = Forest.of([path.input_ids for path in self[index].paths])
            counts[index], tokens[index], sizes[index] = len(forest.lengths), forest.lengths.sum(), forest.size
        return counts, tokens, sizes

    @property
    def has_images(self) -> bool:
        return self.images is not None and bool(self.images.counts.any())

    @functools.cached_property
    def targets(self) -> np.ndarray:
        targets = self.whole_targets.copy()
        for index in np.flatnonzero(self.lengths < self.whole_lengths):
            targets[index] = self[index].num_targets
        return targets


def _piece(path: Example, offset: int, length: int) -> Example:
    piece = path.cut(offset, offset + length)
    if offset:
        return _without_first_target(piece)
    return (
        replace(piece, images=tuple(image for image in path.images if image.stop <= length)) if path.images else piece
    )


def _without_first_target(piece: Example) -> Example:
    """Return a later piece of a split example. Its first token is a target of the piece before it."""
    return replace(piece, labels=np.r_[np.int32(IGNORE), piece.labels[1:]])


def _repeated(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Repeat each index as often as `counts` says. Return the indices, and the number of each among its repeats."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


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
