"""Splitting a step's sequences, or their paths, into micro-batches, so that no rank waits long for another.

A share is one micro-batch of one rank.
"""

import bisect
import heapq
import itertools
import math

import numpy as np

from moe_parallel.data.prefixes import Forest


def balance_micro_batches(lengths: list[int], batch_size: int, ranks: int) -> list[list[int]]:
    """Split a step's sequences into shares of at most `batch_size`.

    Each group of `ranks` consecutive shares runs at the same time.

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


def cut_forest(forest: Forest, most_tokens: int, ranks: int, fewest: int) -> list[list[int]]:
    """Split a step's paths into shares that each compute at most `most_tokens`, which no path may exceed.

    The shares are as few as that allows, but at least `fewest`, and equally many for each rank. Each is a run of the
    sorted paths, so paths that share much stay together, and a tree that is too large is cut into subtrees.
    """
    if not forest.shared.any():
        lengths = forest.lengths.tolist()
        counts = itertools.count(max(fewest, math.ceil(forest.size / (most_tokens * ranks)) * ranks), ranks)
        tried = (_balance(lengths, count, len(lengths), ranks) for count in counts)
        return next(shares for shares in tried if all(forest.lengths[share].sum() <= most_tokens for share in shares))
    ends = np.cumsum(forest.lengths[forest.order] - forest.shared)
    starts = ends - forest.lengths[forest.order]  # a run computes all of its first path

    def cuts(capacity: int) -> list[int]:
        found = [0]
        while found[-1] < len(ends):
            found.append(int(ends.searchsorted(starts[found[-1]] + capacity, "right")))
        return found

    count = max(fewest, math.ceil((len(cuts(most_tokens)) - 1) / ranks) * ranks)
    capacities = range(int(forest.lengths.max()), most_tokens + 1)
    least = capacities[bisect.bisect_left(capacities, True, key=lambda capacity: len(cuts(capacity)) - 1 <= count)]
    runs = sorted(itertools.pairwise(cuts(least)), key=lambda run: starts[run[0]] - ends[run[1] - 1])
    return [forest.order[first:stop].tolist() for first, stop in runs] + [[] for _ in range(count - len(runs))]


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
