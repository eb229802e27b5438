"""Adapting an `Accelerator` to a model that is already sharded."""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from accelerate import Accelerator
from accelerate.data_loader import DataLoaderDispatcher
from accelerate.utils import TorchDynamoPlugin, recursively_apply
from torch import Tensor, nn

from moe_parallel.apply import apply_to_sharded, is_sharded
from moe_parallel.distributed.layout import Layout
from moe_parallel.errors import UsageError
from moe_parallel.integrations.settings import take_settings
from moe_parallel.models.patching import extend_class
from moe_parallel.optim.grad_norm import clip_grad_norm_
from moe_parallel.state import get_state


def prepare_model(accelerator: Accelerator, model: nn.Module) -> Any:
    """Prepare a sharded model for a training loop that uses accelerate.

    Call this before you prepare the data loader, the optimizer and the scheduler. The model gets the accelerator's
    mixed precision, and is not wrapped in DDP or FSDP. The accelerator is adapted to the model's layout, so that ranks
    which share a batch count as one process. Other `Accelerator` objects are not changed.

    Args:
        accelerator: The loop's `Accelerator`.
        model: A model that `shard_moe`, `load_model` or `parallelize` has sharded.

    Returns:
        The prepared model.
    """
    if not is_sharded(model):
        raise UsageError("The model is not sharded. Call shard_moe, load_model or parallelize first.")
    apply_to_sharded(model, take_settings(accelerator, model))
    adapt(accelerator, model)
    return accelerator.prepare_model(model)


def adapt(accelerator: Accelerator, model: nn.Module) -> None:
    accelerator.layout = get_state(model).layout
    extend_class(accelerator, _Sharded)


class _Sharded:
    """Overrides of `Accelerator` for a sharded model. The ranks that share a batch count as one process."""

    layout: Layout
    state: Any

    @property
    def process_index(self) -> int:
        return self.layout.batch_share(dist.get_rank(), dist.get_world_size())[0]

    @property
    def num_processes(self) -> int:
        return self.layout.batch_share(dist.get_rank(), dist.get_world_size())[1]

    def gather(self, tensor: Any) -> Any:
        def once(whole: Tensor) -> Tensor:
            return whole.unflatten(0, (self.num_processes, self._sharing, -1))[:, 0].flatten(0, 1)

        gathered = super().gather(tensor)  # type: ignore[misc]
        return gathered if self._sharing == 1 else recursively_apply(once, gathered)

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not is_sharded(model):
            return super().prepare_model(model, *args, **kwargs)  # type: ignore[misc]
        # Evaluation mode only leaves out the wrapper. And the root must not be compiled over FSDP2's hooks.
        compiler, self.state.dynamo_plugin = self.state.dynamo_plugin, TorchDynamoPlugin(backend="no")
        try:
            return super().prepare_model(model, device_placement=False, evaluation_mode=True)  # type: ignore[misc]
        finally:
            self.state.dynamo_plugin = compiler

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super().prepare_data_loader(*args, **kwargs)  # type: ignore[misc]
        if self._sharing > 1 and isinstance(loader, DataLoaderDispatcher):
            raise UsageError(
                "accelerate would dispatch different batches to the ranks of a tensor or context group, which need "
                "the same batch. Set dispatch_batches=False."
            )
        return loader

    def prepare_scheduler(self: Any, scheduler: Any) -> Any:
        if self._sharing > 1 and self.step_scheduler_with_optimizer and not self.split_batches:
            raise UsageError(
                "accelerate would step this scheduler once for every rank, which is too often when ranks share a "
                "batch. Pass step_scheduler_with_optimizer=False, and step the scheduler when "
                "accelerator.sync_gradients is set."
            )
        return super().prepare_scheduler(scheduler)  # type: ignore[misc]

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        return clip_grad_norm_(parameters, max_norm, norm_type)

    def save_state(self, *args: Any, **kwargs: Any) -> None:
        raise UsageError(
            "accelerate would save or load only one rank's experts. Use moe_parallel's save_checkpoint, "
            "load_checkpoint or save_pretrained."
        )

    load_state = save_model = save_state

    @property
    def _sharing(self) -> int:
        return self.layout.tensor * self.layout.context
