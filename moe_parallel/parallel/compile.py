"""Compiling each layer as one graph, with its recompute inside and FSDP2's hooks outside.

Only `forward` is replaced, so names and state-dict keys stay. The root is never compiled.
"""

import functools
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from moe_parallel import _compat
from moe_parallel.config import ParallelConfig
from moe_parallel.distributed.local_weights import distributed_parameters, to_local_weight
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError, first_line, setting, warn
from moe_parallel.experts.module import LOAD, prescaled_owners, sharded_experts
from moe_parallel.models.attention.packed import PackedMask
from moe_parallel.models.layers import find_layers
from moe_parallel.models.packed_batch import Boundaries
from moe_parallel.models.patching import attach, extend_class, find_attached, override_attrs, wrap_forward
from moe_parallel.models.wrappers import ADAPTER
from moe_parallel.parallel.activation_checkpoint import CONTEXTS, mode_of_each_layer, set_expert_recompute
from moe_parallel.parallel.compile_check import mismatch_with_eager
from moe_parallel.parallel.graph_pass import GraphPass
from moe_parallel.progress import working_on
from moe_parallel.state import holder_of

_REASON_CHARACTERS = 400
DEFAULT_BACKEND: Any = "inductor"


def apply_compile(model: nn.Module, config: ParallelConfig, ac_mode: str, layer_modes: Sequence[str] = ()) -> None:
    """Compile each layer, with its activation checkpointing inside its graph."""
    compiler = Compiler(model, run_layer, config, mode_of_each_layer(model, ac_mode, layer_modes))
    for layer in find_layers(model):
        wrap_forward(layer, _call_layer, compiler, layer)


class _TraceableParamWrapper(ParamWrapper):
    """A traceable `ParamWrapper`. PEFT's own rebuilds a router's module in every call, which cannot be traced."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        router, name = self.base_layer, self.parameter_name
        weight = adapted = getattr(router, name)
        if not self.disable_adapters:
            a, b = self.lora_A[ADAPTER].weight, self.lora_B[ADAPTER].weight
            adapted = weight + (self.scaling[ADAPTER] * b @ a).to(weight.dtype)
        if name not in router.__dict__:
            return torch.func.functional_call(router, {name: adapted}, args, kwargs)
        # `override_attrs` has put the weight there, where it would hide the one from `functional_call`.
        router.__dict__[name] = adapted
        out = router(*args, **kwargs)
        router.__dict__[name] = weight
        return out


def run_layer(
    layer: nn.Module, contexts: Any, wants_logits: bool, args: Any, kwargs: Any, run: Any = None
) -> tuple[Any, list[Tensor], list[Tensor]]:
    """Return the layer's output, its router logits and what its experts collect. `run` stands in for its `forward`."""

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
    """Run a layer compiled in training, and eagerly otherwise.

    Evaluation and generation would need graphs of their own, which would take longer to compile than to run.
    """
    if not (torch.is_grad_enabled() and layer.training):
        return forward(*args, **kwargs)
    if not args:
        args = (kwargs.pop("hidden_states"),)
    # Under LoRA the first layer's input needs no gradient, which would cost it a graph of its own.
    if not args[0].requires_grad:
        args = (args[0].detach().requires_grad_(), *args[1:])
    mark_lengths_dynamic(args, kwargs)
    prescaled = prescaled_owners(layer)
    # An FSDP2 unit within the layer has yet to gather its weights. Its hooks make the layer run eagerly.
    units = [module for child in layer.children() for module in child.modules() if isinstance(module, FSDPModule)]
    in_units = {at for unit in units for at in distributed_parameters(unit)}
    places = [at for at in distributed_parameters(layer) if at not in in_units]
    weights = {at: to_local_weight(getattr(*at), at[0] in prescaled) for at in places}
    with override_attrs(weights):
        compiler.check(layer, args, kwargs)
        return compiler(layer, compiler.contexts[layer], args, kwargs)


