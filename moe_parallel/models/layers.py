"""Finding a model's layers, the units of FSDP2, of recompute and of compilation, and getting between them."""

from typing import Any

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from moe_parallel import _compat
from moe_parallel.models.wrappers import pretrained_in, unwrap


def find_layers(model: nn.Module) -> list[nn.Module]:
    """The outermost blocks that transformers itself marks as layers, in order, but for those of a vision tower."""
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
    """The text model's config as each layer sees it."""
    text = config.get_text_config()
    return list(text.per_layer_config) if getattr(text, "is_heterogeneous", False) else [text] * text.num_hidden_layers


def find_towers(model: nn.Module) -> list[nn.Module]:
    """The outermost modules with weights beside a language model's decoder and head. A batch may not reach them."""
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
    """The towers', and those of the modules around them, such as a learned separator between image and text."""
    towers = set(find_towers(model))
    around = [module for module in model.modules() if not towers.isdisjoint(module.modules())] if towers else []
    return [parameter for module in around for parameter in module.parameters(recurse=module in towers)]
