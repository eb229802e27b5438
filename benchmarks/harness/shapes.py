"""The sizes of released models, so that a benchmark needs no download."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

# What shrinks, and what stays.
SHAPES: dict[str, tuple[dict[str, int], dict[str, Any]]] = {
    "mixtral": (
        {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 32000},
        {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2},
    ),
    "qwen3": (
        {"hidden_size": 2048, "moe_intermediate_size": 768, "vocab_size": 151936},
        {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    ),
    "qwen3.5": (
        {"hidden_size": 2048, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
        | {"vocab_size": 248320, "linear_num_key_heads": 16, "linear_num_value_heads": 32},
        {"model_type": "qwen3_5_moe_text"},
    ),
}
_ATTENTION = {"mixtral": (32, 8, 128), "qwen3": (32, 4, 128), "qwen3.5": (16, 2, 256)}  # heads, key heads, head size

_COMPRESSED = ["compressed_sparse_attention", "heavily_compressed_attention"]
# Those that the benchmarks train. What is not named here is the default of the family's config class.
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
    "glm-5": {"model_type": "glm_moe_dsa"},
    "deepseek-v4": {
        "model_type": "deepseek_v4",
        "layer_types": ["sliding_attention"] * 2 + [*_COMPRESSED * 20, _COMPRESSED[0]],
    },
    "gpt-oss-120b": {"model_type": "gpt_oss", "num_hidden_layers": 36, "num_local_experts": 128},
}
RELEASES["qwen3-235b"] = RELEASES["qwen3"] | {"hidden_size": 4096, "moe_intermediate_size": 1536}
RELEASES["qwen3-235b"] |= {"num_hidden_layers": 94, "num_attention_heads": 64}
MXFP4 = {"quant_method": "mxfp4"}  # the quantization_config of GPT-OSS


def released_config(name: str) -> Any:
    """Return the config of a released model by its short name in `RELEASES`.

    "qwen3" is Qwen3-30B-A3B, "gpt-oss" is GPT-OSS-20B, "deepseek-v4" is DeepSeek-V4-Flash, and "qwen3.5" is the
    language model of Qwen3.5-35B-A3B.
    """
    return AutoConfig.for_model(**RELEASES[name])


def save_shape(name: str, layers: int, shrink: int, folder: Path) -> None:
    """Save a model with random weights and the named sizes to `folder`. Its widths are divided by `shrink`."""
    widths, fixed = SHAPES[name]
    heads, key_heads, head_size = _ATTENTION[name]
    widths = {**widths, "num_attention_heads": heads, "num_key_value_heads": key_heads}
    sizes = {key: max(1, size // shrink) for key, size in widths.items()}
    torch.manual_seed(0)
    config = AutoConfig.for_model(**fixed, **sizes, head_dim=head_size, num_hidden_layers=layers)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
