"""Compiling each layer as one graph, with its recompute inside and FSDP2's hooks outside.

Only `forward` is replaced, so names and state-dict keys stay. The root is never compiled.
"""

import re
import types
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe_parallel import _compat
from moe_parallel.config import ParallelConfig
from moe_parallel.distributed.local_weights import distributed_parameters, to_local_weight
from moe_parallel.errors import UsageError, first_line, setting, warn
from moe_parallel.experts.lora import ADAPTER
from moe_parallel.experts.module import LOAD, prescaled_owners, sharded_experts
from moe_parallel.models.attention import PackedMask
from moe_parallel.models.layers import find_layers
from moe_parallel.models.patching import override_attrs, wrap_forward
from moe_parallel.parallel.activation_checkpoint import CONTEXTS, set_expert_recompute
from moe_parallel.parallel.simple_fsdp.graph_pass import GraphPass
from moe_parallel.state import get_state

_REASON_CHARACTERS = 400
DEFAULT_BACKEND: Any = "inductor"


def apply_compile(model: nn.Module, config: ParallelConfig, ac_mode: str) -> None:
    """Compile each layer, with the activation checkpointing of `ac_mode` inside its graph."""
    compiler = Compiler(model, run_layer, config, ac_mode)
    for layer in find_layers(model):
        wrap_forward(layer, _call_layer, compiler, layer)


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

    def __init__(self, model: nn.Module, function: Callable[..., Any], config: ParallelConfig, ac_mode: str) -> None:
        self.ac_mode = "selective" if ac_mode == "auto" else ac_mode
        # Where a recompute has collectives, all ranks must repeat them alike.
        self.may_fall_back = not config.uses_simple_fsdp and config.layout.tensor * config.layout.context == 1
        self.graph_pass = None
        if config.uses_simple_fsdp or config.inspect_graph:
            self.graph_pass = GraphPass(
                overlaps=config.enable_overlap, inspects=config.inspect_graph, checks_order=config.uses_simple_fsdp
            )
        set_expert_recompute(model, self.ac_mode)
        for module in model.modules():
            if type(module) is ParamWrapper:
                module.__class__ = _TraceableParamWrapper
        # Each model gets a code object of its own, so that one's graphs do not count against another's limit.
        own = types.FunctionType(function.__code__.replace(), function.__globals__, None, function.__defaults__)
        backend = config.compile_backend or DEFAULT_BACKEND
        options = _compat.inductor_options(self.graph_pass) if backend == "inductor" or callable(backend) else None
        self.compiled = torch.compile(own, fullgraph=True, backend=backend, options=options)
        self.function, self.count, self.failed = function, 0, False
        self.seen: set[nn.Module] = set()
        get_state(model).compiler = self

    def __call__(self, module: nn.Module, *inputs: Any) -> Any:
        collector = _compat.OUTPUT_COLLECTOR.get() or {}
        arguments: Any = module, CONTEXTS.get(self.ac_mode), "router_logits" in collector, *inputs
        out, logits, counts = (None if self.failed else self._compiled(*arguments)) or self.function(*arguments)
        collector.get("router_logits", []).extend(logits)
        if counts:
            for experts, count in zip(sharded_experts(module), counts, strict=True):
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
        if not self.may_fall_back:
            raise UsageError(
                "The layers cannot be compiled, and at this layout no rank can go on eagerly alone. Leave out "
                f"{setting('torch_compile')} and {setting('fsdp_mode', 'graph')}. The compiler says: {reason}"
            ) from error
        self.failed = True
        warn(f"{setting('torch_compile')} failed, so the layers run eagerly, and slower: {reason}", every_rank=True)


def mark_lengths_dynamic(args: Any, kwargs: dict[str, Any]) -> None:
    """The batch and token dimensions of every input, from the first call on."""
    hidden = args[0] if args else kwargs["hidden_states"]
    for value in (*args, *kwargs.values()):
        if isinstance(value, PackedMask):
            _compat.mark_dynamic(value.cu_seqlens, 0)
            _compat.mark_dynamic(value.max_seqlen, 0)
        for tensor in value if isinstance(value, tuple) else [value]:
            if isinstance(tensor, Tensor):
                # A mask has the tokens in its last two dimensions, and cu_seqlens has only one.
                for dim in {1: [0], 4: [0, 2, 3]}.get(tensor.ndim, range(min(tensor.ndim, hidden.ndim - 1))):
                    _compat.mark_dynamic(tensor, dim)
