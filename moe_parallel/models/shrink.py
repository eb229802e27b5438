"""A small model of the same kind as a large one: its first layers, or all its sizes cut down."""

import copy
import re
from typing import Any

import torch
from transformers import PretrainedConfig, PreTrainedModel

from moe_parallel.models.build import build_empty, truncate
from moe_parallel.models.layers import find_layers
from moe_parallel.models.moe.find import find_experts

_MOST_LAYERS = 6
_VOCABULARY = 320
_HEAD = 16
# The widest that a setting may stay, by the first pattern that its name has.
_WIDTHS = {
    r"vocab_size": _VOCABULARY,
    r"(intermediate|ffn(_hidden)?|ff|expert|expert_hidden|mlp)_(size|dim)|d_ff|ffn_dim": 32,
    r"lora_rank|latent_size|low_rank": 32,
    r"qk_(no|ro)pe_head_dim": _HEAD // 2,
    r"head_dim|d_head|kv_channels|d_state|state_size|head_size": _HEAD,
    r"chunk_size": 16,
    r"sliding_window$": 12,
    r"^depth$": 1,
    r"^floor_scale$": 4,
}
FEW_HEADS_AND_EXPERTS = {
    r"^(num|n)_(local_|routed_)?experts$|moe_num_experts|zero_expert_num": 8,
    r"^(num_experts_per_tok|moe_top_?k|moe_k|top_k_experts|topk_group|n_group|num_(expert_)?group)": 2,
    r"^num_(attention_)?heads$|^n_heads$|linear_num_value_heads": 4,
    r"num_key_value_heads|linear_num_key_heads|index_num_heads": 2,
    # So few that an example of twenty tokens loses keys to an indexer, has pooled ones, and outgrows a position bias.
    r"^index_topk$": 3,
    r"^index_(topk_blocks|block_size|compression|num_local_tokens|num_sink_tokens)$": 2,
    r"^(indexer_budget|sliding_window_size|rel_extent|log_scaling_n_floor)$": 8,
    r"^index_pool_size$": 12,
    r"^heavily_compressed_attention$": 6,
}


def layers_needed(config: PretrainedConfig) -> int:
    """Return how many first layers it takes to include experts and every kind of layer that occurs early."""
    return layers_with_every_kind(build_empty(copy.deepcopy(config), torch.float32), among=_MOST_LAYERS)


def layers_with_every_kind(model: PreTrainedModel, among: int | None = None) -> int:
    """Return how many first layers it takes to include experts and every kind of layer.

    With `among`, only the kinds that occur in the first `among` layers count.
    """
    layers, types = find_layers(model), getattr(model.config.get_text_config(), "layer_types", None) or []
    kinds = [
        (frozenset(map(_kind, layer.modules())), *types[number : number + 1]) for number, layer in enumerate(layers)
    ]
    sparse = next((number for number, layer in enumerate(layers) if find_experts(layer)), 0)
    return max(2, sparse + 1, *(kinds.index(kind) + 1 for kind in kinds[:among]))


def _kind(module: Any) -> tuple[str, bool]:
    return type(module).__name__, getattr(module, "is_kv_shared_layer", False)


def shrunk(
    config: PretrainedConfig, limits: dict[str, int] | None = None, layers: int | None = None
) -> PretrainedConfig:
    """Return the config of a narrow, shallow model of the same kind, with a small vocabulary.

    The numbers of heads and experts are kept, because the layout depends on them, unless `limits` caps them.
    """
    config = type(config).from_dict(_narrowed(config.to_dict(), _WIDTHS | (limits or {})))
    truncate(config, layers or layers_needed(config))
    return config


def _narrowed(before: dict[Any, Any], limits: dict[str, int]) -> dict[Any, Any]:
    settings = dict(before)
    for name, value in before.items():
        limit = next((limit for pattern, limit in limits.items() if re.search(pattern, str(name))), None)
        if isinstance(value, dict):
            settings[name] = _narrowed(value, limits)
        elif limit and type(value) is int:
            settings[name] = min(value, limit)
        elif limit and isinstance(value, list) and all(type(item) is int for item in value):
            settings[name] = [min(item, limit) for item in value]
        elif name == "time_step_limit" and value:  # one release's 1e308 is too large for transformers' own code
            settings[name] = [min(item, 1e30) for item in value]
        elif re.search(r"token_(id|index)$", str(name)) and value is not None:
            settings[name] = 1

    # What follows from those.
    heads = next((settings[name] for name in ("num_attention_heads", "num_heads", "n_heads") if name in settings), 4)
    width = _HEAD * (heads if isinstance(heads, int) else 4)
    rotary = settings.get("qk_rope_head_dim") or 0
    derived = dict.fromkeys(
        ("hidden_size", "d_model", "out_hidden_size", "adapter_in_dim", "adapter_out_dim", "adapter_input_size"), width
    )
    derived |= dict.fromkeys(("mamba_n_heads", "mamba_num_heads"), width * before.get("mamba_expand", 2) // _HEAD)
    derived["qk_head_dim"] = rotary + (settings.get("qk_nope_head_dim") or 0)
    derived["first_k_dense_replace"] = min(before.get("first_k_dense_replace") or 0, 1)
    if before.get("num_key_value_heads") == before.get("num_attention_heads"):
        derived["num_key_value_heads"] = heads
    if rotary and before.get("head_dim") == before["qk_rope_head_dim"]:
        derived["head_dim"] = rotary
    return settings | {name: value for name, value in derived.items() if name in settings}
