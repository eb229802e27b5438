"""Activation checkpointing that keeps what is costly or unsafe to repeat.

Both modes keep the routing, so that a recompute cannot choose other experts and needs no host sync. `selective` also
keeps the received rows, the experts' pre-activations and the attention output.

A compiled layer gets torch's selective policy. An eager one gets the tape below, because there torch's policy would
also hold every result on its way back from the experts, which doubles the memory, and it refuses a router that
normalises its top-k values in place.
"""

import functools
from collections import deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from moe_parallel import private
from moe_parallel.messages import UsageError, either, warn

MODES = ("auto", "selective", "full", "none")

_EXCHANGE = "_c10d_functional::all_to_all_single"
_EXPERTS = "moe_kernels::expert_mlp"
_COMBINE = "moe_kernels::sum_rows"
_ROUTING = ("aten::topk", "moe_parallel::plan")


def apply_recompute(model: Any, mode: str) -> None:
    if mode not in MODES:
        raise UsageError(f"There is no activation checkpointing mode {mode!r}. Use {either(MODES)}.")
    if mode == "none":
        return
    if not getattr(model, "supports_gradient_checkpointing", False):
        problem = f"{type(model).__name__} does not support activation checkpointing"
        if mode != "auto":
            raise UsageError(f"{problem}. Use --activation_checkpointing none.")
        warn(f"{problem}, so all activations are kept.")
        return
    model.disable_input_require_grads()
    options = {"use_reentrant": False, "context_fn": _full_contexts if mode == "full" else _selective_contexts}
    # The second is the name in older releases of transformers.
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)(options)
    # Only reentrant checkpointing needs the input gradient that transformers has just turned on.
    model.disable_input_require_grads()


def _full_contexts() -> tuple[Any, Any]:
    return _contexts(selective=False)


def _selective_contexts() -> tuple[Any, Any]:
    return _contexts(selective=True)


def _contexts(selective: bool) -> tuple[Any, Any]:
    if torch.compiler.is_compiling():

        def policy(context: Any, operation: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
            kept = _is_kept(operation, args, kwargs, selective)
            return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE

        return create_selective_checkpoint_contexts(policy)
    tape: deque[_Entry] = deque()
    return _Record(tape, selective), _Replay(tape, selective)


@functools.cache
def _describe(operation: Any) -> tuple[str, list[str], bool]:
    return private.describe_operation(operation) if hasattr(operation, "overloadpacket") else ("", [], False)


def _is_kept(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any], selective: bool) -> bool:
    name, parameters, mutates = _describe(operation)
    if name in _ROUTING:
        return True
    if name == _EXCHANGE:
        return selective or not args[0].is_floating_point()
    if selective and not mutates and ("_attention" in name or "_attn" in name):
        # Skipping a dropout would shift the random numbers of all that follows it.
        return not {**dict(zip(parameters, args, strict=False)), **kwargs}.get("dropout_p")
    return selective and name in (_EXPERTS, _COMBINE)


@dataclass
class _Entry:
    name: str
    outputs: list[Any]
    single: bool
    returning: bool  # its first output is the experts' result, which only the next kept operation reads
    device: torch.device


class _TapeMode(private.TorchDispatchMode):
    # These two let flex attention, and whatever else a layer compiles for itself, run as usual.
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, tape: deque[_Entry], selective: bool) -> None:
        super().__init__()
        self.tape, self.selective = tape, selective


class _Record(_TapeMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, _, mutates = _describe(func)
        if mutates and args and type(args[0]) is Tensor:
            self._copy_before_write(args[0])
        result = func(*args, **kwargs)
        if not _is_kept(func, args, kwargs, self.selective):
            return result

        last = self.tape[-1] if self.tape else None
        passed_on = name in (_EXCHANGE, _COMBINE) and last and last.returning and _aliases(last.outputs[0], args[0])
        if last and passed_on:
            last.outputs[0] = last.outputs[0].to("meta")
        single = isinstance(result, Tensor)
        outputs = [out.detach() if isinstance(out, Tensor) else out for out in ([result] if single else result)]
        returning = name == _EXPERTS or (name == _EXCHANGE and bool(passed_on))
        self.tape.append(_Entry(name, outputs, single, returning, args[0].device))
        return result

    def _copy_before_write(self, target: Tensor) -> None:
        for entry in self.tape:
            entry.outputs = [out.clone() if _aliases(out, target) else out for out in entry.outputs]


class _Replay(_TapeMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _is_kept(func, args, kwargs, self.selective):
            return func(*args, **kwargs)
        if not self.tape or self.tape[0].name != _describe(func)[0]:
            raise RuntimeError(
                f"The recompute of a layer reached {func}, which its forward did not leave for it. A checkpointed "
                'layer takes one backward for each forward. Use activation_checkpointing="none" for more.'
            )
        entry = self.tape.popleft()
        if entry.returning and entry.outputs[0].is_meta:
            entry.outputs[0] = torch.empty_like(entry.outputs[0], device=entry.device)
        return entry.outputs[0] if entry.single else tuple(entry.outputs)

    def __exit__(self, *exception: Any) -> None:
        self.tape.clear()
        super().__exit__(*exception)


def _aliases(kept: Any, tensor: Tensor) -> bool:
    return type(kept) is Tensor and kept.untyped_storage() is tensor.untyped_storage()
