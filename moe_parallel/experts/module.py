"""The module that stands in for a transformers experts module."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moe_kernels import Experts, Projection, expert_mlp
from moe_parallel.experts import dispatch
from moe_parallel.experts.find import activation_name
from moe_parallel.experts.placement import own_experts
from moe_parallel.layout import experts_per_rank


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
        self.claimed = False  # by shard_moe or parallelize
        self.adapters: Any = nn.ModuleDict()  # an ExpertLoRA for each adapted projection
        self.train(source.training)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        device_type = hidden_states.device.type
        x = hidden_states
        if torch.is_autocast_enabled(device_type):
            x = x.to(torch.get_autocast_dtype(device_type))
        experts = Experts(self._projection("gate_up_proj"), self._projection("down_proj"), self.activation)
        if self.group is None:
            return expert_mlp(x, top_k_index, top_k_weights, experts, backend=self.backend).to(hidden_states.dtype)

        ranks = self.group.size()
        plan = dispatch.make_plan(top_k_index, experts_per_rank(self.num_experts, ranks), self.group)
        rows, index, weight = dispatch.dispatch(x, top_k_weights, plan, self.group)
        rows = expert_mlp(
            rows, index, weight, experts, backend=self.backend, num_pairs=plan.num_pairs, gradient_scale=1 / ranks
        )
        return dispatch.combine(rows, plan, self.group).to(hidden_states.dtype)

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
