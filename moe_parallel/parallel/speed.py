"""Spending the memory that is left on speed: the recompute mode, and whether FSDP2 lets go of what it has gathered."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from moe_parallel.parallel.activations import activation_bytes
from moe_parallel.parallel.compile import apply_compile
from moe_parallel.parallel.memory import gathered_bytes, spare_bytes
from moe_parallel.parallel.recompute import apply_recompute, require_mode

# The estimate is rough, and an allocator wastes some memory.
_MARGIN = 1.3
_ATTRIBUTE = "_moe_parallel_accumulates"


@dataclass(frozen=True)
class Speed:
    recompute: str = "auto"
    compile: bool = False
    max_tokens: int | None = None  # in one rank's micro-batch. Without it, nothing is estimated.


@dataclass(frozen=True)
class Choice:
    recompute: str
    stays_gathered: bool = False
    activations: int = 0  # estimated bytes
    spare: int = 0  # bytes beside the weights and the optimizer, on the rank that has the fewest


def apply_speed(
    model: nn.Module, base: Any, speed: Speed, device: torch.device, dtype: torch.dtype, degree: int
) -> Choice:
    """`model` is sharded, and `base` is the transformers model in it. All ranks choose alike."""
    require_mode(speed.recompute)
    choice = Choice(speed.recompute)
    if speed.max_tokens:
        spare = spare_bytes(model, device, dtype)
        modes = ["none", "selective", "full"] if speed.recompute == "auto" else [speed.recompute]
        if speed.recompute == "auto" and not getattr(base, "supports_gradient_checkpointing", False):
            modes = ["none"]
        needs = {mode: activation_bytes(base, mode, speed.max_tokens, dtype, device, degree) for mode in modes}
        mode = next((mode for mode in modes if _MARGIN * needs[mode] <= spare), modes[-1])
        # Only when all else fits with ease, since it saves little.
        stays = _MARGIN * needs[mode] + 4 * sum(gathered_bytes(model, dtype)) <= spare
        choice = Choice(mode, stays, needs[mode], spare)
    if speed.compile:
        apply_compile(base, "selective" if choice.recompute == "auto" else choice.recompute)
    else:
        apply_recompute(base, choice.recompute)
    for unit in model.modules() if choice.stays_gathered else ():
        if isinstance(unit, FSDPModule):
            unit.set_reshard_after_forward(False, recurse=False)
            unit.register_forward_pre_hook(functools.partial(_hold, model))
    return choice


@contextlib.contextmanager
def accumulating(model: Any, last: bool) -> Iterator[None]:
    """Around a micro-batch. Where memory allows, only a step's first gathers, and only its last reduces."""
    held: list[Any] | None = None if last else []
    model.__dict__[_ATTRIBUTE] = held
    try:
        yield
    finally:
        model.__dict__[_ATTRIBUTE] = None
        for unit in held or ():
            unit.set_requires_gradient_sync(True, recurse=False)
            unit.set_reshard_after_backward(True, recurse=False)


def _hold(model: nn.Module, unit: Any, args: Any) -> None:
    """For each unit as it runs, since FSDP2 fails to hold back the gradients of one that never has."""
    if (held := model.__dict__.get(_ATTRIBUTE)) is not None:
        unit.set_requires_gradient_sync(False, recurse=False)
        unit.set_reshard_after_backward(False, recurse=False)
        held.append(unit)
