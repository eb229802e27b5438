"""The public functions that shard a model. Each translates its keyword arguments into a `ParallelConfig`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from peft import LoraConfig
from torch import nn
from torch.distributed import DeviceMesh
from transformers import PretrainedConfig

from moe_kernels import BACKEND_NAMES
from moe_parallel.adapters import add_adapters, add_stored_adapter, set_adapter_dtype
from moe_parallel.apply import parallelize_experts, parallelize_model, require_unsharded
from moe_parallel.config import DtypePolicy, ParallelConfig, as_offloads
from moe_parallel.distributed.layout import Layout
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.errors import UsageError, either, spelled_as
from moe_parallel.loading import load_pretrained
from moe_parallel.models.moe.find import find_experts, require_shardable
from moe_parallel.models.moe.spec import ExpertsSpec
from moe_parallel.models.wrappers import Model
from moe_parallel.optim.rounding_guard import refuse_nearest_rounding
from moe_parallel.pretrained.adapter import open_adapter
from moe_parallel.pretrained.build import build
from moe_parallel.pretrained.overrides import RopeScaling
from moe_parallel.pretrained.own_code import may_shard_experts
from moe_parallel.pretrained.repo import PathLike
from moe_parallel.pretrained.spec import ModelSpec
from moe_parallel.resolve import resolve, resolve_built, source_for


def get_moe_kwargs(
    config: PretrainedConfig | None = None,
    has_bias: bool = False,
    fp16: bool = False,
    bf16: bool = False,
    mlp_impl: str = "auto",
    use_tensor_parallelism: bool = False,
) -> dict[str, Any]:
    """Collect the experts' settings into the dictionary that `shard_moe` takes as `moe_kwargs`.

    Args:
        config: The model's config. It is not used, because the sizes are read from the experts themselves.
        has_bias: Whether the experts have biases. Biases are detected without this setting, but if it is set and the
            experts have none, `shard_moe` raises an error.
        fp16: Whether the run computes in fp16. This only guides the choice of the experts' backend, and does not change
            the stored weights.
        bf16: Whether the run computes in bf16. Like `fp16`, this only guides the choice of the backend.
        mlp_impl: The backend that computes the experts: "auto", "grouped_mm", "triton", "scattermoe" or "megablocks"
            (also called "sparse"). If that backend cannot run on this machine, "auto" is used, with a warning.
        use_tensor_parallelism: Use expert tensor parallelism, as `shard_moe(parallize_tensor=True)` does.

    Returns:
        The dictionary to pass as `shard_moe(moe_kwargs=...)`.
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


