"""Turning the model, or the model's name, that a trainer is given into a sharded model."""

import copy
import dataclasses
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import CONFIG_NAME
from torch import nn
from transformers import PreTrainedModel, TrainingArguments

from moe_parallel.adapters import add_adapters, add_stored_adapter
from moe_parallel.apply import apply_to_sharded, is_sharded, parallelize_model, require_unsharded
from moe_parallel.config import DtypePolicy, ParallelConfig
from moe_parallel.distributed.layout import Layout
from moe_parallel.distributed.meshes import Meshes
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.errors import UsageError
from moe_parallel.integrations.reference import copy_weights
from moe_parallel.loading import load_pretrained
from moe_parallel.models.moe.find import find_experts
from moe_parallel.models.wrappers import Model, base_frozen_weights, pretrained_in, unwrap
from moe_parallel.parallel.fsdp import reshard
from moe_parallel.pretrained.adapter import Adapter, open_adapter
from moe_parallel.pretrained.build import build
from moe_parallel.pretrained.spec import ModelSpec, spec_of
from moe_parallel.resolve import resolve, resolve_built, source_for
from moe_parallel.state import get_state

# The second is the name in older releases of transformers.
_CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")


def build_named(name: str, args: TrainingArguments, needs_our_experts: bool = False, **others: Any) -> PreTrainedModel:
    """Build a reference or a teacher on the meta device, so that no rank ever holds all of its weights."""
    if (spec := spec_of_name(name, args, needs_our_experts, **others)).adapter:
        raise UsageError(
            f"{name} is an adapter, and cannot be a frozen model (a reference or a teacher). Merge it with "
            "moe-parallel export."
        )
    return build(spec)


def spec_of_name(
    name: str,
    args: TrainingArguments,
    needs_our_experts: bool = False,
    settings: str = "model_init_kwargs",
    revision: str | None = None,
) -> ModelSpec:
    """Resolve the name of a model, or the folder of an adapter. All ranks call it.

    `settings` names the field of `args` that holds the model's loading options.
    """
    options = dict(getattr(args, settings, None) or {})
    has_default_dtype = options.get("dtype") in (None, "auto")
    dtype = options.pop("dtype", "float32" if settings == "model_init_kwargs" else "auto")
    dtype = None if dtype == "auto" else getattr(torch, dtype) if isinstance(dtype, str) else dtype
    trust = options.pop("trust_remote_code", getattr(args, "trust_remote_code", False))
    attention = options.pop("attn_implementation", None)
    revision = options.pop("revision", None) or revision
    if options.pop("token", None):
        raise UsageError(f"{settings} has a token. Remove the token, and run hf auth login or set HF_TOKEN.")
    if not (getattr(args, "chat_template_path", None) or ".jinja").endswith((".jinja", ".j2")):
        raise UsageError(
            "chat_template_path names another model, whose chat template may add tokens. Give a .jinja file, or load "
            "the model yourself and pass it instead of its name."
        )
    is_adapter = Path(name, CONFIG_NAME).is_file() and not Path(name, "config.json").exists()
    adapter = open_adapter(name) if is_adapter else None
    wanted = ModelSpec(
        source=source_for(None if adapter else name, revision, adapter),
        adapter=adapter,
        dtype=dtype,
        has_default_dtype=has_default_dtype,
        attn_implementation=attention,
        config_overrides={key: value for key, value in options.items() if value is not None},
        trusts_code=trust,
        with_towers=True,
    )
    return resolve(wanted, needs_our_experts)


def shard_for(
    args: TrainingArguments,
    model: Model,
    config: ParallelConfig,
    *,
    layout: Layout | None,
    peft_config: LoraConfig | None,
    adapter: Adapter | None,
    selective: bool,
) -> Model:
    """Return the model sharded for a trainer. `args` are the trainer's, and `config` has accelerate's settings."""
    base = unwrap(pretrained_in(model))
    if args.gradient_checkpointing or getattr(args, "activation_checkpointing", False):
        config = dataclasses.replace(config, activation_checkpointing="full")
    if is_sharded(model):
        if layout is not None or peft_config is not None:
            raise UsageError("The model is sharded already, so it takes no layout or peft_config. Leave them out.")
        if config.quantize_experts != "auto" or set(config.offload) - {"optimizer"}:
            raise UsageError(
                "The model is sharded already. Pass quantize_experts and offload to the call that loads it, not to "
                "the trainer."
            )
        apply_to_sharded(model, config)
    else:
        if selective and config.activation_checkpointing == "full":
            config = dataclasses.replace(config, activation_checkpointing="selective")
        model = _shard(model, layout, adapter or copy.deepcopy(peft_config), config, args)
    _guard_checkpointing(base)
    return model


