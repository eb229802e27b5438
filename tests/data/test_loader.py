import itertools

import numpy as np
import pytest

from moe_parallel.data.examples import Example
from moe_parallel.data.loader import Loader

EXAMPLES = [Example(np.full(2 + row % 3, row), np.full(2 + row % 3, row)) for row in range(29)]


def rows_of_each_step(batch_size, accumulation, ranks, shuffle=True, seed=0):
    loaders = [Loader(EXAMPLES, batch_size, accumulation, rank, ranks, shuffle, seed) for rank in range(ranks)]
    found = []
    for steps in itertools.islice(zip(*loaders, strict=True), 6):
        assert len({len(step.batches) for step in steps}) == 1
        batches = [batch for step in steps for batch in step.batches]
        assert sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in batches) == steps[0].num_targets
        found.append(sorted(int(row[0]) for batch in batches for row in batch["labels"] if row[0] != -100))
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
