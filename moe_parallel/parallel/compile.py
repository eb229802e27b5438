"""Compiling each layer as one graph, with its recompute inside and FSDP2's hooks outside.

Only `forward` is replaced, so names and state-dict keys stay. The root is never compiled.
"""

import re
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe_parallel import _compat
from moe_parallel.distributed.local_weights import distributed_parameters, to_local_weight
from moe_parallel.errors import UsageError, first_line, warn
from moe_parallel.experts.lora import ADAPTER
from moe_parallel.experts.module import LOAD, prescaled_owners, sharded_experts
from moe_parallel.models.attention import PackedMask
from moe_parallel.models.layers import find_layers
from moe_parallel.models.patching import override_attrs, wrap_forward
from moe_parallel.parallel.activation_checkpoint import CONTEXTS, set_expert_recompute
from moe_parallel.parallel.simple_fsdp.graph_pass import GraphPass

_REASON_CHARACTERS = 400
_ATTRIBUTE = "_moe_parallel_compiler"


@dataclass(frozen=True)
class Compilation:
    recompute: str  # "selective", "full" or "none"
    graph_pass: GraphPass | None = None
    may_fall_back: bool = True  # False where a recompute has collectives, which all ranks must repeat alike
    backend: Any = "inductor"


def apply_compile(model: nn.Module, settings: Compilation) -> None:
    compiler = Compiler(model, run_layer, settings)
    for layer in find_layers(model):
        wrap_forward(layer, _call_layer, compiler, layer)


def is_compiled(model: nn.Module) -> bool:
    return any(_ATTRIBUTE in module.__dict__ for module in model.modules())


def compilations(model: nn.Module) -> int:
    """How often a graph of the model has been compiled so far."""
    return getattr(model.__dict__.get(_ATTRIBUTE), "count", 0)


class _TraceableParamWrapper(ParamWrapper):
    """PEFT adapts a router by rebuilding its module in every call, which cannot be traced."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        weight = getattr(self.base_layer, self.parameter_name)
        if not self.disable_adapters:
            a, b = self.lora_A[ADAPTER].weight, self.lora_B[ADAPTER].weight
            weight = weight + (self.scaling[ADAPTER] * b @ a).to(weight.dtype)
        return torch.func.functional_call(self.base_layer, {self.parameter_name: weight}, args, kwargs)


def run_layer(
    layer: nn.Module, contexts: Any, wants_logits: bool, args: Any, kwargs: Any, run: Any = None
) -> tuple[Any, list[Tensor], list[Tensor]]:
    """Return the layer's output, its router logits and its experts' counts. `run` stands in for its `forward`."""

    def forward(*args: Any) -> tuple[Any, list[Tensor], list[Tensor]]:
        # transformers collects router logits by a side effect, which cannot leave a compiled recompute.
        logits: list[Tensor] = []
        counts: list[Tensor] = []
        token = _compat.OUTPUT_COLLECTOR.set(
            {"router_logits": logits, LOAD: counts} if wants_logits else {LOAD: counts}
        )
        out = (type(layer).forward if run is None else run)(layer, *args, **kwargs)
        _compat.OUTPUT_COLLECTOR.reset(token)
        return out, logits, counts

    return checkpoint(forward, *args, use_reentrant=False, context_fn=contexts) if contexts else forward(*args)


def _call_layer(forward: Any, compiler: "Compiler", layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Evaluation and generation run eagerly: their own graphs would take longer to compile than to run."""
    if not (torch.is_grad_enabled() and layer.training):
        return forward(*args, **kwargs)
    # Under LoRA the first layer's input needs no gradient, which would cost it a graph of its own.
    if args and not args[0].requires_grad:
        args = (args[0].detach().requires_grad_(), *args[1:])
    mark_lengths_dynamic(args, kwargs)
    prescaled = prescaled_owners(layer)
    with override_attrs(
        {at: to_local_weight(p, at[0] in prescaled) for at, p in distributed_parameters(layer).items()}
    ):
        return compiler(layer, args, kwargs)


