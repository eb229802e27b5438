"""Parallelizing a model: every entry point applies the techniques through this module, in one order.

The order decides how the hooks and the wrapped forwards nest. From the outside in, a call of a layer passes:

    the decoder's wrapped forward    SimpleFSDP or the activations' offloading, then the sequence's sharding
    FSDP2's hooks                    they gather the layer's weights. On one rank, ours take views of them.
    activation checkpointing         transformers' own, for an eager layer. Older releases have it around the hooks.
    the layer's wrapped forward      torch.compile, which has the checkpointing inside its graph
    a hybrid's layer's subclass      it hands the examples' boundaries to the recurrent blocks
    the blocks' wrapped forwards     tiles; TP and SP; CP in the attention function; EP in the experts' module
    the innermost forwards           recurrent blocks, with their CP; fused norms and RoPE, on a GPU
"""

import dataclasses
import math
from collections.abc import Collection

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from moe_parallel import _compat
from moe_parallel.config import ParallelConfig
from moe_parallel.distributed.agreement import (
    raise_on_all_ranks,
    require_same,
    require_same_versions,
)
from moe_parallel.distributed.host_memory import require_host_memory
from moe_parallel.distributed.layout import Layout, ModelSizes, resolve_layout
from moe_parallel.distributed.meshes import Meshes, build_flat_meshes, build_meshes
from moe_parallel.errors import UsageError, require_bitsandbytes, setting, warn
from moe_parallel.experts.backend import require_backend, set_backends
from moe_parallel.experts.module import ShardedExperts, common_intermediate_size, sharded_experts, swap_experts
from moe_parallel.experts.storage import Released, apply_storage, check_storage
from moe_parallel.loading import fill_meta_weights, plan_loading
from moe_parallel.lora.init import share_new_weights
from moe_parallel.models.adapted import is_adapted, require_no_stock_peft
from moe_parallel.models.attention.choice import choose_attention
from moe_parallel.models.build import float32_names, main_dtype, retype
from moe_parallel.models.fused.norms import fuse_norms
from moe_parallel.models.fused.rotary import fuse_rotary
from moe_parallel.models.generation_head import apply_contiguous_head_input
from moe_parallel.models.layers import LayerStack, layer_configs
from moe_parallel.models.moe.find import count_experts, find_experts, require_shardable, unsupported_reason
from moe_parallel.models.moe.frozen import frozen_weights
from moe_parallel.models.packing.apply import apply_linear_memory_kernels
from moe_parallel.models.patching import attach
from moe_parallel.models.wrappers import Model, adapter_tensors, base_tensors, pretrained_in, unwrap
from moe_parallel.parallel.activation_checkpoint import apply_ac, mode_of_each_layer
from moe_parallel.parallel.checks import check_gradient_reduction
from moe_parallel.parallel.compile import apply_compile, compiler_of
from moe_parallel.parallel.fsdp import apply_fsdp, gather_for_generation, keep_unsharded
from moe_parallel.parallel.group_inputs import require_shared_inputs
from moe_parallel.parallel.offload import apply_activation_offload
from moe_parallel.parallel.one_rank import apply_one_rank, needs_fsdp
from moe_parallel.parallel.placement import Splits, expert_splits
from moe_parallel.parallel.replicas import overlap_replica_reductions
from moe_parallel.parallel.sequence import apply_cp, apply_sequence_sharding
from moe_parallel.parallel.simple_fsdp.graph import apply_simple_fsdp
from moe_parallel.parallel.simple_fsdp.weights import ShardedWeights
from moe_parallel.parallel.tensor import apply_tp
from moe_parallel.parallel.tiles import apply_tiles
from moe_parallel.parallel.unused_parameters import tie_unused_parameters
from moe_parallel.planner.defaults import decide_chunks, plan_run
from moe_parallel.planner.memory_plan import MemoryPlan, memory_plan_of
from moe_parallel.pretrained.files import has_local_weights, require_same_config
from moe_parallel.pretrained.frozen_experts import released_formats
from moe_parallel.pretrained.spec import spec_of
from moe_parallel.state import get_state, has_meshes, holder_of

Experts = dict[str, nn.Module]  # by name


