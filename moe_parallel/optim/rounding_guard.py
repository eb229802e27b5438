"""Refusing torch's optimizers on weights that are in bf16 only because that is `load_model`'s default.

They round each update to the nearest bf16 value. At a usual learning rate that is the old value, so the loss falls a
little while nearly all weights stay as they were.
"""

import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from moe_parallel.errors import UsageError

_MODELS: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_CHECKED: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def refuse_nearest_rounding(model: nn.Module) -> None:
    """Make the first step of one of torch's optimizers fail, if it would update bf16 weights of this model."""
    _MODELS.add(model)
    _register_hook()


@functools.cache
def _register_hook() -> None:
    register_optimizer_step_pre_hook(_check)


@torch.compiler.disable
def _check(optimizer: torch.optim.Optimizer, *call: Any) -> None:
    if optimizer in _CHECKED or not type(optimizer).__module__.startswith("torch.optim."):
        return
    guarded = {p for model in _MODELS for p in model.parameters() if p.requires_grad and p.dtype == torch.bfloat16}
    if any(parameter in guarded for group in optimizer.param_groups for parameter in group["params"]):
        raise UsageError(
            f"load_model stores the weights in bfloat16 by default, and torch's {type(optimizer).__name__} would round "
            "most of their updates away. Use moe_parallel.AdamW, which rounds stochastically, or pass "
            "dtype=torch.float32 to load_model."
        )
    _CHECKED.add(optimizer)
