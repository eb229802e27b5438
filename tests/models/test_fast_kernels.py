"""The libraries' kernels run where they match plain torch, eagerly and compiled. Otherwise the run says why not."""

import importlib.util
import sys
import warnings

import pytest
import torch

from moe_parallel import Layout, MoeParallelWarning, load_model
from moe_parallel.models.packing.apply import packing_state
from moe_parallel.parallel.compile import count_compilations
from moe_parallel.state import get_state
from tests.marks import slow
from tests.models import kernel_libraries
from tests.parallel.layouts import table_id
from tests.ranks import on_gpus, on_simulated_gpus
from tests.reference import assert_same_steps, load_plain, make_examples, reference_steps
from tests.simulated_gpu.card import Card
from tests.steps import our_steps

NO_TRITON = Card(triton=False)
EXAMPLES = make_examples(6)
TOLERANCE = 0.03  # fp16 against fp32. A leak between these short examples is off by 0.2 or more.
RULES = {"qwen3_5": "gated_delta", "nemotron": "mamba2", "kimi_linear": "kda"}
# With every expert chosen, rounding changes no choice. causal-conv1d takes multiples of 8.
ALL_EXPERTS = {"num_experts_per_tok": 4}
SIZES = {
    "qwen3_5": ALL_EXPERTS | {"linear_value_head_dim": 8},
    "nemotron": ALL_EXPERTS,
    # The values are a view behind the keys, which FlashAttention needs aligned, as it is in the real model.
    "kimi_linear": ALL_EXPERTS | {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16},
}


def load(folder, layout=None, **options):
    options |= {"dtype": torch.float32, "compute_dtype": torch.float16, "experts_backend": "grouped_mm"}
    return load_model(folder, layout, **options)


def outcomes(folder):
    found = {}
    for fault in ("absent", None, "ignores packing", "wrong backward", "raises"):
        if fault == "absent":
            sys.modules.update(fla=None, causal_conv1d=None)
        else:
            kernel_libraries.install_stand_ins(fault)
        with warnings.catch_warnings(record=True, action="always") as caught:
            fast = packing_state(load(folder)).fast_kernels
        found[fault] = set(fast), " ".join(str(w.message) for w in caught if "lain torch" in str(w.message))
    return found


def test_a_kernel_that_is_missing_or_wrong_is_named_and_not_used(saved):
    [found] = on_simulated_gpus(NO_TRITON, 1, outcomes, saved("qwen3_5", **SIZES["qwen3_5"]))
    assert found[None] == ({"convolution", "gated_delta"}, "")
    for fault, fast, *reasons in [
        ("absent", set(), "pip install fla-core", "pip install --no-build-isolation causal-conv1d"),
        ("ignores packing", set(), "causal-conv1d is installed but", "flash-linear-attention is installed but"),
        ("wrong backward", {"convolution"}, "its gradient is off by 100%"),
        ("raises", {"convolution"}, "This Triton produces incorrect results"),
    ]:
        assert found[fault][0] == fast
        assert all(reason in found[fault][1] for reason in reasons), found[fault]


def one_step(folder, layout, flat=True, **options):
    warnings.filterwarnings("error", "torch_compile failed", MoeParallelWarning)
    model = load(folder, layout, **options)
    kernel_libraries.CALLS.clear()
    shares = get_state(model).layout.batch_share(0, torch.distributed.get_world_size())[1]
    steps = our_steps(model, EXAMPLES, sizes=(len(EXAMPLES) // shares, 1), flat=flat)[:1]
    return steps, set(packing_state(model).fast_kernels), set(kernel_libraries.CALLS), count_compilations(model)


def on_stand_ins(*args, **options):
    kernel_libraries.install_stand_ins()
    return one_step(*args, **options)


@pytest.mark.parametrize(
    ("name", "ranks", "layout", "options"),
    [
        ("nemotron", 1, Layout(), {}),
        slow("qwen3_5", 2, Layout(), {"torch_compile": True}),
        slow("qwen3_5", 2, Layout(context=2), {"activation_checkpointing": "full"}),
        slow("nemotron", 2, Layout(context=2), {"torch_compile": True}),
        slow("kimi_linear", 1, Layout(), {"flat": False, "activation_checkpointing": "none"}),
    ],
    ids=table_id,
)
def test_a_step_on_them_matches_one_process(saved, name, ranks, layout, options):
    folder = saved(name, **SIZES[name])
    expected = reference_steps(load_plain(folder), EXAMPLES, len(EXAMPLES))
    for steps, fast, calls, graphs in on_simulated_gpus(NO_TRITON, ranks, on_stand_ins, folder, layout, **options):
        assert (fast, calls) == ({"convolution", RULES[name]}, {"convolution", "scan"})
        assert bool(graphs) == options.get("torch_compile", False)
        assert_same_steps(steps, expected, TOLERANCE)


def on_the_real_fla(*args, **options):
    if "tests.simulated_gpu.install" in sys.modules:
        kernel_libraries.let_the_interpreter_run_fla()
    return one_step(*args, **options)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("fla") is None, reason="needs the package's hybrid extra, or fla-core")
@pytest.mark.parametrize("name", RULES)
def test_a_step_on_the_real_fla_matches_one_process(saved, name):
    folder = saved(name, **SIZES[name])
    [(steps, fast, _, _)] = on_gpus(1, on_the_real_fla, folder, Layout(), torch_compile=name == "qwen3_5")
    assert RULES[name] in fast
    assert_same_steps(steps, reference_steps(load_plain(folder), EXAMPLES, len(EXAMPLES)), TOLERANCE)
