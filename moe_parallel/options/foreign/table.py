"""The table of other tools' keys and their rules. `as_markdown` renders it for docs/other-tools.md."""

from collections.abc import Iterator, Mapping

from moe_parallel.options.foreign import datasets, methods, special
from moe_parallel.options.foreign.rules import (
    IDLE,
    NO_EQUIVALENT,
    Rule,
    adds,
    by_name,
    differs,
    in_environment,
    nested,
    refused,
    same_as,
    switch,
)

_NESTED_QUANTIZATION = differs("the scales of 4-bit weights are not quantized a second time")
_PAD_TOKEN = differs("padding needs no pad token, and the export keeps the tokenizer's own")

_MODEL = {
    "base_model": same_as("model_name_or_path"),
    "dtype torch_dtype": special.dtype,
    "bf16": special.bf16,
    "fp16": special.fp16,
    "tf32": special.tf32,
    "attn_implementation": special.attention,
    "model_init_kwargs": nested(
        {
            "dtype torch_dtype": special.dtype,
            "attn_implementation": special.attention,
            "trust_remote_code": same_as("trust_remote_code"),
            "output_router_logits": special.router_logits,
            "router_aux_loss_coef": same_as("router_aux_loss_coef"),
            "use_cache device_map low_cpu_mem_usage experts_implementation use_kernels": IDLE,
            "revision": same_as("model_revision"),
            "rope_scaling rope_parameters rope_theta max_position_embeddings": special.config_override,
            "token": in_environment("HF_TOKEN"),
        }
    ),
    "model_config overrides_of_model_config": nested(
        {
            "output_router_logits": special.router_logits,
            "router_aux_loss_coef": same_as("router_aux_loss_coef"),
            "use_cache": IDLE,
        },
        others=special.config_override,
    ),
    "rope_scaling": special.rope_scaling,
    "tokenizer_config base_model_config": special.must_equal("model_name_or_path", "base_model"),
    "revision_of_model": same_as("model_revision"),
    "model_quantization_config": refused("Use quantize_experts instead.", "Mxfp4Config", "FineGrainedFP8Config"),
    "model_quantization_config_kwargs": nested({"dequantize": switch("quantize_experts", "none")}),
    "load_in_8bit": special.load_in_8bit,
    "bnb_4bit_quant_type": refused("The only 4-bit type is nf4.", "nf4"),
    "bnb_config_kwargs": nested(
        {
            "bnb_4bit_quant_type": refused("The only 4-bit type is nf4.", "nf4"),
            "bnb_4bit_use_double_quant": _NESTED_QUANTIZATION,
            "bnb_4bit_compute_dtype": differs("the experts compute in the model's dtype", "bfloat16", "torch.bfloat16"),
            "bnb_4bit_quant_storage": IDLE,
        }
    ),
    "gptq qat fp8 nvfp4_merge_aware": refused("Only frozen experts can be quantized. Use quantize_experts."),
    "unfrozen_parameters": special.unfrozen_parameters,
    "model_type type_of_model": special.model_class,
    "tokenizer_type": differs("the tokenizer's config decides its class", "AutoTokenizer"),
    "quantize_moe_experts": differs("4-bit quantization always applies to the routed experts, and only to them", True),
    "use_bnb_nested_quant": _NESTED_QUANTIZATION,
    "tokenizer_use_fast low_cpu_mem_usage use_cache experimental_skip_move_to_device bnb_4bit_quant_storage": IDLE,
    "processor_type skip_prepare_dataset": IDLE,
}

