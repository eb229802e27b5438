"""Building the model that a run trains from its options, with adapters added and no weights loaded."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from moe_parallel.adapters import set_adapter_dtype
from moe_parallel.config import ParallelConfig
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.errors import UsageError, some
from moe_parallel.lora.fit import with_towers
from moe_parallel.models.moe.structure import find_routers
from moe_parallel.models.packing.apply import findings_of
from moe_parallel.models.wrappers import Model
from moe_parallel.options.data import TokenizerOptions
from moe_parallel.options.lora import LoraOptions
from moe_parallel.options.model import DEFAULT_MODEL, ModelOptions
from moe_parallel.options.optim import FreezeOptions, RouterOptions
from moe_parallel.options.run import Options
from moe_parallel.pretrained.adapter import open_adapter
from moe_parallel.pretrained.build import build
from moe_parallel.pretrained.own_code import may_shard_experts
from moe_parallel.pretrained.spec import ModelSpec
from moe_parallel.progress import working_on
from moe_parallel.resolve import resolve, source_for
from moe_parallel.train.data.images import require_layout_for_images
from moe_parallel.train.data.reader import Data
from moe_parallel.train.data.tokenizer import configured_tokenizer, tokenizer_source
from moe_parallel.train.model.adapters import add_new_adapters, continue_adapter
from moe_parallel.train.model.freezing import apply_freezing
from moe_parallel.train.model.tokens import trainable_tokens
from moe_parallel.train.model.towers import check_adapters_tower, freeze_towers
from moe_parallel.train.router_bias import find_balancing_biases


@dataclass(frozen=True, kw_only=True)
class Trainable:
    """A model's spec, and the settings that decide which of its parameters a run trains."""

    spec: ModelSpec
    lora: LoraOptions
    routers: RouterOptions
    frozen: FreezeOptions
    seed: int
    adapter_format: str  # a server's form leaves out the layers that the server would not adapt
    vision: str | None = None  # what trains of the tower, in a run that has images
    tokens: Sequence[int] = ()  # the existing tokens whose rows train beside the adapters


def wanted_spec(model: ModelOptions, adapter_name: str | None, allow_other_base: bool) -> ModelSpec:
    """Return the spec that the options ask for, with its adapter opened. Nothing of the model is read yet."""
    adapter = open_adapter(adapter_name, allow_other_base) if adapter_name else None
    name = model.model_name_or_path or (None if adapter else DEFAULT_MODEL)
    return dataclasses.replace(model.as_spec(), source=source_for(name, model.model_revision, adapter), adapter=adapter)


@working_on("Finding the model's files")
def resolve_run(options: Options, wanted: ModelSpec | None = None) -> Trainable:
    """Resolve the run's model, which is by default the one that `wanted_spec` names. All ranks call it."""
    lora, routers = options.lora, options.routers
    wanted = wanted or wanted_spec(options.model, lora.adapter_name_or_path, lora.allow_other_base)
    # Only the release's own class has a module of that name.
    names = [*(lora.lora_target_modules or ()), *(options.frozen.freeze or ()), *(options.frozen.train_only or ())]
    names_whole = any("language_model" in name for name in names)
    changes_experts = not wanted.adapter and (lora.adapts_experts or routers.router_bias_update_rate > 0)
    needs_our_experts = changes_experts or may_shard_experts(options.layout.expert_degree)
    spec = resolve(dataclasses.replace(wanted, with_towers=names_whole), needs_our_experts)
    with raise_on_all_ranks():
        spec = _with_new_tokens(spec, options.data.tokenizer)
    return Trainable(
        spec=spec,
        lora=lora,
        routers=routers,
        frozen=options.frozen,
        seed=options.data.seed,
        adapter_format=options.export.adapter_format,
    )


def for_data(trainable: Trainable, data: Data, config: ParallelConfig) -> Trainable:
    """Add the settings that depend on the data: the vision tower, and the tokens whose rows train.

    All ranks call it.
    """
    spec, vision, images = trainable.spec, None, data.options.images
    if data.images:
        require_layout_for_images(config, spec.read_config())
        spec = dataclasses.replace(with_towers(spec), max_image_pixels=images.max_image_pixels)
        vision = images.train_vision if data.training.has_images else "none"
    tokens = trainable_tokens(trainable.lora, spec, data)
    return dataclasses.replace(trainable, spec=spec, vision=vision, tokens=tokens)


def build_trainable(trainable: Trainable) -> Model:
    """Return the model with its adapters, and with no weights."""
    model, lora, vision = build(trainable.spec), trainable.lora, trainable.vision or "none"
    _check_router_flags(trainable.routers, model, lora.trains_adapters)
    if lora.trains_adapters:
        torch.manual_seed(trainable.seed)
        if trainable.spec.adapter:
            model = continue_adapter(model, lora, trainable.spec.adapter)
        else:
            model = add_new_adapters(model, lora, trainable.adapter_format, vision, trainable.tokens)
        if lora.lora_dtype != "float32":
            set_adapter_dtype(model, getattr(torch, lora.lora_dtype))
    if trainable.routers.freeze_router:
        for router in find_routers(model).values():
            router.requires_grad_(False)
    freeze_towers(model, vision, lora.trains_adapters)
    apply_freezing(model, trainable.frozen)
    if trainable.spec.adapter:
        check_adapters_tower(model, vision)
    return model


def _with_new_tokens(spec: ModelSpec, options: TokenizerOptions) -> ModelSpec:
    added = configured_tokenizer(options, tokenizer_source(spec), spec.trusts_code)[1] if options.adds_tokens else {}
    if spec.adapter and added:
        raise UsageError(
            f"The adapter has no embedding rows for {some(added.values())}, and its own config sets which parameters "
            "train. Merge the adapter with moe-parallel export, and add the tokens to the merged model."
        )
    return dataclasses.replace(spec, new_tokens=tuple(added)) if added else spec


def _check_router_flags(options: RouterOptions, model: Model, has_adapters: bool) -> None:
    if (given := next(iter(options.given()), None)) and not find_routers(model):
        raise UsageError(f"--{given} is set, but the model has no routers. Leave it out.")
    for flag, usable in (("router_z_loss_coef", ["logits"]), ("router_aux_loss_coef", ["logits", "probabilities"])):
        # Where the probe could not tell, the first step will.
        if getattr(options, flag) and findings_of(model).router_outputs not in (*usable, None):
            raise UsageError(f"--{flag} is set, but this model does not return its router logits. Set it to 0.")
    if options.router_bias_update_rate:
        find_balancing_biases(model)
        if has_adapters:
            raise UsageError(
                "--router_bias_update_rate changes the routers' biases, which an adapter cannot hold, so the served "
                "model would route tokens differently. Leave the flag out, or train with --use_lora none."
            )
