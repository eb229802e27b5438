"""The forms of transformers' experts modules, and how each form's tensors are sharded over ranks."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import Placement, Replicate, Shard

from moe_kernels import name_activation
from moe_parallel import _compat
from moe_parallel.models.moe.frozen import FrozenWeight
from moe_parallel.models.moe.llama4 import is_llama4_experts


@dataclass(frozen=True)
class ExpertsSpec:
    up: str  # the first projection's name
    has_bias: bool
    transposed: bool  # the weights are [E, in, out]
    halves: bool  # the first projection's output is the gate's half and then the other
    has_norm: bool  # after each expert
    scales_input: bool = False  # the routing weight multiplies an expert's input, and not its output
    reverses_adapters: bool = False  # PEFT cannot tell that the weights are transposed

    @classmethod
    def of(cls, experts: Any) -> "ExpertsSpec":
        if isinstance(getattr(experts, "spec", None), cls):
            return experts.spec
        if is_llama4_experts(experts):
            return cls(
                "gate_up_proj",
                has_bias=False,
                transposed=True,
                halves=True,
                has_norm=False,
                scales_input=True,
                reverses_adapters=True,
            )
        halves = experts.has_gate and getattr(experts, "is_concatenated", True)
        flags = experts.has_bias, experts.is_transposed, halves, getattr(experts, "has_post_expert_norm", False)
        return cls("gate_up_proj" if experts.has_gate else "up_proj", *flags)

    @property
    def has_gate(self) -> bool:
        return self.up == "gate_up_proj"

    @property
    def projections(self) -> tuple[str, str]:
        return self.up, "down_proj"

    @property
    def tensors(self) -> list[str]:
        return [name + end for name in self.projections for end in ("", "_bias")[: 1 + self.has_bias]]

    def shape(self, weight: Tensor | FrozenWeight) -> tuple[int, int, int]:
        """Return the weight's numbers of experts, outputs and inputs."""
        experts, rows, columns = weight.shape
        return (experts, columns, rows) if self.transposed else (experts, rows, columns)

    def tp_placement(self, name: str) -> Placement:
        """Return the placement of the experts' tensor `name` under expert tensor parallelism."""
        up = "up_proj" in name
        if "lora_" in name:
            dim = {("lora_B", True): 1, ("lora_A", False): 2}.get((name.split(".")[-2], up != self.reverses_adapters))
        elif name.endswith((".codes", ".scales")):  # of a quantized weight, which is never transposed
            dim = 1 if up else 2
        elif name.endswith(("_bias", ".row_scales")):
            dim = 1 if up else None
        else:
            dim = 1 if up != self.transposed else 2
        if dim is None:
            return Replicate()
        return _compat.paired_shard(dim) if up and self.halves else Shard(dim)


def activation_of(experts: Any) -> str | None:
    """Return the kernels' name for the experts' activation, or None if it does not act on each unit alone."""
    spec = ExpertsSpec.of(experts)
    # The kernels keep this function, which must not keep the weights.
    empty = copy.deepcopy(experts, {id(value): None for value in experts.parameters(recurse=False)} | _shared(experts))
    if is_llama4_experts(experts):
        function = functools.partial(_gate_by_halves, empty.act_fn)
    else:
        function = _compat.gate_function(empty) if spec.has_gate else empty.act_fn
    with torch.device("cpu"):
        return name_activation(function, spec.has_gate, interleaved=spec.has_gate and not spec.halves)


def _gate_by_halves(activation: Any, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return activation(gate) * up


def _shared(experts: nn.Module) -> dict[int, Any]:
    return {id(experts.config): experts.config} if hasattr(experts, "config") else {}
