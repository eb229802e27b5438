"""Reading accelerate's sharding settings. Each is either applied or refused, and accelerate itself shards nothing."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy

from moe_parallel.apply import is_sharded
from moe_parallel.config import ParallelConfig
from moe_parallel.errors import UsageError
from moe_parallel.models.layers import find_layers
from moe_parallel.models.wrappers import pretrained_in, unwrap
from moe_parallel.pretrained.spec import provenance_of

_LOADED_ON_RANK_ZERO = (
    "With fsdp_cpu_ram_efficient_loading, from_pretrained gives weights to one rank alone. Set it to false, or give "
    "the model's name to the trainer or to load_model, so that each rank reads its own shards."
)


def take_settings(
    accelerator: Accelerator, model: nn.Module, plugin_arguments: dict[str, Any] | None = None
) -> ParallelConfig:
    """Translate the accelerator's settings into a `ParallelConfig`, and refuse those that are unsupported.

    Afterwards the accelerator treats the ranks as plain data-parallel ranks.
    """
    state = accelerator.state
    if dist.is_initialized() and PartialState().num_processes != dist.get_world_size():
        raise UsageError(
            "accelerate does not see the other ranks. On a CPU, pass cpu=True, or use_cpu=True to a trainer."
        )
    for wrong, setting, fix in (
        (getattr(state, "deepspeed_plugin", None), "DeepSpeed", "Leave it out"),
        (getattr(state, "parallelism_config", None), "A parallelism_config", "Give the degrees as a Layout"),
        (
            accelerator.mixed_precision not in ("no", "bf16"),
            f"Mixed precision {accelerator.mixed_precision}",
            "Use bf16",
        ),
    ):
        if wrong:
            raise UsageError(f"{setting} does not work with sharded experts. {fix}.")
    backend = state.dynamo_plugin.backend.value.lower()
    config = ParallelConfig(activation_checkpointing="none")
    if backend != "no":
        config = dataclasses.replace(config, torch_compile=True, compile_backend=backend)

    # On a CPU, accelerate drops the plugin and says nothing.
    plugin = getattr(state, "fsdp_plugin", None)
    if plugin is None and (plugin_arguments or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"):
        plugin = FullyShardedDataParallelPlugin(**plugin_arguments or {})
    if plugin is None:
        return config
    _require_supported(plugin, model)
    if state.distributed_type == DistributedType.FSDP:
        state.distributed_type, state.fsdp_plugin = PartialState().distributed_type, None
    if plugin.cpu_ram_efficient_loading and not _is_read_by_every_rank(model):
        raise UsageError(_LOADED_ON_RANK_ZERO)
    return dataclasses.replace(
        config,
        activation_checkpointing="full" if plugin.activation_checkpointing else "none",
        reshard_after_forward=bool(plugin.reshard_after_forward),
    )


@contextlib.contextmanager
def hiding_settings(trainer: Any, args: Any, values: dict[str, Any]) -> Iterator[None]:
    """Override some of the `args` with `values` while TRL constructs the `trainer`.

    The trainer may hold a copy of the `args` by the end, so the original values are restored in both.
    """
    before = {name: getattr(args, name) for name in values}
    vars(args).update(values)
    try:
        yield
    finally:
        for each in (args, getattr(trainer, "args", args)):
            vars(each).update(before)


def _is_read_by_every_rank(model: nn.Module) -> bool:
    """Whether we have loaded the model's weights, or are going to, so that each rank reads its own shards."""
    if is_sharded(model):
        return provenance_of(model).origin is not None
    return all(parameter.is_meta for parameter in unwrap(pretrained_in(model)).parameters())


def _require_supported(plugin: Any, model: nn.Module) -> None:
    policy = os.environ.get("FSDP_AUTO_WRAP_POLICY", "") + getattr(plugin.auto_wrap_policy, "__name__", "").upper()
    layers = {cls.__name__ for layer in find_layers(model) for cls in type(layer).__mro__}
    for wrong, setting, fix in (
        (plugin.fsdp_version != 2, "fsdp_version", "Set it to 2"),
        (isinstance(plugin.cpu_offload, CPUOffloadPolicy), "fsdp_offload_params", "Set it to false"),
        (
            getattr(plugin, "activation_checkpointing_offload", None),
            "fsdp_activation_checkpointing_offload",
            "Set it to false",
        ),
        (plugin.ignored_modules, "fsdp_ignored_modules", "Leave it out"),
        ("NO_WRAP" in policy or "SIZE_BASED" in policy, "fsdp_auto_wrap_policy", "Use TRANSFORMER_BASED_WRAP"),
        (
            set(plugin.transformer_cls_names_to_wrap or ()) - layers,
            "fsdp_transformer_layer_cls_to_wrap",
            "Leave it out",
        ),
    ):
        if wrong:
            raise UsageError(f"This {setting} of accelerate's FSDP config does not work with sharded experts. {fix}.")
