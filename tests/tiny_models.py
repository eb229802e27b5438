"""Tiny models with random weights, and a tokenizer for them."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

logging.disable_progress_bar()

VOCAB = 263
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,
    "pad_token_id": None,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
QWEN = {"intermediate_size": 28, "moe_intermediate_size": 10}
ROUTED = {"moe_intermediate_size": 10, "num_experts": 4, "num_experts_per_tok": 2}
GATED_DELTA = ROUTED | {"shared_expert_intermediate_size": 20, "head_dim": 8, "linear_num_key_heads": 2}
GATED_DELTA |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 6}
GATED_DELTA |= {"initializer_range": 0.08}  # with more, rounding the weights moves a gradient by 3e-5
GATED_DELTA |= {"num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"]}
INDEXED = {**QWEN, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "index_topk": 4}
INDEXED |= {"first_k_dense_replace": 1, "num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 8}
INDEXED |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8, "index_head_dim": 8, "index_n_heads": 32}
BIASED = {**QWEN, "n_routed_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "swa_head_dim": 8, "d_rel": 4}
BIASED |= {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "layer_types": ["hybrid_sliding", "hybrid"]}
BIASED |= {"sliding_window_size": 4, "rel_extent": 6, "log_scaling_n_floor": 3, "unpadded_vocab_size": VOCAB}
# Mixtral's gate_up_proj is square, where a transpose hides. Qwen2's shared gate has fewer rows than there are ranks.
CONFIGS = {
    "mixtral": ("mixtral", {"intermediate_size": 12, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2": ("qwen2_moe", {**QWEN, "shared_expert_intermediate_size": 20, "num_experts": 6, "num_experts_per_tok": 3}),
    "qwen3": (
        "qwen3_moe",
        {**QWEN, "num_experts": 5, "num_experts_per_tok": 2, "norm_topk_prob": True, "head_dim": 8}
        | {"num_hidden_layers": 4, "mlp_only_layers": [2]},
    ),
    "granite": (
        "granitemoe",
        {"intermediate_size": 18, "num_local_experts": 8, "num_experts_per_tok": 4, "tie_word_embeddings": True}
        | {"logits_scaling": 6.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.3},
    ),
    "sixty": (
        "qwen2_moe",
        {**QWEN, "shared_expert_intermediate_size": 20, "num_experts": 60, "num_experts_per_tok": 4},
    ),
    "dense": ("llama", {"intermediate_size": 28}),
    "capped": ("gemma2", {"intermediate_size": 28, "head_dim": 8, "final_logit_softcapping": 1.5}),
    "gpt_oss": ("gpt_oss", {"intermediate_size": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}),
    "llama4": (
        "llama4_text",
        {"intermediate_size": 10, "intermediate_size_mlp": 20, "num_local_experts": 4, "head_dim": 8}
        | {"no_rope_layers": [1, 0], "attention_chunk_size": 4, "floor_scale": 3},
    ),
    "jetmoe": ("jetmoe", {"intermediate_size": 12, "num_local_experts": 4, "kv_channels": 8}),
    "hybrid": (
        "lfm2_moe",
        {**QWEN, "num_experts": 4, "num_experts_per_tok": 2, "num_dense_layers": 0}
        | {"layer_types": ["conv", "full_attention"]},
    ),
    "deepseek": (
        "deepseek_v3",
        {**QWEN, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
        | {"first_k_dense_replace": 1, "num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 8}
        | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
    ),
    # Their indexers drop keys within a few tokens. They have many heads, or else scores of zero would tie.
    "indexed": ("deepseek_v32", INDEXED),
    "unpackable": ("deepseek_v32", INDEXED | {"attention_dropout": 1e-12, "index_topk": 2048}),
    "glm5": ("glm_moe_dsa", INDEXED | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}),
    "hy4": ("hy_v4", INDEXED | {"mlp_layer_types": ["dense", "sparse"], "indexer_types": ["full", "shared"]}),
    "deepseek4": (
        "deepseek_v4",
        {"moe_intermediate_size": 10, "n_routed_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 1}
        | {"head_dim": 8, "qk_rope_head_dim": 4, "q_lora_rank": 12, "o_groups": 2, "o_lora_rank": 6, "hc_mult": 2}
        | {"index_head_dim": 8, "index_n_heads": 32, "index_topk": 2, "sliding_window": 4, "num_hidden_layers": 3}
        | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention"]}
        | {"compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 5}}
        | {"mlp_layer_types": ["hash_moe", "moe", "moe"]},
    ),
    "qwen4": (
        "qwen4_moe_text",
        GATED_DELTA
        | {"layer_types": ["linear_attention", "indexed_attention"], "num_hidden_layers": 2, "hc_lowrank": 4}
        | {"indexer_n_heads": 32, "indexer_head_dim": 8, "indexer_budget": 4, "indexer_compress_ratio": 2}
        | {"ple_layer_ids": [1], "ple_embed_dim": 8, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
        | {"split_ngram_parts": 2},
    ),
    "minimax3": (
        "minimax_m3_vl_text",
        {"intermediate_size": 10, "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "rotary_dim": 4}
        | {"dense_intermediate_size": 20, "shared_intermediate_size": 10, "index_n_heads": 2, "index_head_dim": 8}
        | {"index_block_size": 2, "index_topk_blocks": 2, "layer_types": ["full_attention", "indexed_attention"]},
    ),
    # Its second indexer chooses within the pool of its first.
    "kolibri": (
        "kolibri1_1",
        {**QWEN, **ROUTED, "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 16, "index_num_heads": 16}
        | {"num_hidden_layers": 3, "layer_types": ["sliding_attention", *["indexed_attention"] * 2]}
        | {"index_layers": [1], "kv_source_layers": [0, 1, 1], "sliding_window": 4, "mlp_only_layers": []}
        | {"index_topk": 2, "index_pool_size": 8, "index_compression": 2}
        | {"index_num_local_tokens": 1, "index_num_sink_tokens": 1},
    ),
    # These two have convolutions everywhere, and a position bias that grows with the position.
    "inkling": ("inkling_text", BIASED),
    "inkling2": ("inkling2_text", BIASED | {"n_layers_per_attn_res_block": 1}),
    "beam": ("beam", {**QWEN, **ROUTED, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]}),
    "ernie": ("ernie4_5_moe", {**QWEN, "moe_num_experts": 4, "moe_k": 2, "moe_layer_start_index": 0}),
    "mimo": (
        "mimo_v2_flash",
        {**QWEN, "n_routed_experts": 4, "num_experts_per_tok": 2, "head_dim": 12, "v_head_dim": 8, "sliding_window": 4}
        | {"num_key_value_heads": 1},
    ),
    "qwen3_5": ("qwen3_5_moe_text", GATED_DELTA),
    "qwen3_next": ("qwen3_next", GATED_DELTA),
    "nemotron": (
        "nemotron_h",
        {**QWEN, "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_shared_expert_intermediate_size": 20}
        | {"layers_block_type": ["mamba", "moe", "attention", "mamba"], "num_hidden_layers": 4, "head_dim": 8}
        | {"mamba_num_heads": 4, "mamba_head_dim": 6, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 8},
    ),
    "kimi_linear": (
        "kimi_linear",
        {**QWEN, **ROUTED, "layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 4}
        | {"linear_num_heads": 4, "linear_head_dim": 8, "kv_lora_rank": 8}
        | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
    ),
    "bailing": (
        "bailing_hybrid",
        {**QWEN, **ROUTED, "layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 4}
        | {"n_group": 1, "topk_group": 1, "moe_shared_expert_intermediate_size": 10, "linear_head_dim": 8}
        | {"kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
    ),
    # These three have recurrent blocks that run example by example.
    "jamba": (
        "jamba",
        {"intermediate_size": 12, "num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1}
        | {"mamba_d_state": 4},
    ),
    "minimax": ("minimax", {"intermediate_size": 12, "num_local_experts": 4, "head_dim": 8, "block_size": 4}),
    "zaya": ("zaya", {"moe_intermediate_size": 10, "num_experts": 4, "head_dim": 8, "router_hidden_size": 8}),
    # Its last two layers use the keys and values of the first two, and its full attention has one of each.
    "gemma4": (
        "gemma4_text",
        {**QWEN, "enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "num_hidden_layers": 4}
        | {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2, "sliding_window": 5}
        | {"head_dim": 8, "global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 16},
    ),
}
HYBRIDS = ("qwen3_5", "qwen3_next", "nemotron", "kimi_linear", "hybrid", "jamba", "minimax", "zaya")
FAMILIES = ("mixtral", "qwen2", "qwen3", "granite")
# The date is fixed: with today's, a test's tokens and so its outcome would change from day to day.
CHAT_TEMPLATE = (
    "<s>03 Feb{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
DATED_TEMPLATE = CHAT_TEMPLATE.replace("03 Feb", "{{ strftime_now('%d %b') }}")

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def build(name, **overrides):
    model_type, settings = CONFIGS[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **{**COMMON, **settings, **overrides}))
    with torch.no_grad():
        # Norms, biases and a router's correction start as constants, which a loader that skipped them would match.
        for key, tensor in model.state_dict().items():
            if key.endswith(("A_log", "dt_bias")):  # as they start, a state would be forgotten before it could leak
                tensor.normal_(-0.5, 0.5)
            elif name == "gemma4" and key.endswith("q_norm.weight"):  # its attention has no scale but this
                tensor.normal_(0.3, 0.03)
            elif key.endswith("tid2eid"):  # the experts that each token id is routed to
                tensor.copy_(torch.rand(len(tensor), 4).argsort(1)[:, : tensor.shape[1]])
            elif key.endswith("position_bias") or (tensor.ndim == 1 and tensor.is_floating_point()):
                tensor += 0.1 * torch.randn_like(tensor)
    return model


def tokenizer():
    """Bytes, with one merge that can span the end of a prompt, and a start token."""
    alphabet = ["<s>", "</s>", "<turn>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), ":Ġ"]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(alphabet)}, [(":", "Ġ")]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    core.add_special_tokens(alphabet[:4])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT_TEMPLATE, **special)


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return str(folder)
