"""The stages of making a model ready to train: build it empty, shard it, and fill it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from moe_kernels import BackendUnavailableError, choose_backend
from moe_parallel.checkpoint.hf.files import require_same_config
from moe_parallel.checkpoint.hf.load import LoadPlan, load_weights, plan_load
from moe_parallel.checkpoint.hf.weights import HFWeights
from moe_parallel.distributed.agreement import (
    raise_on_all_ranks,
    require_same,
    require_same_content,
    require_same_versions,
)
from moe_parallel.distributed.devices import default_compute_dtype
from moe_parallel.distributed.layout import Layout, ModelSizes, experts_per_rank, resolve_layout
from moe_parallel.distributed.meshes import build_meshes, meshes_of, remember_meshes
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError, warn
from moe_parallel.experts.find import count_experts, find_experts, require_shardable, unsupported_reason
from moe_parallel.experts.module import ShardedExperts, common_intermediate_size, sharded_experts, swap_experts
from moe_parallel.experts.spec import ExpertsSpec
from moe_parallel.lora.formats import Adapter, check_adapter, load_adapter, require_same_adapter
from moe_parallel.lora.init import init_adapters, share_new_weights
from moe_parallel.models.build import float32_names, main_dtype, retype
from moe_parallel.models.layers import layer_configs
from moe_parallel.models.wrappers import (
    adapter_tensors,
    base_tensors,
    is_adapted,
    pretrained_in,
    require_no_stock_peft,
    unwrap,
)
from moe_parallel.parallel.checks import check_gradient_reduction
from moe_parallel.parallel.fsdp import apply_fsdp
from moe_parallel.parallel.group_inputs import require_shared_inputs
from moe_parallel.parallel.placement import expert_splits
from moe_parallel.parallel.sequence import apply_sequence_sharding
from moe_parallel.parallel.simple_fsdp.weights import ShardedWeights
from moe_parallel.parallel.speed import Speed, apply_speed
from moe_parallel.parallel.tensor import apply_tp
from moe_parallel.parallel.unused_parameters import tie_unused_parameters
from moe_parallel.planner.memory_plan import MemoryPlan, plan_memory, usable_bytes
from moe_parallel.planner.profile import ModelProfile, Workload


@dataclass(frozen=True)
class Prepared:
    """A model that is sharded, but whose checkpoint is not opened yet, for that may start a long download."""

    model: Any
    source: str | None
    layout: Layout
    device: torch.device
    compute_dtype: torch.dtype
    choice: MemoryPlan


def fill(prepared: Prepared, adapter: Adapter | None = None) -> Any:
    """Check the checkpoint and the adapter against the model, and then read them."""
    model, device = prepared.model, prepared.device
    if adapter:
        require_same_adapter(adapter)
    with raise_on_all_ranks():
        if adapter:
            check_adapter(model, adapter)
        plan = plan_load(pretrained_in(model), HFWeights(prepared.source)) if prepared.source else None
    load(model, plan, device)
    if adapter:
        load_adapter(model, adapter, device)
    return model.train()


def load(model: nn.Module, plan: LoadPlan | None, device: torch.device) -> None:
    if plan:
        checkpoint = plan.origin.checkpoint
        require_same_content(
            "the model's weights", checkpoint.name, lambda: checkpoint.fingerprint(plan.origin.keys.unused)
        )
        load_weights(pretrained_in(model), plan, device)
    if is_adapted(pretrained_in(model)):
        init_adapters(pretrained_in(model), device)
    model.to(device)
    gather_objects(None)  # a rank that is slow to load must not make the others time out in their first exchange


def shard_unloaded(
    model: nn.Module,
    source: str | None,
    layout: Layout | None,
    device: torch.device,
    compute_dtype: torch.dtype | None,
    experts_backend: str,
    speed: Speed,
    strict_backend: bool = True,
) -> Prepared:
    require_same_versions()
    require_same({"the layout": layout or Layout()}, "Give every rank the same.")
    if hasattr(config := getattr(pretrained_in(model), "config", None), "to_json_string"):
        require_same_config(config)
    experts = find_experts(model)
    layout = resolve_layout(layout or Layout(), dist.get_world_size(), sizes_of(model, experts))
    if layout.expert != 1:
        require_shardable(experts, "Use --expert_degree 1 to train the model under plain FSDP2.")
    dtype = main_dtype(model)
    compute_dtype = compute_dtype or default_compute_dtype(device, dtype)
    if reasons := {unsupported_reason(module) for module in experts.values()} - {None}:
        if experts_backend != "auto" and strict_backend:
            require_shardable(experts, "Use --experts_backend auto.")
        warn(f"This model's experts {reasons.pop()}, so they run on transformers' own code, under plain FSDP2.")
        experts = {}
    backend = pick_backend(experts_backend, strict_backend, experts, layout.expert or 1, device, compute_dtype)
    meshes = build_meshes(layout, dist.get_world_size(), device.type)
    claim_experts(model, experts, backend, meshes.groups.get("expert"), layout.split_experts)
    share_new_weights(model, device)

    base, float32 = unwrap(pretrained_in(model)), settle_dtypes(model, dtype, compute_dtype)
    choice = MemoryPlan(speed.recompute)
    if speed.max_tokens:
        sizes = dist.get_world_size(), speed.max_tokens, compute_dtype, device.type
        run = Workload(layout, *sizes, speed.recompute, speed.accumulation, max_seqlen=speed.max_seqlen)
        choice = plan_memory(ModelProfile(model), run, usable_bytes(model, device))
    remember_meshes(base, meshes)
    tie_unused_parameters(model)
    require_shared_inputs(base, layout)
    positions = apply_sequence_sharding(unwrap(model), meshes)
    splits = expert_splits(model, meshes) | apply_tp(base, meshes, positions, compute_dtype)
    graph = ShardedWeights(model, meshes, splits, compute_dtype, float32) if speed.fsdp_mode == "graph" else None
    if graph is None:
        apply_fsdp(model, meshes, splits, compute_dtype, float32)
        if base is not model and hasattr(model, "generate"):
            # PEFT's, and a user's own, go past the root's forward, which gathers the head.
            register_fsdp_forward_method(model, "generate")
    check_gradient_reduction(unwrap(model))
    apply_speed(model, base, speed, choice, layout, graph)
    return Prepared(model, source, layout, device, compute_dtype, choice)


def sizes_of(model: Any, experts: dict[str, nn.Module]) -> ModelSizes:
    config = getattr(pretrained_in(model), "config", None)
    layers = layer_configs(config) if hasattr(config, "get_text_config") else []
    counts = (
        [getattr(layer, name, None) for layer in layers] for name in ("num_attention_heads", "num_key_value_heads")
    )
    heads = [math.gcd(*(count for count in each if isinstance(count, int))) for each in counts]
    width = 0 if any(map(unsupported_reason, experts.values())) else common_intermediate_size(experts)
    return ModelSizes(count_experts(experts), width, *heads)


def claim_experts(
    model: nn.Module, names: Iterable[str], backend: str, group: ProcessGroup | None, tensor_parallel: bool
) -> list[ShardedExperts]:
    modules = [swap_experts(model, name, backend) for name in names]
    for module in modules:
        module.backend, module.group, module.tensor_parallel, module.claimed = backend, group, tensor_parallel, True
    return modules


def settle_dtypes(model: nn.Module, dtype: torch.dtype, compute_dtype: torch.dtype) -> set[nn.Parameter]:
    """Widen what must train in fp32. Return the parameters that the model also computes with in fp32."""
    tensors = base_tensors(model)
    float32 = {tensors[name] for name in float32_names(model, compute_dtype)}
    float32 |= {tensor for tensor in tensors.values() if tensor.dtype == torch.float32 and dtype == torch.bfloat16}
    # Adam's updates and second moment underflow in fp16. And beside fp32 adapters, FSDP2 wants all that trains in fp32.
    wide_adapters = any(tensor.dtype == torch.float32 for tensor in adapter_tensors(model).values())
    for parameter in model.parameters():
        if parameter.requires_grad and (wide_adapters or parameter.dtype == torch.float16):
            retype(parameter, torch.float32)
    return {parameter for parameter in model.parameters() if parameter in float32}


def pick_backend(
    name: str, strict: bool, experts: dict[str, nn.Module], degree: int, device: torch.device, dtype: torch.dtype
) -> str:
    shapes = [module.get_parameter(ExpertsSpec.of(module).up).shape for module in experts.values()]
    largest = max((experts_per_rank(shape[0], degree) * shape[1:].numel() for shape in shapes), default=0)
    try:
        return choose_backend(name, device, dtype, largest)
    except BackendUnavailableError as error:
        if strict:
            raise UsageError(f"--experts_backend {name} cannot run: {error}. Use auto.") from error
        backend = choose_backend("auto", device, dtype, largest)
        warn(f"The {name} backend cannot run: {error}. The experts run on {backend} instead.")
        return backend


def require_unsharded(model: nn.Module) -> None:
    require_no_stock_peft(model)
    if (
        meshes_of(model)
        or any(experts.claimed for experts in sharded_experts(model))
        or any(isinstance(m, FSDPModule) for m in model.modules())
    ):
        raise UsageError("The model is sharded already. Shard its experts once, and before fully_shard.")