def parallelize_model(
    model: nn.Module, config: ParallelConfig, device: torch.device, beside: Meshes | None = None
) -> None:
    """Shard the model in place. Weights on the meta device stay there until `load_pretrained` reads them.

    Between the two calls, a run can still be refused before a long download starts. The exception is a quantized
    release with frozen experts, which is downloaded here because its files say how the experts are stored. For a
    reference or a teacher, `beside` is the model whose meshes it shares.
    """
    experts, param_dtype = find_experts(model), main_dtype(model)
    sizes, compute_dtype = model_sizes(model, experts), config.dtypes.resolve(param_dtype, device)
    layout = _agree_on_layout(model, config, sizes)
    experts = _shardable(experts, dataclasses.replace(config, layout=layout))
    float32_parameters = settle_dtypes(model, param_dtype, compute_dtype)
    apply_kernels(model, config, device, compute_dtype)
    config, released = _prepare_storage(model, config, device)
    config, plan = plan_run(model, config, sizes, device, compute_dtype, released)
    meshes = build_meshes(config.layout, dist.get_world_size(), device.type, beside)
    get_state(model).begin(config, meshes, device, compute_dtype)
    _follow_plan(model, plan)

    apply_ep(model, experts, meshes, released)
    share_new_weights(model, device)
    apply_fused_kernels(unwrap(pretrained_in(model)), device)
    apply_lockstep(model)
    splits = expert_splits(model, meshes) | apply_tp_and_cp(model, meshes)
    if config.uses_simple_fsdp:
        apply_graph_mode(model, meshes, splits, float32_parameters, plan)
    else:
        apply_hooks_mode(model, meshes, splits, float32_parameters, plan)


def parallelize_experts(
    model: nn.Module, experts: Experts, config: ParallelConfig, device: torch.device, mesh_dim_names: tuple[str, str]
) -> Meshes:
    """Apply only expert parallelism, and load the weights. The caller applies FSDP2."""
    config = dataclasses.replace(config, layout=_agree_on_layout(model, config, model_sizes(model, experts)))
    compute_dtype = config.dtypes.resolve(next(iter(experts.values())).get_parameter("down_proj").dtype, device)
    apply_kernels(model, config, device, compute_dtype)
    load_plan = plan_loading(model)
    config, released = _prepare_storage(model, config, device)
    meshes = build_flat_meshes(config.layout, dist.get_world_size(), device.type, *mesh_dim_names)
    get_state(model).begin(config, meshes, device, compute_dtype)

    share_new_weights(model, device)
    for module in apply_ep(model, experts, meshes, released):
        module.place_on(meshes.dense)
        _compat.hide_from_fsdp(module)
    if meshes.expert.fsdp.size() > 1:
        overlap_replica_reductions(model)
    fill_meta_weights(model, load_plan, device)
    apply_offload(model)
    apply_lockstep(model)
    check_gradient_reduction(unwrap(model))
    return meshes


def plan_model(model: nn.Module, config: ParallelConfig, device: torch.device) -> MemoryPlan:
    """Return the memory plan that `parallelize_model` would make. Nothing is downloaded, and nothing is sharded."""
    param_dtype = main_dtype(model)
    compute_dtype = config.dtypes.resolve(param_dtype, device)
    settle_dtypes(model, param_dtype, compute_dtype)
    config, released = _prepare_storage(model, config, device, may_download=False)
    config = dataclasses.replace(config, torch_compile=False, inspect_graph=False, tokens_per_step=None)
    return plan_run(model, config, model_sizes(model, find_experts(model)), device, compute_dtype, released)[1]


def apply_to_sharded(model: nn.Module, config: ParallelConfig) -> None:
    """Apply a trainer's settings to a sharded model. A model from `parallelize_model` keeps its checkpointing."""
    state = get_state(model)
    config = dataclasses.replace(config, torch_compile=config.torch_compile and compiler_of(model) is None)
    if state.applies_fsdp and config.torch_compile:
        raise UsageError(
            "The trainer is set to compile, but this model was sharded to run eagerly. Pass torch_compile=True to "
            "load_model too."
        )
    mode = "none" if state.applies_fsdp else config.activation_checkpointing
    _apply_to_layers(model, config, MemoryPlan(mode, config.reshard_after_forward))


def apply_kernels(model: nn.Module, config: ParallelConfig, device: torch.device, compute_dtype: torch.dtype) -> None:
    """Check the experts' backend, and put our attention and our scans into the model."""
    base = unwrap(pretrained_in(model))
    require_backend(config, device, compute_dtype)
    choose_attention(base, config, device, compute_dtype)
    apply_linear_memory_kernels(base, device, compute_dtype)
    apply_contiguous_head_input(base)


def apply_lockstep(model: nn.Module) -> None:
    """Keep the ranks' collectives in step, whichever modules their batches use and however long they generate."""
    tie_unused_parameters(model)
    require_shared_inputs(unwrap(pretrained_in(model)), get_state(model).layout)


