"""Building a `Layout` and a `ParallelConfig` from a run's options. Unlike the groups, this module imports torch."""

import torch

from moe_parallel.config import DtypePolicy, ParallelConfig, as_offloads
from moe_parallel.distributed.layout import Layout
from moe_parallel.options.layout import LayoutOptions
from moe_parallel.options.run import Options


def parallel_config(options: Options) -> ParallelConfig:
    """Return the config without the fields that the data or a checkpoint decide, such as `max_tokens`."""
    kernels = options.kernels
    preferred = kernels.preferred_backend if kernels.experts_backend == "auto" else None
    return ParallelConfig(
        layout=layout_of(options.layout),
        dtypes=_dtypes(kernels.mixed_precision, options.model.load_model_dtype),
        experts_backend=preferred or kernels.experts_backend,
        backend_may_fall_back=preferred is not None,
        dispatch_chunks=options.layout.dispatch_chunks,
        activation_checkpointing=kernels.activation_checkpointing,
        torch_compile=kernels.torch_compile,
        fsdp_mode=options.layout.fsdp_mode,
        enable_overlap=options.layout.enable_overlap,
        inspect_graph=kernels.inspect_graph,
        quantize_experts=options.memory.quantize_experts,
        offload=as_offloads(options.memory.offload),
        gradient_accumulation_steps=options.batches.gradient_accumulation_steps,
        optim=options.optimizer.optim,
    )


def inference_config(options: Options) -> ParallelConfig:
    """Return the config for inference. Nothing is kept for a backward pass, and no layer is compiled."""
    eager = {"activation_checkpointing": "none", "torch_compile": False, "inspect_graph": False}
    return parallel_config(options.changed(**eager, fsdp_mode="hooks", enable_overlap=False))


def layout_of(options: LayoutOptions) -> Layout:
    return Layout(
        expert=options.expert_degree,
        replicate=options.replicate_degree,
        tensor=options.tensor_degree,
        context=options.context_degree,
        split_experts=options.use_tp_sharding,
        sequence_parallel=options.sequence_parallel,
        loss_parallel=options.loss_parallel,
    )


def _dtypes(mixed_precision: str | bool, stored_dtype: str) -> DtypePolicy:
    if mixed_precision == "bf16":
        return DtypePolicy(compute_dtype=torch.bfloat16)
    if mixed_precision in ("auto", True) and stored_dtype == "float32":
        return DtypePolicy(compute_dtype=torch.bfloat16, only_if_native=True)
    return DtypePolicy()