_DATA = {
    "dataset_name": datasets.dataset_name,
    "dataset_config dataset_train_split dataset_test_split": datasets.of_dataset_name,
    "datasets": datasets.dataset_list("data_path"),
    "test_datasets": datasets.dataset_list("eval_data_path"),
    "val_set_size test_split_size": special.held_out,
    "dataset_text_field": datasets.column("text"),
    "max_length sequence_len seq_length": special.max_length,
    "sample_packing": same_as("packing"),
    "shuffle_merged_datasets": differs("each epoch shuffles all sources together, unless shuffle is false", True),
    "curriculum_sampling": switch("shuffle", "false"),
    "train_on_inputs": same_as("train_on_prompt"),
    "assistant_only_loss completion_only_loss": special.trained_tokens,
    "chat_template": special.chat_template,
    "chat_template_jinja": same_as("chat_template"),
    "chat_template_path": special.chat_template_path,
    "tokens": special.plain_tokens,
    "special_tokens": nested(
        {
            "eos_token": special.eos_token,
            "additional_special_tokens": special.new_tokens,
            "bos_token unk_token": special.own_token,
            "pad_token": _PAD_TOKEN,
        }
    ),
    "data_seed": special.must_equal("seed"),
    "dataset_kwargs": nested(
        {"skip_prepare_dataset": refused("Give rows that have input_ids, which are used without further processing.")}
    ),
    "truncation_mode": refused("Truncation always keeps the start of an example.", "keep_start"),
    "excess_length_strategy": special.excess_length,
    "packing_strategy": special.packing_strategy,
    "pad_token": _PAD_TOKEN,
    "eot_tokens": differs("the trained end-of-turn token is always the one that the chat template writes"),
    "sample_packing_bin_size": differs("a packed sequence holds any number of examples"),
    "shuffle_dataset": special.shuffle_dataset,
    "dataloader_drop_last": refused("No example is dropped, so the last batch of an epoch may be smaller."),
    "group_by_length": refused("Batches are not padded, so grouping by length would save nothing."),
    "train_sampling_strategy": refused(
        "The order is either random or that of the file. Choose it with shuffle.", "random"
    ),
    "dataset_streaming streaming pretraining_dataset": refused(
        "Data is not streamed. Take a slice, as in train[:100000], which is cached."
    ),
    "default_system_message dataset_exact_deduplication": refused("Make this change in the data before training."),
    "ignore_data_skip": refused("A resumed run always continues at its position in the data, which takes no time."),
    "dataset_num_proc dataset_processes dataset_prepared_path padding_free pad_to_multiple_of": IDLE,
    "pad_to_sequence_len eval_packing eval_sample_packing sample_packing_group_size": IDLE,
    "multipack_real_batches remove_unused_columns label_names length_column_name": IDLE,
    "dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor": IDLE,
    "dataloader_multiprocessing_context dataloader_in_order": IDLE,
}

_LAYOUT = {
    "expert_parallel_size expert_model_parallel_size expert_parallel_degree": same_as("expert_degree"),
    "tensor_parallel_size tensor_model_parallel_size tensor_parallel_degree": same_as("tensor_degree"),
    "context_parallel_size context_parallel_degree sequence_parallel_degree": same_as("context_degree"),
    "dp_replicate_size data_parallel_replicate_degree": same_as("replicate_degree"),
    "expert_tensor_parallel_size": refused("Set use_tp_sharding, and give this size as expert_degree.", 1),
    "pipeline_model_parallel_size pipeline_parallel_degree": refused("There is no pipeline parallelism.", 1),
    "parallelism_config": refused("Use expert_degree, tensor_degree, context_degree and replicate_degree."),
    "gradient_checkpointing activation_checkpointing": special.checkpointing,
    "activation_offloading": special.activation_offloading,
    "fsdp": special.fsdp,
    "fsdp_config": nested(
        {
            "activation_checkpointing": switch("activation_checkpointing", "full"),
            "offload_params cpu_offload": special.offload_parameters,
            "version auto_wrap_policy transformer_layer_cls_to_wrap min_num_params sharding_strategy": IDLE,
            "reshard_after_forward state_dict_type final_state_dict_type cpu_ram_efficient_loading": IDLE,
            "sync_module_states use_orig_params limit_all_gathers forward_prefetch backward_prefetch": IDLE,
            "cpu_offload_pin_memory": IDLE,
        },
        prefix="fsdp_",
    ),
    "deepspeed": special.deepspeed,
    "use_cpu": special.use_cpu,
    "plugins": special.plugins,
    "dp_shard_size data_parallel_shard_degree fsdp_version local_rank ddp_backend": IDLE,
    "accelerator_config": nested(
        {
            "split_batches": refused("The batch size is always per rank."),
            "dispatch_batches even_batches use_seedable_sampler non_blocking": IDLE,
            "gradient_accumulation_kwargs": nested(
                {
                    "num_steps": same_as("gradient_accumulation_steps"),
                    "sync_each_batch adjust_scheduler": IDLE,
                    "sync_with_dataloader": differs("no step spans two epochs", True),
                }
            ),
            "use_configured_state": IDLE,
        }
    ),
    "ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ignore_bias_buffers": IDLE,
    "gradient_checkpointing_kwargs activation_checkpointing_kwargs torch_empty_cache_steps gc_steps": IDLE,
    "torch_compile_backend torch_compile_mode use_liger_kernel liger_kernel_config liger_rope liger_rms_norm": IDLE,
    "liger_rms_norm_gated liger_layer_norm liger_glu_activation liger_cross_entropy cut_cross_entropy": IDLE,
    "liger_fused_linear_cross_entropy chunked_cross_entropy tiled_mlp flash_attention sdp_attention": IDLE,
    "flex_attention xformers_attention eager_attention flex_attn_compile_kwargs fused_attn_kernel": IDLE,
    "gemma4_hybrid_attn_impl use_kernels use_sonicmoe use_dsv4_kernels": IDLE,
    "expert_parallel_num_nvl_bytes use_glm_dsa_kernels": IDLE,
    "expert_parallel_token_capacity": differs("the all-to-all has no capacity limit, and no token is dropped"),
    "dsv4_fp4_grouped_mode": differs("the activations are never quantized"),
    "llama4_linearized_experts": differs("the experts stay stacked, and LoRA adapts them as they are"),
    "experts_implementation lora_mlp_kernel lora_qkv_kernel lora_o_kernel": IDLE,
}

