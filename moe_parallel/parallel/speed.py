"""Spending the memory that is left on speed: the recompute mode, and whether FSDP2 lets go of what it has gathered."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from moe_parallel.parallel.activations import activation_bytes
from moe_parallel.parallel.compile import apply_compile
from moe_parallel.parallel.layers import find_layers
from moe_parallel.parallel.memory import gathered_bytes, spare_bytes
from moe_parallel.parallel.recompute import apply_recompute, require_mode

# The estimate is rough, and an allocator wastes some memory.
_MARGIN = 1.3
_ATTRIBUTE = "_moe_parallel_stays_gathered"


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
    model.__dict__[_ATTRIBUTE] = choice.stays_gathered
    for layer in find_layers(base) if choice.stays_gathered else ():
        if isinstance(layer, FSDPModule):
            layer.set_reshard_after_forward(False)
    return choice


@contextlib.contextmanager
def accumulating(model: Any, last: bool) -> Iterator[None]:
    """Around a micro-batch. Where memory allows, only a step's first gathers, and only its last reduces."""
    holds = not last and model.__dict__.get(_ATTRIBUTE, False)
    if holds:
        model.set_requires_gradient_sync(False)
        model.set_reshard_after_backward(False)
    try:
        yield
    finally:
        if holds:
            model.set_requires_gradient_sync(True)
            model.set_reshard_after_backward(True)
