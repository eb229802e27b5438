"""Options that are each sound, and do not go together. All of a run's conflicts are found at once."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from moe_parallel.errors import either

if TYPE_CHECKING:
    from moe_parallel.options.run import Options

TRACKERS = ("tensorboard", "wandb", "trackio")
LORA_ONLY = (
    *("lora_r", "lora_dtype", "lora_alpha", "lora_dropout", "use_rslora"),
    *("lora_target_modules", "lora_target_parameters", "lora_modules_to_save", "lora_trainable_tokens"),
    *("merge_lora", "adapter_format", "text_only_adapter"),
)
EVALUATION_ONLY = ("eval_steps", "eval_on_start", "load_best_model_at_end", "early_stopping_patience")
_SCHEDULE_SETTINGS = {
    "cosine": ("num_cycles",),
    "cosine_with_min_lr": ("min_lr", "min_lr_rate", "num_cycles"),
    "cosine_with_restarts": ("num_cycles",),
    "polynomial": ("lr_end", "power"),
    "inverse_sqrt": ("timescale",),
}


def find_conflicts(options: Options) -> Iterator[str]:
    for find in (_of_the_model, _of_the_data, _of_the_schedule, _of_lora, _of_the_evaluation, _of_the_output):
        yield from find(options)


def export_conflicts(options: Any) -> Iterator[str]:
    """Of `train` or `export`."""
    if options.text_only_adapter and options.adapter_format not in (None, "peft"):
        yield f"--text_only_adapter conflicts with --adapter_format {options.adapter_format}. Leave one out."
    if not options.push_to_hub and (options.hub_model_id or not options.hub_private_repo):
        name = "hub_model_id" if options.hub_model_id else "hub_private_repo"
        yield f"--{name} has no effect without an upload. Add --push_to_hub, or leave it out."


def _of_the_model(options: Options) -> Iterator[str]:
    if options.load_in_4bit:
        yield f"--load_in_4bit conflicts with --quantize_experts {options.quantize_experts}. Give one of them."
    if options.balance_experts is True and options.use_tp_sharding:
        yield "Under --use_tp_sharding the load is even already. Leave --balance_experts out."
    if options.mixed_precision == "bf16" and options.load_model_dtype == "float16":
        yield "--mixed_precision bf16 conflicts with --load_model_dtype float16. Use float32 weights."
    if options.preferred_backend and options.experts_backend not in ("auto", options.preferred_backend):
        yield (
            f"--experts_backend {options.experts_backend} conflicts with the flag for {options.preferred_backend}. "
            "Give one of them."
        )


def _of_the_data(options: Options) -> Iterator[str]:
    try:
        io.TextIOWrapper(io.BytesIO(), options.data_encoding or "utf-8")
    except (LookupError, ValueError):
        yield f"--data_encoding {options.data_encoding} is no encoding. Use Python's name, such as cp1250 or shift_jis."
    if options.packing_strategy != "bfd" and not options.packing:
        yield "--packing_strategy has no effect without packing. Add --packing, or leave it out."
    if options.data_weights and not any(options.data_weights):
        yield "--data_weights are all 0. Give a source a weight above 0."
    if options.data_stopping_strategy != "all_exhausted" and not options.data_weights:
        yield "--data_stopping_strategy has no effect without a mix. Add --data_weights, or leave it out."
    if options.projector_learning_rate is not None and options.train_vision == "none":
        yield "--projector_learning_rate conflicts with --train_vision none. Leave one out."
    if options.add_special_tokens is True and not options.chat_template:
        yield "--add_special_tokens names no token. Name some, or give a --chat_template whose markers to add."


def _of_the_schedule(options: Options) -> Iterator[str]:
    for name in ("num_warmup_steps", "save_steps", "eval_steps", "logging_steps"):
        if isinstance(steps := getattr(options, name), float) and steps > 1:
            yield f"--{name} takes a whole number, or a share of all steps below 1, not {steps}."
    if options.num_warmup_steps and options.warmup_ratio:
        yield "--warmup_ratio conflicts with --num_warmup_steps. Give one of them."
    kind, settings = options.lr_scheduler_type, options.lr_scheduler_kwargs or {}
    if kind == "constant" and (options.num_warmup_steps or options.warmup_ratio):
        yield "--lr_scheduler_type constant has no warm-up. Use constant_with_warmup."
    known = _SCHEDULE_SETTINGS.get(kind, ())
    if unknown := sorted(settings.keys() - known):
        fix = f"Use {either(known)}" if known else "Leave it out"
        yield f"--lr_scheduler_kwargs has {unknown[0]}, which --lr_scheduler_type {kind} does not take. {fix}."
    elif kind == "cosine_with_min_lr" and len(settings.keys() & {"min_lr", "min_lr_rate"}) != 1:
        yield (
            "--lr_scheduler_type cosine_with_min_lr needs its floor. Give --lr_scheduler_kwargs either min_lr=RATE, or "
            "min_lr_rate=SHARE of the peak."
        )
    if kind == "polynomial" and options.peak_learning_rate <= (end := settings.get("lr_end", 1e-7)):
        yield f"--lr_scheduler_type polynomial decays to {end:g}. Give a --learning_rate above that."
    if "min_lr" in settings and options.peak_learning_rate <= settings["min_lr"]:
        yield f"--lr_scheduler_kwargs has min_lr={settings['min_lr']:g}. Give a --learning_rate above that."
    if settings.get("timescale") == 0:
        yield "--lr_scheduler_kwargs has timescale=0. Give a number of steps above 0."


def _of_lora(options: Options) -> Iterator[str]:
    if options.merge_base != "trained" and not options.merge_lora:
        yield "--merge_base has no effect without a merge. Add --merge_lora, or leave it out."
    if not options.trains_adapters:
        for name in LORA_ONLY:
            if getattr(options, name) != getattr(type(options), name):
                yield f"--{name} has no effect without LoRA. Add --use_lora all, or leave it out."
    if options.adapter_name_or_path and options.use_lora == "none":
        yield "--adapter_name_or_path conflicts with --use_lora none. Merge it with moe-parallel export."
    if options.names_lora_targets and options.use_lora in ("attn-only", "mlp-only"):
        name = "lora_target_modules" if options.lora_target_modules else "lora_target_parameters"
        yield f"--{name} and --use_lora {options.use_lora} both say what to adapt. Write --use_lora True beside it."


def _of_the_evaluation(options: Options) -> Iterator[str]:
    if options.eval_data_path and options.eval_fraction:
        yield "--eval_data_path conflicts with --eval_fraction. Give one of them."
    needing = [f"--{name}" for name in EVALUATION_ONLY if getattr(options, name)]
    needing += ["--save_strategy best"] if options.save_strategy == "best" else []
    if not (options.eval_data_path or options.eval_fraction):
        needing += [f"--eval_strategy {options.eval_strategy}"] if options.eval_strategy in ("steps", "epoch") else []
        for flag in needing:
            yield f"{flag} has no examples to evaluate on. Add --eval_data_path or --eval_fraction."
    elif options.eval_strategy == "no":
        for flag in needing:
            yield f"{flag} conflicts with --eval_strategy no. Leave one out."
    elif options.tracks_best and not (options.eval_steps or options.eval_strategy):
        yield (
            "The run evaluates only after its last step, so no evaluation can be better than another. Add --eval_steps "
            "or --eval_strategy epoch."
        )
    if options.eval_steps and options.eval_strategy == "epoch":
        yield "--eval_steps conflicts with --eval_strategy epoch. Leave one out."
    for name in ("metric_for_best_model", "greater_is_better"):
        if getattr(options, name) is not None and not options.tracks_best:
            yield f"--{name} has no effect by itself. Add --load_best_model_at_end, or leave it out."


def _of_the_output(options: Options) -> Iterator[str]:
    if unknown := options.trackers - set(TRACKERS):
        yield f"--report_to takes {either(TRACKERS)}, not {min(unknown)!r}."
    if options.resume_from_checkpoint is True and not options.output_dir:
        yield "--resume_from_checkpoint True looks in --output_dir. Give that, or a checkpoint's folder."
    if options.save_steps and options.save_strategy not in (None, "steps"):
        yield f"--save_steps conflicts with --save_strategy {options.save_strategy}. Leave one out."
    if options.save_minutes != type(options).save_minutes and not options.saves_by_the_clock:
        other = f"--save_strategy {options.save_strategy}" if options.save_strategy else "--save_steps"
        yield f"--save_minutes conflicts with {other}. Leave one out."
    if options.load_best_model_at_end and options.save_strategy == "no":
        yield "--load_best_model_at_end needs a checkpoint of the best. Leave --save_strategy no out."
    yield from export_conflicts(options)
    for name in ("merge_lora", "push_to_hub"):
        if getattr(options, name) and not options.save_model:
            yield f"--{name} conflicts with --save_model False. Leave one out."