@spelled_as("shard_moe")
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
    quantize_experts: str = "auto",
    offload: str | Sequence[str] = (),
    revision: str | None = None,
    dispatch_chunks: int | Literal["auto"] = "auto",
) -> DeviceMesh:
    """Shard a model's experts in place, and return the device mesh to pass to `fully_shard`.

    Use this function if you apply FSDP2 to the rest of the model yourself. `load_model` and `parallelize` do both
    steps.

    Args:
        model: A transformers model with routed experts.
        moe_cls: The class of the MoE blocks whose experts are to be sharded. By default, every module with
            transformers' experts interface is sharded.
        checkpoint_name_or_path: The Hub name or the folder of a checkpoint, from which any weights on the meta device
            are loaded. Each rank reads only its own experts.
        rank: This process's rank. By default it is taken from the process group, which is started if necessary.
        world_size: The number of ranks. By default it is taken from the process group too.
        ep_size: The expert-parallel size. By default it is the largest that the ranks and the experts allow.
        moe_kwargs: The result of `get_moe_kwargs`.
        device_type: The type of device to train on. By default it is that of `torch.accelerator`, or else "cpu".
        key_dp: The name of the mesh's data-parallel dimension.
        key_ep: The name of the mesh's expert-parallel dimension.
        parallize_tensor: Use expert tensor parallelism: each of the `ep_size` ranks holds a slice of every expert's
            intermediate dimension, instead of whole experts.
        quantize_experts: The same as in `parallelize`. The experts must already be frozen, for example by
            `prepare_peft`.
        offload: The same as in `parallelize`. To be offloaded, the experts must already be frozen.
        revision: The same as in `parallelize`.
        dispatch_chunks: The same as in `parallelize`.

    Returns:
        A 2-D mesh with the dimensions `(key_dp, key_ep)`.
    """
    settings = get_moe_kwargs(**(moe_kwargs or {}))
    tensor_parallel = bool(parallize_tensor or settings["use_tensor_parallelism"])
    require_unsharded(model)
    experts = find_experts(model, moe_cls)
    if not experts:
        where = f" in a {moe_cls.__name__}" if moe_cls else ""
        raise UsageError(f"{type(model).__name__} has no experts{where}. Use fully_shard alone on a dense model.")
    require_shardable(experts, "Use fully_shard alone.")
    if settings["has_bias"] and not any(ExpertsSpec.of(module).has_bias for module in experts.values()):
        raise UsageError("has_bias is set, but this model's experts have no biases. Leave it out.")

    device = join_process_group(device_type, rank, world_size)
    resolve_built(model, checkpoint_name_or_path, revision)
    param_dtype = next(iter(experts.values())).get_parameter("down_proj").dtype
    named_dtype = torch.float16 if settings["fp16"] else torch.bfloat16 if settings["bf16"] else param_dtype
    config = ParallelConfig(
        layout=Layout(expert=ep_size, split_experts=tensor_parallel),
        dtypes=DtypePolicy(compute_dtype=named_dtype),
        experts_backend=settings["mlp_impl"].replace("sparse", "megablocks"),
        backend_may_fall_back=True,
        dispatch_chunks=dispatch_chunks,
        quantize_experts=quantize_experts,
        offload=_offloads_of_a_model(offload),
    )
    return parallelize_experts(model, experts, config, device, (key_dp, key_ep)).dense


def parallelize(
    model: nn.Module,
    layout: Layout | None = None,
    *,
    checkpoint_name_or_path: PathLike | None = None,
    revision: str | None = None,
    compute_dtype: torch.dtype | None = None,
    experts_backend: str = "auto",
    dispatch_chunks: int | Literal["auto"] = "auto",
    activation_checkpointing: str = "auto",
    max_tokens: int | None = None,
    torch_compile: bool | Literal["auto"] = False,
    fsdp_mode: str = "hooks",
    enable_overlap: bool = False,
    inspect_graph: bool = False,
    quantize_experts: str = "auto",
    offload: str | Sequence[str] = (),
    device_type: str | None = None,
) -> Model:
    """Shard a model that you have built, in place, and return it ready to train.

    Args:
        model: A transformers language model, or a module of your own that wraps one. It may have a vision tower that
            only some batches use.
        layout: The degree of each kind of parallelism. The default is `Layout()`.
        checkpoint_name_or_path: The Hub name or the folder of a checkpoint, from which any weights on the meta device
            are loaded after they have been sharded.
        revision: That checkpoint's branch, tag or commit on the Hub. If you loaded the model with `from_pretrained` at
            a revision, pass the same revision, so that an export copies the model's other files from it.
        compute_dtype: The dtype that the weights are cast to for computing. By default it is the weights' own dtype, or
            fp32 on a device that has no hardware support for that dtype.
        experts_backend: The backend that computes the experts: "auto", "grouped_mm", "triton", "scattermoe" or
            "megablocks". If you name a backend that cannot run, the call raises an error instead of falling back.
        dispatch_chunks: The number of chunks that the tokens are split into, so that the all-to-all of one chunk
            overlaps with the experts' work on another. "auto" uses 1 where more chunks would not be faster.
        activation_checkpointing: "auto", "selective", "full" or "none". With `max_tokens`, "auto" chooses the fastest
            mode that fits in memory. Without `max_tokens`, "auto" means "selective".
        max_tokens: The largest number of tokens in one rank's micro-batch, from which the memory is planned. If the
            plan leaves room, FSDP2 keeps the weights gathered from the forward until the backward.
        torch_compile: Compile each layer as one graph. Do not also compile the model yourself. "auto" compiles on a
            GPU, compares the first compiled layer with eager mode, and falls back to eager mode if they differ.
        fsdp_mode: "hooks" uses FSDP2. "graph" compiles all layers as one graph that contains FSDP's collectives.
        enable_overlap: With `fsdp_mode="graph"`, let the compiler bucket FSDP's collectives and reorder their waits, so
            that they overlap with computation.
        inspect_graph: Print the collectives of each compiled graph.
        quantize_experts: How frozen experts are stored. "auto" keeps a quantized checkpoint's own format, "none"
            dequantizes it, and "nf4" and "fp8" quantize the experts to that format.
        offload: What to keep in host memory: "experts", "activations" or both. Frozen experts are streamed to the GPU
            as they are needed, and activations are brought back for the backward. To offload the optimizer's state,
            pass `offload=True` to `AdamW`.
        device_type: The type of device to train on. By default it is that of `torch.accelerator`, or else "cpu".

    Returns:
        The same model, sharded.
    """
    config = ParallelConfig(
        layout=layout or Layout(),
        dtypes=DtypePolicy(compute_dtype=compute_dtype),
        experts_backend=experts_backend,
        dispatch_chunks=dispatch_chunks,
        activation_checkpointing=activation_checkpointing,
        max_tokens=max_tokens,
        torch_compile=torch_compile,
        fsdp_mode=fsdp_mode,
        enable_overlap=enable_overlap,
        inspect_graph=inspect_graph,
        quantize_experts=quantize_experts,
        offload=_offloads_of_a_model(offload),
    )
    require_unsharded(model)
    device = join_process_group(device_type)
    resolve_built(model, checkpoint_name_or_path, revision)
    parallelize_model(model, config, device)
    return load_pretrained(model)


