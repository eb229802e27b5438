"""Choosing the experts' backend: the one that the user names, or under "auto" the fastest on this GPU."""

import functools

import torch
import torch.distributed as dist
from torch import nn

from moe_kernels import BackendUnavailableError, ExpertShapes, choose_backend
from moe_kernels.choice import time_backends
from moe_parallel.config import USUAL_TOKENS, ParallelConfig
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError, setting, warn
from moe_parallel.experts.module import sharded_experts
from moe_parallel.files.timings import remembered_seconds
from moe_parallel.models.moe.structure import top_k_of
from moe_parallel.models.wrappers import pretrained_in
from moe_parallel.state import get_state


def require_backend(config: ParallelConfig, device: torch.device, dtype: torch.dtype) -> None:
    """Refuse a named backend that cannot run here at all, before the model is changed."""
    if config.experts_backend != "auto" and not config.backend_may_fall_back:
        _choose(config.experts_backend, device, dtype, None)


def set_backends(model: nn.Module) -> None:
    """Choose each `ShardedExperts`' backend from its current shapes and adapters. All ranks call this."""
    backend_for = functools.cache(functools.partial(_backend_for, model))
    for experts in sharded_experts(model):
        experts.backend = backend_for(experts.local_shapes())


def _backend_for(model: nn.Module, shapes: ExpertShapes) -> str:
    state = get_state(model)
    name, device, dtype = state.config.experts_backend, state.device, state.compute_dtype
    if name == "auto" and device.type == "cuda":
        name = gather_objects(_fastest(model, shapes) if dist.get_rank() == 0 else None)[0] or name
    if state.config.experts_backend == name and not state.config.backend_may_fall_back:
        return _choose(name, device, dtype, shapes)
    try:
        return choose_backend(name, device, dtype, shapes=shapes)
    except BackendUnavailableError as error:
        instead = _choose("auto", device, dtype, shapes)
        warn(f"The {name} backend cannot run: {error}. The experts run on {instead} instead.")
        return instead


def _choose(name: str, device: torch.device, dtype: torch.dtype, shapes: ExpertShapes | None) -> str:
    try:
        return choose_backend(name, device, dtype, shapes=shapes)
    except BackendUnavailableError as error:
        advice = "" if name == "auto" else " Use auto."
        raise UsageError(f"{setting('experts_backend', name)} cannot run: {error}.{advice}") from error


def _fastest(model: nn.Module, shapes: ExpertShapes) -> str | None:
    """Return the fastest backend by this GPU's cached timings or by new ones, or None if nothing can be timed."""
    state, config = get_state(model), getattr(pretrained_in(model), "config", None)
    top_k = top_k_of(config.get_text_config()) if config is not None else 1
    tokens = (state.merge_up_to or state.config.max_tokens or USUAL_TOKENS) // (
        state.layout.tensor * state.layout.context
    )
    if state.layout.split_experts:
        tokens *= state.layout.expert or 1
    num_pairs = 2 ** (max(tokens * top_k, 2) - 1).bit_length()
    measure = functools.partial(time_backends, state.device, state.compute_dtype, shapes, num_pairs)
    seconds = remembered_seconds("expert backends", state.device, [state.compute_dtype, shapes, num_pairs], measure)
    return min(seconds, key=seconds.__getitem__, default=None)