_OPTIMIZER = {
    "micro_batch_size": same_as("per_device_train_batch_size"),
    "eval_batch_size": same_as("per_device_eval_batch_size"),
    "num_train_epochs": same_as("num_epochs"),
    "max_steps": special.max_steps,
    "optim optimizer": special.optimizer,
    "lr": same_as("learning_rate"),
    "lr_scheduler": same_as("lr_scheduler_type"),
    "warmup_steps": same_as("num_warmup_steps"),
    "adam_beta1 adam_beta2": special.beta,
    "cosine_min_lr_ratio": special.cosine_floor,
    "batch_size global_batch_size": refused("Give micro_batch_size and gradient_accumulation_steps."),
    "embedding_lr embedding_lr_scale lr_groups loraplus_lr_ratio": refused(
        "Use learning_rates, which sets a learning rate for each pattern of parameter names."
    ),
    "optim_args optim_target_modules adam_beta3": refused("AdamW takes only betas, adam_epsilon and weight_decay."),
    "label_smoothing_factor": refused("Use MoESFTTrainer in Python, which supports it."),
    "neftune_noise_alpha": refused(NO_EQUIVALENT),
    "auto_find_batch_size": refused("Run moe-parallel plan to see what fits."),
    "average_tokens_across_devices": refused("The loss is always the mean over the tokens of all ranks.", True),
    "loss_type": refused("In supervised training, the loss is always the cross-entropy.", *methods.SFT_LOSSES),
    "full_determinism": refused(
        "A run is reproducible for a given seed and layout, but some GPU kernels are not deterministic."
    ),
    "loss_watchdog_threshold loss_watchdog_patience": differs("a high loss does not stop the run", "null"),
}

_LORA = {
    "use_peft": switch("use_lora", "all", "none"),
    "adapter": special.adapter,
    "lora_target_linear": special.target_linear,
    "lora_model_dir": same_as("adapter_name_or_path"),
    "peft_use_rslora": same_as("use_rslora"),
    "lora_task_type": refused("Only causal language models are supported.", "CAUSAL_LM"),
    "use_dora peft_use_dora lora_fan_in_fan_out relora relora_steps peft_layer_replication": refused(NO_EQUIVALENT),
    "peft_layers_to_transform": refused("Select the layers with a regular expression in lora_target_modules."),
    "peft_trainable_token_indices": special.trainable_tokens,
}

_METHODS = {
    "rl": methods.rl,
    **{keys: methods.of_a_method(name) for keys, name in methods.SETTING_OF.items()},
    "max_prompt_len max_prompt_length": differs("a prompt is limited only by max_seq_length"),
    "reward_model process_reward_model": refused("Train a reward model with MoETrainerMixin and TRL's trainer."),
    "kd_trainer": refused("Run moe-parallel distill, which runs the teacher model itself."),
    "vllm precompute_ref_log_probs precompute_ref_batch_size": IDLE,
}