class Compiler:
    """A runner of `function(module, contexts, wants_logits, ...)` as one graph, which reports why it recompiles."""

    def __init__(
        self, model: nn.Module, function: Callable[..., Any], config: ParallelConfig, ac_modes: dict[nn.Module, str]
    ) -> None:
        self.contexts = {layer: CONTEXTS.get(mode) for layer, mode in ac_modes.items()}
        self.is_automatic = config.torch_compile == "auto" and not config.uses_simple_fsdp
        # Where a recompute has collectives, all ranks must repeat them alike.
        self.may_fall_back = not config.uses_simple_fsdp and config.layout.tensor * config.layout.context == 1
        self.graph_pass = None
        if config.uses_simple_fsdp or config.inspect_graph:
            self.graph_pass = GraphPass(
                overlaps=config.enable_overlap, inspects=config.inspect_graph, checks_order=config.uses_simple_fsdp
            )
        set_expert_recompute(ac_modes)
        for module in model.modules():
            if type(module) is ParamWrapper:
                extend_class(module, _TraceableParamWrapper)
        # Each model gets a code object of its own, so that one's graphs do not count against another's limit.
        own = types.FunctionType(function.__code__.replace(), function.__globals__, None, function.__defaults__)
        backend = config.compile_backend or DEFAULT_BACKEND
        options = None
        if backend == "inductor" or callable(backend):
            options = _compat.inductor_options(self.graph_pass, eager_random=self.is_automatic)
        self.compiled = torch.compile(own, fullgraph=True, backend=backend, options=options)
        self.function, self.count = function, 0
        self.failure: str | None = None  # why this rank runs eagerly
        self.seen: set[nn.Module] = set()
        self.checked: set[Any] = set()  # the kinds of layer
        self.is_checking = self.has_stopped_everywhere = self.is_paused = False
        attach(holder_of(model), self)

    def __call__(self, module: nn.Module, contexts: Any, *inputs: Any) -> Any:
        collector = _compat.OUTPUT_COLLECTOR.get() or {}
        arguments: Any = module, contexts, "router_logits" in collector, *inputs
        out, logits, counts = self._run(*arguments)
        collector.get("router_logits", []).extend(logits)
        if counts:
            collected = iter(counts)
            for experts in sharded_experts(module):
                experts.take_collected(collected)
        return out

    def check(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Under "auto", compare the first compiled layer of each kind with the same layer run eagerly.

        All ranks check at the same time, and reach the same decision.
        """
        if not self.is_automatic or self.has_stopped_everywhere or self.is_paused or layer in self.seen:
            return
        kind = self.contexts[layer], tuple((type(m), getattr(m, "sliding_window", None)) for m in layer.modules())
        if kind in self.checked:
            return
        self.checked.add(kind)
        wants_logits = "router_logits" in (_compat.OUTPUT_COLLECTOR.get() or {})
        eager = functools.partial(self.function, layer, self.contexts[layer], wants_logits)
        compiled = functools.partial(self._run, layer, self.contexts[layer], wants_logits)
        self.is_checking = True
        mismatch = mismatch_with_eager(layer, eager, compiled, args, kwargs)
        self.is_checking = False
        self.failure = self.failure or mismatch
        self.stop_if_any_rank_failed()

    def stop_if_any_rank_failed(self) -> None:
        """Under "auto", make all ranks run eagerly if any rank has fallen back. All ranks call this together."""
        if self.is_automatic and not self.has_stopped_everywhere:
            failures = [(rank, why) for rank, why in enumerate(gather_objects(self.failure)) if why]
            if failures:
                (rank, self.failure), self.has_stopped_everywhere = failures[0], True
                where = "" if len(failures) == dist.get_world_size() else f" on rank {rank}"
                warn(f"{setting('torch_compile')} failed{where}, so all ranks go on eagerly: {self.failure}")

    def _run(self, *arguments: Any) -> Any:
        return (None if self.failure or self.is_paused else self._compiled(*arguments)) or self.function(*arguments)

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
                with working_on(f"Compiling {type(module).__name__}"):
                    return self.compiled(module, *arguments)
            except Exception as error:
                if not _compat.is_compile_error(error):  # the graph has begun to run, and its collectives with it
                    error.add_note(f"This happened in a compiled layer. Try {setting('torch_compile', False)}.")
                    raise
                self._fail(error)
        return None

    def _fail(self, error: Exception) -> None:
        """Fall back to eager on this rank after a compile error, or raise if the layout does not allow that.

        A rank can fall back alone because a layer has the same collectives in the same order, compiled or not.
        """
        reason = (" ".join(re.split(r"\n\s*\n|Hint:", str(error))[0].split()) or first_line(error))[:_REASON_CHARACTERS]
        if not self.may_fall_back:
            raise UsageError(
                "The layers cannot be compiled, and at this layout no rank can go on eagerly alone. Leave out "
                f"{setting('torch_compile')} and {setting('fsdp_mode', 'graph')}. The compiler says: {reason}"
            ) from error
        self.failure = reason
        if not self.is_checking:  # after a check, one warning speaks for all ranks
            warn(
                f"{setting('torch_compile')} failed, so the layers run eagerly, which is slower: {reason}",
                every_rank=True,
            )


def mark_lengths_dynamic(args: Any, kwargs: dict[str, Any]) -> None:
    """Mark the batch and token dimensions of every input as dynamic, so that they are from the first call on."""
    hidden = args[0] if args else kwargs["hidden_states"]
    for value in (*args, *kwargs.values()):
        if isinstance(value, PackedMask):
            value = value.cu_seqlens, value.host_cu_seqlens, *(value.paths or ())
        elif isinstance(value, Boundaries):
            value = value.cu_seqlens, value.host_cu_seqlens, value.seq_idx, *(value.paths or ()), *(value.halos or ())
        for tensor in value if isinstance(value, tuple) else [value]:
            if isinstance(tensor, Tensor):
                # A mask has the tokens in its last two dimensions, and cu_seqlens has only one.
                for dim in {1: [0], 4: [0, 2, 3]}.get(tensor.ndim, range(min(tensor.ndim, hidden.ndim - 1))):
                    _compat.mark_dynamic(tensor, dim)


def compiler_of(model: nn.Module) -> Compiler | None:
    return find_attached(holder_of(model), Compiler)


def count_compilations(model: nn.Module) -> int:
    """Return how often a graph of the model has been compiled so far."""
    return compiler.count if (compiler := compiler_of(model)) else 0
