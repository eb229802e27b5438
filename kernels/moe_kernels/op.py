"""`expert_mlp`: one opaque operation, and one for its backward, in front of every backend."""

from typing import Any

import torch
from torch import Tensor

from moe_kernels.backends import load_backend
from moe_kernels.interface import Experts, Pairs, Projection, Saved


def expert_mlp(
    x: Tensor,
    expert_index: Tensor,
    routing_weight: Tensor,
    experts: Experts,
    *,
    backend: str = "grouped_mm",
    num_pairs: int | None = None,
    gradient_scale: float = 1.0,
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
    """
    tensors = experts.tensors()
    loras = [experts.up.lora, experts.down.lora]
    scales = [lora.scale if lora is not None else 0.0 for lora in loras]
    dropouts = [lora.dropout if lora is not None else 0.0 for lora in loras]
    # Drawn from torch's own generator, outside the operation, so that a recompute draws it again.
    seed = torch.randint(2**62, (), device="cpu") if max(dropouts) > 0 else None
    routing_weight = routing_weight.to(torch.promote_types(x.dtype, torch.float32))
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in (x, routing_weight, *tensors.values()))
    return _forward(
        x.contiguous(),
        routing_weight.contiguous(),
        list(tensors.values()),
        seed,
        ",".join(tensors),
        scales,
        dropouts,
        experts.activation,
        backend,
        gradient_scale,
        expert_index,
        expert_index.numel() if num_pairs is None else num_pairs,
        trains,
    )[0]


def _experts(tensors: list[Tensor], names: str, scales: list[float], dropouts: list[float], activation: str) -> Experts:
    named = dict(zip(names.split(","), tensors, strict=True))
    up = Projection.from_tensors(named, "up", scales[0], dropouts[0])
    return Experts(up, Projection.from_tensors(named, "down", scales[1], dropouts[1]), activation)


def _pairs(slot: Tensor, ends: Tensor, routing_weight: Tensor, seed: Tensor | None) -> Pairs:
    top_k = routing_weight.shape[1]
    return Pairs(slot, slot // top_k, routing_weight.flatten()[slot], ends, top_k, 0 if seed is None else int(seed))


def _empty_saved(x: Tensor, experts: Experts, rows: int) -> Saved:
    ranks = [part.lora.a.shape[1] if part.lora else 0 for part in (experts.up, experts.down)]
    return Saved(*(x.new_empty(rows, width) for width in (experts.up.weight.shape[1], *ranks)))


@torch.library.custom_op("moe_kernels::expert_mlp", mutates_args=())
def _forward(
    x: Tensor,
    routing_weight: Tensor,
    tensors: list[Tensor],
    seed: Tensor | None,
    names: str,
    scales: list[float],
    dropouts: list[float],
    activation: str,
    backend: str,
    gradient_scale: float,
    expert_index: Tensor,
    num_pairs: int,
    trains: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    experts = _experts(tensors, names, scales, dropouts, activation)
    ordered, slot = expert_index.flatten().int().sort(stable=True)
    slot = slot[:num_pairs].clone()
    ids = torch.arange(len(experts.up.weight), device=x.device, dtype=torch.int32)
    ends = torch.searchsorted(ordered, ids, right=True, out_int32=True)
    saved = _empty_saved(x, experts, num_pairs if trains else 0)
    if not num_pairs:
        return torch.zeros_like(x), slot, ends, *saved
    with torch.autocast(x.device.type, enabled=False):
        pairs = _pairs(slot, ends, routing_weight, seed)
        return load_backend(backend).forward(x, pairs, experts, saved if trains else None), slot, ends, *saved


@_forward.register_fake
def _(x: Tensor, routing_weight: Tensor, tensors: list[Tensor], seed: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    names, scales, dropouts, activation, *_, num_pairs, trains = rest
    experts = _experts(tensors, names, scales, dropouts, activation)
    slot = x.new_empty(num_pairs, dtype=torch.int64)
    ends = x.new_empty(experts.up.weight.shape[0], dtype=torch.int32)
    return torch.empty_like(x), slot, ends, *_empty_saved(x, experts, num_pairs if trains else 0)


@torch.library.custom_op("moe_kernels::expert_mlp_backward", mutates_args=())
def _backward(
    grad: Tensor,
    inputs: list[Tensor],
    needed: list[bool],
    kept: list[Tensor],
    seed: Tensor | None,
    names: str,
    scales: list[float],
    dropouts: list[float],
    activation: str,
    backend: str,
    gradient_scale: float,
) -> list[Tensor]:
    x, routing_weight, *tensors = inputs
    slot, ends, *saved = kept
    if not len(slot):
        return [tensor.new_zeros(tensor.shape) for tensor, need in zip(inputs, needed, strict=True) if need]
    wanted = [name for name, need in zip(["x", "routing", *names.split(",")], needed, strict=True) if need]
    experts = _experts(tensors, names, scales, dropouts, activation)
    # Every gradient but the routing's is linear in the routing weights. So scaling those, and undoing it for x,
    # scales the experts' gradients with no pass over them.
    pairs = _pairs(slot, ends, routing_weight * gradient_scale, seed)
    with torch.autocast(x.device.type, enabled=False):
        grads = load_backend(backend).backward(grad.contiguous(), x, pairs, experts, Saved(*saved), wanted)
    if "x" in grads and gradient_scale != 1:
        grads["x"] /= gradient_scale
    if "routing" in grads:
        by_slot = torch.zeros_like(routing_weight)
        by_slot.view(-1)[slot] = grads["routing"]
        grads["routing"] = by_slot
    return [grads[name] for name in wanted]


@_backward.register_fake
def _(grad: Tensor, inputs: list[Tensor], needed: list[bool], *rest: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, need in zip(inputs, needed, strict=True) if need]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, routing_weight, tensors, seed = inputs[:4]
    ctx.settings = inputs[4:10]
    ctx.save_for_backward(seed, *output[1:], x, routing_weight, *tensors)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad: Tensor, *unused: None) -> tuple[Any, ...]:
    seed, *rest = ctx.saved_tensors
    kept, inputs = rest[:5], rest[5:]
    needed = [*ctx.needs_input_grad[:2], *ctx.needs_input_grad[2]]
    computed = iter(_backward(grad, inputs, needed, kept, seed, *ctx.settings))
    grad_x, grad_routing, *grad_tensors = (next(computed) if need else None for need in needed)
    return grad_x, grad_routing, grad_tensors, *[None] * 10


_forward.register_autograd(_gradients, setup_context=_setup_context)
