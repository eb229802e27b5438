"""Which sequences make each step, and which of them each rank takes."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
import xxhash

from moe_parallel.data.batching.packing import Sequences
from moe_parallel.data.examples import IGNORE, Example, join

_FILLER = 2  # tokens. The compiler would make a graph of its own for a length of 1.

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Step:
    batches: list[Batch]  # this rank's micro-batches: as many on every rank
    examples: list[Example]  # of all ranks
    num_targets: int  # on all ranks
    own: Sequence[int] = ()  # the places in `examples` of this rank's, in the order of its micro-batches

    @property
    def lengths(self) -> list[int]:
        return list(map(len, self.examples))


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
        count = len(self.sequences)
        for number in itertools.count(epoch):
            order = self._order(number)
            for start in range(row if number == epoch else 0, count, self.global_batch_size):
                yield self._step([self.sequences[index] for index in order[start : start + self.global_batch_size]])

    def _order(self, epoch: int) -> np.ndarray:
        count = len(self.sequences)
        return np.random.default_rng([self.seed, epoch]).permutation(count) if self.shuffle else np.arange(count)

    def _step(self, sequences: list[list[Example]]) -> Step:
        lengths = [sum(map(len, row)) for row in sequences]
        shares = balance_micro_batches(lengths, self.batch_size, self.world_size)
        if self.merge_up_to:
            shares = merge_micro_batches(lengths, self.merge_up_to, self.world_size, len(shares)) or shares
        mine = [
            [example for index in share for example in sequences[index]]
            for share in shares[self.rank :: self.world_size]
        ]
        examples = [example for row in sequences for example in row]
        batches = list(map(flatten if self.flat else collate, mine))
        if self.with_images:
            batches = list(map(self.with_images, batches, mine))
        places = {id(example): place for place, example in enumerate(examples)}
        own = [places[id(example)] for share in mine for example in share]
        return Step(batches, examples, sum(example.num_targets for example in examples), own)


def balance_micro_batches(lengths: list[int], batch_size: int, ranks: int) -> list[list[int]]:
    """Split a step's sequences into shares of at most `batch_size`, of which each `ranks` in turn run at the same time.

    Every layer waits for the slowest rank, so shares that run together get token counts that are close.
    """
    return _balance(lengths, math.ceil(len(lengths) / (batch_size * ranks)) * ranks, batch_size, ranks)


def merge_micro_batches(lengths: list[int], most_tokens: int, ranks: int, fewer_than: int) -> list[list[int]] | None:
    """Split a step's sequences into the fewest shares of at most `most_tokens`, equally many for each rank.

    Return None if the number of shares would not be below `fewer_than`.
    """
    fewest = max(math.ceil(sum(lengths) / (most_tokens * ranks)), 1)
    for count in range(fewest * ranks, fewer_than, ranks):
        shares = _balance(lengths, count, len(lengths), ranks)
        if all(sum(lengths[row] for row in share) <= most_tokens for share in shares):
            return shares
    return None


def _balance(lengths: list[int], count: int, batch_size: int, ranks: int) -> list[list[int]]:
    """Split the sequences into `count` shares with similar token counts, and return the fullest share first."""
    shares: list[list[int]] = [[] for _ in range(count)]
    emptiest = [(0, number) for number in range(len(shares))]
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        load, number = heapq.heappop(emptiest)
        shares[number].append(row)
        if len(shares[number]) < batch_size:
            heapq.heappush(emptiest, (load + lengths[row], number))

    sizes = np.array(lengths)
    loads = np.array([sizes[share].sum() if share else 0 for share in shares])
    for _ in range(len(shares) if batch_size > 1 and ranks > 1 else 0):
        # Swap the two sequences that bring the fullest and the emptiest share closest.
        full, empty = shares[loads.argmax()], shares[loads.argmin()]
        gap = loads.max() - loads.min()
        moved = sizes[full][:, None] - sizes[empty or full][None]
        give, take = np.unravel_index(np.abs(gap - 2 * moved).argmin(), moved.shape)
        if not empty or not 0 < moved[give, take] < gap:
            break
        loads[[loads.argmax(), loads.argmin()]] += [-moved[give, take], moved[give, take]]
        full[give], empty[take] = empty[take], full[give]
    return [sorted(shares[number]) for number in np.argsort(-loads, kind="stable")]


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
                batch.update({name: tensor.pin_memory() for name, tensor in batch.items()})
        return step

    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(make)
        while (step := coming.result()) is not None:
            coming = pool.submit(make)
            yield step
