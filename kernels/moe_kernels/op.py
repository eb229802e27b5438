"""`expert_mlp`: the experts on one device, with their hand-written backward."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels import passes
from moe_kernels.interface import Experts
from moe_kernels.passes import Work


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
        x: the tokens, [T, H].
        expert_index: each token's experts, [T, K]. An index of E or more marks an expert that is elsewhere.
        routing_weight: the weight of each choice, [T, K].
        experts: the weights. Those that need no gradient get none computed.
        backend: a name that `choose_backend` returned.
        num_pairs: how many indices are below E, if not all. The caller counts them, to spare a host sync here.
        gradient_scale: a factor on the gradients of `experts` alone.
        recompute: keep only the inputs, and redo the up projection in the backward.
    """
    tensors, settings = passes.unpack_experts(experts, backend, gradient_scale)
    weight = routing_weight.to(torch.promote_types(x.dtype, torch.float32))
    needed = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (x, weight, *tensors)]
    pairs = expert_index.numel() if num_pairs is None else num_pairs
    call = settings, pairs, passes.draw_seed(settings), needed, any(needed) and not recompute
    return _ExpertMLP.apply(call, expert_index, x, weight, *tensors)


class _ExpertMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, index: Tensor, x: Tensor, weight: Tensor, *tensors: Tensor) -> Tensor:
        settings, num_pairs, seed, _, keep = ctx.call = call
        out, kept = passes.forward(Work(x, index, weight, num_pairs, seed), list(tensors), settings, keep)
        ctx.save_for_backward(x, index, weight, *tensors, *kept)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        settings, num_pairs, seed, needed, _ = ctx.call
        x, index, weight, *rest = ctx.saved_tensors
        work, tensors, kept = Work(x, index, weight, num_pairs, seed), rest[: len(needed) - 2], rest[len(needed) - 2 :]
        kept = kept or passes.recompute(grads[0], work, tensors, settings)
        *input_grads, _of_pre_activation = passes.backward(grads[0], work, tensors, settings, kept, [*needed, False])
        return None, None, *input_grads