class Compiler:
    """Calls `function(module, contexts, wants_logits, ...)` as one graph, and says when and why it compiles anew."""

    def __init__(self, model: nn.Module, function: Callable[..., Any], settings: Compilation) -> None:
        set_expert_recompute(model, settings.recompute)
        for module in model.modules():
            if type(module) is ParamWrapper:
                module.__class__ = _TraceableParamWrapper
        # Each model gets a code object of its own, so that one's graphs do not count against another's limit.
        own = types.FunctionType(function.__code__.replace(), function.__globals__, None, function.__defaults__)
        takes_options = settings.backend == "inductor" or callable(settings.backend)
        options = _compat.inductor_options(settings.graph_pass) if takes_options else None
        self.compiled = torch.compile(own, fullgraph=True, backend=settings.backend, options=options)
        self.function, self.settings, self.count, self.failed = function, settings, 0, False
        self.seen: set[nn.Module] = set()
        model.__dict__[_ATTRIBUTE] = self

    def __call__(self, module: nn.Module, *inputs: Any) -> Any:
        collector = _compat.OUTPUT_COLLECTOR.get() or {}
        arguments: Any = module, CONTEXTS.get(self.settings.recompute), "router_logits" in collector, *inputs
        out, logits, counts = (None if self.failed else self._compiled(*arguments)) or self.function(*arguments)
        collector.get("router_logits", []).extend(logits)
        for experts, count in zip(sharded_experts(module), counts, strict=True) if counts else ():
            experts.load += count
        return out

    def _compiled(self, module: nn.Module, *arguments: Any) -> Any:
        late = module in self.seen
        self.seen.add(module)
        with _compat.compiler_settings():
            try:
                with torch.compiler.set_stance("fail_on_recompile"):
                    return self.compiled(module, *arguments)
            except RuntimeError as error:
                if "fail_on_recompile" not in str(error):
                    raise
                if late:
                    reason = " ".join(str(error).partition("failure(s):")[2].split())[:_REASON_CHARACTERS]
                    warn(f"{type(module).__name__} is compiled again, which takes time: {reason}", every_rank=True)
            try:
                self.count += 1
                return self.compiled(module, *arguments)
            except _compat.COMPILE_ERRORS as error:
                self._fail(error)
        return None

    def _fail(self, error: Exception) -> None:
        """Where it may, each rank falls back alone: compiled or not, a layer has the same collectives in one order."""
        reason = (" ".join(re.split(r"\n\s*\n|Hint:", str(error))[0].split()) or first_line(error))[:_REASON_CHARACTERS]
        if not self.settings.may_fall_back:
            raise UsageError(
                "The layers cannot be compiled, and at this layout no rank can go on eagerly alone. Leave out "
                f"--torch_compile and --fsdp_mode graph. The compiler says: {reason}"
            ) from error
        self.failed = True
        warn(f"--torch_compile failed, so the layers run eagerly, and slower: {reason}", every_rank=True)


def mark_lengths_dynamic(args: Any, kwargs: dict[str, Any]) -> None:
    """The batch and token dimensions of every input, from the first call on."""
    hidden = args[0] if args else kwargs["hidden_states"]
    for value in (*args, *kwargs.values()):
        if isinstance(value, PackedMask):
            _compat.mark_dynamic(value.cu_seqlens, 0)
            _compat.mark_dynamic(value.max_seqlen, 0)
        for tensor in value if isinstance(value, tuple) else [value]:
            if isinstance(tensor, Tensor):
                # A mask has the tokens in its last two dimensions, and flash attention's edges have only one.
                for dim in {1: [0], 4: [0, 2, 3]}.get(tensor.ndim, range(min(tensor.ndim, hidden.ndim - 1))):
                    _compat.mark_dynamic(tensor, dim)
