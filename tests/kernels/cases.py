"""The cases of the expert MLP, and their comparison with the reference."""

from dataclasses import dataclass

import pytest
import torch

from moe_kernels import ACTIVATIONS, Experts, LoRA, Projection, expert_mlp, reference_mlp


@dataclass(frozen=True)
class Case:
    tokens: int = 37
    experts: int = 5
    top_k: int = 2
    hidden: int = 24
    width: int = 20
    activation: str = "swiglu"
    bias: bool = False
    ranks: tuple = (0, 0)
    elsewhere: int = 0  # experts that tokens may choose but that are not here
    idle: int = 0  # experts that no token chooses
    frozen: tuple = ()
    dropout: float = 0.0
    seed: int = 0
    transposed: bool = False  # the weights are stored as [E, in, out]
    spread: float = 1.0  # of the inputs. From about 4 on, GPT-OSS's gate clamps some of them.


def make(case, device="cpu", dtype=torch.float32, weight_dtype=None):
    """Return the arguments of the expert MLP, and its differentiable inputs by name."""
    generator = torch.Generator().manual_seed(case.seed)

    def normal(*shape, dtype=weight_dtype or dtype):
        return (torch.randn(shape, generator=generator) / shape[-1] ** 0.5).to(device, dtype)

    def projection(out, inner, rank):
        count = case.experts
        lora = LoRA(normal(count, rank, inner), normal(count, out, rank), 0.7, case.dropout) if rank else None
        weight = normal(count, out, inner)
        weight = weight.mT.contiguous().mT if case.transposed else weight
        return Projection(weight, normal(count, out) if case.bias else None, lora)

    up = projection(case.width * (1 + ACTIVATIONS[case.activation].gated), case.hidden, case.ranks[0])
    experts = Experts(up, projection(case.hidden, case.width, case.ranks[1]), case.activation)
    scores = torch.rand(case.tokens, case.experts + case.elsewhere, generator=generator)
    scores[:, 1 : 1 + case.idle] = -1
    weight, index = scores.to(device).topk(case.top_k)
    x = normal(case.tokens, case.hidden, dtype=dtype) * case.hidden**0.5 * case.spread
    inputs = {"x": x, "routing": weight, **experts.tensors()}
    inputs = {name: tensor.requires_grad_() for name, tensor in inputs.items() if name not in case.frozen}
    return (x, index, weight, experts), inputs


def run(x, index, weight, experts, **options):
    return expert_mlp(x, index, weight, experts, num_pairs=int((index < len(experts.up.weight)).sum()), **options)


def results(function, arguments, inputs):
    out = function(*arguments)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return {"out": out, **dict(zip(inputs, torch.autograd.grad(out, list(inputs.values()), grad), strict=True))}


def check(case, backend="grouped_mm", device="cpu", dtype=torch.float32, tolerance=1e-5):
    arguments, inputs = make(case, device, dtype)
    actual = results(lambda *args: run(*args, backend=backend), arguments, inputs)
    expected = results(lambda x, *rest: reference_mlp(x.double(), *rest), arguments, inputs)
    for name, value in expected.items():
        assert actual[name].shape == value.shape
        assert (actual[name] - value).double().norm() <= tolerance * value.double().norm(), name


BASE = ("up.weight", "down.weight")
CASES = {
    "plain": Case(),
    "square": Case(hidden=16, width=8),
    "odd sizes": Case(hidden=19, width=13, tokens=1),
    "top-1": Case(top_k=1),
    "top-8": Case(experts=9, top_k=8),
    "idle experts": Case(idle=2),
    "experts elsewhere": Case(elsewhere=7, top_k=3),
    "no tokens": Case(tokens=0, ranks=(2, 2)),
    "bias": Case(bias=True, idle=1),
    "lora": Case(ranks=(16, 16), frozen=BASE),
    "lora of odd ranks": Case(ranks=(1, 6), frozen=BASE, idle=1, elsewhere=2),
    "lora, no input gradient": Case(ranks=(4, 4), frozen=(*BASE, "x", "routing")),
    "lora on down alone": Case(ranks=(0, 4), frozen=(*BASE, "x", "routing")),
    "lora on up alone": Case(ranks=(4, 0), frozen=BASE),
    "all frozen": Case(frozen=BASE),
    "everything": Case(bias=True, ranks=(3, 5), elsewhere=1),
    "transposed": Case(transposed=True, bias=True, idle=1),
    "gpt-oss": Case(activation="swiglu_oai_interleaved", transposed=True, bias=True, ranks=(3, 5), spread=6),
    **{name: Case(activation=name, spread=6 if "oai" in name else 1) for name in ACTIVATIONS},
}


@pytest.fixture(autouse=True)
def unwritten_memory_is_nan():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
