"""What a run's defaults come to: its expert degree, whether it compiles, and the notice of too small a step."""

import contextlib
import io
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import loopback
from harness.shapes import released_config

from moe_parallel import Layout, load_model
from moe_parallel.apply import model_sizes
from moe_parallel.config import ParallelConfig
from moe_parallel.distributed.layout import ModelSizes
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.models.moe.find import find_experts
from moe_parallel.planner import defaults, memory
from moe_parallel.state import get_state
from tests.building import build_model
from tests.ranks import on_ranks, on_simulated_gpus
from tests.simulated_gpu.card import Card


@pytest.mark.parametrize(
    ("given", "ranks", "per_node", "experts", "degrees"),
    [
        (None, 16, 8, 128, [8, 16]),
        (None, 8, 8, 128, [8]),
        (None, 32, 8, 4, [4]),
        (None, 4, 1, 8, [4]),
        (None, 24, 8, 16, [8, 12]),
        (None, 40, 8, 16, [8, 10]),
        (16, 16, 8, 128, [16]),
    ],
)
def test_the_expert_degree_is_first_tried_within_a_node(given, ranks, per_node, experts, degrees):
    sizes = ModelSizes(experts=experts, intermediate_size=64, heads=8, key_value_heads=8)
    layouts = defaults.default_layouts(Layout(expert=given), ranks, per_node, sizes)
    assert [layout.expert for layout in layouts] == degrees


def degrees_on_two_nodes(folder):
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    roomy = load_model(folder)
    estimate = memory.estimate

    def too_much_within_a_node(model, run):
        return estimate(model, run)._replace(peak=2**60) if run.layout.expert == 2 else estimate(model, run)

    with mock.patch("moe_parallel.planner.memory_plan.estimate", too_much_within_a_node):
        return [get_state(model).layout.expert for model in (roomy, load_model(folder))]


def test_experts_span_nodes_only_if_they_must(saved):
    assert on_ranks(4, degrees_on_two_nodes, saved("mixtral")) == [[2, 4]] * 4


def decisions(folder):
    """For each run, whether it compiles and whether it is told that the GPU idles."""
    dist.destroy_process_group()
    loopback.join_as_rank_zero(8)
    model, device = build_model(folder, torch.bfloat16), join_process_group()

    def decide(tokens, steps, **changes):
        sizes = {"max_tokens": tokens, "max_seqlen": min(tokens, 4096), "tokens_per_step": tokens, "num_steps": steps}
        config = ParallelConfig(torch_compile="auto", gradient_accumulation_steps=1, **sizes, **changes)
        with contextlib.redirect_stderr(io.StringIO()) as notices:
            config, _ = defaults.plan_run(
                model, config, model_sizes(model, find_experts(model)), device, torch.bfloat16
            )
        return bool(config.torch_compile), "too few to keep a GPU busy" in notices.getvalue()

    return {
        "long": decide(16384, 10_000),
        "short": decide(16384, 50),
        "small steps": decide(128, 50),
        "tensor parallel": decide(16384, 10_000, layout=Layout(tensor=2)),
    }


def test_a_long_run_compiles_and_a_small_step_is_pointed_out(tmp_path):
    released_config("qwen3").save_pretrained(tmp_path)
    assert on_simulated_gpus(Card(), 1, decisions, tmp_path, end=False)[0] == {
        "long": (True, False),
        "short": (False, False),
        "small steps": (False, True),
        "tensor parallel": (False, False),
    }
