import dataclasses
import itertools
import math
import threading

import numpy as np
import pytest
import torch

from moe_parallel.data.batching.loader import Loader, flatten, prefetched
from moe_parallel.data.batching.packing import BestFit, Unpacked, Wrapped
from moe_parallel.data.batching.shares import balance_micro_batches
from moe_parallel.data.examples import Example


def numbered(lengths):
    return [Example(np.full(length, row), np.full(length, row)) for row, length in enumerate(lengths)]


EXAMPLES = numbered([2 + row % 3 for row in range(29)])


def rows_of_each_step(batch_size, accumulation, ranks, shuffle=True, seed=0):
    rows = Unpacked(EXAMPLES)
    loaders = [Loader(rows, batch_size, accumulation, rank, ranks, shuffle, seed) for rank in range(ranks)]
    found = []
    for steps in itertools.islice(zip(*loaders, strict=True), 6):
        assert len({len(step.batches) for step in steps}) == 1
        batches = [batch for step in steps for batch in step.batches]
        assert sum(int((batch["labels"] != -100).sum()) for batch in batches) == steps[0].num_targets
        found.append(sorted(row for b in batches for row in b["labels"][b["position_ids"] == 1].tolist() if row >= 0))
    return found


@pytest.mark.parametrize("split", [(1, 1, 12), (2, 2, 3), (1, 3, 4), (3, 2, 2)])
def test_a_steps_rows_do_not_depend_on_the_layout(split):
    assert rows_of_each_step(*split) == rows_of_each_step(12, 1, 1)


def test_each_epoch_has_every_row_once_in_an_order_of_its_own():
    steps = rows_of_each_step(2, 2, 3)
    assert sorted(itertools.chain(*steps[:3])) == sorted(itertools.chain(*steps[3:])) == list(range(29))
    assert steps[3] != steps[0] != rows_of_each_step(2, 2, 3, seed=1)[0]


def test_unshuffled_steps_take_the_next_rows():
    assert rows_of_each_step(2, 2, 3, shuffle=False)[1] == list(range(12, 24))


def test_shares_hold_every_row_once_and_are_even():
    generator = np.random.default_rng(0)
    for _ in range(200):
        size, ranks, count = generator.integers(1, [9, 9, 70]).tolist()
        shares = balance_micro_batches(generator.integers(1, 600, count).tolist(), size, ranks)
        assert sorted(itertools.chain(*shares)) == list(range(count))
        assert max(map(len, shares)) <= size
        assert len(shares) % ranks == 0
        lengths = generator.integers(100, 600, 8 * ranks)
        loads = [lengths[share].sum() for share in balance_micro_batches(lengths.tolist(), 8, ranks)]
        assert max(loads) < 1.03 * np.mean(loads)
    assert balance_micro_batches([9, 1, 8, 2], 1, 2) == [[0], [2], [3], [1]]


def test_packing_keeps_every_token_and_overfills_no_row():
    generator = np.random.default_rng(0)
    for _ in range(100):
        capacity = int(generator.integers(2, 50))
        examples = numbered(lengths := generator.integers(1, capacity + 1, generator.integers(1, 60)))
        rows = list(BestFit(examples, lengths, capacity))
        assert sorted(example.input_ids[0] for row in rows for example in row) == list(range(len(examples)))
        loads = sorted(sum(map(len, row)) for row in rows)
        assert loads[-1] <= capacity
        assert len(rows) == 1 or loads[0] + loads[1] > capacity

        pieces = [piece for [piece] in Wrapped(examples, lengths, lengths - 1, capacity)]
        assert {len(piece) for piece in pieces[:-1]} <= {capacity}
        assert (
            np.concatenate([p.input_ids for p in pieces]).tolist() == np.repeat(range(len(lengths)), lengths).tolist()
        )
        for piece in pieces:
            assert ((piece.labels[1:] == -100) == (np.diff(piece.input_ids) != 0)).all()


def test_the_lost_targets_are_counted_without_reading_an_example_that_is_trained_throughout():
    generator = np.random.default_rng(0)
    for _ in range(100):
        examples = numbered(lengths := generator.integers(2, 30, 20))
        for example in examples[::2]:
            example.labels[generator.random(len(example)) < 0.5] = -100
        targets, capacity = np.array([each.num_targets for each in examples]), int(generator.integers(2, 50))
        kept = sum(piece.num_targets for [piece] in Wrapped(examples, lengths, targets, capacity))
        examples[1::2] = [None] * 10
        assert Wrapped(examples, lengths, targets, capacity).count_lost_targets() == targets.sum() - kept


def test_best_fit_takes_the_fullest_row_with_room():
    rows = BestFit(numbered(lengths := np.array([1, 6, 5, 4, 4])), lengths, 10)
    assert [list(map(len, row)) for row in rows] == [[1, 5, 4], [6, 4]]


def test_no_example_predicts_the_next_ones_first_token():
    batch = flatten(numbered([2, 3]))
    assert batch["labels"].tolist() == [[-100, 0, -100, 1, 1]]
    assert batch["position_ids"].tolist() == [[0, 1, 0, 1, 2]]


def test_the_next_step_is_made_while_one_trains():
    made = threading.Event()

    def steps():
        yield 1
        made.set()
        yield 2

    coming = prefetched(steps(), torch.device("cpu"))
    assert next(coming) == 1
    assert made.wait(60)
    assert list(coming) == [2]


def test_merged_steps_have_the_same_examples_in_as_many_micro_batches_on_every_rank():
    generator, saved = np.random.default_rng(0), 0
    for _ in range(100):
        size, accumulation, ranks, longest = generator.integers([1, 1, 1, 3], [4, 9, 5, 40]).tolist()
        rows = Unpacked(numbered(generator.integers(2, longest + 1, generator.integers(1, 80))))
        most = size * longest * int(generator.integers(1, 4))
        loaders = [Loader(rows, size, accumulation, rank, ranks, False, 0) for rank in range(ranks)]
        plain = next(iter(loaders[0]))
        steps = [next(iter(dataclasses.replace(loader, merge_up_to=most))) for loader in loaders]
        [count] = {len(step.batches) for step in steps}
        labels = [batch["labels"][batch["position_ids"] == 1] for step in steps for batch in step.batches]
        assert sorted(row for row in torch.cat(labels).tolist() if row >= 0) == list(range(len(plain.examples)))
        assert max(batch["input_ids"].numel() for step in steps for batch in step.batches) <= most
        assert count <= min(len(plain.batches), math.ceil(2 * sum(plain.lengths) / (most * ranks)) + 1)
        saved += len(plain.batches) - count
    assert saved > 100
