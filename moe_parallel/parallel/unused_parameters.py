"""Giving zero gradients to parameters that a rank's batch does not use, such as a vision tower's.

Experts that are separate modules can be unused too. FSDP2 reduces only the gradients that exist, so ranks with
different sets of gradients would hang or mix them up. Each such parameter is therefore tied to a tensor that every rank
computes, from which it gets a gradient of zero.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from moe_parallel.distributed.local_weights import ModuleAttr
from moe_parallel.models.layers import tower_parameters
from moe_parallel.models.moe.find import find_experts, unsupported_reason
from moe_parallel.models.wrappers import pretrained_in


def tie_unused_parameters(model: nn.Module) -> None:
    if towers := tower_parameters(model):
        # At the embedding, so that the layers' input needs a gradient on all ranks alike too.
        _tie(pretrained_in(model).get_input_embeddings(), model, set(towers))
    for name, experts in find_experts(model).items():
        if unsupported_reason(experts) and any(True for _ in experts.children()):
            _tie(model.get_submodule(name.rpartition(".")[0]), experts, set(experts.parameters()))


def _tie(module: nn.Module, holder: nn.Module, idle: set[nn.Parameter]) -> None:
    places = [(m, name) for m in holder.modules() for name, p in m.named_parameters(recurse=False) if p in idle]
    module.register_forward_hook(functools.partial(_tie_output, places))


def _tie_output(places: list[ModuleAttr], module: nn.Module, args: Any, output: Any) -> Any:
    # As they are now, which under FSDP2 is gathered.
    parameters = [parameter for place in places if (parameter := getattr(*place)).requires_grad]
    if not (parameters and torch.is_grad_enabled()):
        return output
    if isinstance(output, tuple):
        return _Tied.apply(output[0], *parameters), *output[1:]
    return _Tied.apply(output, *parameters)


class _Tied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *parameters: Tensor) -> Tensor:
        ctx.parameters = parameters
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return grads[0], *map(torch.zeros_like, ctx.parameters)
