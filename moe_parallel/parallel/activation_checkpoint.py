"""Activation checkpointing that keeps what is costly or unsafe to repeat.

`selective` and `full` both keep the routing, so that a recompute cannot choose other experts and needs no host sync.
Neither adds an all-to-all, a down projection or a combine. `selective` also keeps the received tokens, the experts'
pre-activations and the attention output. In `full` the experts keep nothing: their own backward sends the tokens again
in its first all-to-all, and redoes the up projection.

A compiled layer gets torch's selective policy. An eager one gets the tape below, because there torch's policy would
also hold every buffer of the all-to-alls, and it refuses a router that normalizes its top-k values in place.
"""

import functools
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from transformers import PreTrainedModel

from moe_parallel import _compat
from moe_parallel.errors import UsageError, setting, warn
from moe_parallel.experts.module import sharded_experts

_ROUTING = ("aten::topk", "moe_parallel::plan")
_UNPACK = "moe_parallel::unpack"
# The first output of these is the experts' result, which most layers only add to the residual stream.
_RESULTS = ("moe_kernels::expert_mlp", "moe_parallel::combine")
_IN_FLIGHT = {"moe_parallel::count", "moe_parallel::pack", "moe_parallel::wait", *_compat.ALL_TO_ALL_OPERATIONS}
# The backward of these needs no value of their input.
_LINEAR = {f"aten::{name}" for name in ("add", "add_", "view", "detach", "alias", "clone")}
_LINEAR |= _compat.CAST_AND_VIEW_OPERATIONS


def apply_ac(model: PreTrainedModel, mode: str) -> None:
    """For layers that run eagerly. Here "auto" is "selective"."""
    if mode == "none":
        return
    if not getattr(model, "supports_gradient_checkpointing", False):
        problem = f"{type(model).__name__} does not support activation checkpointing"
        if mode != "auto":
            raise UsageError(f"{problem}. Use {setting('activation_checkpointing', 'none')}.")
        warn(f"{problem}, so all activations are kept.")
        return
    set_expert_recompute(model, mode)
    model.disable_input_require_grads()
    options = {"use_reentrant": False, "context_fn": CONTEXTS.get(mode, _selective_contexts)}
    # The second is the name in older releases of transformers.
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)(options)
    # Only reentrant checkpointing needs the input gradient that transformers has just turned on.
    model.disable_input_require_grads()


def set_expert_recompute(model: nn.Module, mode: str) -> None:
    for experts in sharded_experts(model):
        experts.recomputes = mode == "full"


def _full_contexts() -> tuple[Any, Any]:
    return _contexts(selective=False)


def _selective_contexts() -> tuple[Any, Any]:
    return _contexts(selective=True)


CONTEXTS = {"full": _full_contexts, "selective": _selective_contexts}


def _contexts(selective: bool) -> tuple[Any, Any]:
    if torch.compiler.is_compiling():

        def policy(context: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
            kept = _is_taped(operation, args, kwargs, selective) and _describe(operation)[0] not in _IN_FLIGHT
            return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE

        return create_selective_checkpoint_contexts(policy)
    tape: deque[_Entry] = deque()
    return _Record(tape, selective), _Replay(tape, selective)


@functools.cache
def _describe(operation: Any) -> tuple[str, list[str], bool]:
    return _compat.describe_operation(operation) if hasattr(operation, "overloadpacket") else ("", [], False)


def _is_taped(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], selective: bool) -> bool:
    """Whether a recompute leaves this operation out."""
    name, parameters, mutates = _describe(operation)
    if selective and not mutates and ("_attention" in name or "_attn" in name):
        # Skipping a dropout would shift the random numbers of all that follows it.
        return not {**dict(zip(parameters, args, strict=False)), **kwargs}.get("dropout_p")
    return name in _ROUTING or name in _RESULTS or name in _IN_FLIGHT or name == _UNPACK


@dataclass(frozen=True)
class _Hollow:
    """An output whose values the recompute will not use, so that any memory of its shape will do."""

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


class _TapeMode(_compat.TorchDispatchMode):
    # These two let flex attention, and whatever else a layer compiles for itself, run as usual.
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, tape: deque[_Entry], selective: bool) -> None:
        super().__init__()
        self.tape, self.selective = tape, selective
        # For each result of the experts that nothing has yet needed the values of, the tensors made from it.
        self.unneeded: list[tuple[_Entry, list[Tensor]]] = []


class _Record(_TapeMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, _, mutates = _describe(func)
        if mutates and args and type(args[0]) is Tensor:
            self._copy_before_write(args[0])
        result = func(*args, **kwargs)
        self._follow(name, [*args, *kwargs.values()], result)
        if not _is_taped(func, args, kwargs, self.selective):
            return result

        outputs = [result] if isinstance(result, Tensor) else list(result)
        hollow = name in _IN_FLIGHT or (name == _UNPACK and not self.selective)
        kept = [out if not isinstance(out, Tensor) else _Hollow.of(out) if hollow else out.detach() for out in outputs]
        self.tape.append(entry := _Entry(name, kept, None if isinstance(result, Tensor) else type(result)))
        if name in _RESULTS:
            self.unneeded.append((entry, outputs[:1]))
        return result

    def _follow(self, name: str, args: list[Any], result: Any) -> None:
        if not self.unneeded:
            return
        tensors = [
            t for arg in args for t in (arg if isinstance(arg, list | tuple) else [arg]) if isinstance(t, Tensor)
        ]
        linear = name in _LINEAR or (name == "aten::mul" and len(tensors) == 1)
        for position, (entry, made) in reversed(list(enumerate(self.unneeded))):
            reads = any(_aliases(tensor, other) for tensor in tensors for other in made)
            if reads and name in _IN_FLIGHT and entry.name == _RESULTS[0] and len(made) == 1:
                entry.outputs[0] = _Hollow.of(entry.outputs[0])  # it is on its way to a combine
                self.unneeded.pop(position)
            # With gradients off, this is inside a function that may hand any tensor to a kernel that we cannot see.
            elif (reads and not linear) or not torch.is_grad_enabled():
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


class _Replay(_TapeMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_taped(func, args, kwargs, self.selective):
            return func(*args, **kwargs)
        if not self.tape or self.tape[0].name != _describe(func)[0]:
            raise RuntimeError(
                f"The recompute of a layer reached {func}, which its forward did not leave for it. A checkpointed "
                'layer takes one backward for each forward. Use activation_checkpointing="none" for more.'
            )
        entry = self.tape.popleft()
        outputs = [
            torch.empty(out.shape, dtype=out.dtype, device=out.device) if isinstance(out, _Hollow) else out
            for out in entry.outputs
        ]
        return outputs[0] if entry.container is None else outputs if entry.container is list else tuple(outputs)

    def __exit__(self, *exception: Any) -> None:
        self.tape.clear()
        super().__exit__(*exception)


def _aliases(first: Any, second: Any) -> bool:
    plain = type(first) is Tensor and type(second) is Tensor
    return plain and first.untyped_storage() is second.untyped_storage()