_OUTPUT = {
    "run_name wandb_name trackio_run_name": same_as("label"),
    "evaluation_strategy": same_as("eval_strategy"),
    "evals_per_epoch": special.per_epoch("eval"),
    "saves_per_epoch": special.per_epoch("save"),
    "auto_resume_from_checkpoints": switch("resume_from_checkpoint", "true"),
    "use_tensorboard": adds("report_to", "tensorboard"),
    "use_wandb": adds("report_to", "wandb"),
    "wandb_project": special.tracker_project("wandb"),
    "trackio_project_name": special.tracker_project("trackio"),
    "project": in_environment("TRACKIO_PROJECT"),
    "wandb_entity": in_environment("WANDB_ENTITY"),
    "wandb_mode": in_environment("WANDB_MODE"),
    "wandb_run_id": in_environment("WANDB_RUN_ID"),
    "hub_token": in_environment("HF_TOKEN"),
    "hub_model_id": special.hub_model_id,
    "env": special.environment,
    "hub_revision": refused("The export is always uploaded to the main branch.", "main"),
    "eval_delay": refused(
        "Evaluations cannot be delayed, and each one counts for the best model. To start later, raise eval_steps."
    ),
    "use_mlflow use_comet": refused("Report to tensorboard, wandb or trackio."),
    "trackio_space_id trackio_bucket_id trackio_static_space_id": differs("trackio logs only to this machine"),
    "wandb_watch wandb_log_model": differs("wandb gets only the metrics"),
    "hub_strategy": differs("only the final export is uploaded, at the end of the run", "end"),
    "save_only_model": differs("a checkpoint always includes the optimizer state"),
    "save_first_step": differs("no checkpoint is written after the first step"),
    "eval_table_size": differs("the number of answers to log at each evaluation is set by eval_samples"),
    "debug": differs("a step with a non-finite gradient is skipped, and does not abort the run", False, True),
    "do_train do_eval do_predict strict log_level log_level_replica log_on_each_node disable_tqdm": IDLE,
    "logging_dir logging_strategy logging_first_step logging_nan_inf_filter include_num_input_tokens_seen": IDLE,
    "include_tokens_per_second include_for_metrics skip_memory_metrics prediction_loss_only bf16_full_eval": IDLE,
    "fp16_full_eval eval_do_concat_batches eval_use_gather_object eval_accumulation_steps batch_eval_metrics": IDLE,
    "save_on_each_node save_safetensors enable_jit_checkpoint restore_callback_states_from_checkpoint": IDLE,
    "hub_always_push hf_use_auth_token": IDLE,
}

_GROUPS = {"Model": _MODEL, "Data": _DATA, "Layout": _LAYOUT, "Optimizer": _OPTIMIZER, "LoRA": _LORA}
_GROUPS |= {"Preferences and RL": _METHODS, "Output": _OUTPUT}
RULES = {name: rule for group in _GROUPS.values() for name, rule in by_name(group).items()}
SUGGESTED = [name for name, rule in RULES.items() if rule.kind == "read"]


def as_markdown() -> str:
    """Return the tables of docs/other-tools.md."""
    lines = []
    for title, group in _GROUPS.items():
        rules = list(_flattened({tuple(names.split()): rule for names, rule in group.items()}))
        lines += [f"### {title}", "", "| Key | What it becomes |", "|---|---|"]
        for kind, lead in (
            ("read", ""),
            ("differs", "**Not honoured,** with a notice. "),
            ("refused", "**Refused.** "),
        ):
            lines += [f"| {_listed(names)} | {lead}{rule.meaning} |" for names, rule in rules if rule.kind == kind]
        if idle := [name for names, rule in rules if rule.kind == "idle" for name in names]:
            lines += ["", f"These keys are accepted and have no effect: {_listed(idle)}."]
        lines += [""]
    return "\n".join(lines)


def _flattened(rules: Mapping[tuple[str, ...], Rule]) -> Iterator[tuple[list[str], Rule]]:
    for names, rule in rules.items():
        if rule.meaning or rule.parts is None:
            yield list(names), rule
        parts = rule.parts or {}
        for part in {id(each): each for each in parts.values()}.values():
            yield from _flattened({tuple(f"{names[0]}.{name}" for name in parts if parts[name] is part): part})


def _listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
