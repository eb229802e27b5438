"""The activations between an expert's two projections, each with its derivative."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Activation:
    function: Callable[[Tensor], Tensor]
    derivative: Callable[[Tensor, Tensor], Tensor]  # (gradient of the output, input) -> gradient of the input
    gated: bool

    def __call__(self, pre: Tensor) -> Tensor:
        if not self.gated:
            return self.function(pre)
        gate, up = pre.chunk(2, dim=-1)
        return self.function(gate) * up

    def backward(self, pre: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Return the activation, which the forward did not keep, and the gradient of `pre`."""
        if not self.gated:
            return self.function(pre), self.derivative(grad, pre)
        gate, up = pre.chunk(2, dim=-1)
        opened = self.function(gate)
        grad_pre = torch.cat([self.derivative(grad * up, gate), grad * opened], dim=-1)
        return opened.mul_(up), grad_pre


ACTIVATIONS = {
    "swiglu": Activation(F.silu, torch.ops.aten.silu_backward, gated=True),
    "geglu": Activation(F.gelu, torch.ops.aten.gelu_backward, gated=True),
    "geglu_tanh": Activation(
        partial(F.gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh"), gated=True
    ),
    "reglu": Activation(F.relu, lambda grad, x: grad * (x > 0), gated=True),
    "relu2": Activation(lambda x: F.relu(x).square(), lambda grad, x: 2 * grad * F.relu(x), gated=False),
}
