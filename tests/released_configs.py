"""Small configs of our own, spelled as releases spell theirs, and the full sizes of the models that recipes name.

To run the same tests on real releases too, set MOE_PARALLEL_TEST_CONFIGS to a folder of NAME/config.json.
"""

import json
import os
from pathlib import Path

from harness.shapes import MXFP4, RELEASES

_SIZES = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 8}
_SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 8, "eos_token_id": 1, "torch_dtype": "bfloat16"}
_ROUTED = _SIZES | {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 4096, "beta_fast": 32.0, "beta_slow": 1.0}
_LATENT = _ROUTED | {"n_routed_experts": 16, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT |= {"rope_theta": 1e4, "rope_scaling": {"type": "yarn", **_YARN}, "max_position_embeddings": 16384}
_BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_OWN_CODE = {"auto_map": {"AutoConfig": "configuration_own.Own", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}}

CONFIGS = {
    "rope_theta": _ROUTED | {"model_type": "qwen3_moe", "num_experts": 16, "rope_theta": 1e6, "rope_scaling": None},
    "yarn_and_fp8": _LATENT | {"model_type": "deepseek_v3", "quantization_config": _BLOCK_FP8},
    "another_name": _LATENT | {"model_type": "renamed", "architectures": ["DeepseekV3ForCausalLM"], **_OWN_CODE},
    "own_code": _ROUTED | {"model_type": "unknown", "architectures": ["OwnForCausalLM"], **_OWN_CODE},
    "layer_types_and_mxfp4": _SIZES
    | {"model_type": "gpt_oss", "num_local_experts": 16, "layer_types": ["sliding_attention", "full_attention"] * 4}
    | {"rope_theta": 1.5e5, "rope_scaling": {"rope_type": "yarn", **_YARN}, "max_position_embeddings": 16384}
    | {"quantization_config": MXFP4},
    "layer_pattern": _ROUTED
    | {"model_type": "nemotron_h", "hybrid_override_pattern": "MEM*EMEM", "n_routed_experts": 16}
    | {"mamba_num_heads": 8, "mamba_head_dim": 32, "moe_shared_expert_intermediate_size": 128},
    "text_config": {
        "model_type": "qwen3_5_moe",
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "text_config": _ROUTED | {"num_experts": 16, "layer_types": [*["linear_attention"] * 3, "full_attention"] * 2},
        "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2, "out_hidden_size": 128},
    },
}
if _real := os.environ.get("MOE_PARALLEL_TEST_CONFIGS"):
    _paths = sorted(Path(_real).glob("*/config.json"))
    CONFIGS |= {path.parent.name.rpartition("--")[2]: json.loads(path.read_bytes()) for path in _paths}
NOT_IN_TRANSFORMERS = {"own_code", "MiniMax-M3", "Kimi-K3"}

FULL_SIZES = {
    name: sizes | ({"quantization_config": MXFP4} if name.startswith("gpt-oss") else {})
    for name, sizes in RELEASES.items()
}


def write_config(settings, folder):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings, indent=2))
    return folder
