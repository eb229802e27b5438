"""`expert_mlp`: the experts on one device, with their hand-written backward."""

import itertools
from typing import Any

import torch
from torch import Tensor

from moe_kernels import passes, streaming
from moe_kernels.interface import Experts
from moe_kernels.passes import SETTINGS_SCHEMA, Settings, Work


def expert_mlp(
    x: Tensor,
    expert_index: Tensor,
    routing_weight: Tensor,
    experts: Experts,
    *,
    backend: str = "grouped_mm",
    num_pairs: int | None = None,
    gradient_scale: float = 1.0,
    recompute: bool = False,
) -> Tensor:
    """Return, for each token, the weighted sum of its chosen experts' outputs, computed in the dtype of `x`.

    Args:
        x: The tokens' hidden states, `[T, H]`.
        expert_index: Each token's experts, `[T, K]`. An index of E or more marks an expert on another device.
        routing_weight: The weight of each choice, `[T, K]`.
        experts: The experts' weights. A gradient is computed only for those that require one.
        backend: A name that `choose_backend` returned.
        num_pairs: The number of indices that are below E, if not all are. The caller counts them, which avoids a host
            sync here.
        gradient_scale: A factor that is applied only to the gradients of `experts`.
        recompute: Save only the inputs, and recompute the up projection in the backward.
    """
    tensors, settings = passes.unpack_experts(experts, backend, gradient_scale)
    weight = routing_weight.to(torch.promote_types(x.dtype, torch.float32))
    needed = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (x, weight, *tensors)]
    pairs = expert_index.numel() if num_pairs is None else num_pairs
    call = settings, pairs, passes.draw_seed(settings), needed, any(needed) and not recompute
    return _ExpertMLP.apply(call, expert_index, x, weight, *tensors)


class _ExpertMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, index: Tensor, *inputs: Tensor) -> Tensor:
        settings, num_pairs, seed, _, keep = ctx.call = call
        out, *kept = _forward(list(inputs), index, num_pairs, seed, keep, *settings)
        ctx.save_for_backward(index, *inputs, *kept)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        settings, num_pairs, seed, needed, _ = ctx.call
        index, *saved = ctx.saved_tensors
        inputs, kept = saved[: len(needed)], saved[len(needed) :]
        computed = _backward(inputs, needed, grads[0], kept, index, num_pairs, seed, *settings)
        return None, None, *[computed[sum(needed[:place])] if need else None for place, need in enumerate(needed)]


# The `inputs` of both operations are the tokens, the routing weights and the experts' tensors.
_ROUTING = "Tensor expert_index, SymInt num_pairs, Tensor? seed"


@torch.library.custom_op(
    "moe_kernels::expert_mlp",
    mutates_args=(),
    schema=f"(Tensor[] inputs, {_ROUTING}, bool keep, {SETTINGS_SCHEMA}) -> Tensor[]",
)
def _forward(
    inputs: list[Tensor], index: Tensor, num_pairs: int, seed: Tensor | None, keep: bool, *fields: Any
) -> list[Tensor]:
    (x, weight, *tensors), settings = inputs, Settings(*fields)
    experts, out = passes.experts_on(x.device, tensors, settings, streaming.FORWARD), x.new_empty(x.shape)
    work = Work(x, index, weight, num_pairs, passes.seed_of(seed))
    return [out, *passes.forward(work, experts, settings.backend, keep, out)]


@_forward.register_fake
def _(
    inputs: list[Tensor], index: Tensor, num_pairs: int, seed: Tensor | None, keep: bool, *fields: Any
) -> list[Tensor]:
    x, weight, *tensors = inputs
    kept = passes.empty_kept(Work(x, index, weight, num_pairs), passes.pack_experts(tensors, Settings(*fields)))
    return [x.new_empty(x.shape), *(kept if keep else [])]


@torch.library.custom_op(
    "moe_kernels::expert_mlp_backward",
    mutates_args=(),
    schema=f"(Tensor[] inputs, bool[] needed, Tensor grad, Tensor[] kept, {_ROUTING}, {SETTINGS_SCHEMA}) -> Tensor[]",
)
def _backward(
    inputs: list[Tensor],
    needed: list[bool],
    grad: Tensor,
    kept: list[Tensor],
    index: Tensor,
    num_pairs: int,
    seed: Tensor | None,
    *fields: Any,
) -> list[Tensor]:
    (x, weight, *tensors), settings = inputs, Settings(*fields)
    experts = passes.experts_on(x.device, tensors, settings, streaming.BACKWARD)
    work = Work(x, index, weight, num_pairs, passes.seed_of(seed))
    kept = kept or passes.forward(work, experts, settings.backend, True, None)
    wanted = passes.empty_gradients(inputs, needed, settings)
    passes.backward(grad, x, kept, work.seed, experts, settings, wanted)
    return list(wanted.values())


@_backward.register_fake
def _(inputs: list[Tensor], needed: list[bool], *others: Any) -> list[Tensor]:
    return [passes.empty_gradient(like) for like in itertools.compress(inputs, needed)]
