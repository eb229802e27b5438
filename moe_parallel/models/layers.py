"""Finding a model's layers, which are the units of FSDP2, recompute and compilation, and intercepting their calls."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from moe_parallel import _compat
from moe_parallel.errors import UsageError
from moe_parallel.models.patching import override_attrs
from moe_parallel.models.wrappers import pretrained_in, unwrap


def find_layers(model: nn.Module) -> list[nn.Module]:
    """Return the outermost blocks that transformers marks as layers, in order, except those of a vision tower."""
    classes, towers = _compat.layer_class_names(model), find_towers(model)

    def search(module: nn.Module) -> list[nn.Module]:
        if module in towers:
            return []
        if isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in classes:
            return [module]
        return [layer for child in module.children() for layer in search(child)]

    return list(dict.fromkeys(layer for child in model.children() for layer in search(child)))


def count_layers(config: PretrainedConfig) -> int:
    return getattr(config.get_text_config(), "num_hidden_layers", 0)


def layer_configs(config: PretrainedConfig) -> list[Any]:
    """Return the text model's config for each layer, with that layer's own settings."""
    text = config.get_text_config()
    return list(text.per_layer_config) if getattr(text, "is_heterogeneous", False) else [text] * text.num_hidden_layers


def find_towers(model: nn.Module) -> list[nn.Module]:
    """Return the towers: the outermost modules with weights outside a language model's decoder and head.

    A batch may not reach a tower.
    """
    language = unwrap(pretrained_in(model))
    if not isinstance(language, PreTrainedModel) or language.config.is_encoder_decoder:
        return []
    if language is unwrap(model) and language.config.get_text_config() is language.config:
        return []
    text = {language.get_decoder(), language.get_input_embeddings(), language.get_output_embeddings()}

    def search(module: nn.Module) -> list[nn.Module]:
        if text.isdisjoint(module.modules()):
            return [module] if any(True for _ in module.parameters()) else []
        return [] if module in text else [tower for child in module.children() for tower in search(child)]

    return search(model)


def tower_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the parameters of the towers and of the modules around them, such as a learned image separator."""
    towers = set(find_towers(model))
    around = [module for module in model.modules() if not towers.isdisjoint(module.modules())] if towers else []
    return [parameter for module in around for parameter in module.parameters(recurse=module in towers)]


class LayerStack(NamedTuple):
    """The decoder module that runs a model's layers, and the name of its attribute that lists them."""

    decoder: nn.Module
    name: str

    @classmethod
    def of(cls, model: nn.Module, flag: str, allows_towers: bool = False) -> "LayerStack":
        layers = find_layers(model) if allows_towers or not find_towers(model) else []
        for decoder in model.modules():
            for name, child in decoder.named_children():
                if layers and isinstance(child, nn.ModuleList) and list(child) == layers:
                    return cls(decoder, name)
        raise UsageError(
            f"{flag} needs a text model with one stack of layers, which this model does not have. Leave it out."
        )

    @property
    def layers(self) -> list[nn.Module]:
        return list(dict(self.decoder.named_children())[self.name].children())

    def through(self, call: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the decoder runs `call(number, layer, ...)` instead of each `layer(...)`."""
        layers = enumerate(getattr(self.decoder, self.name))
        return override_attrs({self: [_StandIn(layer, functools.partial(call, n, layer)) for n, layer in layers]})


class _StandIn:
    def __init__(self, layer: Any, call: Callable[..., Any]) -> None:
        self.layer, self.call = layer, call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)
