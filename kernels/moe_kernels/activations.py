"""The activations between an expert's two projections, each with its derivative."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

# Of GPT-OSS's gate. The Triton kernels have the same two.
_LIMIT, _SHARPNESS = 7.0, 1.702


@dataclass(frozen=True)
class Activation:
    function: Callable[[Tensor], Tensor]
    derivative: Callable[[Tensor, Tensor], Tensor]  # (gradient of the output, input) -> gradient of the input
    gated: bool
    clamps_up: bool = False  # the gate multiplies `clamp(up) + 1`, and not up itself
    interleaved: bool = False  # each unit's gate and up values are neighbours, and not in two halves

    @property
    def fusable(self) -> bool:
        """Whether the Triton kernels have this activation built in."""
        return self.gated

    def __call__(self, pre: Tensor) -> Tensor:
        if not self.gated:
            return self.function(pre)
        gate, up = self._gate_and_up(pre)
        return self.function(gate) * self._multiplied(up)

    def backward(self, pre: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Return the activation, which the forward did not keep, and the gradient of `pre`."""
        if not self.gated:
            return self.function(pre), self.derivative(grad, pre)
        gate, up = self._gate_and_up(pre)
        opened, multiplied = self.function(gate), self._multiplied(up)
        grads = [self.derivative(grad * multiplied, gate), grad * opened]
        if self.clamps_up:
            grads[1] *= up.abs() <= _LIMIT
        grad_pre = torch.stack(grads, dim=-1).flatten(-2) if self.interleaved else torch.cat(grads, dim=-1)
        return opened.mul_(multiplied), grad_pre

    def _gate_and_up(self, pre: Tensor) -> tuple[Tensor, ...]:
        return (pre[..., ::2], pre[..., 1::2]) if self.interleaved else pre.chunk(2, dim=-1)

    def _multiplied(self, up: Tensor) -> Tensor:
        return up.clamp(-_LIMIT, _LIMIT) + 1 if self.clamps_up else up


@dataclass(frozen=True)
class CustomActivation:
    """An activation that the caller supplies, as a function of the whole pre-activation. Autograd differentiates it."""

    function: Callable[[Tensor], Tensor]
    gated: bool
    fusable = False
    interleaved = False  # the function knows its own layout

    def __call__(self, pre: Tensor) -> Tensor:
        return self.function(pre.clone())  # it may work in place

    def backward(self, pre: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        hidden, derivative, *_ = torch.func.vjp(self, pre)
        return hidden, derivative(grad)[0]


def _clamped_gate(gate: Tensor) -> Tensor:
    gate = gate.clamp(max=_LIMIT)
    return gate * torch.sigmoid(_SHARPNESS * gate)


def _clamped_gate_derivative(grad: Tensor, gate: Tensor) -> Tensor:
    return torch.ops.aten.silu_backward(grad, _SHARPNESS * gate).masked_fill_(gate > _LIMIT, 0)


_swiglu_oai = partial(Activation, _clamped_gate, _clamped_gate_derivative, gated=True, clamps_up=True)

ACTIVATIONS: dict[str, Activation | CustomActivation] = {
    "swiglu": Activation(F.silu, torch.ops.aten.silu_backward, gated=True),
    "geglu": Activation(F.gelu, torch.ops.aten.gelu_backward, gated=True),
    "geglu_tanh": Activation(
        partial(F.gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh"), gated=True
    ),
    "reglu": Activation(F.relu, lambda grad, x: grad * (x > 0), gated=True),
    "relu2": Activation(lambda x: F.relu(x).square(), lambda grad, x: 2 * grad * F.relu(x), gated=False),
    "swiglu_oai": _swiglu_oai(),
    "swiglu_oai_interleaved": _swiglu_oai(interleaved=True),
}


def name_activation(function: Callable[[Tensor], Tensor], gated: bool, interleaved: bool = False) -> str | None:
    """Return the name in `ACTIVATIONS` of the activation that computes `function`, and register it if it is new.

    The function is recognized by its output values, so that an extra clamp or scale is never overlooked. The result is
    None if a unit's output depends on other units. With `interleaved`, each unit's gate and up values are adjacent.
    """
    points = torch.tensor([-1e3, -20, -2.7, -0.6, 0.3, 1.7, 20, 1e3], dtype=torch.float64)
    units = torch.cartesian_prod(points, points) if gated else points[:, None]
    pre = (units if interleaved else units.T).reshape(1, -1)
    try:
        together, alone = function(pre.clone()).double(), function(units.clone()).double()
    except RuntimeError:  # it has a size of its own
        return None
    if together.shape != alone.T.shape or not torch.allclose(together, alone.T, rtol=1e-6, atol=1e-6):
        return None
    for name, known in ACTIVATIONS.items():
        if known.gated == gated and torch.allclose(together, known(pre).double(), rtol=1e-6, atol=1e-6):
            return name
    ACTIVATIONS[name := f"custom{len(ACTIVATIONS)}"] = CustomActivation(function, gated)
    return name
