"""Prefix trees on a card: the flash kernel on gathered keys, and memory that is linear in the distinct tokens."""

from unittest import mock

import numpy as np
import pytest
import torch

from moe_parallel import causal_lm_loss, load_model
from moe_parallel.data.batching.loader import flatten
from moe_parallel.data.examples import Example
from moe_parallel.data.prefixes import Forest
from moe_parallel.models.attention.varlen import branches, op
from moe_parallel.models.packed_batch import PackedBatch
from moe_parallel.models.paths import Paths
from tests.forests import random_forest
from tests.marks import slow
from tests.models.plain_attention import plain_attention
from tests.ranks import on_gpus

pytestmark = pytest.mark.gpu


def flash_beside_plain_attention():
    mock.patch.object(branches, "GATHERED_TOKENS", 1).start()
    for seed in range(12):
        torch.manual_seed(seed)
        forest, window = Forest.of([each.input_ids for each in random_forest(seed)]), [None, 1, 5, 21][seed % 4]
        shapes = [(forest.size, 4, 16), (forest.size, 2, 16), (forest.size, 2, 16), (4,)][: 3 + (seed % 3 == 0)]
        host = [torch.randn(shape).half().float().requires_grad_() for shape in shapes]
        ours = [tensor.detach().to("cuda", torch.float16).requires_grad_() for tensor in host]
        expanded = [tensor[forest.index] for tensor in host[:3]]
        expected = plain_attention(*expanded, *host[3:] or [None], forest.lengths.tolist(), window)[forest.kept]
        bounds, paths = PackedBatch.of_forest(forest).cu_seqlens, Paths.of(forest.branches, torch.device("cuda"))
        out = op.attend(*ours[:3], bounds.cuda(), bounds, window, 0.3, *ours[3:], paths=paths)
        grad = torch.randn_like(expected)
        found = out, *torch.autograd.grad(out, ours, grad.to(out))
        for actual, right in zip(found, (expected, *torch.autograd.grad(expected, host, grad)), strict=True):
            assert (actual.cpu() - right).norm() < 1e-2 * right.norm() + 1e-2, seed


def test_the_flash_kernel_gives_each_branch_its_ancestors():
    on_gpus(1, flash_beside_plain_attention)


def loss_and_norm_both_ways(folder, options):
    model, found = load_model(folder, dtype=torch.float32, compute_dtype=torch.bfloat16, **options), []
    for share_prefixes in (True, False):
        loss, _ = causal_lm_loss(model, flatten(random_forest(0)), share_prefixes=share_prefixes)
        loss.backward()
        found.append(torch.cat([p.grad.to_local().flatten().cpu() for p in model.parameters()]))
        model.zero_grad()
    return found


@pytest.mark.parametrize(
    ("name", "options"), [("dense", {}), slow("dense", {"torch_compile": True}), slow("capped", {})]
)
def test_in_bf16_a_tree_has_the_gradients_of_its_paths(saved, name, options):
    shared, apart = on_gpus(1, loss_and_norm_both_ways, saved(name), options)[0]
    assert 0 < (shared - apart).norm() < 0.03 * apart.norm()


def bytes_for_each_distinct_token(folder, dtype):
    mock.patch.object(branches, "GATHERED_TOKENS", 1).start()
    model, draw, found = load_model(folder, dtype=dtype), np.random.default_rng(0), []
    for turns in (2, 10, 100):
        trunk = draw.integers(2, 200, 20 + 6 * turns)
        paths = [np.r_[trunk[: 20 + 6 * turn], draw.integers(200, 250, 6)] for turn in range(turns)]
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        batch = flatten([Example(ids, np.where(ids >= 200, ids, -100)) for ids in paths])
        causal_lm_loss(model, batch)[0].backward()
        found.append((torch.cuda.max_memory_allocated() - before) / Forest.of(paths).size)
    return found[1:]  # the first has made the gradients


@pytest.mark.parametrize("name", ["dense", slow("qwen3_5"), slow("jamba")])
def test_memory_is_linear_in_the_distinct_tokens(saved, name):
    of_10_turns, of_100_turns = on_gpus(1, bytes_for_each_distinct_token, saved(name), torch.bfloat16)[0]
    assert of_100_turns < 1.2 * of_10_turns
