"""From what a trainer is given as its model to a sharded one."""

import copy
import dataclasses

import torch
from peft import LoraConfig
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import PreTrainedModel, TrainingArguments

from moe_parallel.apply import apply_to_sharded, is_sharded, load_pretrained, parallelize_model, require_unsharded
from moe_parallel.checkpoint.hf.pretrained import build_model, prepare_meta_weights
from moe_parallel.config import DtypePolicy, ParallelConfig
from moe_parallel.distributed.layout import Layout
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.errors import UsageError, some
from moe_parallel.lora.prepare import add_adapters
from moe_parallel.models.wrappers import Model, pretrained_in, unwrap
from moe_parallel.parallel.fsdp import reshard

# The second is the name in older releases of transformers.
_SWITCHES = [f"{name}_checkpointing_{to}" for name in ("activation", "gradient") for to in ("enable", "disable")]


def build_named(name: str, args: TrainingArguments) -> PreTrainedModel:
    """With no weights yet, so that no rank ever holds all of them."""
    options = dict(getattr(args, "model_init_kwargs", None) or {})
    dtype = options.pop("dtype", "float32")
    dtype = None if dtype == "auto" else getattr(torch, dtype) if isinstance(dtype, str) else dtype
    trust = options.pop("trust_remote_code", getattr(args, "trust_remote_code", False))
    attention = options.pop("attn_implementation", None)
    if others := [key for key, value in options.items() if value is not None]:
        raise UsageError(f"model_init_kwargs has {some(others)}. Leave that out, or load the model and pass it.")
    if not (getattr(args, "chat_template_path", None) or ".jinja").endswith((".jinja", ".j2")):
        raise UsageError(
            "Another model's chat template may add tokens. Give a .jinja file, or load the model and pass it."
        )
    return build_model(name, dtype, attention, None, trust, whole=True)


def shard_for(
    args: TrainingArguments,
    model: Model,
    config: ParallelConfig,
    *,
    layout: Layout | None,
    peft_config: LoraConfig | None,
    selective: bool,
) -> Model:
    """`args` are the trainer's, and `config` has accelerate's settings."""
    base = unwrap(pretrained_in(model))
    if args.gradient_checkpointing or getattr(args, "activation_checkpointing", False):
        config = dataclasses.replace(config, activation_checkpointing="full")
    if is_sharded(model):
        if layout is not None or peft_config is not None:
            raise UsageError("The model is sharded already, so it takes no layout or peft_config. Leave them out.")
        apply_to_sharded(model, config)
    else:
        if selective and config.activation_checkpointing == "full":
            config = dataclasses.replace(config, activation_checkpointing="selective")
        model = _shard(model, layout, copy.deepcopy(peft_config), config, args)
    # The trainer, and TRL around a reference model's forward, would replace our recompute with transformers'.
    base.__dict__.update(dict.fromkeys(_SWITCHES, lambda *args, **kwargs: None))
    return model


def shard_reference(model: Model, layout: Layout | None, args: TrainingArguments) -> Model:
    """A frozen model beside the one that trains."""
    if not is_sharded(model):
        model = _shard(model.requires_grad_(False), layout, None, ParallelConfig(activation_checkpointing="none"), args)
    model.register_forward_hook(lambda module, *call: reshard(module))
    return model.eval()


def require_plain_head(model: Model, layout: Layout) -> None:
    """TRL's trainers compute their loss from the head's whole weight."""
    if layout.loss_parallel:
        raise UsageError("TRL's loss gathers the head, so loss_parallel would save nothing. Leave it out.")
    if isinstance(model.get_output_embeddings(), BaseTunerLayer):
        raise UsageError("TRL's loss would never train an adapter on the head. Put the head in modules_to_save.")


def _shard(
    model: Model, layout: Layout | None, peft_config: LoraConfig | None, config: ParallelConfig, args: TrainingArguments
) -> Model:
    require_unsharded(model)
    device, inner = join_process_group(args.device.type), pretrained_in(model)
    empty = any(parameter.is_meta for parameter in inner.parameters())
    source = prepare_meta_weights(model, inner.name_or_path if empty else None)
    if peft_config is not None:
        model = add_adapters(model, peft_config)
    dtypes = DtypePolicy(compute_dtype=torch.bfloat16 if args.bf16 else None, only_if_native=True)
    parallelize_model(model, dataclasses.replace(config, layout=layout or Layout(), dtypes=dtypes), device, source)
    return load_pretrained(model)
