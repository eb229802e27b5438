"""The public ways to shard a model. Each translates its keywords into a `ParallelConfig`."""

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
    """Collect the settings of `shard_moe`'s experts.

    Args:
        config: the model's config. Sizes are read from the experts themselves.
        has_bias: refused if the experts have none. Biases are found without it.
        fp16, bf16: what the run computes in, for the choice of a backend. Neither changes the stored weights.
        mlp_impl: the backend. One that cannot run here gives way to "auto", with a warning.
        use_tensor_parallelism: expert tensor parallelism, like `shard_moe`'s `parallize_tensor`.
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
    """Shard a model's experts in place, and return the `(key_dp, key_ep)` mesh to give to `fully_shard`.

    Args:
        moe_cls: the class of the blocks whose experts to shard. By default all are, found by their interface.
        checkpoint_name_or_path: fills in the weights that are on the meta device. A rank reads only its own experts.
        rank, world_size: by default those of the process group, which is started if need be.
        ep_size: the expert-parallel size. By default as many ranks as fit.
        moe_kwargs: from `get_moe_kwargs`.
        device_type: by default that of `torch.accelerator`, or else "cpu".
        parallize_tensor: expert tensor parallelism: each of the `ep_size` ranks has a slice of
            every expert's intermediate size, in place of whole experts.
        quantize_experts, offload: as for `parallelize`. The experts must be frozen by now, as by `prepare_peft`.
        revision, dispatch_chunks: as for `parallelize`.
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
    """Shard a model that you built, in place, and return it ready to train.

    It may be a module of your own around a language model, with a vision tower that some batches do not reach.

    Args:
        checkpoint_name_or_path: fills in the weights that are on the meta device, after they are sharded.
        revision: that checkpoint's branch, tag or commit on the hub. For a model that `from_pretrained` has loaded
            at a revision, pass the same one, so that an export takes its other files from there.
        compute_dtype: what weights are cast to as they are used. By default their own dtype, or fp32 on a device
            with no instructions for it.
        experts_backend: the named backend runs, or the call is refused.
        dispatch_chunks: in how many chunks of the tokens the experts' all-to-alls are pipelined. "auto" takes 1 where
            that would not pay.
        activation_checkpointing: "auto", "selective", "full" or "none".
        max_tokens: the most in one rank's micro-batch. With it, "auto" is the fastest mode that fits, and FSDP2 keeps
            the weights gathered until the backward if there is room. Without it, "auto" is "selective".
        torch_compile: compile each layer as one graph. Do not compile the model yourself as well. "auto" does so on
            a GPU, checks the first compiled layer against eager, and goes on eagerly if they differ.
        fsdp_mode: "hooks" is FSDP2. "graph" compiles all layers as one graph, with FSDP's collectives in it.
        enable_overlap: in graph mode, have the compiler bucket those collectives and move their waits.
        inspect_graph: print the collectives of each compiled graph.
        quantize_experts: of frozen experts. "auto" keeps a quantized release's own format, "none" dequantizes it, and
            "nf4" and "fp8" quantize them.
        offload: "experts" streams frozen experts from host memory, and "activations" keeps there what the backward
            needs. For the optimizer's state, pass `offload=True` to `AdamW`.
        device_type: by default that of `torch.accelerator`, or else "cpu".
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
    """Load a causal language model from the hub or a folder, sharded and ready to train. No rank holds all of it.

    Args:
        revision: a branch, tag or commit on the hub. By default the commit that the adapter records, or else main.
        dtype: what the weights are stored in. By default bfloat16, for which torch's own optimizers are refused, since
            they would round most updates away. With float16, those that train are stored in fp32.
        peft_config: a `LoraConfig`, as for `prepare_peft`. The result is a `PeftModel`.
        adapter_name_or_path: an adapter to go on training, in PEFT's or the per-expert form, in place of `peft_config`.
        allow_other_base: take that adapter although it was trained on other weights than those of `name`.
        lora_dtype: what the adapters are stored in. Train bfloat16 ones with our `AdamW`, which rounds stochastically.
        attn_implementation: transformers' name. By default "sdpa", or what the model needs.
        config_overrides: settings that replace those of the model's config.json, such as `{"rope_theta": 5e6}`.
        rope_scaling: "yarn" or "linear", which scales the model's RoPE so that its context is `max_seq_length`.
        num_layers: keep only the first layers, for debugging.
        trust_remote_code: run the code that the model brings, whose experts need `Layout(expert=1)`. At another layout,
            transformers' own code runs if it has the architecture.

    The other arguments are those of `parallelize`.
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
        raise UsageError("The adapter brings its own config. Pass peft_config or adapter_name_or_path, not both.")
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
            'A model cannot offload its optimizer. Leave "optimizer" out, and use moe_parallel.AdamW(offload=True).'
        )
    return names
