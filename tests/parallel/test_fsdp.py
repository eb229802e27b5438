import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from moe_parallel import Layout, causal_lm_loss, clip_grad_norm_, load_model
from moe_parallel.data.batching.loader import collate
from moe_parallel.distributed.shards import local
from moe_parallel.planner.memory import estimate
from moe_parallel.planner.profile import ModelProfile, Workload
from tests.marks import with_sharded_replicas
from tests.ranks import on_ranks
from tests.reference import load_plain, make_examples, mean_loss, whole

EXAMPLES = make_examples(4)


def held(folder, layout):
    model, whole = load_model(folder, layout, dtype=torch.float32), ModelProfile(load_plain(folder))
    memory = estimate(
        whole, Workload(layout=layout, world_size=4, tokens=0, compute_dtype=torch.float32, device_type="cpu")
    )
    return sum(local(parameter).numel() for parameter in model.parameters()), sum(memory[:3])


@pytest.mark.parametrize(
    "layout", [Layout(1), with_sharded_replicas(Layout(2)), Layout(4), Layout(2, replicate=2)], ids=str
)
def test_each_parameter_exists_once_in_each_copy_of_the_model(saved, layout):
    counts, estimates = zip(*on_ranks(4, held, saved("qwen3"), layout), strict=True)
    assert sum(counts) == load_plain(saved("qwen3")).num_parameters() * layout.replicate
    assert estimates[0] == pytest.approx(16 * max(counts), rel=0.01)


def gathered_after_forward(folder):
    model = load_model(folder, dtype=torch.float32)
    causal_lm_loss(model, collate(EXAMPLES))
    return [not isinstance(layer.input_layernorm.weight, DTensor) for layer in model.model.layers]


def test_only_the_last_layer_stays_gathered_after_the_forward(saved):
    assert on_ranks(2, gathered_after_forward, saved("qwen3"))[0] == [False, False, False, True]


def gradients(folder, dtype, compute_dtype):
    model = load_model(folder, Layout(expert=2), dtype=dtype, compute_dtype=compute_dtype)
    loss, count = causal_lm_loss(model, collate(EXAMPLES))
    (loss / count).backward()
    return {name: whole(parameter.grad) for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("dtype", "compute_dtype", "stored", "tolerance"),
    [
        (torch.bfloat16, torch.float32, torch.bfloat16, 0.01),
        (torch.bfloat16, torch.bfloat16, torch.bfloat16, 0.06),
        (torch.float32, torch.bfloat16, torch.float32, 0.06),
        (torch.float16, torch.float16, torch.float32, 0.01),
    ],
)
@pytest.mark.parametrize("ranks", [2, 4])
def test_mixed_precision_is_within_its_rounding(saved, ranks, dtype, compute_dtype, stored, tolerance):
    # Every expert is chosen, so that rounding cannot change the routing.
    folder = saved("granite", num_experts_per_tok=8)
    plain = load_plain(folder, dtype=dtype if dtype == torch.bfloat16 else torch.float32).float()
    mean_loss(plain, EXAMPLES).backward()
    for name, grad in on_ranks(ranks, gradients, folder, dtype, compute_dtype)[0].items():
        expected = plain.get_parameter(name).grad
        assert grad.dtype == stored
        assert (grad - expected).norm() < tolerance * expected.norm(), name


def check_norms(folder):
    model = load_model(folder, Layout(expert=2, replicate=2), dtype=torch.float32)
    causal_lm_loss(model, collate(EXAMPLES))[0].backward()
    for order in (1.0, 2.0, math.inf):
        flat = torch.cat([whole(parameter.grad).flatten() for parameter in model.parameters()]).double()
        expected = float(flat.norm(order))
        assert float(clip_grad_norm_(model.parameters(), expected / 2, order)) == pytest.approx(expected, rel=1e-5)
        assert float(clip_grad_norm_(model.parameters(), math.inf, order)) == pytest.approx(expected / 2, rel=1e-4)
    if dist.get_rank() == 3:
        local(model.lm_head.weight.grad)[0, 0] = math.nan
    for order in (2.0, math.inf):
        with pytest.raises(RuntimeError, match="cannot be clipped"):
            clip_grad_norm_(model.parameters(), 1.0, order, error_if_nonfinite=True)


def test_clipping_counts_each_element_once_and_all_ranks_see_a_nan(saved):
    on_ranks(4, check_norms, saved("qwen2"))
