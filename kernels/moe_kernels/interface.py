"""The data structures that callers and backends of the expert MLP exchange.

Shapes, here and in the rest of the package:

    T  tokens             E  experts         H  hidden size
    K  choices a token    R  LoRA rank       I  an expert's width
    P  pairs of a token and one of its chosen experts that is on this device
    U  width of the pre-activation: 2I under a gated activation, else I
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from moe_kernels.quantized import QuantizedWeight, WeightFormat

Weight = Tensor | QuantizedWeight


@dataclass(frozen=True)
class LoRA:
    """Adds `scale * dropout(x) @ a[e].T @ b[e].T` to expert e's projection."""

    a: Tensor  # [E, R, in]
    b: Tensor  # [E, out, R]
    scale: float = 1.0
    dropout: float = 0.0


@dataclass(frozen=True)
class Projection:
    """One linear layer for each expert. Its tensors may have any floating dtype: they are cast as they are used."""

    weight: Weight  # [E, out, in]
    bias: Tensor | None = None  # [E, out]
    lora: LoRA | None = None

    @property
    def format(self) -> WeightFormat | None:
        return self.weight.format if isinstance(self.weight, QuantizedWeight) else None

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        found = self.weight.parts() if isinstance(self.weight, QuantizedWeight) else {"weight": self.weight}
        if self.bias is not None:
            found["bias"] = self.bias
        if self.lora is not None:
            found["a"] = self.lora.a
            found["b"] = self.lora.b
        return {f"{prefix}.{name}": tensor for name, tensor in found.items()}

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, Tensor], prefix: str, scale: float, dropout: float, format_name: str = ""
    ) -> "Projection":
        adapted = f"{prefix}.a" in tensors
        lora = LoRA(tensors[f"{prefix}.a"], tensors[f"{prefix}.b"], scale, dropout) if adapted else None
        own = {name.removeprefix(f"{prefix}."): t for name, t in tensors.items() if name.startswith(f"{prefix}.")}
        weight = QuantizedWeight.from_parts(WeightFormat.parse(format_name), own) if format_name else own["weight"]
        return cls(weight, own.get("bias"), lora)


@dataclass(frozen=True)
class Experts:
    """`down(activation(up(x)))` for each expert. A gate is the first half of `up`, unless it is interleaved."""

    up: Projection  # H -> U
    down: Projection  # I -> H
    activation: str = "swiglu"

    def tensors(self) -> dict[str, Tensor]:
        """Return every tensor, keyed by a name such as "up.weight" or "down.a"."""
        return {**self.up.tensors("up"), **self.down.tensors("down")}


class ExpertShapes(NamedTuple):
    """A description of one device's `Experts` without their values, which is enough to choose and test a backend."""

    num_experts: int
    hidden_size: int
    intermediate_size: int
    activation: str = "swiglu"
    has_bias: bool = False
    transposed: bool = False  # the weights are stored as [E, in, out]
    trains_weights: bool = True
    lora_ranks: tuple[int, int] = (0, 0)  # of the up and the down projection
    lora_dropout: float = 0.0
    formats: tuple[WeightFormat | None, WeightFormat | None] = (None, None)  # of the weights that are quantized


class Pairs(NamedTuple):
    """The (token, expert) pairs, sorted by expert. The forward sorts them, and the backward gets them from it."""

    token: Tensor  # [P] int32
    weight: Tensor  # [P] routing weight, fp32
    position: Tensor  # [T, K] int32: each choice's place among the pairs, or -1 if its expert is elsewhere
    ends: Tensor  # [E] int32: expert e has the pairs from ends[e - 1] up to ends[e]
    seed: int = 0  # of LoRA's dropout masks, which the backward draws again


class Saved(NamedTuple):
    """The tensors that the forward saves for the backward, other than its inputs, in the order of the pairs."""

    pre: Tensor  # [P, U] the pre-activation
    up_thin: Tensor  # [P, R] scale * dropout(x) @ a.T, with R = 0 if there is no adapter
    down_thin: Tensor  # [P, R] scale * dropout(activation) @ a.T
