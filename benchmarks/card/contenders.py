"""One rank's expert MLP, and each library's way to compute it."""

import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from moe_kernels import Experts, LoRA, Projection, choose_backend, expert_mlp

RANK = 16
Forward = Callable[[], Tensor]
Shape = tuple[int, int, int, int]  # experts, top-k, hidden size and intermediate size


@dataclass(frozen=True)
class Problem:
    """The inputs and weights of one rank's experts. An expert index beyond the local experts is on another rank."""

    x: Tensor
    index: Tensor
    weight: Tensor
    experts: Experts
    num_pairs: int

    @property
    def flops(self) -> float:
        """The FLOPs of the base weights' matmuls, forward and backward. Frozen weights have no weight gradient."""
        up, down = self.experts.up.weight, self.experts.down.weight
        trains = isinstance(up, Tensor) and up.requires_grad
        return (6 if trains else 4) * self.num_pairs * (math.prod(up.shape[1:]) + math.prod(down.shape[1:]))

    @property
    def inputs(self) -> dict[str, Tensor]:
        """The tensors that require a gradient, by name."""
        tensors = {"x": self.x, "routing": self.weight, **self.experts.tensors()}
        return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}

    def by_pair(self) -> "Problem":
        """Return the same work as the peers' expert parallelism delivers it: one row per (token, expert) pair."""
        token, choice = torch.where(self.index < self.experts.up.weight.shape[0])
        x, weight = (tensor.detach().requires_grad_() for tensor in (self.x[token], self.weight[token, choice, None]))
        return Problem(x, self.index[token, choice, None], weight, self.experts, self.num_pairs)


def make_problem(
    shape: Shape, ranks: int, tokens: int, skewed: bool, lora: bool, device: torch.device, dtype: torch.dtype
) -> Problem:
    """Build the workload of the first of `ranks` ranks, each of which has `tokens` tokens.

    Skewed routing follows a power law.
    """
    count, top_k, hidden, width = shape
    own = count // ranks
    torch.manual_seed(0)

    def normal(*size: int, trains: bool) -> nn.Parameter:
        return nn.Parameter(torch.randn(size, device=device, dtype=dtype).div_(size[-1] ** 0.5), trains)

    def projection(outputs: int, inputs: int) -> Projection:
        factors = (
            LoRA(normal(own, RANK, inputs, trains=True), normal(own, outputs, RANK, trains=True)) if lora else None
        )
        return Projection(normal(own, outputs, inputs, trains=not lora), lora=factors)

    # Each rank has popular and unpopular experts, and the first has the most popular one.
    popularity = torch.arange(1.0, count + 1, device=device).view(own, ranks).T.flatten()
    index = torch.multinomial((popularity ** (-0.7 if skewed else 0.0)).expand(ranks * tokens, count), top_k)
    index = index[(index < own).any(dim=1)]
    return Problem(
        torch.randn(len(index), hidden, device=device, dtype=dtype, requires_grad=True),
        index,
        torch.rand(index.shape, device=device, dtype=dtype, requires_grad=True),
        Experts(projection(2 * width, hidden), projection(hidden, width)),
        int((index < own).sum()),
    )


def ours(name: str, problem: Problem) -> Forward:
    backend = choose_backend(name, problem.x.device, problem.x.dtype)
    arguments = problem.x, problem.index, problem.weight, problem.experts
    return lambda: expert_mlp(*arguments, backend=backend, num_pairs=problem.num_pairs)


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
    """Return a forward like scattermoe's own gated MLP.

    The gather is fused into the first matmul, and the scatter into the second.
    """
    package, top_k = importlib.import_module("scattermoe"), problem.index.shape[1]

    def forward() -> Tensor:
        up, down = _with_deltas(problem.experts)
        routing = package.flatten_sort_count(problem.index, len(up))
        gate, value = package.parallel_linear(problem.x, up.mT, top_k, *routing, grouped_out=True).chunk(2, dim=-1)
        return package.parallel_linear(
            F.silu(gate) * value, down.mT, 1, *routing, gates=problem.weight, grouped_in=True
        )

    return forward


def liger(problem: Problem) -> Forward:
    function = importlib.import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
    return lambda: function.apply(problem.x, *_with_deltas(problem.experts), problem.index.int(), problem.weight)


def _with_deltas(experts: Experts) -> list[Tensor]:
    """Return the up and down weights with any LoRA delta added.

    The peers have no LoRA of their own, so they get it as PEFT implements it: `W + B @ A` in each forward.
    """
    parts = zip(_weights(experts), (experts.up.lora, experts.down.lora), strict=True)
    return [weight if lora is None else torch.baddbmm(weight, lora.b, lora.a) for weight, lora in parts]


def _weights(experts: Experts) -> list[Tensor]:
    return [experts.tensors()[f"{projection}.weight"] for projection in ("up", "down")]


PEERS: dict[str, Callable[[Problem], Forward]] = {
    "transformers": transformers_grouped_mm,
    "scattermoe": scattermoe,
    "liger": liger,
}
