"""FSDP with no hooks: the whole stack of layers is one graph, with its parameters' collectives as nodes.

Parameters are sharded as FSDP2 would shard them. The decoder runs as it is, but all its layers except the last only
note their arguments, and the last runs the graph. The embedding, the last norm and the head are gathered eagerly.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.checkpoint import checkpoint

from moe_parallel import private
from moe_parallel.experts.module import prescaled_owners
from moe_parallel.layout import Meshes
from moe_parallel.local_weights import Place, Use, distributed_parameters, showing, use_of
from moe_parallel.messages import UsageError, warn
from moe_parallel.parallel.compile import Compilation, Compiler, mark_lengths_dynamic, run_layer
from moe_parallel.parallel.graph_pass import in_layer
from moe_parallel.parallel.layers import Stack, wrap_forward
from moe_parallel.parallel.placement import Splits, replace_parameters, warn_of_whole_replicas
from moe_parallel.shards import place

Uses = list[tuple[nn.Module, str, Use]]
_FLAG = "--fsdp_mode graph"


class Weights:
    """Shards a model's parameters, and knows how each is made whole."""

    def __init__(
        self, model: nn.Module, meshes: Meshes, splits: Splits, compute_dtype: torch.dtype, float32: set[nn.Parameter]
    ) -> None:
        self.stack, self.prescaled = Stack.of(model, _FLAG), prescaled_owners(model)
        new = {parameter: _shard(parameter, meshes, splits) for parameter in model.parameters()}
        warn_of_whole_replicas(model, {p: split for p, split in splits.items() if split.shard_dim(p) is None})
        replace_parameters(model, new)
        self.dtypes: dict[Tensor, torch.dtype] = {new[p]: torch.float32 if p in float32 else compute_dtype for p in new}
        # The kernels cast an expert as they use it, so one that needs no gather is not copied.
        self.uncast = {new[p] for p, split in splits.items() if split.axis is meshes.expert and split.shards == 1}
        self.split = {new[parameter] for parameter in splits}

    def parts(self, parameters: dict[Place, DTensor]) -> dict[Place, tuple[Tensor, Use]]:
        found = {}
        for (owner, _), parameter in parameters.items():
            split = parameter in self.split
            dtype = None if parameter in self.uncast else self.dtypes[parameter]
            found[parameter] = use_of(
                parameter, split and owner in self.prescaled, parameter.device_mesh.ndim - 1 - split, dtype
            )
        return {at: found[parameter] for at, parameter in parameters.items()}

    def gathered(self, parameters: dict[Place, DTensor]) -> contextlib.AbstractContextManager[None]:
        """A context in which the modules have these parameters whole. A tied one is gathered once."""
        parts = self.parts(parameters)
        whole = {part: use(part) for part, use in dict(parts.values()).items()}
        return showing({at: whole[part] for at, (part, _) in parts.items()})


def apply_graph(model: nn.Module, base: nn.Module, weights: Weights, settings: Compilation, regathers: bool) -> None:
    """`base` is the transformers model in `model`. With `regathers`, the backward gathers each layer's weights anew."""
    stack = weights.stack
    wrap_forward(stack.decoder, _run_decoder, weights, Compiler(base, _run_stack, settings), regathers)
    in_layers = {at for layer in stack.layers for at in distributed_parameters(layer)}
    rest = {at: parameter for at, parameter in distributed_parameters(model).items() if at not in in_layers}
    entered: list[contextlib.ExitStack] = []

    def enter(*call: Any) -> None:
        entered.append(contextlib.ExitStack())
        if len(entered) == 1:
            entered[0].enter_context(weights.gathered(rest))

    # PEFT's forward goes past the hooks of the model in it, and its `generate` past its own.
    for module in dict.fromkeys([model, base, stack.decoder]):
        module.register_forward_pre_hook(enter)
        module.register_forward_hook(lambda *call: entered.pop().close() if entered else None, always_call=True)


