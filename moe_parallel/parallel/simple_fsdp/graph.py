"""SimpleFSDP, or FSDP with no hooks: all layers are one graph, with their parameters' collectives as nodes.

Parameters are sharded as FSDP2 would shard them. The decoder runs as it is, but all its layers except the last only
note their arguments, and the last runs the graph. The embedding, the last norm and the head are gathered eagerly.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe_parallel import _compat
from moe_parallel.config import ParallelConfig
from moe_parallel.distributed.local_weights import LocalWeight, distributed_parameters
from moe_parallel.errors import UsageError, setting, warn
from moe_parallel.models.layers import LayerStack
from moe_parallel.models.patching import override_attrs, wrap_forward
from moe_parallel.models.wrappers import pretrained_in, unwrap
from moe_parallel.parallel.compile import Compiler, mark_lengths_dynamic, run_layer
from moe_parallel.parallel.graph_pass import in_layer
from moe_parallel.parallel.simple_fsdp.weights import ShardedWeights
from moe_parallel.state import get_state

Uses = list[tuple[nn.Module, str, LocalWeight]]


def apply_simple_fsdp(
    model: nn.Module, stack: LayerStack, weights: ShardedWeights, config: ParallelConfig, ac_modes: dict[nn.Module, str]
) -> None:
    """Run the stack of layers as one graph, and gather the other weights around each forward."""
    base = unwrap(pretrained_in(model))
    compiler = Compiler(base, _run_stack, config, ac_modes)
    wrap_forward(stack.decoder, _run_decoder, stack, weights, compiler, get_state(model).reshards_after_forward)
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


def _run_decoder(
    forward: Callable[..., Any],
    stack: LayerStack,
    weights: ShardedWeights,
    compiler: Compiler,
    reshard_after_forward: bool,
    *args: Any,
    **kwargs: Any,
) -> Any:
    layers, first = stack.layers, []
    calls: list[Any] = []

    def call(number: int, layer: nn.Module, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        others = (_compat.OUTPUT_COLLECTOR.get() or {}).keys() - {"router_logits"}
        trains = torch.is_grad_enabled() and layer.training
        if trains and others:
            warn(
                f"The compiled graph cannot return {min(others)}, so this call runs eagerly, with no activation "
                "checkpointing."
            )
        if others or not trains:
            with weights.gathered(distributed_parameters(layer)):
                return layer(hidden, *args, **kwargs)
        first.append(hidden)
        if hidden is not first[0] or number != len(calls):
            raise UsageError(
                "This model does work of its own between its layers, so they cannot be compiled as one graph. Leave "
                f"{setting('fsdp_mode', 'graph')} out."
            )
        mark_lengths_dynamic((hidden, *args), kwargs)
        calls.append((args, kwargs))
        if len(calls) < len(layers):
            return hidden
        parts = [weights.parts(distributed_parameters(each)) for each in layers]
        uses = [[(*at, use) for at, (_, use) in each.items()] for each in parts]
        with override_attrs({at: part for each in parts for at, (part, _) in each.items()}):
            contexts = [compiler.contexts[each] for each in layers]
            return compiler(stack.decoder, contexts, layers, uses, reshard_after_forward, hidden, calls)

    with stack.through(call):
        output = forward(*args, **kwargs)
    if 0 < len(calls) < len(layers):
        raise UsageError(
            "This model skips some of its layers, so they cannot be compiled as one graph. Leave "
            f"{setting('fsdp_mode', 'graph')} out."
        )
    return output


def _run_stack(
    decoder: nn.Module,
    contexts: list[Any],
    wants_logits: bool,
    layers: list[nn.Module],
    uses: list[Uses],
    reshard_after_forward: bool,
    hidden: Tensor,
    calls: list[Any],
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    logits: list[Tensor] = []
    counts: list[Tensor] = []
    for number, (layer, (args, kwargs)) in enumerate(zip(layers, calls, strict=True)):
        with in_layer(number):
            gather = functools.partial(_gather, uses[number])
            # What a checkpoint computes, the backward computes again.
            if not reshard_after_forward:
                gather = functools.partial(list, gather())
            elif contexts[number] is None:
                gather = functools.partial(checkpoint, gather, use_reentrant=False)
            run = functools.partial(_run_with, uses[number], gather)
            hidden, found, counted = run_layer(layer, contexts[number], wants_logits, (hidden, *args), kwargs, run)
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
