"""The ways in which we change what a module does, without changing its name or its parameters' names.

A wrapper is a function that takes the wrapped method first. A later wrapper runs around an earlier one. `apply.py`
lists the wrappers of a layer's forward in their order. From the outside in, a call of `generate` passes:

    parallel/fsdp.py or one_rank.py      the weights are gathered, where PEFT's or the user's wrapper has the method
    routing/record.py                    within `record_routing`, a beam search is refused
    integrations/generation.py           under a trainer, the weights stay gathered for the whole generation
    parallel/activation_checkpoint.py    checkpointing is paused, so that the layers keep their cache
    parallel/one_rank.py                 on one rank, a model with no such wrapper gets its weights here
    parallel/group_inputs.py             all ranks generate until the last one has finished
    models/generation_head.py            the head gets a contiguous input
"""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from moe_parallel.distributed.local_weights import ModuleAttr

Record = TypeVar("Record")

_RECORDS = "_moe_parallel_records"


@contextlib.contextmanager
def override_attrs(values: Mapping[ModuleAttr, Any]) -> Iterator[None]:
    """Give the modules' attributes these values within this context. Registered parameters stay as they are."""
    before = {(module, name): module.__dict__[name] for module, name in values if name in module.__dict__}
    for (module, name), value in values.items():
        module.__dict__[name] = value
    try:
        yield
    finally:
        for module, name in values:
            del module.__dict__[name]
        for (module, name), value in before.items():
            module.__dict__[name] = value


def wrap_method(owner: Any, name: str, function: Callable[..., Any], *settings: Any) -> None:
    """Have `owner.name(...)` call `function(method, *settings, ...)`. The method keeps its signature."""
    owner.__dict__[name] = _wrapped(getattr(owner, name), function, settings)


def wrapping_method(
    owner: Any, name: str, function: Callable[..., Any], *settings: Any
) -> contextlib.AbstractContextManager[None]:
    """Return a context within which the method is wrapped as by `wrap_method`."""
    return override_attrs({(owner, name): _wrapped(getattr(owner, name), function, settings)})


def _wrapped(method: Callable[..., Any], function: Callable[..., Any], settings: tuple[Any, ...]) -> Callable[..., Any]:
    return functools.update_wrapper(functools.partial(function, method, *settings), method, updated=())


def wrap_forward(module: nn.Module, function: Callable[..., Any], *settings: Any) -> None:
    """Wrap a forward that may be compiled, as `wrap_method` does. Unlike hooks, this lets layers share a graph."""
    module.__dict__["wrapped_forward"] = functools.partial(function, forward_of(module), *settings)
    # The compiler would guard on the identity of any callable but a method.
    module.forward = types.MethodType(_call_wrapped, module)


def forward_of(module: nn.Module) -> Callable[..., Any]:
    """Return the module's forward as it is now, which later wrappers do not change."""
    return module.__dict__.get("wrapped_forward", module.forward)


def _call_wrapped(module: Any, *args: Any, **kwargs: Any) -> Any:
    return module.wrapped_forward(*args, **kwargs)


def extend_class(instance: Any, mixin: type) -> None:
    """Give one object the methods of `mixin`, in a subclass that has the name of the object's class."""
    if not isinstance(instance, mixin):
        instance.__class__ = _with_mixin(mixin, type(instance))  # type: ignore[arg-type]


@functools.cache
def _with_mixin(mixin: type, cls: type) -> type:
    return type(cls.__name__, (mixin, cls), {"__module__": cls.__module__})


@contextlib.contextmanager
def original_class(model: PreTrainedModel) -> Iterator[None]:
    """Remove FSDP2's subclass from the model within this context, since transformers looks formats up by class."""
    sharded = type(model)
    model.__class__ = next(cls for cls in sharded.__mro__ if not issubclass(cls, FSDPModule))
    try:
        yield
    finally:
        model.__class__ = sharded


def attached(module: nn.Module, kind: type[Record]) -> Record:
    """Return the record of this kind that is attached to the module. The first call attaches an empty one."""
    if (record := find_attached(module, kind)) is None:
        attach(module, record := kind())
    return record


def attach(module: nn.Module, record: Any) -> None:
    """Attach a record to the module, replacing any other record of the same type."""
    module.__dict__.setdefault(_RECORDS, {})[type(record)] = record


def find_attached(module: nn.Module, kind: type[Record]) -> Record | None:
    return module.__dict__.get(_RECORDS, {}).get(kind)


def argument_names(module: nn.Module) -> list[str]:
    """Return the names of the parameters of a module's own forward."""
    return list(inspect.signature(type(module).forward).parameters)[1:]


def as_keywords(module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all arguments of a call of the module by name."""
    return kwargs | dict(zip(argument_names(module) if args else (), args, strict=False))


def with_globals(own: types.FunctionType, replaced: Mapping[str, Any]) -> Callable[..., Any]:
    """Return a copy of a function in which these global names have other values. Its module stays as it is."""
    # With a module's name among them, the compiler would look the names up in that module.
    names = {name: value for name, value in own.__globals__.items() if name != "__name__"} | dict(replaced)
    copy = types.FunctionType(own.__code__.replace(), names, own.__name__, own.__defaults__, own.__closure__)
    copy.__kwdefaults__ = own.__kwdefaults__
    return copy
