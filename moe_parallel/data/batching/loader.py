"""The loader, which chooses the sequences of each step and assigns them to the ranks."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from moe_parallel.data.batching.packing import Sequences
from moe_parallel.data.batching.shares import balance_micro_batches, cut_forest, merge_micro_batches
from moe_parallel.data.examples import IGNORE, Example, join
from moe_parallel.data.prefixes import FOREST, Forest, Sharing

_FILLER = 2  # tokens. The compiler would make a graph of its own for a length of 1.

Batch = dict[str, Any]  # tensors, and under `FOREST` any forest of its examples


@dataclass(frozen=True)
class Step:
    batches: list[Batch]  # this rank's micro-batches: as many on every rank
    examples: list[Example]  # of all ranks, with each path as an example
    num_targets: int  # on all ranks
    own: Sequence[int] = ()  # the places in `examples` of this rank's, in the order of its micro-batches
    shared: Sequence[int] = ()  # the length of each prefix that one of the examples takes from another
    shared_targets: int = 0  # that lie in those prefixes, and are computed for another example

    @property
    def lengths(self) -> list[int]:
        return list(map(len, self.examples))


class Share(NamedTuple):
    """One micro-batch of one rank."""

    paths: list[int]  # their numbers in the step
    forest: Forest  # of those paths, in that order


@dataclass(frozen=True)
class Loader:
    """Yields this rank's micro-batches for each step.

    A step's sequences depend only on the seed and the global batch size. An epoch's last step may be short.
    """

    sequences: Sequences
    batch_size: int
    accumulation: int
    rank: int
    world_size: int
    shuffle: bool
    seed: int
    flat: bool = True  # whether the model can take a micro-batch as one sequence, and needs no padding
    merge_up_to: int | None = None  # tokens. A step then has as few flat micro-batches as hold no more than this.
    with_images: Callable[[Batch, Sequence[Example]], Batch] | None = None  # decodes those of a micro-batch
    most_tokens: int | None = None  # that a flat micro-batch may compute. A step that would pass it gets more of them.
    sharing: Sharing | None = None  # if a flat micro-batch computes a shared prefix once

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.accumulation * self.world_size

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.sequences) / self.global_batch_size)

    def steps_before(self, epoch: int, row: int) -> int:
        return epoch * self.steps_per_epoch + math.ceil(row / self.global_batch_size)

    def after(self, epoch: int, row: int) -> tuple[int, int]:
        """Return the epoch and row at which the next step starts, after the step that starts at `epoch` and `row`."""
        row += self.global_batch_size
        return (epoch, row) if row < len(self.sequences) else (epoch + 1, 0)

    def fingerprint(self, epoch: int, row: int) -> str:
        """Return a hash of the number of sequences and of the next few sequences.

        Another release might pack or shuffle the sequences differently.
        """
        coming = [example for index in self._order(epoch)[row : row + 8] for example in self.sequences[index]]
        return xxhash.xxh3_64_hexdigest(str([len(self.sequences), *(e.input_ids.tolist() for e in coming)]).encode())

    def __iter__(self) -> Iterator[Step]:
        return self.steps()

    def steps(self, epoch: int = 0, row: int = 0) -> Iterator[Step]:
        """Yield steps endlessly, epoch after epoch, starting at position `row` in the order of `epoch`."""
        return map(self._step, self._sequences_of_steps(epoch, row))

    def forests(self, steps: int) -> list[Forest]:
        """Return the forests of all ranks' micro-batches in the first steps of the first epoch."""
        sampled = itertools.islice(self._sequences_of_steps(0, 0), min(steps, self.steps_per_epoch))
        return [share.forest for sequences in sampled for share in self._shares(sequences)[1]]

    def _sequences_of_steps(self, epoch: int, row: int) -> Iterator[list[list[Example]]]:
        for number in itertools.count(epoch):
            order = self._order(number)
            for start in range(row if number == epoch else 0, len(order), self.global_batch_size):
                yield [self.sequences[index] for index in order[start : start + self.global_batch_size]]

    def _order(self, epoch: int) -> np.ndarray:
        count = len(self.sequences)
        return np.random.default_rng([self.seed, epoch]).permutation(count) if self.shuffle else np.arange(count)

    def _step(self, sequences: list[list[Example]]) -> Step:
        paths, shares = self._shares(sequences)
        mine = shares[self.rank :: self.world_size]
        prefixes = [
            (paths[before].labels[1:shared], paths[own].labels[1:shared], shared)
            for numbers, forest in shares
            for (before, own), shared in zip(itertools.pairwise(numbers), forest.shared[1:].tolist(), strict=True)
            if shared
        ]
        return Step(
            batches=[self._batch([paths[number] for number in numbers], forest) for numbers, forest in mine],
            examples=paths,
            num_targets=sum(path.num_targets for path in paths),
            own=[number for share in mine for number in share.paths],
            shared=[shared for *_, shared in prefixes],
            shared_targets=sum(int(((own == before) & (own != IGNORE)).sum()) for before, own, _ in prefixes),
        )

    def _batch(self, paths: list[Example], forest: Forest) -> Batch:
        batch = (flatten if self.flat else collate)(paths) | ({FOREST: forest} if forest.shared.any() else {})
        return self.with_images(batch, paths) if self.with_images else batch

    def _shares(self, sequences: list[list[Example]]) -> tuple[list[Example], list[Share]]:
        """Return a step's paths, and all ranks' micro-batches. Each `world_size` of them run at the same time."""
        rows = [[path for example in row for path in example.paths] for row in sequences]
        paths = [path for row in rows for path in row]
        if self.sharing and self.flat:
            forest = self.sharing.forest_of(list(map(_identities, paths)))
        else:
            forest = Forest.apart(list(map(len, paths)))
        # In a padded batch, each path is a sequence.
        edges = itertools.accumulate(map(len, rows), initial=0) if self.flat else range(len(paths) + 1)
        dealt = self._dealt_whole(forest, list(itertools.starmap(range, itertools.pairwise(edges))))
        most = max(self.most_tokens or 0, self.merge_up_to or 0, int(forest.lengths.max()))
        shares = [_share_of(forest, numbers, most) for numbers in dealt]
        largest = max(share.forest.size for share in shares)
        fits = largest <= most or not (self.flat and self.most_tokens)
        if forest.pays or not fits:
            most, fewest = max(most, largest) if fits else most, self.world_size if self.merge_up_to else len(dealt)
            cut = [_share_of(forest, numbers, most) for numbers in cut_forest(forest, most, self.world_size, fewest)]
            shares = min(shares, cut, key=self._duration) if fits else cut
        return paths, shares

    def _dealt_whole(self, forest: Forest, sequences: list[range]) -> list[list[int]]:
        """Split whole sequences into micro-batches of the batch size.

        A sequence is given as the numbers of its paths.
        """
        shares_any = forest.shared.any()
        sizes = [
            forest.select(own)[1].size
            if shares_any and len(own) > 1
            else int(forest.lengths[own.start : own.stop].sum())
            for own in sequences
        ]
        shares = balance_micro_batches(sizes, self.batch_size, self.world_size)
        if self.merge_up_to:
            shares = merge_micro_batches(sizes, self.merge_up_to, self.world_size, len(shares)) or shares
        return [[number for row in share for number in sequences[row]] for share in shares]

    def _duration(self, shares: list[Share]) -> tuple[int, int]:
        """Return the tokens of the fullest rank, summed over the rounds of micro-batches, and the number of rounds."""
        sizes = np.array([share.forest.size for share in shares]).reshape(-1, self.world_size)
        return int(sizes.max(1).sum()), len(sizes)


