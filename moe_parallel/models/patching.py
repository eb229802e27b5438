"""Changing what a transformers module does without changing its class or its parameters' names."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from moe_parallel.distributed.local_weights import ModuleAttr
from moe_parallel.errors import UsageError
from moe_parallel.models.layers import find_layers, find_towers


@contextlib.contextmanager
def override_attrs(values: Mapping[ModuleAttr, Any]) -> Iterator[None]:
    """Within this context, the modules' attributes have these values. Registered parameters stay as they are."""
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


def wrap_forward(module: nn.Module, function: Callable[..., Any], *settings: Any) -> None:
    """Have the module call `function(forward, *settings, ...)`. Unlike hooks, this lets layers share a graph."""
    module.__dict__["wrapped_forward"] = functools.partial(function, forward_of(module), *settings)
    # The compiler would guard on the identity of any callable but a method.
    module.forward = types.MethodType(_call_wrapped, module)


def forward_of(module: nn.Module) -> Callable[..., Any]:
    """As it is now, whatever wraps it later."""
    return module.__dict__.get("wrapped_forward", module.forward)


def _call_wrapped(module: Any, *args: Any, **kwargs: Any) -> Any:
    return module.wrapped_forward(*args, **kwargs)


class LayerStack(NamedTuple):
    """The module that runs a model's layers, and the name of their list in it."""

    decoder: nn.Module
    name: str

    @classmethod
    def of(cls, model: nn.Module, flag: str, allows_towers: bool = False) -> "LayerStack":
        layers = find_layers(model) if allows_towers or not find_towers(model) else []
        for decoder in model.modules():
            for name, child in decoder.named_children():
                if layers and isinstance(child, nn.ModuleList) and list(child) == layers:
                    return cls(decoder, name)
        raise UsageError(f"{flag} needs a text model with one stack of layers, and this is none. Leave it out.")

    @property
    def layers(self) -> list[nn.Module]:
        return list(dict(self.decoder.named_children())[self.name].children())

    def through(self, call: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
        """A context in which the decoder runs `call(number, layer, ...)` in the place of each `layer(...)`."""
        layers = enumerate(getattr(self.decoder, self.name))
        return override_attrs({self: [_StandIn(layer, functools.partial(call, n, layer)) for n, layer in layers]})


class _StandIn:
    def __init__(self, layer: Any, call: Callable[..., Any]) -> None:
        self.layer, self.call = layer, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)
