import random
from dataclasses import replace

import pytest
import torch

from moe_kernels import (
    ACTIVATIONS,
    Experts,
    Projection,
    activations,
    blocks,
    expert_mlp,
    grouped_mm,
    name_activation,
    reference_mlp,
)
from moe_kernels.rows import sum_rows
from tests.kernels.cases import (
    BASE,
    CASES,
    Case,
    check,
    make,
    results,
    run,
    unwritten_memory_is_nan,  # noqa: F401
)


@pytest.fixture(params=["loop", "loop in small blocks", "grouped", "grouped in small blocks"])
def path(request, monkeypatch):
    """Both paths of the backend. The grouped one is what a GPU runs."""
    monkeypatch.setattr(grouped_mm, "has_native_kernel", lambda device, dtype: "grouped" in request.param)
    if "small" in request.param:
        monkeypatch.setattr(blocks, "CPU_BLOCK_ELEMENTS", 700 if "grouped" in request.param else 200)


@pytest.mark.parametrize("name", CASES)
def test_output_and_gradients_match_the_reference(name, path):
    check(CASES[name])


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_match_the_reference(seed, path):
    draw = random.Random(seed).randint
    experts = draw(1, 9)
    sizes = {"tokens": draw(1, 60), "hidden": draw(2, 40), "width": draw(2, 40), "top_k": draw(1, experts)}
    check(
        Case(experts=experts, bias=seed % 2, ranks=(draw(0, 9), draw(0, 9)), elsewhere=draw(0, 4), seed=seed, **sizes)
    )


def test_bf16_is_within_its_rounding(path):
    check(CASES["everything"], dtype=torch.bfloat16, tolerance=2e-2)


def test_bf16_weights_compute_in_the_dtype_of_the_input(path):
    arguments, inputs = make(Case(), weight_dtype=torch.bfloat16)
    actual, expected = results(run, arguments, inputs), results(reference_mlp, arguments, inputs)
    torch.testing.assert_close(actual["out"], expected["out"])
    torch.testing.assert_close(actual["up.weight"], expected["up.weight"], atol=0.05, rtol=0.02)


def test_gradient_scale_reaches_the_experts_alone(path):
    arguments, inputs = make(CASES["everything"])
    scaled = results(lambda *args: run(*args, gradient_scale=1 / 3), arguments, inputs)
    for name, value in results(reference_mlp, arguments, inputs).items():
        torch.testing.assert_close(scaled[name], value / 3 if "." in name else value, atol=1e-4, rtol=1e-5)


def test_only_the_input_the_pre_activation_and_the_routing_are_saved():
    case = Case(tokens=64, elsewhere=5, top_k=4)
    arguments, inputs = make(case)
    given, saved = {tensor.data_ptr() for tensor in (*inputs.values(), arguments[1])}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run(*arguments)
    pairs = int((arguments[1] < case.experts).sum())
    extra = sum(t.untyped_storage().nbytes() for t in saved if t.data_ptr() not in given)
    assert extra == pairs * (2 * case.width * 4 + 8) + (case.tokens * case.top_k + case.experts) * 4


def test_a_weights_gradient_has_the_weights_layout(path):
    arguments, inputs = make(CASES["transposed"])
    found = results(run, arguments, inputs)
    assert all(found[name].stride() == inputs[name].stride() for name in BASE)


@pytest.mark.parametrize("interleaved", [False, True])
def test_gpt_oss_gate_is_recognized_by_its_values_and_another_limit_is_not(interleaved, monkeypatch):
    def gate(pre, limit=7.0):
        gate, up = (pre[..., ::2], pre[..., 1::2]) if interleaved else pre.chunk(2, dim=-1)
        gate = gate.clamp(max=limit)
        return (up.clamp(-limit, limit) + 1) * gate * torch.sigmoid(1.702 * gate)

    monkeypatch.setattr(activations, "ACTIVATIONS", dict(ACTIVATIONS))
    assert name_activation(gate, True, interleaved) == ("swiglu_oai_interleaved" if interleaved else "swiglu_oai")
    assert name_activation(lambda pre: gate(pre, 7.5), True, interleaved).startswith("custom")


def test_dropout_uses_one_mask_in_the_forward_and_the_backward(path):
    arguments, inputs = make(Case(ranks=(3, 4), dropout=0.4))

    def seeded(*args):
        torch.manual_seed(0)
        return run(*args)

    found = results(seeded, arguments, inputs)
    assert not torch.allclose(found["out"], run(*arguments))
    grad = torch.randn(found["out"].shape, generator=torch.Generator().manual_seed(1)).bfloat16().float()
    for name, tensor in inputs.items():
        step = found[name] / found[name].norm() * 1e-2
        with torch.no_grad():
            tensor += step
            above = seeded(*arguments)
            tensor -= 2 * step
            below = seeded(*arguments)
            tensor += step
        assert float(((above - below) * grad).sum() / 2e-2) == pytest.approx(float(found[name].norm()), rel=2e-3), name


def test_dropout_keeps_the_mean():
    case = Case(tokens=4, ranks=(0, 4))
    torch.manual_seed(0)
    with torch.no_grad():
        arguments, _ = make(replace(case, dropout=0.3))
        mean = sum(run(*arguments) for _ in range(400)) / 400
        expected = run(*make(case)[0])
    assert (mean - expected).norm() < 0.04 * expected.norm()


def test_it_compiles_whole():
    arguments, inputs = make(Case(bias=True, ranks=(2, 3)))
    compiled = results(torch.compile(expert_mlp, fullgraph=True, backend="aot_eager"), arguments, inputs)
    torch.testing.assert_close(compiled, results(expert_mlp, arguments, inputs))


@pytest.mark.parametrize("token", [[], [3, 0, 3, 1, 3]])
def test_each_tokens_rows_are_summed(token):
    token, x = torch.tensor(token, dtype=torch.int64), torch.randn(5, 3)
    torch.testing.assert_close(sum_rows(x[token], token, 5), x * token.bincount(minlength=5)[:, None])


@pytest.mark.parametrize("grouped", [False, True])
def test_all_tokens_on_one_expert_make_no_large_temporary(monkeypatch, grouped):
    monkeypatch.setattr(blocks, "CPU_BLOCK_ELEMENTS", 16 * 40)
    monkeypatch.setattr(grouped_mm, "has_native_kernel", lambda device, dtype: grouped)
    block, seen = grouped_mm.GroupedBlock if grouped else grouped_mm.ExpertBlock, []
    matmul = block.matmul
    monkeypatch.setattr(block, "matmul", lambda self, rows, *rest: seen.append(len(rows)) or matmul(self, rows, *rest))
    experts = Experts(Projection(torch.randn(3, 16, 8)), Projection(torch.randn(3, 8, 8)))
    x = torch.randn(300, 8, requires_grad=True)
    expert_mlp(x, torch.ones(300, 1).long(), torch.ones(300, 1), experts, backend="grouped_mm").sum().backward()
    assert max(seen) == 40
