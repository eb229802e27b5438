"""The reference for a model that continues from a trained adapter: a frozen copy of that adapter on the same base."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.distributed.shards import local
from moe_parallel.models.wrappers import Model
from moe_parallel.parallel.fsdp import reshard


class AdapterReference:
    """A copy of this rank's shard of every trainable parameter, taken when the reference is created."""

    def __init__(self, model: Model) -> None:
        reshard(model)
        self.model, self.is_in_use = model, False
        self.weights: dict[Tensor, Tensor] = {
            p: local(p).detach().clone() for p in model.parameters() if p.requires_grad
        }

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Give the model the reference's weights within this context, for forwards with no gradients."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        """Swap the model's values with the reference's, in place. They are swapped back before any backward runs."""
        reshard(self.model)  # or a unit that is still gathered would keep the other weights
        for parameter, other in self.weights.items():
            own = local(parameter).data  # whose changes autograd does not count
            self.weights[parameter] = own.clone()
            own.copy_(other)
        self.is_in_use = not self.is_in_use


def changes_nothing_yet(model: Model) -> bool:
    """Whether disabling the adapters would leave the model's outputs unchanged. All ranks call it."""
    reshard(model)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    is_idle = all(".lora_A." in name or (".lora_B." in name and not local(p).any()) for name, p in trained.items())
    return all(gather_objects(is_idle))