def load_model(
    name: PathLike,
    layout: Layout | None = None,
    *,
    revision: str | None = None,
    dtype: torch.dtype | None = None,
    peft_config: LoraConfig | None = None,
    adapter_name_or_path: PathLike | None = None,
    allow_other_base: bool = False,
    lora_dtype: torch.dtype = torch.float32,
    compute_dtype: torch.dtype | None = None,
    attn_implementation: str | None = None,
    config_overrides: Mapping[str, Any] | None = None,
    rope_scaling: str | None = None,
    max_seq_length: int | None = None,
    num_layers: int | None = None,
    trust_remote_code: bool = False,
    experts_backend: str = "auto",
    dispatch_chunks: int | Literal["auto"] = "auto",
    activation_checkpointing: str = "auto",
    max_tokens: int | None = None,
    torch_compile: bool | Literal["auto"] = False,
    fsdp_mode: str = "hooks",
    enable_overlap: bool = False,
    inspect_graph: bool = False,
    quantize_experts: str = "auto",
    offload: str | Sequence[str] = (),
    device_type: str | None = None,
) -> Model:
    """Load a causal language model from the Hub or a folder, and return it sharded and ready to train.

    Each rank reads only its own shards, so no rank ever holds the whole model. The arguments that are not listed below
    are the same as in `parallelize`.

    Args:
        name: The model's name on the Hub, or its folder.
        layout: The degree of each kind of parallelism. The default is `Layout()`.
        revision: A branch, tag or commit on the Hub. By default it is the commit that the adapter in
            `adapter_name_or_path` was trained on, or else main.
        dtype: The dtype in which the weights are stored. If you leave it unset, it is bfloat16, and torch's own
            optimizers raise an error on those weights, because they would round most updates away: use
            `moe_parallel.AdamW`. With float16, the trainable weights are stored in fp32.
        peft_config: A `LoraConfig` for new adapters, as in `prepare_peft`.
        adapter_name_or_path: An existing adapter to continue training, in PEFT's format or the per-expert format. Pass
            either this or `peft_config`.
        allow_other_base: Accept that adapter even if it was trained on other base weights than those of `name`.
        lora_dtype: The dtype in which the adapters are stored: float32 or bfloat16. Train bfloat16 adapters with
            `moe_parallel.AdamW`, which rounds stochastically.
        attn_implementation: The attention implementation, by its name in transformers. The default is "sdpa", unless
            the model needs another.
        config_overrides: Settings that replace those of the model's config.json, such as `{"rope_theta": 5e6}`.
        rope_scaling: "yarn" or "linear", to extend the model's context to `max_seq_length` by scaling its RoPE.
        max_seq_length: The context length that `rope_scaling` scales to. Pass both arguments, or neither.
        num_layers: Load only this many of the model's first layers, for debugging.
        trust_remote_code: Allow the custom code in the model's repository to run. That code's experts cannot be
            sharded, so it needs `Layout(expert=1)`. With another layout, transformers' built-in class is used if
            transformers has the architecture.

    Returns:
        The sharded model. It is a `PeftModel` if it has adapters.
    """
    config = ParallelConfig(
        layout=layout or Layout(),
        dtypes=DtypePolicy(compute_dtype=compute_dtype),
        experts_backend=experts_backend,
        dispatch_chunks=dispatch_chunks,
        activation_checkpointing=activation_checkpointing,
        max_tokens=max_tokens,
        torch_compile=torch_compile,
        fsdp_mode=fsdp_mode,
        enable_overlap=enable_overlap,
        inspect_graph=inspect_graph,
        quantize_experts=quantize_experts,
        offload=_offloads_of_a_model(offload),
    )
    if peft_config is not None and adapter_name_or_path is not None:
        raise UsageError("A stored adapter has its own config. Pass peft_config or adapter_name_or_path, not both.")
    if lora_dtype not in (torch.float32, torch.bfloat16):
        raise UsageError(f"lora_dtype takes torch.float32 or torch.bfloat16, not {lora_dtype!r}.")
    if lora_dtype != torch.float32 and peft_config is None and adapter_name_or_path is None:
        raise UsageError("lora_dtype is set, but the model gets no adapters. Pass a peft_config, or leave it out.")
    if (rope_scaling is None) != (max_seq_length is None):
        raise UsageError("rope_scaling scales the context to max_seq_length. Pass both, or neither.")
    device = join_process_group(device_type)
    adapter = None if adapter_name_or_path is None else open_adapter(adapter_name_or_path, allow_other_base)
    wanted = ModelSpec(
        source=source_for(str(name), revision, adapter),
        adapter=adapter,
        dtype=dtype or torch.bfloat16,
        has_default_dtype=dtype is None,
        attn_implementation=attn_implementation,
        config_overrides=config_overrides or {},
        rope_scaling=RopeScaling(rope_scaling, max_seq_length) if rope_scaling and max_seq_length else None,
        num_layers=num_layers,
        trusts_code=trust_remote_code,
    )
    spec = resolve(
        wanted, may_shard_experts(config.layout.expert) or bool(peft_config and peft_config.target_parameters)
    )
    model = build(spec)
    if dtype is None and lora_dtype == torch.float32:
        refuse_nearest_rounding(model)
    model = add_stored_adapter(model, spec.adapter) if peft_config is None else add_adapters(model, peft_config)
    if lora_dtype != torch.float32:
        set_adapter_dtype(model, lora_dtype)
    parallelize_model(model, config, device)
    return load_pretrained(model, spec.adapter)


def _offloads_of_a_model(offload: str | Sequence[str]) -> tuple[str, ...]:
    """Parse `offload`, and refuse "optimizer": the caller owns the optimizer, and might think it was offloaded."""
    if "optimizer" in (names := as_offloads(offload)):
        raise UsageError(
            'A model cannot offload its optimizer. Remove "optimizer" from offload, and use '
            "moe_parallel.AdamW(offload=True)."
        )
    return names