def _shard(parameter: nn.Parameter, meshes: Meshes, splits: Splits) -> nn.Parameter:
    if (split := splits.get(parameter)) is None:
        return place(parameter, meshes.dense, Shard(0) if parameter.ndim else Replicate())
    dim, ranks = split.shard_dim(parameter) if split.shards > 1 else None, split.axis.split.size()
    if split.placement == Shard(0) and -(-len(parameter) // ranks) * (ranks - 1) >= len(parameter):
        raise UsageError(
            f"With {len(parameter)} experts on {ranks} ranks, some own none, and their graphs would differ from the "
            f"others'. Use --expert_degree {math.gcd(len(parameter), ranks)}, or leave {_FLAG} out."
        )
    return place(parameter, split.axis.whole, Replicate() if dim is None else Shard(dim), split.placement)


def _run_decoder(
    forward: Callable[..., Any], weights: Weights, compiler: Compiler, regathers: bool, *args: Any, **kwargs: Any
) -> Any:
    stack, layers, first = weights.stack, weights.stack.layers, []
    calls: list[Any] = []

    def call(number: int, layer: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        others = (private.OUTPUT_COLLECTOR.get() or {}).keys() - {"router_logits"}
        trains = torch.is_grad_enabled() and layer.training
        if trains and others:
            warn(f"The graph cannot return {min(others)}, so this call runs eagerly, with no recompute.")
        if others or not trains:
            with weights.gathered(distributed_parameters(layer)):
                return layer(hidden, *args, **kwargs)
        first.append(hidden)
        if hidden is not first[0] or number != len(calls):
            raise UsageError(f"This model does work of its own between its layers. Leave {_FLAG} out.")
        mark_lengths_dynamic((hidden, *args), kwargs)
        calls.append((args, kwargs))
        if len(calls) < len(layers):
            return hidden
        parts = [weights.parts(distributed_parameters(each)) for each in layers]
        uses = [[(*at, use) for at, (_, use) in each.items()] for each in parts]
        with showing({at: part for each in parts for at, (part, _) in each.items()}):
            return compiler(stack.decoder, layers, uses, regathers, hidden, calls)

    with stack.through(call):
        output = forward(*args, **kwargs)
    if 0 < len(calls) < len(layers):
        raise UsageError(f"This model skips some of its layers. Leave {_FLAG} out.")
    return output


def _run_stack(
    decoder: nn.Module,
    contexts: Any,
    wants_logits: bool,
    layers: list[nn.Module],
    uses: list[Uses],
    regathers: bool,
    hidden: Tensor,
    calls: list[Any],
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    logits: list[Tensor] = []
    counts: list[Tensor] = []
    for number, (layer, (args, kwargs)) in enumerate(zip(layers, calls, strict=True)):
        with in_layer(number):
            gather = functools.partial(_gather, uses[number])
            # What a checkpoint computes, the backward computes again.
            if not regathers:
                gather = functools.partial(list, gather())
            elif contexts is None:
                gather = functools.partial(checkpoint, gather, use_reentrant=False)
            run = functools.partial(_run_with, uses[number], gather)
            hidden, found, counted = run_layer(layer, contexts, wants_logits, (hidden, *args), kwargs, run)
        logits, counts = logits + found, counts + counted
    return hidden, logits, counts


def _gather(uses: Uses) -> list[Tensor]:
    return [use(getattr(owner, name)) for owner, name, use in uses]


def _run_with(uses: Uses, gather: Callable[[], list[Tensor]], layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    parts = [getattr(owner, name) for owner, name, _ in uses]
    for (owner, name, _), whole in zip(uses, gather(), strict=True):
        owner.__dict__[name] = whole
    out = type(layer).forward(layer, *args, **kwargs)
    for (owner, name, _), part in zip(uses, parts, strict=True):
        owner.__dict__[name] = part
    return out
