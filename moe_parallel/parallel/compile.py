"""Compiling each layer as one graph, with its recompute inside and FSDP2's hooks outside.

Only `forward` is replaced, so names and state-dict keys stay. The root is never compiled.
"""

import contextlib
import functools
import re
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe_parallel import private
from moe_parallel.experts.lora import ADAPTER
from moe_parallel.experts.module import sharded_experts
from moe_parallel.messages import first_line, warn
from moe_parallel.parallel.layers import find_layers
from moe_parallel.parallel.packed import PackedMask
from moe_parallel.parallel.recompute import CONTEXTS, set_expert_recompute

_REASON_CHARACTERS = 400


def apply_compile(model: nn.Module, recompute: str, backend: str = "inductor") -> None:
    """`recompute` is "selective", "full" or "none"."""
    set_expert_recompute(model, recompute)
    # Each model gets a code object of its own, so that one's graphs do not count against another's limit.
    run = types.FunctionType(_run.__code__.replace(), globals())
    options = private.INDUCTOR_OPTIONS if backend == "inductor" else None
    compiler = _Compiler(torch.compile(run, fullgraph=True, backend=backend, options=options), CONTEXTS.get(recompute))
    for layer in find_layers(model):
        layer.forward = functools.wraps(layer.forward)(functools.partial(compiler.call, layer))
    for module in model.modules():
        if type(module) is ParamWrapper:
            module.__class__ = _TraceableParamWrapper
    model.__dict__["_moe_parallel_compiler"] = compiler


def compilations(model: nn.Module) -> int:
    """How often a layer of the model has been compiled so far."""
    return getattr(model.__dict__.get("_moe_parallel_compiler"), "count", 0)


class _TraceableParamWrapper(ParamWrapper):
    """PEFT adapts a router by rebuilding its module in every call, which cannot be traced."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        weight = getattr(self.base_layer, self.parameter_name)
        if not self.disable_adapters:
            a, b = self.lora_A[ADAPTER].weight, self.lora_B[ADAPTER].weight
            weight = weight + (self.scaling[ADAPTER] * b @ a).to(weight.dtype)
        return torch.func.functional_call(self.base_layer, {self.parameter_name: weight}, args, kwargs)


def _run(layer: nn.Module, contexts: Any, wants_logits: bool, args: Any, kwargs: Any) -> tuple[Any, list[Tensor]]:
    def forward(*args: Any) -> tuple[Any, list[Tensor]]:
        # transformers collects router logits by a side effect, which cannot leave a compiled recompute.
        found: dict[str, list[Tensor]] = {"router_logits": []}
        token = private.OUTPUT_COLLECTOR.set(found if wants_logits else None)
        out = type(layer).forward(layer, *args, **kwargs)
        private.OUTPUT_COLLECTOR.reset(token)
        return out, found["router_logits"]

    return checkpoint(forward, *args, use_reentrant=False, context_fn=contexts) if contexts else forward(*args)


@dataclass
class _Compiler:
    compiled: Callable[..., Any]
    contexts: Any
    count: int = 0
    failed: bool = False
    seen: set[nn.Module] = field(default_factory=set)

    def call(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Evaluation and generation run eagerly: their own graphs would take longer to compile than to run."""
        if not (torch.is_grad_enabled() and layer.training):
            return type(layer).forward(layer, *args, **kwargs)
        # Under LoRA the first layer's input needs no gradient, which would cost it a graph of its own.
        if args and not args[0].requires_grad:
            args = (args[0].detach().requires_grad_(), *args[1:])
        collector = private.OUTPUT_COLLECTOR.get() or {}
        arguments = layer, self.contexts, "router_logits" in collector, args, kwargs
        out, logits = _run(*arguments) if self.failed else self._compiled(*arguments)
        collector.get("router_logits", []).extend(logits)
        return out

    def _compiled(self, layer: nn.Module, *arguments: Any) -> Any:
        """Compiled or not, a layer has the same collectives in the same order, so each rank may decide alone."""
        _mark_lengths_dynamic(*arguments[-2:])
        late = layer in self.seen
        self.seen.add(layer)
        with contextlib.ExitStack() as stack:
            stack.enter_context(private.compiler_settings())
            for experts in sharded_experts(layer):
                stack.enter_context(experts.bound())
            try:
                with torch.compiler.set_stance("fail_on_recompile"):
                    return self.compiled(layer, *arguments)
            except RuntimeError as error:
                if "fail_on_recompile" not in str(error):
                    raise
                if late:
                    reason = " ".join(str(error).partition("failure(s):")[2].split())[:_REASON_CHARACTERS]
                    warn(f"{type(layer).__name__} is compiled again, which takes time: {reason}", every_rank=True)
            try:
                self.count += 1
                return self.compiled(layer, *arguments)
            except private.COMPILE_ERRORS as error:
                self.failed = True
                reason = " ".join(re.split(r"\n\s*\n|Hint:", str(error))[0].split()) or first_line(error)
        warn(
            f"--torch_compile failed, so the layers run eagerly, and slower: {reason[:_REASON_CHARACTERS]}",
            every_rank=True,
        )
        return _run(layer, *arguments)


def _mark_lengths_dynamic(args: Any, kwargs: dict[str, Any]) -> None:
    """The batch and token dimensions of every input, from the first call on."""
    hidden = args[0] if args else kwargs["hidden_states"]
    for value in (*args, *kwargs.values()):
        if isinstance(value, PackedMask):
            private.mark_dynamic(value.edges, 0)
            private.mark_dynamic(value.longest, 0)
        for tensor in value if isinstance(value, tuple) else [value]:
            if isinstance(tensor, Tensor):
                # A mask has the tokens in its last two dimensions, and flash attention's edges have only one.
                for dim in {1: [0], 4: [0, 2, 3]}.get(tensor.ndim, range(min(tensor.ndim, hidden.ndim - 1))):
                    private.mark_dynamic(tensor, dim)