def _guard_checkpointing(model: nn.Module) -> None:
    """Make the model's gradient checkpointing switches only pause and resume our activation checkpointing.

    The trainer would otherwise replace ours with transformers'. TRL pauses checkpointing to generate, because
    transformers 5.17 drops the cache of a checkpointed layer even with no gradients.
    """
    paused: list[Any] = []

    def disable(*args: Any, **kwargs: Any) -> None:
        paused.extend(module for module in model.modules() if getattr(module, "gradient_checkpointing", False))
        for module in paused:
            module.gradient_checkpointing = False

    def enable(*args: Any, **kwargs: Any) -> None:
        while paused:
            paused.pop().gradient_checkpointing = True

    for name in _CHECKPOINTING:
        model.__dict__.update({f"{name}_disable": disable, f"{name}_enable": enable})


def shard_frozen(
    model: Model,
    policy: Model,
    args: TrainingArguments,
    quantize_experts: str,
    offload: bool,
    copies_policy: bool = False,
) -> None:
    """Shard a reference or a teacher in place, on the meshes of the model that trains.

    With `copies_policy` it takes that model's weights, and reads only quantized experts from its source.
    """
    if not is_sharded(model):
        state = get_state(policy)
        layout, has_experts = state.layout, bool(find_experts(model))
        if has_experts != bool(find_experts(policy)):
            layout = dataclasses.replace(layout, expert=None, split_experts=False)
        reads_source = not copies_policy or bool(base_frozen_weights(policy))
        config = ParallelConfig(
            activation_checkpointing="none",
            quantize_experts=quantize_experts if reads_source else "none",
            offload=("experts",) if offload and has_experts else (),
        )
        beside = state.meshes if state.applies_fsdp else None
        _shard(model.requires_grad_(False), layout, None, config, args, beside, reads_source)
        if copies_policy:
            copy_weights(policy, model)
            model.to(state.device)
    model.register_forward_hook(lambda module, *call: reshard(module))
    model.eval()


def require_plain_head(model: Model, layout: Layout, reads_its_weight: bool) -> None:
    """Refuse a setup of the head that one of TRL's trainers cannot use.

    No TRL trainer would train an adapter on the head, and some compute their loss from the head's whole weight, which
    defeats `loss_parallel`.
    """
    if layout.loss_parallel and reads_its_weight:
        raise UsageError("TRL's loss gathers the head, so loss_parallel would save nothing. Leave it out.")
    if isinstance(model.get_output_embeddings(), BaseTunerLayer):
        raise UsageError("TRL's loss would never train an adapter on the head. Put the head in modules_to_save.")


def _shard(
    model: Model,
    layout: Layout | None,
    lora: LoraConfig | Adapter | None,
    config: ParallelConfig,
    args: TrainingArguments,
    beside: Meshes | None = None,
    reads_source: bool = True,
) -> Model:
    require_unsharded(model)
    device, inner = join_process_group(args.device.type), pretrained_in(model)
    empty = any(parameter.is_meta for parameter in inner.parameters())
    if reads_source and spec_of(model).source is None:
        resolve_built(model, inner.name_or_path if empty else None)
    adapter = lora if isinstance(lora, Adapter) else None
    model = add_stored_adapter(model, adapter) if adapter or lora is None else add_adapters(model, lora)
    dtypes = DtypePolicy(compute_dtype=torch.bfloat16 if args.bf16 else None, only_if_native=True)
    parallelize_model(model, dataclasses.replace(config, layout=layout or Layout(), dtypes=dtypes), device, beside)
    return load_pretrained(model, adapter) if reads_source else model
