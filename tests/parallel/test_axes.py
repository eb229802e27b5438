"""Width, tensor, sequence, loss and context parallelism give the loss, norm and gradients of one process."""

import pytest
import torch

from moe_parallel import Layout, load_model
from moe_parallel.layout import as_flags
from tests.adapters.stock import in_stock_layout
from tests.ranks import on_ranks
from tests.reference import assert_same_steps
from tests.test_gradients import our_steps

WIDTH, SEQUENCE, LOSS = {"split_experts": True}, {"sequence_parallel": True}, {"loss_parallel": True}
# Ranks, layout, and the models that it trains. A plus is LoRA, and a star pads the rows and does not pack them.
TABLE = [
    (2, Layout(expert=2, **WIDTH), "mixtral qwen2+ gpt_oss"),
    (2, Layout(expert=2, tensor=2), "qwen2 qwen3+"),
    (2, Layout(tensor=2, **SEQUENCE, **LOSS), "granite dense+* capped"),
    (2, Layout(context=2), "qwen3* dense+ gpt_oss"),
    (4, Layout(expert=2, tensor=2, **WIDTH, **SEQUENCE), "qwen2 granite+"),
    (4, Layout(expert=2, tensor=2, context=2, **LOSS), "mixtral+ qwen3"),
    (4, Layout(tensor=4, **SEQUENCE), "qwen3+ dense"),
    (4, Layout(expert=2, context=4, **WIDTH), "granite"),
]
SLOW_TABLE = [
    (2, Layout(expert=1, tensor=2, **LOSS), "deepseek granite+ dense"),
    (2, Layout(tensor=2, **SEQUENCE), "deepseek gpt_oss+ hybrid qwen2*"),
    (4, Layout(expert=2, **WIDTH), "granite qwen3+ gpt_oss+"),
    (4, Layout(expert=4, tensor=2), "qwen2+ qwen3 granite*"),
    (4, Layout(tensor=2, **LOSS), "dense dense+ capped+"),
    (4, Layout(context=2), "dense deepseek mixtral+*"),
    (4, Layout(expert=2, replicate=2, tensor=2, **SEQUENCE, **LOSS), "granite+ qwen2"),
    (4, Layout(tensor=2, context=2, **SEQUENCE), "dense qwen2+ capped"),
    (8, Layout(expert=4, tensor=2, context=2, **SEQUENCE, **LOSS), "granite qwen2+"),
    (8, Layout(expert=2, replicate=2, tensor=2, **WIDTH, **LOSS), "qwen3 mixtral+"),
    (8, Layout(tensor=4, **LOSS), "dense+ dense"),
]


def table_id(value):
    return as_flags(value).replace("--", "").replace("_degree ", "") if isinstance(value, Layout) else None


def train_jobs(jobs, layout, **options):
    results = []
    for folder, adapter, flat in jobs:
        attention = "eager" if "capped" in folder else None
        options |= {"adapter_name_or_path": adapter, "attn_implementation": attention}
        results.append(
            in_stock_layout(our_steps(load_model(folder, layout, dtype=torch.float32, **options), flat=flat))
        )
    return results


def check(cases, ranks, layout, function=train_jobs, tolerance=1e-5, **options):
    jobs, expected = zip(*cases, strict=True)
    for results in on_ranks(ranks, function, jobs, layout, **options):
        for actual, steps in zip(results, expected, strict=True):
            assert_same_steps(actual, steps, tolerance)


@pytest.mark.parametrize(
    ("ranks", "layout", "names"),
    [*TABLE, *(pytest.param(*row, marks=pytest.mark.slow) for row in SLOW_TABLE)],
    ids=table_id,
)
def test_every_axis_matches_one_process(case, ranks, layout, names):
    check(map(case, names.split()), ranks, layout)
