"""One expert MLP, and each library's way to compute it."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from moe_kernels import BackendUnavailableError, Experts, LoRA, Projection, choose_backend, expert_mlp, reference_mlp

RANK = 16
Forward = Callable[[], Tensor]


class Unavailable(Exception):
    """This contender cannot take this problem here."""


@dataclass
class Problem:
    x: Tensor
    index: Tensor
    weight: Tensor
    experts: Experts
    flops: float  # of the base weights' matmuls, with no weight gradient if they are frozen
    expected: Tensor = field(init=False)

    def drop_gradients(self) -> None:
        for tensor in (self.x, self.weight, *self.experts.tensors().values()):
            tensor.grad = None


def make_problem(
    shape: tuple[int, int, int, int], tokens: int, skewed: bool, lora: bool, device: torch.device, dtype: torch.dtype
) -> Problem:
    """Skewed routing follows Zipf's law."""
    count, top_k, hidden, width = shape
    torch.manual_seed(0)

    def normal(*size: int, trains: bool) -> nn.Parameter:
        return nn.Parameter(torch.randn(size, device=device, dtype=dtype).div_(size[-1] ** 0.5), trains)

    def projection(outputs: int, inputs: int) -> Projection:
        factors = (
            LoRA(normal(count, RANK, inputs, trains=True), normal(count, outputs, RANK, trains=True)) if lora else None
        )
        return Projection(normal(count, outputs, inputs, trains=not lora), lora=factors)

    odds = torch.arange(1.0, count + 1, device=device) ** (-1.0 if skewed else 0.0)
    problem = Problem(
        torch.randn(tokens, hidden, device=device, dtype=dtype, requires_grad=True),
        torch.multinomial(odds.expand(tokens, count), top_k),
        torch.rand(tokens, top_k, device=device, dtype=dtype, requires_grad=True),
        Experts(projection(2 * width, hidden), projection(hidden, width)),
        flops=(4 if lora else 6) * tokens * top_k * 3 * hidden * width,
    )
    with torch.no_grad():
        problem.expected = reference_mlp(problem.x, problem.index, problem.weight, problem.experts)
    return problem


def ours(name: str, problem: Problem) -> Forward:
    try:
        backend = choose_backend(name, problem.x.device, problem.x.dtype)
    except BackendUnavailableError as error:
        if "cannot be imported" not in str(error):
            raise
        raise Unavailable(str(error)) from error
    return lambda: expert_mlp(problem.x, problem.index, problem.weight, problem.experts, backend=backend)


def transformers_grouped_mm(problem: Problem) -> Forward:
    count, hidden, width = problem.experts.down.weight.shape
    config = MixtralConfig(
        num_local_experts=count, hidden_size=hidden, intermediate_size=width, experts_implementation="grouped_mm"
    )
    with torch.device("meta"):
        module = MixtralExperts(config)

    def forward() -> Tensor:
        weights = dict(zip(("gate_up_proj", "down_proj"), _with_deltas(problem.experts), strict=True))
        return torch.func.functional_call(module, weights, (problem.x, problem.index, problem.weight))

    return forward


def scattermoe(problem: Problem) -> Forward:
    """As its own gated MLP: the gather fused into the first matmul, and the scatter into the second."""
    package, top_k = _installed("scattermoe"), problem.index.shape[1]

    def forward() -> Tensor:
        up, down = _with_deltas(problem.experts)
        routing = package.flatten_sort_count(problem.index, len(up))
        gate, value = package.parallel_linear(problem.x, up.mT, top_k, *routing, grouped_out=True).chunk(2, dim=-1)
        return package.parallel_linear(
            F.silu(gate) * value, down.mT, 1, *routing, gates=problem.weight, grouped_in=True
        )

    return forward


def liger(problem: Problem) -> Forward:
    function = _installed("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
    return lambda: function.apply(problem.x, *_with_deltas(problem.experts), problem.index.int(), problem.weight)


def _with_deltas(experts: Experts) -> list[Tensor]:
    """The peers have no LoRA of their own, so they get it as PEFT gives it: `W + B @ A` in each forward."""
    return [
        p.weight if p.lora is None else torch.baddbmm(p.weight, p.lora.b, p.lora.a) for p in (experts.up, experts.down)
    ]


def _installed(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unavailable("not installed") from error


CONTENDERS: dict[str, Callable[[Problem], Forward]] = {
    **{
        f"ours, {name}": functools.partial(ours, name)
        for name in ("auto", "grouped_mm", "triton", "scattermoe", "megablocks")
    },
    "transformers grouped_mm": transformers_grouped_mm,
    "scattermoe": scattermoe,
    "liger-kernel": liger,
}
