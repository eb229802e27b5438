"""Finding the modules around the experts, such as routers and attention, by their structure instead of their names."""

import functools
import inspect
import re
from typing import Any

from torch import nn
from transformers import PretrainedConfig

from moe_parallel.models.moe.find import count_experts, find_experts

# A block that takes any of these looks at other tokens.
TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "moe_top_k")
_MIXER_ARGUMENTS = {"attention_mask", "position_embeddings", "cache", "past_key_values", "cache_params", "layer_past"}


def find_routers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the routers by name. A router is a sibling of the experts whose only matrix has a row per expert."""
    routers = {}
    for name, experts in find_experts(model).items():
        block = name.rpartition(".")[0]
        for child, module in model.get_submodule(block).named_children():
            others = "lora_|modules_to_save|_bias$"
            matrices = [p for key, p in module.named_parameters() if p.ndim == 2 and not re.search(others, key)]
            if module is not experts and len(matrices) == 1 and len(matrices[0]) == count_experts({name: experts}):
                routers[f"{block}.{child}"] = module
    return routers


def top_k_of(config: PretrainedConfig) -> int:
    """Return how many experts each token is routed to. The families' configs have several names for this setting."""
    parts = (config, getattr(config, "ffn_config", None))
    found = next(filter(None, (getattr(part, name, None) for part in parts for name in TOP_K_NAMES)), 1)
    return max(found) if isinstance(found, list | tuple) else found


def is_attention(block: nn.Module) -> bool:
    """Whether a child of a decoder layer mixes tokens: fused, latent and linear attention alike."""
    return not _MIXER_ARGUMENTS.isdisjoint(inspect.signature(type(block).forward).parameters)


def find_attention(layer: nn.Module) -> list[nn.Module]:
    """Return the outermost blocks in a decoder layer that mix tokens."""
    return [
        block for child in layer.children() for block in ([child] if is_attention(child) else find_attention(child))
    ]


def attends(module: nn.Module) -> bool:
    """Whether the module or one of its submodules calls transformers' attention interface."""
    classes: set[Any] = {type(inner) for inner in module.modules()}
    return any("ALL_ATTENTION_FUNCTIONS" in names_in(each) for each in classes)


def is_selector(module: nn.Module) -> bool:
    """Whether a module within a layer selects or pools the keys of a sparse attention: an indexer or a compressor."""
    if not is_attention(module) or attends(module):
        return False
    module_class: Any = type(module)
    return any(re.search("topk|compress", name) for name in names_in(module_class))


@functools.cache
def names_in(module_class: type) -> frozenset[str]:
    """Return the global names and the attributes that a class's own methods use."""
    methods = (inspect.unwrap(method) for _, method in inspect.getmembers(module_class, inspect.isfunction))
    own = (method for method in methods if inspect.isfunction(method) and not method.__module__.startswith("torch."))
    return frozenset(name for method in own for name in method.__code__.co_names)
