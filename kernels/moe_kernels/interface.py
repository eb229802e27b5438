"""What callers and backends of the expert MLP hand to each other.

Shapes, here and in the rest of the package:

    T  tokens             E  experts         H  hidden size
    K  choices a token    R  LoRA rank       I  an expert's width
    P  pairs of a token and one of its chosen experts that is on this device
    U  width of the pre-activation: 2I under a gated activation, else I
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor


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

    weight: Tensor  # [E, out, in]
    bias: Tensor | None = None  # [E, out]
    lora: LoRA | None = None

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        found = {"weight": self.weight}
        if self.bias is not None:
            found["bias"] = self.bias
        if self.lora is not None:
            found["a"] = self.lora.a
            found["b"] = self.lora.b
        return {f"{prefix}.{name}": tensor for name, tensor in found.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], prefix: str, scale: float, dropout: float) -> "Projection":
        adapted = f"{prefix}.a" in tensors
        lora = LoRA(tensors[f"{prefix}.a"], tensors[f"{prefix}.b"], scale, dropout) if adapted else None
        return cls(tensors[f"{prefix}.weight"], tensors.get(f"{prefix}.bias"), lora)


@dataclass(frozen=True)
class Experts:
    """`down(activation(up(x)))` for each expert. Under a gated activation, the gate is the first half of `up`."""

    up: Projection  # H -> U
    down: Projection  # I -> H
    activation: str = "swiglu"

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor under a name such as "up.weight" or "down.a"."""
        return {**self.up.tensors("up"), **self.down.tensors("down")}


class Pairs(NamedTuple):
    """The (token, expert) pairs, sorted by expert."""

    slot: Tensor  # [P] position in the flattened [T, K] routing
    token: Tensor  # [P] slot // K
    weight: Tensor  # [P] routing weight, fp32
    ends: Tensor  # [E] int32: expert e has the pairs from ends[e - 1] up to ends[e]
    top_k: int
    seed: int  # of LoRA's dropout masks, which the backward draws again


class Saved(NamedTuple):
    """All that the backward gets from the forward beside its inputs, in the order of the pairs."""

    pre: Tensor  # [P, U] the pre-activation
    up_thin: Tensor  # [P, R] dropout(x) @ a.T, with R = 0 if there is no adapter
    down_thin: Tensor  # [P, R] dropout(activation) @ a.T
    grad_pre: Tensor | None = None  # [P, U] if an earlier backward has returned it, as "pre"


class Backend(Protocol):
    """A backend is a module with these two functions. Both compute in the dtype of `x`."""

    def forward(self, x: Tensor, pairs: Pairs, experts: Experts, saved: Saved | None, output: bool = True) -> Tensor:
        """Return the weighted sum of each token's expert outputs, [T, H], and fill in `saved` if it is given.

        Without `output`, only `saved` is made, with no down projection, and the result has no meaning.
        """

    def backward(
        self, grad: Tensor, x: Tensor, pairs: Pairs, experts: Experts, saved: Saved, wanted: Collection[str]
    ) -> dict[str, Tensor]:
        """Return the `wanted` gradients, and compute no others.

        The names are "x" ([T, H]), "routing" ([P], fp32), "pre" ([P, U]) and those of `Experts.tensors`. Each gradient
        has its tensor's dtype, and is zero for an expert with no pairs.
        """
