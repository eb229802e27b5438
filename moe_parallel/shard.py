"""The public ways to shard a model: the parts of the library, put together in order."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from transformers import GenerationConfig

from moe_kernels import BACKEND_NAMES, BackendUnavailableError, choose_backend
from moe_parallel import private
from moe_parallel.checkpoint.build import build_empty, float32_names, rebuild_buffers, retype, truncate
from moe_parallel.checkpoint.load import LoadPlan, load_weights, plan_load
from moe_parallel.checkpoint.source import Checkpoint, find_file, read_config
from moe_parallel.devices import default_compute_dtype, join_process_group
from moe_parallel.experts.find import PROJECTIONS, count_experts, find_experts, obstacle, require_shardable
from moe_parallel.experts.module import ShardedExperts, sharded_experts
from moe_parallel.experts.placement import place
from moe_parallel.layout import Layout, build_flat_mesh, build_meshes, resolve
from moe_parallel.messages import UsageError, either, some, warn
from moe_parallel.parallel.fsdp import apply_fsdp
from moe_parallel.parallel.recompute import apply_recompute
from moe_parallel.parallel.unreduced import watch_for_unreduced

PathLike = str | os.PathLike[str]


def get_moe_kwargs(
    config: Any = None,
    has_bias: bool = False,
    fp16: bool = False,
    bf16: bool = False,
    mlp_impl: str = "auto",
    use_tensor_parallelism: bool = False,
) -> dict[str, Any]:
    """Collect the settings of `shard_moe`'s experts.

    Args:
        config: the model's config. Sizes are read from the experts themselves.
        has_bias: must agree with the model.
        fp16, bf16: what the run computes in, for the choice of a backend. Neither changes the stored weights.
        mlp_impl: the backend. One that cannot run here gives way to "auto", with a warning.
        use_tensor_parallelism: reserved.
    """
    if fp16 and bf16:
        raise UsageError("fp16 and bf16 are both set. Set one of them, or neither.")
    if mlp_impl not in (*BACKEND_NAMES, "sparse"):
        raise UsageError(f"There is no mlp_impl {mlp_impl!r}. Use {either([*BACKEND_NAMES, 'sparse'])}.")
    return {
        "has_bias": has_bias,
        "fp16": fp16,
        "bf16": bf16,
        "mlp_impl": mlp_impl,
        "use_tensor_parallelism": use_tensor_parallelism,
    }


def shard_moe(
    model: nn.Module,
    moe_cls: type | None = None,
    checkpoint_name_or_path: PathLike | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    ep_size: int | None = None,
    moe_kwargs: dict[str, Any] | None = None,
    device_type: str | None = None,
    key_dp: str = "data_parallel",
    key_ep: str = "expert_parallel",
    parallize_tensor: bool = False,
    *,
    parallelize_tensor: bool = False,
) -> DeviceMesh:
    """Shard a model's experts in place, and return the `(key_dp, key_ep)` mesh to give to `fully_shard`.

    Args:
        moe_cls: the class of the blocks whose experts to shard. By default all are, found by their interface.
        checkpoint_name_or_path: fills in the weights that are on the meta device. A rank reads only its own experts.
        rank, world_size: by default those of the process group, which is started if need be.
        ep_size: how many ranks share out a layer's experts. By default as many as fit.
        moe_kwargs: from `get_moe_kwargs`.
        device_type: by default "cuda" if there is a GPU.
        parallize_tensor, parallelize_tensor: reserved.
    """
    settings = get_moe_kwargs(**(moe_kwargs or {}))
    if parallize_tensor or parallelize_tensor or settings["use_tensor_parallelism"]:
        raise UsageError("This version cannot split experts by width. Leave tensor parallelism off.")
    _require_unsharded(model)
    experts = find_experts(model, moe_cls)
    if not experts:
        where = f" in a {moe_cls.__name__}" if moe_cls else ""
        raise UsageError(f"{type(model).__name__} has no experts{where}. Use fully_shard alone on a dense model.")
    require_shardable(experts, "Use fully_shard alone.")
    if settings["has_bias"]:
        raise UsageError("has_bias is set, but this model's experts have no biases. Leave it out.")

    device = join_process_group(device_type, rank, world_size)
    degree = resolve(Layout(expert=ep_size), dist.get_world_size(), count_experts(experts)).expert or 1
    plan = _plan_meta_weights(model, checkpoint_name_or_path)
    stored = next(iter(experts.values())).get_parameter("down_proj").dtype
    dtype = torch.float16 if settings["fp16"] else torch.bfloat16 if settings["bf16"] else stored
    backend = _backend_or_auto(settings["mlp_impl"].replace("sparse", "megablocks"), device, dtype)

    mesh = build_flat_mesh(degree, dist.get_world_size(), device.type, key_dp, key_ep)
    for module in _swap_experts(model, experts, backend, mesh[key_ep]):
        for name in PROJECTIONS:
            module.register_parameter(name, place(module.get_parameter(name), mesh))
        private.hide_from_fsdp(module)
    if plan:
        load_weights(model, plan, model.state_dict(keep_vars=True), device)
    model.to(device)
    watch_for_unreduced(model)
    return mesh


def parallelize(
    model: nn.Module,
    layout: Layout | None = None,
    *,
    checkpoint_name_or_path: PathLike | None = None,
    compute_dtype: torch.dtype | None = None,
    experts_backend: str = "auto",
    activation_checkpointing: str = "auto",
    device_type: str | None = None,
) -> Any:
    """Shard a model that you built, in place, and return it ready to train.

    Args:
        checkpoint_name_or_path: fills in the weights that are on the meta device, after they are sharded.
        compute_dtype: what weights are cast to as they are used. By default their own dtype, or fp32 on a device
            with no instructions for it.
        experts_backend: the named backend runs, or the call is refused.
        activation_checkpointing: "auto", "selective", "full" or "none".
        device_type: by default "cuda" if there is a GPU.
    """
    _require_unsharded(model)
    device = join_process_group(device_type)
    plan = _plan_meta_weights(model, checkpoint_name_or_path)
    return fill(_shard(model, plan, layout, device, compute_dtype, experts_backend, activation_checkpointing))


def load_model(
    name: PathLike,
    layout: Layout | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
    compute_dtype: torch.dtype | None = None,
    attn_implementation: str | None = None,
    num_layers: int | None = None,
    experts_backend: str = "auto",
    activation_checkpointing: str = "auto",
    device_type: str | None = None,
) -> Any:
    """Load a causal language model from the hub or a folder, sharded and ready to train. No rank holds all of it.

    Args:
        dtype: what the weights are stored in. With float16, those that train are stored in fp32.
        attn_implementation: transformers' name. By default "sdpa", or what the model needs.
        num_layers: keep only the first layers, for debugging.

    The other arguments are those of `parallelize`.
    """
    return fill(
        prepare_model(
            name,
            layout,
            dtype=dtype,
            compute_dtype=compute_dtype,
            attn_implementation=attn_implementation,
            num_layers=num_layers,
            experts_backend=experts_backend,
            activation_checkpointing=activation_checkpointing,
            device=join_process_group(device_type),
        )
    )


@dataclass(frozen=True)
class Prepared:
    """A model that is sharded and checked, but whose weights are not read yet."""

    model: Any
    plan: LoadPlan | None
    layout: Layout
    device: torch.device
    compute_dtype: torch.dtype


def prepare_model(
    name: PathLike,
    layout: Layout | None,
    *,
    dtype: torch.dtype,
    compute_dtype: torch.dtype | None,
    attn_implementation: str | None,
    num_layers: int | None,
    experts_backend: str,
    activation_checkpointing: str,
    device: torch.device,
) -> Prepared:
    """All of `load_model` that can refuse its input."""
    config = read_config(str(name))
    if num_layers is not None:
        truncate(config, num_layers)
    model = build_empty(config, dtype, attn_implementation)
    # Before the checkpoint is opened, which may start a long download.
    _resolve(model, layout)
    if find_file(str(name), "generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(name)
    plan = plan_load(model, Checkpoint(name), everything=True)
    compute_dtype = compute_dtype or default_compute_dtype(device, dtype)
    return _shard(model, plan, layout, device, compute_dtype, experts_backend, activation_checkpointing)


def fill(prepared: Prepared) -> Any:
    if prepared.plan:
        load_weights(prepared.model, prepared.plan, prepared.model.state_dict(keep_vars=True), prepared.device)
    return prepared.model.to(prepared.device).train()


def _shard(
    model: nn.Module,
    plan: LoadPlan | None,
    layout: Layout | None,
    device: torch.device,
    compute_dtype: torch.dtype | None,
    experts_backend: str,
    activation_checkpointing: str,
) -> Prepared:
    layout = _resolve(model, layout)
    dtype = max(model.parameters(), key=torch.numel).dtype
    compute_dtype = compute_dtype or default_compute_dtype(device, dtype)
    try:
        backend = choose_backend(experts_backend, device, compute_dtype)
    except BackendUnavailableError as error:
        raise UsageError(f"--experts_backend {experts_backend} cannot run: {error}. Use auto.") from error

    experts = find_experts(model)
    if reasons := {obstacle(module) for module in experts.values()} - {None}:
        if experts_backend != "auto":
            require_shardable(experts, "Use --experts_backend auto.")
        warn(f"This model's experts {reasons.pop()}, so they run on transformers' own code, under plain FSDP2.")
        experts = {}
    meshes = build_meshes(layout, dist.get_world_size(), device.type)
    _swap_experts(model, experts, backend, meshes.expert)

    parameters = dict(model.named_parameters())
    float32 = {parameters[name] for name in float32_names(model, compute_dtype) if name in parameters}
    float32 |= {p for p in parameters.values() if p.dtype == torch.float32 and dtype == torch.bfloat16}
    for parameter in parameters.values():
        # Adam's updates and second moment underflow in fp16.
        if parameter.requires_grad and parameter.dtype == torch.float16:
            retype(parameter, torch.float32)
    apply_recompute(model, activation_checkpointing)
    apply_fsdp(model, meshes, compute_dtype, float32)
    watch_for_unreduced(model)
    return Prepared(model, plan, layout, device, compute_dtype)


def _resolve(model: nn.Module, layout: Layout | None) -> Layout:
    experts = find_experts(model)
    layout = resolve(layout or Layout(), dist.get_world_size(), count_experts(experts))
    if layout.expert != 1:
        require_shardable(experts, "Use --expert_degree 1 to train the model under plain FSDP2.")
    return layout


def _swap_experts(model: nn.Module, experts: dict[str, nn.Module], backend: str, mesh: DeviceMesh) -> list[nn.Module]:
    group = mesh.get_group() if mesh.size() > 1 else None
    for name, module in experts.items():
        model.set_submodule(name, ShardedExperts(module, backend, group))
    return [model.get_submodule(name) for name in experts]


def _plan_meta_weights(model: nn.Module, checkpoint: PathLike | None) -> LoadPlan | None:
    empty = [name for name, tensor in model.state_dict().items() if tensor.is_meta]
    if empty and checkpoint is None:
        raise UsageError(f"{some(empty)} are on the meta device. Pass checkpoint_name_or_path to fill them in.")
    rebuild_buffers(model)
    if not empty or checkpoint is None:
        return None
    # Building under accelerate's init_empty_weights unties them.
    if hasattr(model, "tie_weights"):
        model.tie_weights()  # type: ignore[operator]
    tensors = model.state_dict(keep_vars=True)
    for name in float32_names(model, max(model.parameters(), key=torch.numel).dtype):
        retype(tensors[name], torch.float32)
    return plan_load(model, Checkpoint(checkpoint))


def _require_unsharded(model: nn.Module) -> None:
    if sharded_experts(model) or any(isinstance(module, FSDPModule) for module in model.modules()):
        raise UsageError("The model is sharded already. Shard its experts once, and before fully_shard.")


def _backend_or_auto(name: str, device: torch.device, dtype: torch.dtype) -> str:
    try:
        return choose_backend(name, device, dtype)
    except BackendUnavailableError as error:
        backend = choose_backend("auto", device, dtype)
        warn(f"The {name} backend cannot run: {error}. The experts run on {backend} instead.")
        return backend
