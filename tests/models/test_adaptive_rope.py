"""LongRoPE and dynamic NTK scale each example by its own length, however the examples are batched."""

import numpy as np
import pytest
import torch

from moe_parallel import Layout, causal_lm_loss, load_model
from moe_parallel.data.batching.loader import collate, flatten
from moe_parallel.data.examples import Example
from tests.ranks import on_ranks
from tests.reference import load_plain, mean_loss

ROPES = {
    "longrope": {
        "original_max_position_embeddings": 32,
        "short_factor": [1.0] * 4,
        "long_factor": [4.0, 8.0, 9.0, 30.0],
    },
    "dynamic": {},
}
# The last one is at the limit, which the padding for a context degree would pass.
EXAMPLES = [Example(ids, ids) for ids in (np.arange(size) ** 2 % 240 + 4 for size in (60, 20, 45, 32))]


def losses(folder, layout):
    model = load_model(folder, layout, dtype=torch.float32)
    found = [causal_lm_loss(model, batch(EXAMPLES))[0].item() for batch in (flatten, collate)]
    if not layout:
        packed = flatten(EXAMPLES)
        mean = model(packed["input_ids"], position_ids=packed["position_ids"], labels=packed["labels"]).loss
        found.append(mean.item() * sum(example.num_targets for example in EXAMPLES))
    return found


@pytest.mark.parametrize("kind", ROPES)
@pytest.mark.parametrize(("ranks", "layout"), [(1, None), (2, Layout(context=2))], ids=["alone", "context"])
def test_a_batch_has_the_loss_of_its_examples_one_by_one(saved, kind, ranks, layout):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **ROPES[kind]}
    folder = saved.__wrapped__("qwen3", max_position_embeddings=32 if kind == "dynamic" else 128, rope_parameters=rope)
    expected = sum(mean_loss(load_plain(folder), [example]).item() * example.num_targets for example in EXAMPLES)
    assert np.sum(on_ranks(ranks, losses, folder, layout), 0) == pytest.approx(expected, rel=2e-6)
