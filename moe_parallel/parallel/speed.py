"""Spending the memory that is left on speed: the recompute mode, and whether FSDP2 lets go of what it has gathered."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from moe_parallel.layout import Layout
from moe_parallel.messages import UsageError
from moe_parallel.parallel.activations import activation_bytes
from moe_parallel.parallel.compile import Compilation, apply_compile
from moe_parallel.parallel.graph import Weights, apply_graph
from moe_parallel.parallel.graph_pass import GraphPass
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
    fsdp_mode: str = "hooks"
    overlap: bool = False
    inspect: bool = False
    compiler: str | None = None  # a backend of torch.compile other than inductor

    def __post_init__(self) -> None:
        require_mode(self.recompute)
        if self.fsdp_mode not in ("hooks", "graph"):
            raise UsageError(f"There is no FSDP mode {self.fsdp_mode!r}. Use hooks or graph.")
        if self.overlap and self.fsdp_mode != "graph":
            raise UsageError("--enable_overlap works on the graph of --fsdp_mode graph. Add that, or leave it out.")
        if self.inspect and not self.compiles:
            raise UsageError("--inspect_graph has no graph to show. Add --torch_compile or --fsdp_mode graph.")

    @property
    def compiles(self) -> bool:
        return self.compile or self.fsdp_mode == "graph"


@dataclass(frozen=True)
class Choice:
    recompute: str
    stays_gathered: bool = False
    activations: int = 0  # estimated bytes
    spare: int = 0  # bytes beside the weights and the optimizer, on the rank that has the fewest


def choose(
    model: nn.Module, base: Any, speed: Speed, layout: Layout, device: torch.device, dtype: torch.dtype
) -> Choice:
    """`model` is sharded, and `base` is the transformers model in it. All ranks choose alike."""
    if not speed.max_tokens:
        return Choice(speed.recompute)
    spare = spare_bytes(model, device, dtype)
    modes = ["none", "selective", "full"] if speed.recompute == "auto" else [speed.recompute]
    if speed.recompute == "auto" and not getattr(base, "supports_gradient_checkpointing", False):
        modes = ["none"]
    tokens = speed.max_tokens // (layout.context * (layout.tensor if layout.sequence_parallel else 1))
    needs = {mode: activation_bytes(base, mode, tokens, dtype, device, layout.expert or 1) for mode in modes}
    mode = next((mode for mode in modes if _MARGIN * needs[mode] <= spare), modes[-1])
    # Only when all else fits with ease, since it saves little.
    stays = _MARGIN * needs[mode] + 4 * sum(gathered_bytes(model, dtype)) <= spare
    return Choice(mode, stays, needs[mode], spare)


def apply_speed(
    model: nn.Module, base: Any, speed: Speed, choice: Choice, layout: Layout, graph: Weights | None
) -> None:
    """`graph` is the sharded weights of graph mode."""
    if speed.compiles:
        graph_pass = GraphPass(speed.overlap, speed.inspect, graph is not None) if graph or speed.inspect else None
        alone = graph is None and layout.tensor * layout.context == 1
        settings = Compilation("selective" if choice.recompute == "auto" else choice.recompute, graph_pass, alone)
        settings = dataclasses.replace(settings, backend=speed.compiler or settings.backend)
        if graph:
            apply_graph(model, base, graph, settings, regathers=not choice.stays_gathered)
        else:
            apply_compile(base, settings)
    else:
        apply_recompute(base, choice.recompute)
    for unit in model.modules() if choice.stays_gathered else ():
        if isinstance(unit, FSDPModule):
            unit.set_reshard_after_forward(False, recurse=False)
            unit.register_forward_pre_hook(functools.partial(_hold, model))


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
