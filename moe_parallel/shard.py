"""The public ways to shard a model: the parts of the library, put together in order."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import DeviceMesh
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

from moe_kernels import BACKEND_NAMES, BackendUnavailableError, choose_backend
from moe_parallel import private
from moe_parallel.adapters.prepare import add_adapters
from moe_parallel.adapters.start import share_adapters, start_adapters
from moe_parallel.checkpoint.adapter import Adapter, check_adapter, load_adapter, open_adapter
from moe_parallel.checkpoint.build import build_empty, float32_names, main_dtype, rebuild_buffers, retype, truncate
from moe_parallel.checkpoint.load import LoadPlan, load_weights, plan_load
from moe_parallel.checkpoint.source import Checkpoint, read_config, read_generation_config
from moe_parallel.checkpoint.wrapped import adapter_tensors, base_tensors, is_adapted, require_no_stock_peft, unwrap
from moe_parallel.devices import default_compute_dtype, join_process_group
from moe_parallel.experts.find import PROJECTIONS, count_experts, find_experts, obstacle, require_shardable
from moe_parallel.experts.module import ShardedExperts, sharded_experts, take_over
from moe_parallel.experts.placement import place
from moe_parallel.layout import Layout, build_flat_mesh, build_meshes, exchange_group, experts_per_rank, resolve
from moe_parallel.messages import UsageError, either, some, warn
from moe_parallel.parallel.fsdp import apply_fsdp
from moe_parallel.parallel.speed import Choice, Speed, apply_speed
from moe_parallel.parallel.unreduced import watch_first_step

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
    source = _prepare_meta_weights(model, checkpoint_name_or_path)
    stored = next(iter(experts.values())).get_parameter("down_proj").dtype
    dtype = torch.float16 if settings["fp16"] else torch.bfloat16 if settings["bf16"] else stored
    backend = _choose_backend(
        settings["mlp_impl"].replace("sparse", "megablocks"), False, experts, degree, device, dtype
    )

    plan = plan_load(model, Checkpoint(source)) if source else None

    mesh = build_flat_mesh(degree, dist.get_world_size(), device.type, key_dp, key_ep)
    if is_adapted(model):
        share_adapters(model, device)
    for module in _claim_experts(model, experts, backend, mesh[key_ep]):
        for owner in module.modules():
            for name, parameter in list(owner.named_parameters(recurse=False)):
                owner.register_parameter(name, place(parameter, mesh))
        private.hide_from_fsdp(module)
    _load(model, plan, device)
    watch_first_step(unwrap(model))
    return mesh


def parallelize(
    model: nn.Module,
    layout: Layout | None = None,
    *,
    checkpoint_name_or_path: PathLike | None = None,
    compute_dtype: torch.dtype | None = None,
    experts_backend: str = "auto",
    activation_checkpointing: str = "auto",
    max_tokens: int | None = None,
    torch_compile: bool = False,
    device_type: str | None = None,
) -> Any:
    """Shard a model that you built, in place, and return it ready to train.

    Args:
        checkpoint_name_or_path: fills in the weights that are on the meta device, after they are sharded.
        compute_dtype: what weights are cast to as they are used. By default their own dtype, or fp32 on a device
            with no instructions for it.
        experts_backend: the named backend runs, or the call is refused.
        activation_checkpointing: "auto", "selective", "full" or "none".
        max_tokens: the most in one rank's micro-batch. With it, "auto" is the fastest mode that fits, and FSDP2 keeps
            the weights gathered until the backward if there is room. Without it, "auto" is "selective".
        torch_compile: compile each layer as one graph. Do not compile the model yourself as well.
        device_type: by default "cuda" if there is a GPU.
    """
    _require_unsharded(model)
    device = join_process_group(device_type)
    source = _prepare_meta_weights(model, checkpoint_name_or_path)
    speed = Speed(activation_checkpointing, torch_compile, max_tokens)
    return fill(shard_unloaded(model, source, layout, device, compute_dtype, experts_backend, speed))


def load_model(
    name: PathLike,
    layout: Layout | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
    peft_config: Any = None,
    adapter_name_or_path: PathLike | None = None,
    compute_dtype: torch.dtype | None = None,
    attn_implementation: str | None = None,
    num_layers: int | None = None,
    experts_backend: str = "auto",
    activation_checkpointing: str = "auto",
    max_tokens: int | None = None,
    torch_compile: bool = False,
    device_type: str | None = None,
) -> Any:
    """Load a causal language model from the hub or a folder, sharded and ready to train. No rank holds all of it.

    Args:
        dtype: what the weights are stored in. With float16, those that train are stored in fp32.
        peft_config: a `LoraConfig`, as for `prepare_peft`. The adapters are fp32, and the result is a `PeftModel`.
        adapter_name_or_path: a PEFT adapter to go on training, in place of `peft_config`.
        attn_implementation: transformers' name. By default "sdpa", or what the model needs.
        num_layers: keep only the first layers, for debugging.

    The other arguments are those of `parallelize`.
    """
    if peft_config is not None and adapter_name_or_path is not None:
        raise UsageError("The adapter brings its own config. Pass peft_config or adapter_name_or_path, not both.")
    device = join_process_group(device_type)
    model = build_model(name, dtype, attn_implementation, num_layers)
    adapter = None if adapter_name_or_path is None else open_adapter(str(adapter_name_or_path))
    if adapter or peft_config is not None:
        model = add_adapters(model, adapter.config if adapter else peft_config, as_stock=adapter is not None)
    speed = Speed(activation_checkpointing, torch_compile, max_tokens)
    prepared = shard_unloaded(model, str(name), layout, device, compute_dtype, experts_backend, speed)
    return fill(prepared, adapter)


@dataclass(frozen=True)
class Prepared:
    """A model that is sharded, but whose checkpoint is not opened yet, for that may start a long download."""

    model: Any
    source: str | None
    layout: Layout
    device: torch.device
    compute_dtype: torch.dtype
    choice: Choice


def build_model(name: PathLike, dtype: torch.dtype, attn_implementation: str | None, num_layers: int | None) -> Any:
    config = read_config(str(name))
    if num_layers is not None:
        truncate(config, num_layers)
    model = build_empty(config, dtype, attn_implementation)
    read_generation_config(model, str(name))
    return model


def fill(prepared: Prepared, adapter: Adapter | None = None) -> Any:
    """Check the checkpoint and the adapter against the model, and then read them."""
    model, device = prepared.model, prepared.device
    if adapter:
        check_adapter(model, adapter)
    _load(model, plan_load(model, Checkpoint(prepared.source)) if prepared.source else None, device)
    if adapter:
        load_adapter(model, adapter, device)
    return model.train()


def _load(model: nn.Module, plan: LoadPlan | None, device: torch.device) -> None:
    if plan:
        load_weights(model, plan, device)
    if is_adapted(model):
        start_adapters(model, device)
    model.to(device)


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
    experts = find_experts(model)
    layout = resolve(layout or Layout(), dist.get_world_size(), count_experts(experts))
    if layout.expert != 1:
        require_shardable(experts, "Use --expert_degree 1 to train the model under plain FSDP2.")
    dtype = main_dtype(model)
    compute_dtype = compute_dtype or default_compute_dtype(device, dtype)
    if reasons := {obstacle(module) for module in experts.values()} - {None}:
        if experts_backend != "auto" and strict_backend:
            require_shardable(experts, "Use --experts_backend auto.")
        warn(f"This model's experts {reasons.pop()}, so they run on transformers' own code, under plain FSDP2.")
        experts = {}
    backend = _choose_backend(experts_backend, strict_backend, experts, layout.expert or 1, device, compute_dtype)
    meshes = build_meshes(layout, dist.get_world_size(), device.type)
    _claim_experts(model, experts, backend, meshes.expert)
    if is_adapted(model):
        share_adapters(model, device)

    tensors = base_tensors(model)
    float32 = {tensors[name] for name in float32_names(model, compute_dtype)}
    float32 |= {tensor for tensor in tensors.values() if tensor.dtype == torch.float32 and dtype == torch.bfloat16}
    # Adam's updates and second moment underflow in fp16. And beside fp32 adapters, FSDP2 wants all that trains in fp32.
    wide_adapters = any(tensor.dtype == torch.float32 for tensor in adapter_tensors(model).values())
    for parameter in model.parameters():
        if parameter.requires_grad and (wide_adapters or parameter.dtype == torch.float16):
            retype(parameter, torch.float32)
    apply_fsdp(model, meshes, compute_dtype, {parameter for parameter in model.parameters() if parameter in float32})
    if unwrap(model) is not model and hasattr(model, "generate"):
        register_fsdp_forward_method(model, "generate")  # PEFT's goes past the root's forward, which gathers the head
    watch_first_step(unwrap(model))
    choice = apply_speed(model, unwrap(model), speed, device, compute_dtype, layout.expert or 1)
    return Prepared(model, source, layout, device, compute_dtype, choice)


def _claim_experts(model: nn.Module, names: Iterable[str], backend: str, mesh: DeviceMesh) -> list[ShardedExperts]:
    modules = [take_over(model, name, backend) for name in names]
    group = exchange_group(mesh)
    for module in modules:
        module.backend, module.group, module.claimed = backend, group, True
    return modules


def _prepare_meta_weights(model: nn.Module, checkpoint: PathLike | None) -> str | None:
    """Make a model that the user built with no weights like one of ours. Return the checkpoint if it is needed."""
    base, tensors = unwrap(model), base_tensors(model)
    empty = [name for name, tensor in tensors.items() if tensor.is_meta]
    if empty and checkpoint is None:
        raise UsageError(f"{some(empty)} are on the meta device. Pass checkpoint_name_or_path to fill them in.")
    rebuild_buffers(base)
    if not empty:
        if checkpoint is not None and str(checkpoint) != getattr(base, "name_or_path", None):
            warn(f"No weight is on the meta device, so nothing is read from {checkpoint}.")
        return None
    if not is_adapted(model):
        base.tie_weights()  # building under accelerate's init_empty_weights unties them
    for name in float32_names(model, main_dtype(model)):
        retype(tensors[name], torch.float32)
    read_generation_config(base, str(checkpoint))
    return str(checkpoint)


def _require_unsharded(model: nn.Module) -> None:
    require_no_stock_peft(model)
    if any(experts.claimed for experts in sharded_experts(model)) or any(
        isinstance(m, FSDPModule) for m in model.modules()
    ):
        raise UsageError("The model is sharded already. Shard its experts once, and before fully_shard.")


def _choose_backend(
    name: str, strict: bool, experts: dict[str, nn.Module], degree: int, device: torch.device, dtype: torch.dtype
) -> str:
    shapes = [module.get_parameter(PROJECTIONS[0]).shape for module in experts.values()]
    largest = max((experts_per_rank(shape[0], degree) * shape[1:].numel() for shape in shapes), default=0)
    try:
        return choose_backend(name, device, dtype, largest)
    except BackendUnavailableError as error:
        if strict:
            raise UsageError(f"--experts_backend {name} cannot run: {error}. Use auto.") from error
        backend = choose_backend("auto", device, dtype, largest)
        warn(f"The {name} backend cannot run: {error}. The experts run on {backend} instead.")
        return backend
