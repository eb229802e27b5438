"""The adapters that vLLM 0.36 and SGLang 1.0 load in their default setup. docs/serving.md says what was checked.

Both servers skip a tensor for which they have no module, and then answer with only part of the adapter or none of it.
So any adapter that a server is not known to apply is refused here.
"""

import re

from transformers import PretrainedConfig, PreTrainedModel

from moe_parallel.lora.factors import Factors
from moe_parallel.lora.per_expert import EXPERT
from moe_parallel.models.layers import find_layers
from moe_parallel.models.moe.find import find_experts, has_interface
from moe_parallel.models.moe.spec import ExpertsSpec
from moe_parallel.models.moe.structure import find_routers
from moe_parallel.models.wrappers import base_name
from moe_parallel.pretrained.other_layouts import MIXTRAL_NAMES

SERVERS = {"vllm": "vLLM", "sglang": "SGLang"}

# For each form, the model types whose adapters the server's own code has been seen to take whole. That of per-expert is
# llama.cpp's converter.
CHECKED = {
    "vllm": {
        *("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_vl_moe", "gpt_oss"),
        *("mixtral", "granitemoe", "granitemoeshared", "deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite"),
        *("gemma4_text", "olmoe", "phimoe", "minimax_m2", "nemotron_h", "ernie4_5_moe"),
    },
    "sglang": {
        *("qwen3_moe", "qwen3_5_moe", "qwen3_vl_moe", "gpt_oss", "mixtral", "granitemoe", "gemma4_text", "olmoe"),
        "minimax_m2",
    },
    "per-expert": {"qwen2_moe", "qwen3_moe", "qwen3_5_moe", "mixtral", "granitemoe", "glm4_moe", "olmoe", "minimax_m2"},
}
# The classes for which vLLM takes the experts' adapters fused, as PEFT has them, and refuses the per-expert form.
VLLM_FUSED = {
    *("GptOssForCausalLM", "Qwen3VLMoeForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"),
    *("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"),
}

_SGLANG_MODULES = {
    *("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "gate_proj", "up_proj", "gate_up_proj", "down_proj"),
    *("q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "kv_b_proj"),
}
_SGLANG_QWEN3_5_MODULES = _SGLANG_MODULES | {"in_proj_qkv", "in_proj_z", "out_proj"}
# SGLang joins each of these groups into one layer, and fails or skips them all if one is missing.
_SGLANG_GROUPS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
)
# It takes a gated delta net's in_proj_qkv in three parts.
DELTA_NET_PARTS = ("in_proj_q", "in_proj_k", "in_proj_v")


def unservable(model: PreTrainedModel, server: str, weights: list[str]) -> dict[str, str]:
    """Map each of the `weights` whose adapter the server would ignore or refuse to a description of its kind."""
    routers = tuple(f"{base_name(name)}." for name in find_routers(model))
    experts = {base_name(name): module for name, module in find_experts(model).items()}
    layers = set(find_layers(model))
    in_layers = tuple(f"{name}." for name, module in model.named_modules() if module in layers)

    family = model.config.model_type
    in_sglang = _SGLANG_QWEN3_5_MODULES if family.startswith("qwen3_5") else _SGLANG_MODULES

    def kind(weight: str) -> str | None:
        owner = weight.rpartition(".")[0]
        if owner in experts and (server, family) == ("vllm", "granitemoehybrid"):
            return "this family's experts"
        if owner in experts:
            has_gate = ExpertsSpec.of(experts[owner]).has_gate
            return None if has_gate or server != "sglang" else "experts with no gate"
        if weight.startswith(routers):
            return "a router"
        if not weight.startswith(in_layers):
            return "an embedding, a head or a tower"
        if any(owner.startswith(f"{name}.") for name in experts if not has_interface(experts[name])):
            return "experts of this form"
        if server == "sglang" and owner.rpartition(".")[2] not in in_sglang:
            return "this kind of layer"
        return None

    return {weight: found for weight in weights if (found := kind(weight))}


def with_whole_groups(model: PreTrainedModel, server: str, adapters: dict[str, Factors]) -> dict[str, Factors]:
    """Add a zero adapter to each weight that the server fuses with an adapted weight."""
    filled = dict(adapters)
    for weight, factors in adapters.items():
        owner = weight.rpartition(".")[0]
        if factors.a.ndim == 3:
            experts = model.get_submodule(owner)
            spec = ExpertsSpec.of(experts)
            shapes = {f"{owner}.{name}": spec.shape(getattr(experts, name))[1:] for name in spec.projections}
        else:
            block, _, leaf = owner.rpartition(".")
            group = next((group for group in _SGLANG_GROUPS if leaf in group and server == "sglang"), ())
            found = {name: getattr(model.get_submodule(block), name, None) for name in group}
            shapes = {f"{block}.{name}.weight": layer.weight.shape for name, layer in found.items() if layer}
        filled |= {name: Factors.zeros(factors, *shape) for name, shape in shapes.items() if name not in filled}
    return filled


def in_servers_names(model: PreTrainedModel, server: str, stored: dict[str, Factors]) -> dict[str, Factors]:
    """Rename per-expert adapters from the checkpoint's module names to the names that the server expects."""
    usual = {theirs: ours for ours, theirs in MIXTRAL_NAMES.items()}
    renames = server == "sglang" or model.config.model_type.startswith("granitemoe")
    renamed: dict[str, Factors] = {}
    for name, factors in stored.items():
        block, _, leaf = name.rpartition(".")
        if server == "sglang" and leaf == "in_proj_qkv":
            parts = delta_net_rows(model.config.get_text_config()).items()
            renamed |= {f"{block}.{part}": factors.rows(rows) for part, rows in parts}
        elif renames and EXPERT.fullmatch(name):
            renamed[f"{block}.{usual.get(leaf, leaf)}"] = factors
        else:
            renamed[name] = factors
    return renamed


def sglang_targets(targets: list[str]) -> list[str]:
    """Return `targets` with the input projections of a gated delta net renamed to SGLang's fused `in_proj_qkvz`.

    SGLang reads only the last component of a name, and needs the name of the layer into which it fuses the parts.
    """
    return sorted({re.sub(r"\bin_proj_[qkvz]$", "in_proj_qkvz", name) for name in targets})


def delta_net_rows(config: PretrainedConfig) -> dict[str, slice]:
    keys = config.linear_key_head_dim * config.linear_num_key_heads
    return dict(zip(DELTA_NET_PARTS, (slice(keys), slice(keys, 2 * keys), slice(2 * keys, None)), strict=True))
