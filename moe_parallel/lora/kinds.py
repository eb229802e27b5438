"""Sorting a model's parameters into attention, MLP, experts and routers: for `--use_lora`, and to say what trains."""

from collections import Counter

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from moe_parallel.errors import some, warn
from moe_parallel.models.layers import find_layers
from moe_parallel.models.moe.find import find_experts, projections_of
from moe_parallel.models.moe.frozen import logical_parameters
from moe_parallel.models.moe.structure import find_routers, is_attention

ATTENTION, MLP, EXPERTS, ROUTERS, OTHER = "attention", "shared experts and MLPs", "routed experts", "routers", "other"


def module_kinds(model: nn.Module) -> dict[nn.Module, str]:
    kinds = dict.fromkeys(model.modules(), OTHER)
    for layer in find_layers(model):
        for block in layer.children():
            if any(parameter.ndim > 1 for parameter in block.parameters()):
                kinds.update(dict.fromkeys(block.modules(), ATTENTION if is_attention(block) else MLP))
    for found, kind in ((find_routers(model), ROUTERS), (find_experts(model), EXPERTS)):
        for module in found.values():
            kinds.update(dict.fromkeys(module.modules(), kind))
    return kinds


def targets_of(model: nn.Module, use_lora: str) -> dict[str, list[str]]:
    """Return the `target_modules` and `target_parameters` that "attn-only", "mlp-only" or "all" stands for."""
    wanted = {"attn-only": [ATTENTION], "mlp-only": [MLP], "all": [ATTENTION, MLP]}[use_lora]
    kinds = module_kinds(model)
    # A projection to one value is a shared expert's gate, which belongs to the routing.
    linear = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Linear) and m.out_features > 1]
    # A state-space mixer reads these two layers' weights without calling them, which would pass an adapter by.
    mixers = [module for module in model.modules() if hasattr(module, "conv1d") and hasattr(module, "D")]
    bypassed = {getattr(mixer, name, None) for mixer in mixers for name in ("out_proj", "dt_proj")}
    # A block-diagonal layer's weight is not the matrix that it multiplies by.
    bypassed |= {module for _, module in linear if hasattr(module, "n_groups")}
    if lost := _renamed_on_load(model, {name: module for name, module in linear if kinds[module] in wanted}):
        warn(
            f"PEFT would not find an adapter of {some(lost)} when it loads the saved adapter, so these layers get none."
        )
    bypassed |= set(lost.values())
    experts = find_experts(model) if MLP in wanted else {}
    return {
        "target_modules": [name for name, module in linear if kinds[module] in wanted and module not in bypassed],
        "target_parameters": [
            f"{name}.{projection}" for name in experts for projection in projections_of(experts[name])
        ],
    }


def describe_trainable(model: nn.Module) -> str:
    counts: Counter[str] = Counter()
    kinds = {p: kind for module, kind in module_kinds(model).items() for p in module.parameters(recurse=False)}
    for parameter, kind in kinds.items():
        counts[kind] += parameter.numel() * parameter.requires_grad
    total = sum(parameter.numel() for parameter in logical_parameters(model))
    parts = ", ".join(f"{kind} {counts[kind]:,}" for kind in (ATTENTION, EXPERTS, MLP, ROUTERS, OTHER) if counts[kind])
    return f"{counts.total():,} of {total:,} parameters: {parts}"


def _renamed_on_load(model: nn.Module, layers: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Return the layers whose adapter keys PEFT would rename when it loads them.

    PEFT applies a family's renamings for old checkpoints to an adapter's keys, and a few match current names too.
    """
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
    keys = {name: f"base_model.model.{name}.lora_A.weight" for name in layers}
    return {name: layers[name] for name, key in keys.items() if rename_source_key(key, renamings, [])[0] != key}