def apply_tp_and_cp(model: nn.Module, meshes: Meshes) -> Splits:
    """Apply sequence, context and tensor parallelism, and return how TP has split the weights."""
    state, sequence_sharding = get_state(model), apply_sequence_sharding(unwrap(model), meshes)
    if sequence_sharding and state.layout.context > 1:
        apply_cp(unwrap(model), sequence_sharding)
    return apply_tp(unwrap(pretrained_in(model)), meshes, sequence_sharding, state.compute_dtype)


def apply_graph_mode(
    model: nn.Module, meshes: Meshes, splits: Splits, float32: set[nn.Parameter], plan: MemoryPlan
) -> None:
    """Apply SimpleFSDP, whose one graph has all layers, their checkpointing and FSDP's collectives."""
    state, stack = get_state(model), LayerStack.of(model, setting("fsdp_mode", "graph"))
    weights = ShardedWeights(model, meshes, splits, state.compute_dtype, float32)
    check_gradient_reduction(unwrap(model))
    ac_modes = mode_of_each_layer(unwrap(pretrained_in(model)), plan.activation_checkpointing, plan.layer_modes)
    apply_simple_fsdp(model, stack, weights, state.config, ac_modes)


def apply_hooks_mode(
    model: nn.Module, meshes: Meshes, splits: Splits, float32: set[nn.Parameter], plan: MemoryPlan
) -> None:
    """Apply FSDP2, and then each layer's checkpointing, compilation and offloading."""
    config, compute_dtype = get_state(model).config, get_state(model).compute_dtype
    if needs_fsdp(model, meshes, splits, compute_dtype, float32):
        # Weights that would stay gathered through a step, and never change, need not be sharded at all.
        keeps_frozen = is_adapted(model) and plan.memory is not None and not plan.reshard_after_forward
        apply_fsdp(model, meshes, splits, compute_dtype, float32, bool(config.torch_compile), keeps_frozen)
    else:
        apply_one_rank(model, meshes, splits, compute_dtype, float32)
    gather_for_generation(model)
    check_gradient_reduction(unwrap(model))
    _apply_to_layers(model, config, plan)
    apply_offload(model)


def apply_offload(model: nn.Module) -> None:
    if "activations" in (state := get_state(model)).config.offload:
        apply_activation_offload(unwrap(pretrained_in(model)), state.device)


def _follow_plan(model: nn.Module, plan: MemoryPlan) -> None:
    state = get_state(model)
    state.applies_fsdp, state.reshards_after_forward = True, plan.reshard_after_forward
    state.merge_up_to = plan.tokens if state.config.merged_tokens else None
    attach(holder_of(model), plan)


def _apply_to_layers(model: nn.Module, config: ParallelConfig, plan: MemoryPlan) -> None:
    """Checkpoint or compile the layers, once FSDP2 has been applied."""
    base = unwrap(pretrained_in(model))
    if not plan.reshard_after_forward:
        keep_unsharded(model)
    if config.torch_compile:
        apply_compile(base, config, plan.activation_checkpointing, plan.layer_modes)
    else:
        apply_ac(base, plan.activation_checkpointing, plan.layer_modes)
    if plan.is_tiled:
        apply_tiles(base, plan.tokens / (config.layout.tensor * config.layout.context))


def apply_ep(model: nn.Module, names: Collection[str], meshes: Meshes, released: Released) -> list[ShardedExperts]:
    """Replace these experts modules with ours, which dispatch their tokens by all-to-all.

    Also decide how their frozen weights are stored, and choose their backend and the number of chunks.
    """
    state, plan = get_state(model), memory_plan_of(model)
    modules = [swap_experts(model, name, "grouped_mm") for name in names]
    for module in modules:
        module.join(meshes)
    chunks = decide_chunks(model, plan.tokens if plan else 0, is_tiled=bool(plan and plan.is_tiled))
    state.config = dataclasses.replace(state.config, dispatch_chunks=chunks)
    for module in modules:
        module.chunks = chunks
    apply_storage(model, names, released, meshes)
    set_backends(model)
    _require_host_memory(model)
    return modules


