"""A tokenized example."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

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
    """One example. A conversation that is split by turn has several paths: this one, and the `earlier` ones."""

    input_ids: np.ndarray
    labels: np.ndarray  # unshifted, and IGNORE where there is no loss
    images: tuple[ImageRef, ...] = ()
    earlier: tuple["Example", ...] = ()

    def __len__(self) -> int:
        return len(self.input_ids)

    @classmethod
    def of_paths(cls, paths: Sequence["Example"]) -> "Example":
        return replace(paths[-1], earlier=tuple(paths[:-1])) if len(paths) > 1 else paths[0]

    @property
    def paths(self) -> list["Example"]:
        """The plain examples that this one trains."""
        return [*self.earlier, replace(self, earlier=())] if self.earlier else [self]

    def cut(self, start: int, stop: int | None) -> "Example":
        return Example(self.input_ids[start:stop], self.labels[start:stop])

    @property
    def num_targets(self) -> int:
        """The number of trained tokens. The first token never counts, because nothing predicts it."""
        return int(np.count_nonzero(self.labels[1:] != IGNORE)) + sum(path.num_targets for path in self.earlier)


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
