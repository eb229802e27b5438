"""On the CUDA path, every way to shard a model gives the loss, norm and gradients of one process on a CPU."""

import warnings
from unittest import mock

import pytest
import torch

from examples import own_loop
from moe_parallel import Layout, MoeParallelWarning, load_model
from moe_parallel.experts.module import sharded_experts
from moe_parallel.parallel.compile import count_compilations
from tests.gpu.settings import BF16_TOLERANCE, FP32_TOLERANCE, FULL, NONE, SELECTIVE, ranks_for
from tests.lora.stock import in_stock_layout
from tests.marks import slow
from tests.own_loop import stock_steps
from tests.parallel.layouts import LOSS, SEQUENCE, WIDTH, table_id
from tests.ranks import gpus_up_to, on_gpus, on_simulated_gpus
from tests.reference import assert_same_steps, load_plain, reference_steps
from tests.simulated_gpu.card import Card
from tests.steps import EXAMPLES, ROWS_PER_STEP, our_steps
from tests.tiny_models import CONFIGS

GRAPH = {"fsdp_mode": "graph", "enable_overlap": True}


def train_in_fp32(job, layout, **options):
    folder, adapter, flat = job
    model = load_model(folder, layout, dtype=torch.float32, adapter_name_or_path=adapter, **options)
    assert model.device.type == "cuda"
    return in_stock_layout(our_steps(model, flat=flat))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "layout", "name", "options"),
    [
        (2, Layout(), "granite+", FULL),
        slow(2, Layout(tensor=2, **SEQUENCE, **LOSS), "qwen2", SELECTIVE),
        slow(1, Layout(), "qwen3+", NONE),
        slow(2, Layout(), "qwen2*", SELECTIVE),
        slow(2, Layout(), "gpt_oss", NONE),
        slow(2, Layout(), "deepseek", FULL),
        slow(2, Layout(), "hybrid", SELECTIVE),
        slow(2, Layout(expert=1), "qwen3", FULL),
        slow(2, Layout(**WIDTH), "mixtral+", NONE),
        slow(2, Layout(context=2), "qwen3", SELECTIVE),
        slow(2, Layout(context=2), "gpt_oss+", FULL),
        slow(4, Layout(expert=2, tensor=2, context=2, **LOSS), "mixtral+", NONE),
        slow(4, Layout(expert=2, replicate=2), "qwen3", {"max_tokens": 64}),
        slow(2, Layout(), "mixtral+", {"experts_backend": "triton"}),
        slow(2, Layout(), "mixtral", {"experts_backend": "triton", **FULL}),
    ],
    ids=table_id,
)
def test_fp32_matches_one_process(case, ranks, layout, name, options):
    job, expected = case(name)
    options = {"experts_backend": "grouped_mm"} | options
    for steps in on_gpus(ranks_for(layout, ranks), train_in_fp32, job, layout, **options):
        assert_same_steps(steps, expected, FP32_TOLERANCE)


def train_in_bf16(job, layout, **options):
    """Return a step, the experts' backend, how often the layers were compiled, and the operators that ran."""
    folder, adapter, flat = job
    warnings.filterwarnings("error", "torch_compile failed", MoeParallelWarning)
    options |= {"dtype": torch.float32, "compute_dtype": torch.bfloat16, "adapter_name_or_path": adapter}
    model = load_model(folder, layout, **options)
    mock.patch("tests.steps.STEPS", 1).start()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        steps = in_stock_layout(our_steps(model, flat=flat))
    operators = {event.name for event in profile.events()}
    return steps, sharded_experts(model)[0].backend, count_compilations(model), operators


def with_every_expert(case, name):
    """Each token goes to all experts, since 16 bits would decide a router's near-ties otherwise than fp32 does."""
    settings = CONFIGS[name.rstrip("+*")][1]
    window = {"sliding_window": 5} if name.startswith("gpt_oss") else {}
    return case(name, num_experts_per_tok=settings.get("num_local_experts") or settings["num_experts"], **window)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("ranks", "layout", "name", "options"),
    [
        (2, Layout(context=2), "mixtral+", SELECTIVE),
        slow(2, Layout(), "qwen3", FULL),
        slow(2, Layout(), "granite*", SELECTIVE),
        slow(2, Layout(tensor=2, **SEQUENCE, **LOSS), "qwen2", NONE),
        slow(1, Layout(), "mixtral+", {"torch_compile": True, **FULL}),
        slow(2, Layout(), "granite", {"torch_compile": True, **SELECTIVE}),
        slow(2, Layout(tensor=2), "mixtral+", {"torch_compile": True, **NONE}),
        slow(2, Layout(), "granite", GRAPH),
        slow(4, Layout(expert=2, context=2), "mixtral+", GRAPH | FULL),
        slow(1, Layout(), "gpt_oss", {"torch_compile": True, **SELECTIVE}),
        slow(2, Layout(context=2), "gpt_oss", FULL),
        slow(2, Layout(tensor=2, **SEQUENCE), "gpt_oss+", SELECTIVE),
    ],
    ids=table_id,
)
def test_bf16_through_flash_attention_matches_one_process(case, ranks, layout, name, options):
    job, expected = with_every_expert(case, name)
    for steps, _, compiled, operators in on_gpus(ranks_for(layout, ranks), train_in_bf16, job, layout, **options):
        assert_same_steps(steps, expected[:1], BF16_TOLERANCE)
        kinds_of_layer = 2 if name.startswith("gpt_oss") else 1  # with a window, and without
        assert compiled == (kinds_of_layer if "torch_compile" in options or "fsdp_mode" in options else 0)
        assert {
            "aten::_flash_attention_forward",
            "aten::_cudnn_attention_forward",
            "aten::_scaled_dot_product_flash_attention",
        } & operators


@pytest.mark.parametrize(
    ("card", "backend"),
    [
        (Card("sm100"), "grouped_mm"),
        slow(Card("sm90"), "grouped_mm"),
        slow(Card("sm89"), "triton"),
        slow(Card("sm80"), "triton"),
        slow(Card("sm80", triton=False), "grouped_mm"),
    ],
    ids=lambda value: getattr(value, "arch", value),
)
def test_each_card_gets_its_backend_and_matches_one_process(case, card, backend):
    job, expected = with_every_expert(case, "mixtral")
    for steps, chosen, _, operators in on_simulated_gpus(card, 2, train_in_bf16, job, Layout()):
        assert_same_steps(steps, expected[:1], BF16_TOLERANCE)
        assert (chosen, "aten::_grouped_mm" in operators) == (backend, card.model.major >= 9)


def train_in_own_loop(folder):
    # In fp32, auto is Triton, which takes long to compile, and longer to interpret.
    mock.patch("moe_kernels.choice._likely_fastest", return_value="grouped_mm").start()
    return stock_steps(own_loop.build(folder))


@pytest.mark.gpu
def test_shard_moe_under_the_users_own_fsdp_matches_one_process(saved):
    expected = reference_steps(load_plain(saved("qwen2")), EXAMPLES, ROWS_PER_STEP)
    for steps in on_gpus(gpus_up_to(2), train_in_own_loop, saved("qwen2")):
        assert_same_steps(steps, expected, FP32_TOLERANCE)
