"""Layers that run in tiles have the gradients of one process, and the memory plan tiles only where it has to."""

import dataclasses
from unittest import mock

import pytest
import torch

from moe_parallel import Layout
from moe_parallel.models.attention.varlen import op as varlen
from moe_parallel.models.layers import find_layers
from moe_parallel.parallel import offload, tiles
from moe_parallel.planner import defaults
from moe_parallel.planner.memory import estimate
from moe_parallel.planner.memory_plan import plan_memory
from moe_parallel.planner.profile import ModelProfile, Storage, Workload
from tests import tiny_models
from tests.marks import slow
from tests.parallel.layouts import SEQUENCE, WIDTH, check, table_id, train_jobs
from tests.ranks import on_gpus
from tests.reference import assert_same_steps


def train_in_tiles(jobs, layout, mode="full", **options):
    def tiled_plan(model, *others):
        return plan_memory(model, *others)._replace(
            activation_checkpointing="auto", layer_modes=(mode,) * len(model.layer_sizes), is_tiled=True
        )

    mock.patch.object(tiles, "TILE_TOKENS", 3).start()
    mock.patch.object(offload, "LEAST_BYTES", 0).start()
    mock.patch.object(offload, "BLOCK_BYTES", 200).start()
    with (
        mock.patch.object(defaults, "plan_memory", tiled_plan),
        mock.patch.object(tiles, "checkpoint", wraps=tiles.checkpoint) as tile,
    ):
        results = train_jobs(jobs, layout, max_tokens=20, **options)
    assert tile.call_count > 20
    return results


@pytest.mark.parametrize(
    ("ranks", "layout", "names", "mode"),
    [
        (2, Layout(), "deepseek+ llama4", "attention"),
        slow(1, Layout(), "deepseek qwen2+ gpt_oss+ qwen3_5 gemma4 dense*", "full"),
        slow(2, Layout(tensor=2, **SEQUENCE), "deepseek qwen2+ deepseek*", "full"),
        slow(4, Layout(tensor=2, context=2, **WIDTH), "deepseek qwen2+", "attention"),
    ],
    ids=table_id,
)
def test_tiles_have_the_gradients_of_one_process(case, ranks, layout, names, mode):
    check([case(name) for name in names.split()], ranks, layout, train_in_tiles, mode=mode)


@pytest.mark.slow
@pytest.mark.gpu
def test_tiles_with_offloaded_activations_on_cuda(case):
    job, expected = case("deepseek+")
    options = {"offload": "activations", "experts_backend": "grouped_mm"}
    assert_same_steps(on_gpus(1, train_in_tiles, [job], Layout(), "attention", **options)[0][0], expected)


def gradients_whole_and_by_groups_of_heads():
    torch.manual_seed(0)
    tensors = [
        torch.randn(40, heads, 16, device="cuda", dtype=torch.bfloat16, requires_grad=True) for heads in (12, 6, 6)
    ]
    bounds, found = torch.tensor([0, 9, 40], dtype=torch.int32), []
    for most in (40 * 12 * 16, 40 * 4 * 16):
        with mock.patch.object(varlen, "MOST_QUERY_ELEMENTS", most):
            out = varlen.attend(*tensors, bounds.cuda(), bounds, None, None)
            found.append([each.cpu() for each in torch.autograd.grad(out.square().sum(), tensors)])
    return found


@pytest.mark.gpu
def test_a_long_attention_takes_its_backward_by_groups_of_heads():
    assert [varlen.count_head_groups(times * varlen.MOST_QUERY_ELEMENTS, 6) for times in (1, 1.1, 3, 4, 9)] == [
        1,
        2,
        3,
        6,
        6,
    ]
    torch.testing.assert_close(*on_gpus(1, gradients_whole_and_by_groups_of_heads)[0])


def test_the_blocks_that_are_tiled():
    dense, sparse = find_layers(model := tiny_models.build("deepseek"))
    names = {module: name.split(".", 3)[-1] for name, module in model.named_modules()}
    norms = {"input_layernorm", "post_attention_layernorm"}
    assert set(map(names.get, tiles.find_tokenwise(dense))) == {"mlp", *norms}
    assert set(map(names.get, tiles.find_tokenwise(sparse))) == {"mlp.shared_experts", *norms}


def test_the_plan_tiles_only_where_it_has_to_and_minds_the_host():
    profile = ModelProfile(tiny_models.build("mixtral", intermediate_size=512))
    run = Workload(
        layout=Layout(expert=1),
        world_size=1,
        tokens=2**17,
        compute_dtype=torch.bfloat16,
        device_type="cuda",
        activation_checkpointing="auto",
        may_tile=True,
        storage=Storage(offload=("activations",)),
    )
    whole = plan_memory(profile, run, 2**40)
    tiled = plan_memory(profile, run, whole.memory.peak)
    assert (whole.describe(), tiled.describe(), tiled.fits) == ("attention", "attention, in tiles", True)
    assert estimate(profile, tiled.applied_to(run)).peak < whole.memory.peak / 2
    assert (
        plan_memory(profile, run, whole.memory.peak, of_host=tiled.host["activations"] - 1).describe()
        == "full, in tiles"
    )
    assert not plan_memory(profile, dataclasses.replace(run, may_tile=False), whole.memory.peak).fits
