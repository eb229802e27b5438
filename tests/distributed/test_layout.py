"""Which layouts are taken, and what is offered in the place of one that is not."""

import random
import re

import pytest

from moe_parallel import Layout, UsageError
from moe_parallel.cli import args
from moe_parallel.distributed.layout import ModelSizes, ranks_needed, resolve_layout, target_share
from moe_parallel.errors import spelled_as
from moe_parallel.options.parallel import layout_of
from moe_parallel.options.run import Options
from tests.paths import ROOT

GRANITE = ModelSizes(experts=32, intermediate_size=512, heads=16, key_value_heads=8)


@pytest.mark.parametrize(
    ("layout", "ranks", "message"),
    [
        (Layout(expert=3), 8, "--expert_degree 3 does not divide the 8 ranks. Use 1, 2, 4 or 8."),
        (Layout(tensor=3), 6, "--tensor_degree 3 does not divide the 16 attention heads. Use 1 or 2."),
        (
            Layout(tensor=8, context=4),
            32,
            "4 does not divide the 2 attention heads of a rank. Use 1 or 2.",
        ),
        (
            Layout(expert=3, split_experts=True),
            6,
            "intermediate size of 512, which --use_tp_sharding splits. Use 1 or 2.",
        ),
        (Layout(expert=3, tensor=3), 4, "These work: --expert_degree 4 --tensor_degree 4; "),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_the_nearest(layout, ranks, message):
    with spelled_as("flags"), pytest.raises(UsageError, match=re.escape(message)):
        resolve_layout(layout, ranks, GRANITE)


@pytest.mark.parametrize(
    ("spelling", "layout", "message"),
    [
        ("keywords", Layout(expert=3), "Layout(expert=3) does not divide the 4 ranks."),
        ("keywords", Layout(expert=3, tensor=3), "These work: Layout(expert=4, tensor=4); "),
        ("shard_moe", Layout(expert=3), "ep_size=3 does not divide the 4 ranks."),
    ],
)
def test_a_refusal_names_a_setting_as_its_caller_does(spelling, layout, message):
    with spelled_as(spelling), pytest.raises(UsageError, match=re.escape(message)):
        resolve_layout(layout, 4, GRANITE)


@spelled_as("flags")
def test_whatever_a_refusal_offers_works():
    draw, offers = random.Random(0), 0
    for _ in range(200):
        ranks, degrees = draw.choice([4, 6, 8, 12]), [draw.randint(1, 4) for _ in range(4)]
        layout = Layout(*degrees, draw.random() < 0.3, degrees[2] > 1 and draw.random() < 0.5)
        try:
            assert ranks % ranks_needed(resolve_layout(layout, ranks, GRANITE)) == 0
        except UsageError as error:
            for offer in filter(None, str(error).partition("These work: ")[2].rstrip(".").split("; ")):
                resolve_layout(layout_of(args.parse(Options, offer.split()).layout), ranks, GRANITE)
                offers += 1
    assert offers > 50


def test_the_ranks_of_a_batch_share_out_its_targets():
    layout = Layout(tensor=2, context=2)
    assert [layout.batch_share(rank, 8) for rank in range(8)] == [(0, 2)] * 4 + [(1, 2)] * 4
    assert [target_share(layout, rank) for rank in range(4, 8)] == [(0, 4), (1, 4), (2, 4), (3, 4)]


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*/*.yaml")), ids=lambda path: path.name)
def test_the_example_configs_fit_the_ranks_that_they_name(path):
    launch = re.search(r"(?:--nnodes (\d+) )?--nproc_per_node (\d+)|moe-parallel train", path.read_text())
    nodes, each = launch[1], launch[2] or 1
    assert (
        int(nodes or 1) * int(each) % ranks_needed(layout_of(args.parse(Options, ["--config", str(path)]).layout)) == 0
    )
