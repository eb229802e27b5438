"""Activation checkpointing that keeps what is costly or unsafe to repeat.

Every mode keeps the routing, so that a recompute cannot choose other experts and needs no host sync. No mode adds an
all-to-all, a down projection or a combine. In `full` the experts keep nothing: their own backward sends the tokens
again in its first all-to-all, and redoes the up projection. `attention` is like `full`, but keeps the attention output.
`selective` also keeps the received tokens and the experts' pre-activations. `projections` repeats no costly matmul: it
keeps the pre-activations and the outputs of the dense projections, repeats norms and RoPE, and sends the tokens again.
Every mode but `full` keeps an indexer's choice of keys. Each layer may have a mode of its own.

A compiled layer gets torch's selective policy. An eager layer gets this module's tape, which records outputs for the
recompute, because in eager mode torch's policy would also hold outputs that no backward reads, and would refuse a
router that normalizes its top-k values in place.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from transformers import PreTrainedModel

from moe_parallel import _compat
from moe_parallel.config import RECOMPUTES_EXPERTS, keeps_projection
from moe_parallel.errors import UsageError, setting, warn
from moe_parallel.experts.module import sharded_experts
from moe_parallel.models.layers import find_layers
from moe_parallel.models.patching import override_attrs, wrap_method
from moe_parallel.models.recompute import KEEPER, Work
from moe_parallel.parallel import offload

_ROUTING = ("aten::topk", "moe_parallel::plan")
# The first output of these is the experts' result, which most layers only add to the residual stream.
_RESULTS = ("moe_kernels::expert_mlp", "moe_parallel::dispatch")
_MATMULS = ("aten::mm", "aten::addmm")
# The backward of these needs no value of their input.
_LINEAR = {f"aten::{name}" for name in ("add", "add_", "view", "detach", "alias", "clone", "cat")}
_LINEAR |= _compat.CAST_AND_VIEW_OPERATIONS


def apply_ac(model: PreTrainedModel, mode: str, layer_modes: Sequence[str] = ()) -> None:
    """Turn on activation checkpointing for layers that run eagerly.

    Every layer gets `mode`, where "auto" means "selective", unless `layer_modes` gives each layer its own.
    """
    modes = mode_of_each_layer(model, mode, layer_modes)
    if mode == "none" or set(modes.values()) == {"none"}:
        return
    if not getattr(model, "supports_gradient_checkpointing", False):
        problem = f"{type(model).__name__} does not support activation checkpointing"
        if mode != "auto":
            raise UsageError(f"{problem}. Use {setting('activation_checkpointing', 'none')}.")
        warn(f"{problem}, so all activations are kept.")
        return
    model.disable_input_require_grads()
    # A vision tower's layers get this.
    options = {"use_reentrant": False, "context_fn": CONTEXTS.get(mode, _selective_contexts)}
    # The second is the name in older releases of transformers.
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)(options)
    # Only reentrant checkpointing needs the input gradient that transformers has just turned on.
    model.disable_input_require_grads()
    set_expert_recompute(modes)
    for layer, own in modes.items():
        if own == "none":
            layer.gradient_checkpointing = False  # type: ignore[assignment]
        elif layer_modes:
            function = functools.partial(checkpoint, use_reentrant=False, context_fn=CONTEXTS[own])
            _compat.set_checkpoint_function(layer, function)
    if hasattr(model, "generate"):
        wrap_method(model, "generate", _generate_with_cache, model)


def _generate_with_cache(generate: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Generate with activation checkpointing paused, so that the layers keep their cache.

    In training mode, transformers 5.17 drops a checkpointed layer's cache but still gives it only the new token.
    """
    checkpointed = [module for module in model.modules() if getattr(module, "gradient_checkpointing", False)]
    with override_attrs({(module, "gradient_checkpointing"): False for module in checkpointed}):
        return generate(*args, **kwargs)


def mode_of_each_layer(model: nn.Module, mode: str, layer_modes: Sequence[str]) -> dict[nn.Module, str]:
    layers = find_layers(model)
    return dict(zip(layers, layer_modes or ["selective" if mode == "auto" else mode] * len(layers), strict=True))


def keeps_routing(model: nn.Module) -> bool:
    """Whether every recompute reuses its forward's routing. A user's own checkpointing would choose experts anew."""
    if any(name.endswith(_compat.CHECKPOINTED_CHILD) for name, _ in model.named_modules()):
        return False
    checkpointed = [layer for layer in find_layers(model) if getattr(layer, "gradient_checkpointing", False)]
    settings = [getattr(_compat.checkpoint_function(layer), "keywords", {}) for layer in checkpointed]
    return all(each.get("context_fn") in CONTEXTS.values() for each in settings)


def set_expert_recompute(modes: dict[nn.Module, str]) -> None:
    for layer, mode in modes.items():
        for experts in sharded_experts(layer):
            experts.recomputes, experts.resends = mode in RECOMPUTES_EXPERTS, mode == "projections"


def _full_contexts() -> tuple[Any, Any]:
    return _contexts("full")


def _attention_contexts() -> tuple[Any, Any]:
    return _contexts("attention")


def _selective_contexts() -> tuple[Any, Any]:
    return _contexts("selective")


def _projections_contexts() -> tuple[Any, Any]:
    return _contexts("projections")


CONTEXTS = {
    "full": _full_contexts,
    "attention": _attention_contexts,
    "selective": _selective_contexts,
    "projections": _projections_contexts,
}


