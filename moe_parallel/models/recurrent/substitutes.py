"""Running a family's recurrent block on our operations.

transformers' blocks call a few functions that stand for the libraries' kernels, and pass their own keyword arguments on
to them. The block's code runs unchanged, with those names bound to the functions in this module. Other models are not
affected.
"""

import functools
import inspect
import math
import types
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from moe_parallel.models.patching import with_globals
from moe_parallel.models.recurrent.ops import SequenceOps

_LARGEST_STEP = 1e38  # that fp32 can hold


def forward_on_our_ops(block: nn.Module) -> Callable[..., Any] | None:
    """Return a copy of the block's forward that runs on our operations and takes the keyword `sequence_ops`.

    Return None if the forward calls none of the functions in `_SUBSTITUTES`, or takes no `**kwargs`.
    """
    return _with_substitutes(inspect.unwrap(type(block).forward))


@functools.cache
def _with_substitutes(own: types.FunctionType) -> Callable[..., Any] | None:
    """Copy a forward with `_SUBSTITUTES` among its globals. All layers share the copy, so they share a graph."""
    if _SUBSTITUTES.keys().isdisjoint(own.__code__.co_names) or not own.__code__.co_flags & inspect.CO_VARKEYWORDS:
        return None
    return with_globals(own, _SUBSTITUTES)


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    sequence_ops: SequenceOps,
    **others: Any,
) -> Tensor:
    """Run our convolution on an `x` that has its channels before its tokens."""
    return sequence_ops.convolve(x.mT, weight, bias, activation).mT


def _convolve_by_module(
    module: nn.Conv1d, x: Tensor, cache: None, layer: int, activation: str | None = None, **others: Any
) -> Tensor:
    return _convolve(x, module.weight.squeeze(1), module.bias, activation, **others)


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, sequence_ops: SequenceOps, **others: Any
) -> tuple[Tensor, None]:
    return sequence_ops.scan("kda" if g.ndim == 4 else "gated_delta", q, k, v, g.float(), beta), None


def _mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    sequence_ops: SequenceOps,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **others: Any,
) -> Tensor:
    """Run Mamba-2's scan as linear attention. In Mamba's notation, the query is C, the key B and the value x."""
    step = F.softplus(dt.float() + dt_bias).clamp(dt_limit[0], min(dt_limit[1], _LARGEST_STEP))
    return sequence_ops.scan("mamba2", C, B, x, A * step, step).addcmul(x, D[:, None].to(x.dtype))


def _mamba2_scan_by_module(
    block: Any, x: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: None, **others: Any
) -> Tensor:
    x, B, C = x.unflatten(2, (block.num_heads, -1)), *(each.unflatten(2, (block.n_groups, -1)) for each in (B, C))
    settings = {"D": block.D, "dt_bias": block.dt_bias, "dt_limit": block.time_step_limit}
    return _mamba2_scan(x, dt, -block.A_log.float().exp(), B, C, **settings, **others).flatten(2)


def _no_fused_block(*args: Any, **kwargs: Any) -> None:
    """Return None instead of running mamba-ssm's fused kernel for a whole block.

    That kernel reads the weight of `out_proj` directly, so it would skip a LoRA adapter on that projection.
    """


# Older releases of transformers call the functions that take no module.
_SUBSTITUTES: dict[str, Callable[..., Any]] = {
    "causal_conv1d_forward": _convolve_by_module,
    "causal_conv1d_fn": _convolve,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_scan_forward": _mamba2_scan_by_module,
    "mamba2_chunk_scan": _mamba2_scan,
    "mamba2_split_conv1d_scan_combined": _no_fused_block,
}
