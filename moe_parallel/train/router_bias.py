"""Auxiliary-loss-free balancing, as in DeepSeek-V3: a router's bias moves toward the experts that get too few tokens.

The bias only takes part in choosing experts, so it has no gradient. After each step, an expert's bias rises by the
update rate if its load is below the mean, and falls by that rate if its load is above the mean.
"""

import re
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moe_parallel.checkpoint.state import changed_tensors
from moe_parallel.distributed.shards import local_pieces
from moe_parallel.errors import UsageError
from moe_parallel.models.build import BALANCING_BIAS
from moe_parallel.models.moe.find import count_experts, find_experts, require_shardable
from moe_parallel.models.wrappers import Model
from moe_parallel.parallel.sequence import own_tokens
from moe_parallel.state import get_state

_FLAG = "--router_bias_update_rate"


class _Router(NamedTuple):
    experts: str  # the names of the module and of the tensor
    bias: str


def find_balancing_biases(model: Model) -> list[_Router]:
    """Return the names of each router's experts and balancing bias. Refuse a model that has no such bias."""
    experts, routers = find_experts(model), []
    require_shardable(experts, f"Leave {_FLAG} out.")
    for name, module in experts.items():
        block_name = name.rpartition(".")[0]
        block = model.get_submodule(block_name)
        routers += [
            _Router(name, f"{block_name}.{key}")
            for key, tensor in (*block.named_parameters(), *block.named_buffers())
            if re.search(BALANCING_BIAS, key) and tensor.numel() == count_experts({name: module})
        ]
    if not routers:
        raise UsageError(
            f"{_FLAG} is set, but this model's routers have no balancing bias, as DeepSeek-V3's do. Leave it out, and "
            "balance them with --router_aux_loss_coef."
        )
    return routers


class RouterBiasUpdater:
    """Updates the routers' balancing biases after each step.

    All ranks call every method. Padding tokens do not count, so the load is the same at every layout.
    """

    def __init__(self, model: Model, rate: float) -> None:
        self.model, self.rate, self.state = model, rate, get_state(model)
        self.routers = find_balancing_biases(model)
        self.layers = [model.get_submodule(router.experts) for router in self.routers]
        for layer in self.layers:
            layer.notes_choices = True
        self.sizes = [layer.num_experts for layer in self.layers]
        self.loads = torch.zeros(sum(self.sizes), dtype=torch.int64, device=self.state.device)
        # So that a checkpoint has a frozen one too.
        changed_tensors(model).updated |= {router.bias for router in self.routers}

    def count(self, counts: Tensor) -> None:
        """After a micro-batch's forward, add each token's choices to the loads, as often as `counts` says."""
        assert self.state.meshes is not None
        weights = own_tokens(self.state.meshes, counts).flatten().to(self.loads, non_blocking=True)
        for layer, load in zip(self.layers, self.loads.split(self.sizes), strict=True):
            choices, layer.choices = layer.choices, None
            load.index_add_(0, choices.flatten().long(), weights.repeat_interleave(choices.shape[-1]))

    def finish_step(self, updates: bool) -> None:
        if updates:
            self._update()
        self.loads.zero_()

    @torch.no_grad()
    def _update(self) -> None:
        """Move each bias by the rate: up if its expert's load is below the mean, and down if it is above.

        Without sequence parallelism, every rank of a tensor-parallel group counts the same token. That scales all loads
        alike, so it changes no update's sign.
        """
        dist.all_reduce(self.loads)
        for router, load in zip(self.routers, self.loads.split(self.sizes), strict=True):
            bias = self.model.get_parameter_or_buffer(router.bias)
            change = self.rate * (load.sum() - len(load) * load).sign().view(bias.shape)
            for box, piece in local_pieces(bias).items():
                piece += change[box.index()]
