"""The sizes of released models, so that a benchmark needs no download."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

# What shrinks, and what stays.
SHAPES = {
    "mixtral": (
        {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 32000},
        {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "qwen3": (
        {"hidden_size": 2048, "moe_intermediate_size": 768, "vocab_size": 151936},
        {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    ),
}
_KEY_VALUE_HEADS = {"mixtral": 8, "qwen3": 4}

# The three that the GPU benchmark trains. What is not named here is the default of the family's config class.
RELEASES: dict[str, dict[str, Any]] = {
    "qwen3": {
        **SHAPES["qwen3"][0],
        **SHAPES["qwen3"][1],
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
    },
    "gpt-oss": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "qwen3.5": {"model_type": "qwen3_5_moe_text"},
}


def released_config(name: str) -> Any:
    """That of Qwen3-30B-A3B, GPT-OSS-20B, or the language model of Qwen3.5-35B-A3B."""
    return AutoConfig.for_model(**RELEASES[name])


def save_shape(name: str, layers: int, shrink: int, folder: Path) -> None:
    """With random weights."""
    widths, fixed = SHAPES[name]
    widths = {**widths, "num_attention_heads": 32, "num_key_value_heads": _KEY_VALUE_HEADS[name]}
    sizes = {key: max(1, size // shrink) for key, size in widths.items()}
    torch.manual_seed(0)
    config = AutoConfig.for_model(**fixed, **sizes, head_dim=128, num_hidden_layers=layers)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
