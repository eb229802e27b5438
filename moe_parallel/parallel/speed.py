"""Applying what makes a step fast: recompute, compilation, and keeping what FSDP2 has gathered."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributed.fsdp import FSDPModule

from moe_parallel.distributed.layout import Layout
from moe_parallel.errors import UsageError
from moe_parallel.parallel.activation_checkpoint import apply_ac, require_mode
from moe_parallel.parallel.compile import Compilation, apply_compile
from moe_parallel.parallel.simple_fsdp.graph import apply_simple_fsdp
from moe_parallel.parallel.simple_fsdp.graph_pass import GraphPass
from moe_parallel.parallel.simple_fsdp.weights import ShardedWeights
from moe_parallel.planner.memory_plan import MemoryPlan

_ATTRIBUTE = "_moe_parallel_accumulates"


@dataclass(frozen=True)
class Speed:
    recompute: str = "auto"
    compile: bool = False
    max_tokens: int | None = None  # in one rank's micro-batch. Without it, nothing is estimated.
    fsdp_mode: str = "hooks"
    overlap: bool = False
    inspect: bool = False
    accumulation: int = 2  # for the estimate, to which it matters only whether there is any
    compiler: str | None = None  # a backend of torch.compile other than inductor
    max_seqlen: int | None = None  # of the examples in the script's batches, for the estimate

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


def apply_speed(
    model: nn.Module, base: Any, speed: Speed, choice: MemoryPlan, layout: Layout, graph: ShardedWeights | None
) -> None:
    """`graph` is the sharded weights of graph mode."""
    if speed.compiles:
        graph_pass = GraphPass(speed.overlap, speed.inspect, graph is not None) if graph or speed.inspect else None
        alone = graph is None and layout.tensor * layout.context == 1
        settings = Compilation("selective" if choice.recompute == "auto" else choice.recompute, graph_pass, alone)
        settings = dataclasses.replace(settings, backend=speed.compiler or settings.backend)
        if graph:
            apply_simple_fsdp(model, base, graph, settings, regathers=not choice.stays_gathered)
        else:
            apply_compile(base, settings)
    else:
        apply_ac(base, choice.recompute)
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