def _contexts(mode: str) -> tuple[Any, Any]:
    if _compat.is_tracing():

        def policy(context: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
            is_kept = _is_taped(operation, args, kwargs, mode)
            return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

        return create_selective_checkpoint_contexts(policy)
    tape: deque[_Entry] = deque()
    return _Record(tape, mode), _Replay(tape, mode)


@functools.cache
def _describe(operation: Any) -> tuple[str, list[str], bool]:
    return _compat.describe_operation(operation) if hasattr(operation, "overloadpacket") else ("", [], False)


def _is_taped(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], mode: str) -> bool:
    """Whether the forward records this operation on the tape, so that a recompute skips it."""
    name, parameters, mutates = _describe(operation)
    if mode != "full" and not mutates and ("_attention" in name or "_attn" in name):
        # Skipping a dropout would shift the random numbers of all that follows it.
        return not {**dict(zip(parameters, args, strict=False)), **kwargs}.get("dropout_p")
    if name in _MATMULS:
        return mode == "projections" and not mutates and keeps_projection(*args[-1].shape)
    return name in _ROUTING or name in _RESULTS


@dataclass(frozen=True)
class _Hollow:
    """A placeholder for an output whose values the recompute will not read, so any memory of its shape will do."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "_Hollow":
        return cls(tensor.shape, tensor.dtype, tensor.device)


@dataclass
class _Entry:
    name: str
    outputs: list[Any]
    container: type | None


class _TapeMode(_compat.PassiveDispatchMode):
    def __init__(self, tape: deque[_Entry], mode: str) -> None:
        super().__init__()
        self.tape, self.mode = tape, mode
        # For each kept result whose values nothing has needed yet, the tensors that were made from it.
        self.unneeded: list[tuple[_Entry, list[Tensor]]] = []
        self.is_paused = False

    def __enter__(self) -> Any:
        self.token = KEEPER.set(self.once)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        KEEPER.reset(self.token)
        super().__exit__(*exception)

    def once(self, work: Work) -> list[Tensor]:
        """Run `work` with none of its operations on the tape."""
        self.is_paused = True
        try:
            return work()
        finally:
            self.is_paused = False


class _Record(_TapeMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        name, _, mutates = _describe(func)
        if mutates and args and type(args[0]) is Tensor:
            self._copy_before_write(args[0])
        result = func(*args, **kwargs)
        self._follow(name, [*args, *kwargs.values()], result)
        if not _is_taped(func, args, kwargs, self.mode):
            return result

        outputs = [result] if isinstance(result, Tensor) else list(result)
        kept = [out.detach() if isinstance(out, Tensor) else out for out in outputs]
        self.tape.append(entry := _Entry(name, kept, None if isinstance(result, Tensor) else type(result)))
        if name in _RESULTS or name in _MATMULS:
            self.unneeded.append((entry, outputs[:1]))
        return result

    def once(self, work: Work) -> list[Tensor]:
        results = super().once(work)
        if self.mode != "full":
            self.tape.append(_Entry("once", list(results), list))
        return results

    def _follow(self, name: str, args: list[Any], result: Any) -> None:
        if not self.unneeded:
            return
        tensors = [
            t for arg in args for t in (arg if isinstance(arg, list | tuple) else [arg]) if isinstance(t, Tensor)
        ]
        linear = name in _LINEAR or (name == "aten::mul" and len(tensors) == 1)
        for position, (_, made) in reversed(list(enumerate(self.unneeded))):
            reads = any(_aliases(tensor, other) for tensor in tensors for other in made)
            # With gradients off, this is inside a function that may hand any tensor to a kernel that we cannot see.
            if (reads and not linear) or not torch.is_grad_enabled():
                self.unneeded.pop(position)
            elif reads:
                made.append(result)

    def _copy_before_write(self, target: Tensor) -> None:
        for entry in self.tape:
            entry.outputs = [out.clone() if _aliases(out, target) else out for out in entry.outputs]

    def __exit__(self, *exception: Any) -> None:
        for entry, _ in self.unneeded:
            entry.outputs[0] = _Hollow.of(entry.outputs[0])
        self.unneeded.clear()
        super().__exit__(*exception)
        for entry in self.tape:
            entry.outputs = list(map(offload.keep, entry.outputs))


class _Replay(_TapeMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused or not _is_taped(func, args, kwargs, self.mode):
            return func(*args, **kwargs)
        return self._next(_describe(func)[0])

    def once(self, work: Work) -> list[Tensor]:
        return super().once(work) if self.mode == "full" else self._next("once")

    def _next(self, name: str) -> Any:
        if not self.tape or self.tape[0].name != name:
            raise RuntimeError(
                f"The recompute of a layer reached {name}, whose result its forward did not save. A checkpointed "
                "layer takes one backward for each forward. To run several backwards, use "
                'activation_checkpointing="none".'
            )
        entry = self.tape.popleft()
        outputs = [
            torch.empty(out.shape, dtype=out.dtype, device=out.device)
            if isinstance(out, _Hollow)
            else offload.restore(out)
            for out in entry.outputs
        ]
        return outputs[0] if entry.container is None else outputs if entry.container is list else tuple(outputs)

    def __exit__(self, *exception: Any) -> None:
        self.tape.clear()
        super().__exit__(*exception)


def _aliases(first: Any, second: Any) -> bool:
    plain = type(first) is Tensor and type(second) is Tensor
    return plain and first.untyped_storage() is second.untyped_storage()