def _share_of(forest: Forest, numbers: list[int], most_tokens: int) -> Share:
    """Return a micro-batch of these paths.

    The paths share their prefixes if that saves enough work, or if they would not fit otherwise.
    """
    if forest.shared.any():
        ordered, own = forest.select(numbers)
        if own.pays or own.lengths.sum() > most_tokens >= own.size:
            return Share(ordered, own)
    return Share(numbers, Forest.apart(forest.lengths[numbers].tolist()))


def _identities(path: Example) -> np.ndarray:
    """Return the path's tokens, with a hash of each image in the place of its tokens."""
    tokens = path.input_ids.astype(np.int64)
    for image in path.images:
        tokens[image.start : image.stop] = -1 - (int(image.checksum, 16) >> 1)
    return tokens


def flatten(examples: Sequence[Example]) -> Batch:
    """Return the examples as a batch of one sequence, in which `position_ids` restart with each example."""
    batch = collate([join(examples)] if examples else [])
    return batch | {"position_ids": torch.cat([torch.arange(n) for n in list(map(len, examples)) or [_FILLER]])[None]}


def collate(examples: Sequence[Example]) -> Batch:
    """Return the examples as a batch that is padded on the right.

    With no examples the batch is only padding, because the rank must still join the all-to-alls.
    """
    shape = (len(examples) or 1, max(map(len, examples), default=_FILLER))
    input_ids, labels, mask = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64), np.zeros(shape, np.int64)
    for row, example in enumerate(examples):
        length = len(example)
        input_ids[row, :length], labels[row, :length], mask[row, :length] = example.input_ids, example.labels, 1
    return {"input_ids": torch.tensor(input_ids), "labels": torch.tensor(labels), "attention_mask": torch.tensor(mask)}


def prefetched(steps: Iterator[Step], device: torch.device) -> Iterator[Step]:
    """Yield the steps, building each in a thread while the previous step trains.

    For a GPU the batches are in pinned memory, so copying them needs no sync.
    """

    def make() -> Step | None:
        if (step := next(steps, None)) is not None and device.type != "cpu":
            torch.accelerator.set_device_index(device)
            for batch in step.batches:
                batch.update({name: tensor.pin_memory() for name, tensor in batch.items() if name != FOREST})
        return step

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(make)
        while (step := coming.result()) is not None:
            coming = pool.submit(make)
            yield step