def _prepare_storage(
    model: nn.Module, config: ParallelConfig, device: torch.device, may_download: bool = True
) -> tuple[ParallelConfig, Released]:
    """Return the config with what is offloaded on this device, and the source's formats of the frozen experts."""
    released: Released = {}
    source = spec_of(model).source
    with raise_on_all_ranks():
        check_storage(model, config)
        for flag, value in (("quantize_experts", "nf4"), ("optim", "adamw_8bit")):
            if getattr(config, flag) == value:
                require_bitsandbytes(setting(flag, value))
        if config.offload and device.type not in ("cpu", "cuda"):
            raise UsageError(f"{setting('offload')} works on CUDA devices, and not on {device.type}. Leave it out.")
        if source and config.quantize_experts != "none":
            has_weights = has_local_weights(source) if source.is_local else may_download
            released = released_formats(pretrained_in(model), source, from_config=not has_weights)
    if config.offload and device.type == "cpu":
        warn(f"{setting('offload')} changes nothing on CPU ranks, where everything is in host memory already.")
        config = dataclasses.replace(config, offload=())
    return config, released


def _require_host_memory(model: nn.Module) -> None:
    if get_state(model).config.offload:
        plan = memory_plan_of(model)
        experts = sum(weight.host_bytes for weight in frozen_weights(model).values())
        require_host_memory({**(plan.host if plan and plan.host else {}), "experts": experts})


def apply_fused_kernels(model: PreTrainedModel, device: torch.device) -> None:
    """Replace a transformers model's norms and rotary embedding with faster fused kernels, on a GPU."""
    if device.type == "cuda" and isinstance(model, PreTrainedModel):
        fuse_norms(model)
        fuse_rotary(model)


def model_sizes(model: Model, experts: Experts) -> ModelSizes:
    config = getattr(pretrained_in(model), "config", None)
    layers = layer_configs(config) if hasattr(config, "get_text_config") else []

    def common_divisor(name: str) -> int:
        counts = [getattr(layer, name, None) for layer in layers]
        return math.gcd(*(count for count in counts if isinstance(count, int)))

    is_shardable = not any(map(unsupported_reason, experts.values()))
    return ModelSizes(
        experts=count_experts(experts),
        intermediate_size=common_intermediate_size(experts) if is_shardable else 0,
        heads=common_divisor("num_attention_heads"),
        key_value_heads=common_divisor("num_key_value_heads"),
    )


def settle_dtypes(model: nn.Module, param_dtype: torch.dtype, compute_dtype: torch.dtype) -> set[nn.Parameter]:
    """Cast the parameters that must train in fp32. Return those that the model also computes with in fp32."""
    tensors = base_tensors(model)
    float32 = {tensors[name] for name in float32_names(model, compute_dtype)}
    if param_dtype == torch.bfloat16:
        float32 |= {tensor for tensor in tensors.values() if tensor.dtype == torch.float32}
    # Adam's updates and second moment underflow in fp16. And beside fp32 adapters, FSDP2 wants all that trains in fp32.
    has_float32_adapters = any(tensor.dtype == torch.float32 for tensor in adapter_tensors(model).values())
    for parameter in model.parameters():
        if parameter.requires_grad and (has_float32_adapters or parameter.dtype == torch.float16):
            retype(parameter, torch.float32)
    return {parameter for parameter in model.parameters() if parameter in float32}


def is_sharded(model: nn.Module) -> bool:
    return any(map(has_meshes, model.modules())) or any(experts.has_joined for experts in sharded_experts(model))


def require_unsharded(model: nn.Module) -> None:
    require_no_stock_peft(model)
    if is_sharded(model) or any(isinstance(module, FSDPModule) for module in model.modules()):
        raise UsageError("The model is sharded already. Shard its experts once, and before fully_shard.")


def _agree_on_layout(model: nn.Module, config: ParallelConfig, sizes: ModelSizes) -> Layout:
    """Refuse ranks that differ in versions, layout or model config. Return the layout with its degrees filled in."""
    base = unwrap(pretrained_in(model))
    require_same_versions()
    require_same(
        {"the layout": config.layout, setting("dispatch_chunks"): config.dispatch_chunks},
        "Give every rank the same settings.",
    )
    if hasattr(getattr(base, "config", None), "to_json_string"):
        require_same_config(base.config)
    return resolve_layout(config.layout, dist.get_world_size(), sizes)


def _shardable(experts: Experts, config: ParallelConfig) -> Experts:
    """Return all the experts modules, or none if transformers' own code has to run them."""
    reasons = {unsupported_reason(module) for module in experts.values()} - {None}
    if not reasons:
        return experts
    if config.layout.expert != 1:
        require_shardable(experts, f"Use {setting('expert_degree', 1)} to train the model under plain FSDP2.")
    if config.experts_backend != "auto" and not config.backend_may_fall_back:
        require_shardable(experts, f"Use {setting('experts_backend', 'auto')}.")
    warn(f"This model's experts {reasons.pop()}, so they run on transformers' own code, under plain FSDP2.")
    return {}
