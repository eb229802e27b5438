"""Adding LoRA adapters: PEFT adapts the dense layers, and the experts get our own low-rank adapters."""

import dataclasses
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils.constants import DUMMY_TARGET_MODULES
from torch import nn
from torch.distributed.fsdp import FSDPModule

from moe_kernels import choose_backend
from moe_parallel.errors import UsageError, warn
from moe_parallel.experts.backend import set_backends
from moe_parallel.experts.lora import ExpertLoRA
from moe_parallel.experts.module import swap_experts
from moe_parallel.export.save import save_pretrained
from moe_parallel.lora.init import init_adapters
from moe_parallel.lora.targets import Targets, explicit_config, find_targets, require_supported
from moe_parallel.lora.token_rows import TOKEN_ROWS, apply_token_rows, checked_indices
from moe_parallel.models.adapted import adapter_state, is_adapted, require_no_stock_peft
from moe_parallel.models.build import materialize, retype
from moe_parallel.models.layers import find_layers
from moe_parallel.models.moe.find import require_shardable
from moe_parallel.models.patching import extend_class
from moe_parallel.models.wrappers import ADAPTER, Model, adapter_tensors
from moe_parallel.parallel.activation_checkpoint import apply_ac
from moe_parallel.pretrained.adapter import Adapter, without_server_guards
from moe_parallel.state import get_state


def prepare_peft(
    model: Model,
    peft_config: LoraConfig,
    gradient_checkpointing: bool = False,
    bf16: bool = False,
    autocast_adapter_dtype: bool = True,
) -> PeftModel:
    """Add the LoRA adapters that a PEFT `LoraConfig` describes, including those of the experts.

    Call this instead of PEFT's `get_peft_model`. It may come before or after `shard_moe`, but must come before
    `fully_shard` or `parallelize`. The adapters' initial values depend only on rank 0's `torch.manual_seed`.

    Args:
        model: The transformers model to adapt.
        peft_config: An ordinary `peft.LoraConfig`.
        gradient_checkpointing: Turn on selective activation checkpointing.
        bf16: Whether the run computes in bf16. This only guides the choice of the experts' backend, and does not change
            the stored weights.
        autocast_adapter_dtype: Keep the adapters in fp32 when the model is in 16 bits. If this is False, the adapters
            have the model's dtype.

    Returns:
        A `PeftModel` that wraps the model.
    """
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise UsageError(
            "FSDP2 has already been applied, so it would not reduce the gradients of adapters that are added now. "
            "Call prepare_peft before fully_shard or parallelize, or pass peft_config to load_model."
        )
    adapted = add_adapters(model, peft_config, autocast_adapter_dtype, torch.bfloat16 if bf16 else None)
    if any(len({p.dtype for p in layer.parameters() if p.requires_grad}) > 1 for layer in find_layers(model)):
        warn(
            "Some layers train 16-bit weights beside fp32 adapters, and fully_shard refuses such a mix of dtypes. "
            "Pass autocast_adapter_dtype=False, or use load_model or parallelize, which train both in fp32."
        )
    if get_state(model).meshes:  # the adapters may make another backend the fastest
        set_backends(model)
    if gradient_checkpointing:
        apply_ac(model, "auto")
    return adapted


def add_adapters(
    model: Model,
    config: LoraConfig,
    float32: bool = True,
    compute_dtype: torch.dtype | None = None,
    as_stock: bool = False,
) -> PeftModel:
    """Add the config's LoRA adapters to the dense layers and the experts, and return the `PeftModel`.

    If any base weight is on the meta device, the adapters stay there too until `init_adapters` is called.
    """
    require_no_stock_peft(model)
    if any(map(is_adapted, model.modules())):
        raise UsageError("The model has adapters already. A sharded model takes one set, so call prepare_peft once.")
    require_supported(config)
    config = without_server_guards(config)
    targets = find_targets(model, config, as_stock)
    experts = {name: model.get_submodule(name) for name in (key.rpartition(".")[0] for key in targets.experts)}
    require_shardable(experts, "So they take no adapters. Target other layers, as --use_lora attn-only does.")

    weight = max(filter(torch.is_floating_point, model.parameters()), key=torch.numel)
    if any(parameter.is_meta for parameter in model.parameters()):
        model.tie_weights()  # building under accelerate's init_empty_weights unties them
    config = dataclasses.replace(config, trainable_token_indices=checked_indices(model, config, list(targets.modules)))
    adapted = _adapt_dense(model, config, targets, float32)
    apply_token_rows(model, float32)
    for name in experts:
        module = swap_experts(model, name, choose_backend("auto", weight.device, compute_dtype or weight.dtype))
        for projection in (
            projection for projection in module.spec.projections if f"{name}.{projection}" in targets.experts
        ):
            base = module.weight_of(projection)
            dtype = torch.promote_types(base.dtype, torch.float32) if float32 else base.dtype
            size = targets.experts[f"{name}.{projection}"]
            adapter = ExpertLoRA(
                module.spec.shape(base),
                *size,
                config.use_rslora,
                config.lora_dropout,
                dtype,
                module.spec.reverses_adapters,
            )
            module.register_load_state_dict_pre_hook(_refuse_pefts_layout)
            module.adapters[projection] = adapter.train(module.training).requires_grad_(not config.inference_mode)
        if module.mesh is not None:
            module.place_on(module.mesh)

    whole = explicit_config(config, targets.modules, targets.parameters | targets.experts)
    whole.base_model_name_or_path = adapted.peft_config[ADAPTER].base_model_name_or_path
    whole.modules_to_save = adapted.peft_config[ADAPTER].modules_to_save
    adapted.peft_config[ADAPTER] = model.peft_config[ADAPTER] = whole
    extend_class(adapted, _Sharded)
    adapter_state(model).seed = torch.initial_seed()
    if not any(parameter.is_meta for name, parameter in model.named_parameters() if ".lora_" not in name):
        init_adapters(adapted, weight.device, everything=True)
    else:
        _unwrite(adapted)
    return adapted


