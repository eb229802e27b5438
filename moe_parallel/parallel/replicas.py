"""Hooks that overlap the gradient reduction of a layer's unsharded replicas with the next layer's backward."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from moe_parallel import _compat
from moe_parallel.distributed.local_weights import distributed_parameters
from moe_parallel.distributed.replicas import ReplicaReducer
from moe_parallel.experts.module import ShardedExperts, sharded_experts
from moe_parallel.models.layers import find_layers
from moe_parallel.state import get_state

Selector = Callable[[nn.Parameter], bool]


def overlap_replica_reductions(model: nn.Module, is_outside_fsdp: Selector = lambda parameter: True) -> None:
    """Install hooks that overlap the gradient reduction of unsharded replicas with the next layer's backward.

    The hooks cover the experts' parameters and adapters that FSDP2 does not manage, including any that are added later.
    """
    reducer = get_state(model).replica_reducer = ReplicaReducer()
    layers = find_layers(model)
    experts = [sharded_experts(layer) for layer in layers]
    for number, layer in enumerate(layers):
        # The first layer has no earlier one to prepare it.
        ahead = [module for modules in experts[number + 1 if number else 0 : number + 2] for module in modules]
        layer.register_forward_pre_hook(functools.partial(_prepare, reducer, ahead, is_outside_fsdp))


def _prepare(reducer: ReplicaReducer, modules: list[ShardedExperts], is_outside_fsdp: Selector, *call: Any) -> None:
    # Within the user's own graph, each gradient is reduced where it is made. A recompute's own nodes never run.
    if not torch.compiler.is_compiling() and not _compat.is_in_backward():
        found = (parameter for module in modules for parameter in distributed_parameters(module).values())
        reducer.prepare(parameter for parameter in found if is_outside_fsdp(parameter))  # type: ignore[arg-type]
