"""The module that stands in for a transformers experts module."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moe_kernels import Experts, Projection, expert_mlp
from moe_parallel.experts.dispatch import Schedule, parallel_expert_mlp
from moe_parallel.experts.find import activation_name
from moe_parallel.experts.placement import own_experts
from moe_parallel.layout import experts_per_rank

# On a CPU the cores that compute also copy, so a second pass over the experts would hide nothing.
OVERLAPPING_DEVICES = ("cuda",)


class ShardedExperts(nn.Module):
    """Holds a share of a layer's experts, under their usual names, and has the other ranks' compute the rest.

    The gradient of an expert is the mean over the group's ranks of what each rank's tokens contribute.
    """

    # What `find_experts` and `obstacle` go by.
    runs_on_our_kernels = has_gate = True
    is_transposed = False

    def __init__(self, source: nn.Module, backend: str) -> None:
        """Take over the parameters of `source` as they are. Until it has a `group`, all experts are on this rank."""
        super().__init__()
        self.gate_up_proj = source.get_parameter("gate_up_proj")
        self.down_proj = source.get_parameter("down_proj")
        self.num_experts = self.down_proj.shape[0]
        self.activation = str(activation_name(source))
        self.backend = backend
        self.group: ProcessGroup | None = None
        self.recomputes = False
        self.bound_experts: Experts | None = None
        self.claimed = False  # by shard_moe or parallelize
        self.adapters: Any = nn.ModuleDict()  # an ExpertLoRA for each adapted projection
        self.train(source.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        device_type = hidden_states.device.type
        x = hidden_states
        if torch.is_autocast_enabled(device_type):
            x = x.to(torch.get_autocast_dtype(device_type))
        experts = self.bound_experts or self._experts()
        if self.group is None:
            out = expert_mlp(x, top_k_index, top_k_weights, experts, backend=self.backend, recompute=self.recomputes)
        else:
            share = experts_per_rank(self.num_experts, self.group.size())
            schedule = Schedule(device_type in OVERLAPPING_DEVICES, self.recomputes)
            out = parallel_expert_mlp(x, top_k_index, top_k_weights, experts, share, self.group, self.backend, schedule)
        return out.to(hidden_states.dtype)

    @contextlib.contextmanager
    def bound(self) -> Iterator[None]:
        """Take this rank's part of the weights now, so that a compiled forward sees plain tensors and no mesh."""
        self.bound_experts = self._experts()
        try:
            yield
        finally:
            self.bound_experts = None

    def _experts(self) -> Experts:
        return Experts(self._projection("gate_up_proj"), self._projection("down_proj"), self.activation)

    def _projection(self, name: str) -> Projection:
        return Projection(
            own_experts(getattr(self, name)), None, self.adapters[name].factors() if name in self.adapters else None
        )

    def extra_repr(self) -> str:
        ranks = self.group.size() if self.group else 1
        return f"{self.num_experts} experts on {ranks} ranks, {self.activation}, backend={self.backend}"


def take_over(model: nn.Module, name: str, backend: str) -> ShardedExperts:
    """Put our module in the place of the experts `name`, unless it is there already."""
    module = model.get_submodule(name)
    if not isinstance(module, ShardedExperts):
        model.set_submodule(name, module := ShardedExperts(module, backend))
    return module


def sharded_experts(model: nn.Module) -> list[ShardedExperts]:
    return [module for module in model.modules() if isinstance(module, ShardedExperts)]
