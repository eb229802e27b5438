"""The interface of a backend, the list of backends, and loading a backend by name."""

import importlib
import sys
import types
from typing import Protocol, cast

from torch import Tensor

from moe_kernels.blocks import TokenSums
from moe_kernels.interface import Experts, Pairs, Saved

# Each backend's module, and how to get what it needs beside torch.
BACKENDS = {
    "grouped_mm": ("grouped_mm", ""),
    "triton": ("triton_backend", "pip install triton"),
    "scattermoe": ("scattermoe_backend", "pip install git+https://github.com/shawntan/scattermoe"),
    "megablocks": ("megablocks_backend", "pip install stanford-stk"),
}

Named = dict[str, Tensor]


class Backend(Protocol):
    """A module with these three functions. They compute in the dtype of `x`, whose rows may be strided."""

    def forward(self, x: Tensor, pairs: Pairs, experts: Experts, saved: Saved | None, out: TokenSums | None) -> None:
        """Write the experts' weighted outputs to `out`, and fill in `saved`.

        With no `out`, the down projection is skipped.
        """

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        pairs: Pairs,
        experts: Experts,
        saved: Saved,
        grads: dict[str, Tensor],
        grad_x: TokenSums | None,
    ) -> None:
        """Fill in the gradients that are given, and compute no others. An expert with no pairs gets zeros.

        The names in `grads` are "routing" ([P], fp32) and those of `Experts.tensors`. "pre" [P, U] gets the
        pre-activation's gradient and "hidden" [P, I] the weighted activation, for `weight_gradients`.
        """

    def weight_gradients(
        self, grad: Tensor, x: Tensor, pairs: Pairs, experts: Experts, terms: Named, grads: Named
    ) -> None:
        """Fill in the given gradients of "up.weight" and "down.weight" from the `terms` "pre" and "hidden".

        The pairs may be those of several chunks of the tokens. `pairs.ends` then has E entries for each chunk in turn.
        Only `pairs.token` and `pairs.ends` are valid.
        """


def load_backend(name: str) -> Backend:
    if name == "scattermoe":
        # Its import would put code for an older transformers in the place of that library's own experts.
        sys.modules.setdefault("scattermoe.utils.replace_moe", types.ModuleType("replace_moe"))
    return cast(Backend, importlib.import_module(f"moe_kernels.{BACKENDS[name][0]}"))
