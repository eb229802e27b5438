"""A check, in the first training step, that every trainable parameter's gradient is reduced over the ranks."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_parallel import _compat
from moe_parallel.errors import UsageError, some, warn
from moe_parallel.models.adapted import require_no_stock_peft


def check_gradient_reduction(model: nn.Module) -> None:
    """Install hooks that refuse stock PEFT adapters and check, in the first step, that all gradients are reduced.

    `model` is the transformers model, without PEFT's wrapper.
    """

    @torch.compiler.disable
    def check(module: nn.Module, args: Any) -> None:
        if torch.is_grad_enabled():
            _check(model)
            handle.remove()

    # On the decoder, because PEFT calls the model's `forward` directly, past the model's own hooks.
    decoder: Any = getattr(model, "base_model", model)
    decoder.register_forward_pre_hook(functools.partial(_refuse_stock_peft, model))
    if dist.get_world_size() > 1:
        handle = decoder.register_forward_pre_hook(check)


def _refuse_stock_peft(model: nn.Module, *call: Any) -> None:
    require_no_stock_peft(model)


def _check(model: nn.Module) -> None:
    managed = _compat.fsdp_managed(model)
    loose = {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and not isinstance(parameter, DTensor) and parameter not in managed
    }
    if loose and managed:
        raise UsageError(
            f"Nothing reduces the gradients of {some(loose)} over the ranks, so each rank would train its own copy. "
            "Add adapters and new modules before fully_shard, call fully_shard on the whole model after its layers, "
            "and exclude no parameters from it: it skips the sharded experts by itself."
        )
    if loose:
        warn(
            "fully_shard was not applied, so every rank holds a full copy of all weights except the experts. The "
            "copies start from rank 0's values, and their gradients are averaged one by one. Apply fully_shard to "
            "save memory and time, and for torch's own clip_grad_norm_ and foreach optimizers to work."
        )
    for parameter in loose.values():
        dist.broadcast(parameter.detach(), src=0)
        parameter.register_hook(_mean_over_ranks)


def _mean_over_ranks(grad: Tensor) -> Tensor:
    mean = (grad / dist.get_world_size()).contiguous()
    dist.all_reduce(mean)
    return mean