def add_stored_adapter(model: Model, adapter: Adapter | None) -> Model:
    """Add the adapters that a stored adapter will be loaded into. With no `adapter`, return the model unchanged."""
    return add_adapters(model, adapter.config, as_stock=True) if adapter else model


def set_adapter_dtype(model: Model, dtype: torch.dtype) -> None:
    """Cast every trainable parameter to `dtype`, since FSDP2 requires one dtype for them. Call it before sharding."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            retype(parameter, dtype)


def _adapt_dense(model: Model, config: LoraConfig, targets: Targets, float32: bool) -> PeftModel:
    # PEFT refuses dropout beside a targeted parameter, so the linear layers get theirs afterwards.
    dense = dataclasses.replace(explicit_config(config, targets.modules, targets.parameters), lora_dropout=0.0)
    if not (targets.modules or targets.parameters):
        dense.target_modules = DUMMY_TARGET_MODULES
    with torch.random.fork_rng(devices=[]):
        adapted = get_peft_model(model, dense, autocast_adapter_dtype=float32)
    if config.lora_dropout:
        for name in targets.modules:
            layer: LoraLayer = model.get_submodule(name)
            layer.lora_dropout[ADAPTER] = nn.Dropout(config.lora_dropout).train(layer.training)
        if targets.parameters:
            warn(
                "The routers' adapters get no dropout: PEFT adds them to the weight, so they have no input to apply "
                "dropout to."
            )
    return adapted


def _refuse_pefts_layout(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    if any(key.startswith((f"{prefix}lora_", f"{prefix}base_layer.")) for key in state):
        raise UsageError("PEFT cannot load adapters into sharded experts. Pass load_model(adapter_name_or_path=).")


def _unwrite(model: Model) -> None:
    """Move the adapters back to the meta device, except the trainable token rows.

    If only some weights are on the meta device, PEFT has initialized the other weights' adapters in its own way.
    """
    for name, tensor in adapter_tensors(model).items():
        if not tensor.is_meta and TOKEN_ROWS not in name:
            materialize(tensor, torch.device("meta"))


class _Sharded:
    """A mixin that overrides the methods of `PeftModel` that must behave differently in a sharded model."""

    def save_pretrained(self: Any, save_directory: str | os.PathLike[str], **options: Any) -> None:
        """Save the adapter, including our expert adapters, which PEFT's own method would miss.

        All ranks call it, and rank 0 writes.
        """
        usual: dict[str, list[Any]] = {
            "safe_serialization": [True],
            "selected_adapters": [None, [ADAPTER]],
            "save_embedding_layers": ["auto"],
        }
        for name, value in options.items():
            if name != "is_main_process" and value not in usual.get(name, [None]):
                raise UsageError(f"A sharded model's save_pretrained does not support {name}. Leave it out.")
        save_pretrained(self, save_directory)

    @contextmanager
    def disable_adapter(self: Any) -> Iterator[None]:
        # PEFT also freezes the adapters, and thaws whichever tensors are in place afterwards. Under FSDP2 those may be
        # the gathered ones, and a layer's shards would stay frozen for good.
        with ExitStack() as stock:
            with _keeping_requires_grad(self):
                stock.enter_context(super().disable_adapter())  # type: ignore[misc]
            try:
                yield
            finally:
                with _keeping_requires_grad(self):
                    stock.close()

    def _refuse_another(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            "A sharded model takes one adapter. To start from one, pass load_model(adapter_name_or_path=)."
        )

    def _refuse_merge(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            "An adapter cannot be merged into or removed from a sharded model in place. To write a merged model, use "
            "save_pretrained(model, path, merge_lora=True)."
        )

    add_adapter = load_adapter = add_weighted_adapter = _refuse_another
    merge_adapter = merge_and_unload = unload = _refuse_merge


@contextmanager
def _keeping_requires_grad(model: nn.Module) -> Iterator[None]:
    before = {parameter: parameter.requires_grad for parameter in model.parameters()}
    try:
        yield
    finally:
        for parameter, trains in before.items():
            parameter.requires_grad_(trains)
