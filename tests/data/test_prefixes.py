"""The forest of some paths, and the micro-batches that the loader makes of it."""

import itertools

import numpy as np
import pytest

from moe_parallel.data.batching.loader import Loader
from moe_parallel.data.batching.packing import Unpacked
from moe_parallel.data.examples import Example
from moe_parallel.data.prefixes import FOREST, Forest, Sharing
from tests.forests import random_forest
from tests.reference import make_examples


@pytest.mark.parametrize("seed", range(30))
def test_a_forest_has_each_distinct_prefix_once(seed):
    draw = np.random.default_rng(seed)
    paths = [draw.choice([1, 256, 257], draw.integers(1, 7)) for _ in range(draw.integers(1, 30))]
    forest, some = Forest.of(paths, shortest=1), draw.permutation(len(paths))[: draw.integers(1, len(paths) + 1)]
    members, selected = forest.select(some)
    assert sorted(members) == sorted(some)
    for own, found in ((paths, forest), ([paths[number] for number in members], selected)):
        prefixes = [tuple(path[: place + 1]) for path in own for place in range(len(path))]
        assert found.size == len(set(prefixes)) == sum(branch.length for branch in found.branches)
        assert [prefixes[place] for place in found.kept[found.index]] == prefixes
        assert found.counts.tolist() == [prefixes.count(prefixes[place]) for place in found.kept]


def first_steps(examples, batch_size, ranks, accumulation=1, **settings):
    loaders = (
        Loader(Unpacked(examples), batch_size, accumulation, rank, ranks, False, 0, **settings) for rank in range(ranks)
    )
    return [next(iter(loader)) for loader in loaders]


def computed(batch):
    return batch[FOREST].size if FOREST in batch else batch["input_ids"].numel()


@pytest.mark.parametrize("seed", range(40))
def test_a_step_has_each_path_once_within_the_budget(seed):
    draw = np.random.default_rng(seed)
    batch_size, ranks, accumulation = draw.integers(1, 4, 3).tolist()
    rows = batch_size * ranks * accumulation - (seed % 5 == 0 and ranks > 1)
    examples = [Example.of_paths(random_forest([seed, row % 3], draw.integers(1, 9))) for row in range(rows)]
    paths = [path for example in examples for path in example.paths]
    most = max(map(len, paths)) + draw.integers(60)
    settings = {
        "most_tokens": most,
        "merge_up_to": draw.choice([None, most]),
        "sharing": draw.choice([None, Sharing(), Sharing()]),
    }
    steps = first_steps(examples, batch_size, ranks, accumulation, **settings)
    assert len({len(step.batches) for step in steps}) == 1
    assert sorted(number for step in steps for number in step.own) == list(range(len(paths)))
    batches = [batch for step in steps for batch in step.batches if batch["attention_mask"].any()]
    assert max(map(computed, batches)) <= most
    assert sum(map(computed, batches)) == sum(steps[0].lengths) - sum(steps[0].shared)
    for step in steps:
        ids = [batch["input_ids"][batch["attention_mask"] > 0].tolist() for batch in step.batches]
        assert list(itertools.chain(*ids)) == [token for number in step.own for token in paths[number].input_ids]


def test_examples_with_the_same_prompt_go_to_the_same_rank():
    prompts = [np.full(100, token) for token in (5, 6)]
    examples = [Example(ids := np.r_[prompts[row // 2 % 2], 10 + row], ids) for row in range(8)]
    steps = first_steps(examples, 4, 2, sharing=Sharing(), most_tokens=404)
    assert [list(map(computed, step.batches)) for step in steps] == [[104], [104]]
    assert steps[0].shared_targets == 6 * 99


def test_data_with_nothing_to_share_is_dealt_out_as_without_sharing():
    with_sharing, without = (
        first_steps(make_examples(12), 3, 2, 2, **settings)
        for settings in ({"sharing": Sharing(), "most_tokens": 39}, {})
    )
    assert [step.own for step in with_sharing] == [step.own for step in without]
    assert not any(FOREST in batch for step in with_sharing for batch in step.batches)
