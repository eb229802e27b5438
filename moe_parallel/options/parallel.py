"""From a run's options to its `ParallelConfig`."""

import dataclasses
from typing import Any

import torch

from moe_parallel.config import DtypePolicy, ParallelConfig
from moe_parallel.distributed.layout import Layout
from moe_parallel.options.run import Options


def parallel_config(options: Options, **of_the_run: Any) -> ParallelConfig:
    """`of_the_run` are the fields that the data or a checkpoint decide, such as `max_tokens`."""
    names = (field.name for field in dataclasses.fields(ParallelConfig))
    values: dict[str, Any] = {name: getattr(options, name) for name in names if hasattr(options, name)}
    if options.experts_backend == "auto" and options.preferred_backend:
        values |= {"experts_backend": options.preferred_backend, "backend_may_fall_back": True}
    return ParallelConfig(layout=layout_of(options), dtypes=_dtypes(options), **values | of_the_run)


def layout_of(options: Options) -> Layout:
    return Layout(
        expert=options.expert_degree,
        replicate=options.replicate_degree,
        tensor=options.tensor_degree,
        context=options.context_degree,
        split_experts=options.use_tp_sharding,
        sequence_parallel=options.sequence_parallel,
        loss_parallel=options.loss_parallel,
    )


def _dtypes(options: Options) -> DtypePolicy:
    if options.mixed_precision == "bf16":
        return DtypePolicy(compute_dtype=torch.bfloat16)
    if options.mixed_precision in ("auto", True) and options.load_model_dtype == "float32":
        return DtypePolicy(compute_dtype=torch.bfloat16, only_if_native=True)
    return DtypePolicy()
