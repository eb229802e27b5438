"""Every backend against the reference: in Triton's interpreter here, and for real on a GPU."""

import warnings
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from moe_kernels import (
    BackendUnavailableError,
    ExpertShapes,
    blocks,
    choice,
    choose_backend,
    expert_mlp,
    grouped_mm,
    sorting,
    trials,
)
from tests.kernels.backends import PACKAGES, require
from tests.kernels.cases import BASE, CASES, Case, check, make, results, run, unwritten_memory_is_nan  # noqa: F401
from tests.marks import slow
from tests.ranks import on_gpus, on_simulated_gpus
from tests.simulated_gpu.card import Card

CPU = torch.device("cpu")
IN_FP16 = {"dtype": torch.float16, "tolerance": 3e-3}  # fp32 would take small tiles whatever the config
LARGE = Case(tokens=300, experts=3, hidden=136, width=72, ranks=(17, 8), elsewhere=1)


@pytest.mark.parametrize("name", CASES)
def test_every_backend_matches_the_reference(backend, name):
    check(replace(CASES[name], tokens=min(CASES[name].tokens, 13)), backend)


def test_several_tiles_and_several_blocks(backend, monkeypatch):
    monkeypatch.setattr(blocks, "CPU_BLOCK_ELEMENTS", 144 * 350)
    check(LARGE, backend)


@pytest.mark.parametrize(
    "case", [Case(ranks=(1, 1), bias=True), Case(experts=1, top_k=1, elsewhere=1)], ids=["rank", "expert"]
)
def test_dimensions_of_size_one(backend, case):
    check(case, backend)


@pytest.mark.parametrize("name", ["scattermoe", "megablocks"])
def test_weights_past_32_bit_offsets_are_refused(name):
    with pytest.raises(BackendUnavailableError, match="32-bit offsets"):
        choose_backend(name, CPU, torch.float32, shapes=ExpertShapes(2**10, 2**10, 2**10))


def test_fp16(backend):
    check(Case(tokens=13, ranks=(3, 8)), backend, dtype=torch.float16, tolerance=3e-3)


@pytest.mark.slow
def test_triton_without_descriptors_or_a_persistent_grid(monkeypatch):
    require("triton")
    from moe_kernels.triton_kernels import launch

    monkeypatch.setattr(launch, "describe_card", lambda device: launch.Card(108, has_descriptors=False))
    check(replace(LARGE, experts=11, tokens=100, top_k=3), "triton")


def test_dropout_draws_the_same_masks_on_each_backend(backend, monkeypatch):
    arguments, inputs = make(Case(tokens=13, ranks=(3, 4), dropout=0.4))
    monkeypatch.setattr(grouped_mm, "has_native_kernel", lambda device, dtype: True)

    def seeded(name):
        torch.manual_seed(0)
        return results(lambda *args: run(*args, backend=name), arguments, inputs)

    torch.testing.assert_close(seeded(backend), seeded("grouped_mm"), atol=1e-4, rtol=1e-5)


@pytest.mark.slow
def test_stk_past_32768_padded_rows():
    require("megablocks")
    check(Case(tokens=33_000, experts=2, top_k=1, hidden=8, width=4, frozen=("x", "down.weight")), "megablocks")


# Few cases, because each compiles its own kernels. The last has rows enough to tune.
ON_A_GPU = {
    "odd sizes in fp32": (Case(hidden=19, width=13, idle=1), torch.float32),
    "one expert": (Case(experts=1, top_k=1, elsewhere=1), torch.bfloat16),
    "large": (replace(LARGE, tokens=4000, idle=1), torch.bfloat16),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["odd sizes in fp32", "one expert", slow("large")])
@pytest.mark.parametrize("real", PACKAGES)
def test_every_backend_on_a_gpu(real, name):
    require(real, interpreted=False)
    on_gpus(1, check, ON_A_GPU[name][0], real, "cuda", ON_A_GPU[name][1], tolerance=2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("wish", ["auto", slow("triton")])
def test_there_is_no_host_sync_once_tuned(wish):
    on_gpus(1, run_with_syncs_forbidden, wish)


def run_with_syncs_forbidden(wish):
    name = choose_backend(wish, torch.device("cuda"), torch.bfloat16)
    arguments, _ = make(replace(LARGE, elsewhere=0), "cuda", torch.bfloat16)
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            expert_mlp(*arguments, backend=name).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_an_idle_expert_gets_a_zero_gradient_on_sm100():
    case = Case(idle=2, bias=True, ranks=(3, 8))
    on_simulated_gpus(Card("sm100"), 1, check, case, "grouped_mm", "cuda", torch.bfloat16, tolerance=2e-2)


def tiles_of_the_self_check():
    from tests.simulated_gpu.matmuls import launched_tiles

    choose_backend("auto", torch.device("cuda"), torch.bfloat16)
    return launched_tiles


@pytest.mark.slow
def test_the_self_check_runs_the_kernels_of_real_weights_and_of_lora():
    [tiles] = on_simulated_gpus(Card(), 1, tiles_of_the_self_check)
    assert tiles == {(dimensions, size) for dimensions in (2, 3) for size in ("small", "large")}


def launches_and_saved_bytes(backend, case, monkeypatch):
    from triton.runtime.interpreter import GridExecutor

    launched, saved = Counter(), []
    arguments, inputs = make(case)
    given = {tensor.data_ptr() for tensor in (*arguments[:3], *arguments[3].tensors().values())}
    with monkeypatch.context() as patch:
        patch.setattr(GridExecutor, "__call__", lambda self, *args, **kwargs: launched.update([self.fn.__name__]))
        patch.setattr(torch.nn.functional, "grouped_mm", counted(torch.nn.functional.grouped_mm, launched))
        patch.setattr(sorting, "fused", SimpleNamespace(fuses=lambda rows: False))  # the matmuls need its result
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            out = run(*arguments, backend=backend)
        torch.autograd.grad(out.sum(), list(inputs.values()))
    return launched, sum(t.untyped_storage().nbytes() for t in saved if t.data_ptr() not in given)


def counted(function, counter):
    return lambda *args, **kwargs: counter.update([function.__name__]) or function(*args, **kwargs)


# Launches for a forward and a backward: in full, with LoRA on frozen weights, and on frozen weights alone.
LAUNCHES = {"triton": (8, 14, 6), "grouped_mm": (10, 20, 8), "scattermoe": (6, 16, 4), "megablocks": (6, 16, 4)}


@pytest.mark.parametrize("experts", [2, 40])
def test_launches_do_not_grow_with_the_experts_and_little_is_saved(backend, experts, monkeypatch):
    full = Case(experts=experts)
    cases = (full, replace(full, ranks=(3, 5), frozen=BASE), replace(full, frozen=BASE))
    for case, expected in zip(cases, LAUNCHES[backend], strict=True):
        launched, saved = launches_and_saved_bytes(backend, case, monkeypatch)
        assert launched.total() == expected, launched
        assert saved == case.tokens * case.top_k * (4 * (2 * case.width + sum(case.ranks)) + 12) + 4 * experts


def test_a_new_token_count_is_not_tuned_again(timed):
    counts = []
    for tokens in (2, 9, 30):
        check(Case(tokens=tokens, experts=2), "triton")
        counts.append(len(timed))
    assert 0 == counts[0] < counts[1] == counts[2]


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oai_interleaved"])
def test_every_config_matches_the_reference_on_sizes_that_fill_its_tiles(timed, activation):
    with warnings.catch_warnings(action="error"):
        check(Case(tokens=70, experts=2, hidden=296, width=168, activation=activation), "triton", **IN_FP16)
    assert len(timed) == 6 * 3


@pytest.mark.parametrize("fault", ["skips a row", "reorders columns"])
def test_a_config_that_computes_wrongly_is_not_used(timed, monkeypatch, fault):
    from moe_kernels.triton_kernels import launch, tuning

    right, broken = launch.launch, tuning.CONFIGS["project"][2]

    def miscompiled(kernel, grid, **arguments):
        is_broken = kernel.__name__ == "project" and arguments["BN"] == broken.columns
        before = arguments["out"][5].clone() if is_broken else None
        right(kernel, grid, **arguments)
        if is_broken and fault == "skips a row":
            arguments["out"][5] = before
        elif is_broken:
            arguments["out"][:, :64] = arguments["out"][:, :64].flip(1)

    monkeypatch.setattr(launch, "launch", miscompiled)
    with pytest.warns(UserWarning, match="project kernel gives a wrong result"):
        check(Case(tokens=30, experts=2, hidden=136), "triton", **IN_FP16)
    assert {tuned.fastest for key, tuned in tuning.TUNED.items() if key[0] == "project"} == {
        tuning.CONFIGS["project"][1]
    }


def test_configs_are_not_compared_while_loras_zeros_would_hide_a_wrong_one(timed):
    from moe_kernels.triton_kernels import tuning

    arguments, inputs = make(Case(tokens=13, experts=2, ranks=(3, 5), frozen=BASE))
    tuned = []
    for value in (0.0, 0.1):
        with torch.no_grad():
            inputs["up.b"].fill_(value), inputs["down.b"].fill_(value)
        results(lambda *args: run(*args, backend="triton"), arguments, inputs)
        tuned.append(Counter(key[0] for key in tuning.TUNED))
    # At first only A's two thin products and the two gradients of B have values.
    assert tuned[0] == {"project": 2, "outer": 2}
    assert tuned[1] == {"project": 6, "outer": 4, "project_up": 1, "project_down_backward": 1}


@pytest.mark.parametrize(("major", "expected"), [(8, False), (9, True), (10, True), (12, False)])
def test_descriptors_are_for_hopper_and_data_centre_blackwell(monkeypatch, major, expected):
    require("triton")
    from moe_kernels.triton_kernels import launch

    properties = SimpleNamespace(major=major, multi_processor_count=100)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert launch.describe_card.__wrapped__(torch.device("cuda")).has_descriptors == expected


def test_a_backend_that_computes_wrongly_is_refused(monkeypatch):
    require("triton")
    from moe_kernels import triton_backend

    assert choose_backend("triton", CPU, torch.float32) == "triton"
    right = triton_backend.backward
    monkeypatch.setattr(triton_backend, "backward", lambda *args: right(*args) or args[5]["up.b"].mul_(1.01))
    monkeypatch.setattr(trials, "_mismatch", trials._mismatch.__wrapped__)
    with pytest.raises(BackendUnavailableError, match="off the reference"):
        choose_backend("triton", CPU, torch.float32)


@pytest.mark.parametrize(("interpret", "message"), [("0", "needs a GPU"), ("1", "bfloat16 wrongly")])
def test_a_cpu_needs_the_interpreter_and_no_bf16(monkeypatch, interpret, message):
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    assert choose_backend("auto", CPU, torch.bfloat16) == "grouped_mm"
    with pytest.raises(BackendUnavailableError, match=message):
        choose_backend("triton", CPU, torch.bfloat16)


SHAPES = ExpertShapes(4, 32, 16)


@pytest.mark.parametrize(
    ("major", "dtype", "shapes", "expected"),
    [
        (9, torch.bfloat16, None, "grouped_mm"),
        (9, torch.bfloat16, SHAPES, "grouped_mm"),
        (9, torch.bfloat16, SHAPES._replace(lora_ranks=(0, 8)), "triton"),
        (9, torch.bfloat16, SHAPES._replace(lora_ranks=(8, 8), lora_dropout=0.1), "grouped_mm"),
        (9, torch.bfloat16, SHAPES._replace(has_bias=True, activation="swiglu_oai_interleaved"), "triton"),
        (9, torch.bfloat16, SHAPES._replace(lora_ranks=(8, 8), activation="relu2"), "grouped_mm"),
        (9, torch.float16, None, "triton"),
        (8, torch.bfloat16, None, "triton"),
    ],
)
def test_auto_takes_grouped_mm_where_torch_has_a_kernel_and_ours_fuse_no_more(
    monkeypatch, major, dtype, shapes, expected
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    monkeypatch.setattr(choice, "_unavailable_reason", lambda *args: None)
    assert choose_backend("auto", torch.device("cuda"), dtype, shapes=shapes) == expected


def test_the_self_check_has_the_models_own_gate_and_biases(monkeypatch):
    require("triton")
    from moe_kernels import triton_backend

    right, like = triton_backend.backward, SHAPES._replace(activation="swiglu_oai", has_bias=True, transposed=True)

    def wrong_with_biases(*args):
        right(*args)
        args[5].get("down.bias", torch.zeros(1)).mul_(1.01)

    monkeypatch.setattr(trials, "_mismatch", trials._mismatch.__wrapped__)
    assert choose_backend("triton", CPU, torch.float32, shapes=like) == "triton"
    monkeypatch.setattr(triton_backend, "backward", wrong_with_biases)
    with pytest.raises(BackendUnavailableError, match="off the reference"):
        choose_backend("triton", CPU, torch.float32, shapes=like)


def test_biases_and_gpt_oss_gate_stay_in_the_fused_kernels(monkeypatch):
    require("triton")
    launched, _ = launches_and_saved_bytes("triton", replace(CASES["gpt-oss"], ranks=(0, 0)), monkeypatch)
    assert (launched["project_up"], launched["project_down_backward"], launched["_activate"]) == (1, 1, 0)
