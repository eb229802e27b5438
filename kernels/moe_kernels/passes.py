"""The passes of the expert MLP as opaque operations in front of every backend, with no autograd.

`expert_mlp` joins them for one device. A caller that has transfers to hide schedules them itself.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_kernels.backends import load_backend
from moe_kernels.interface import Experts, Pairs, Projection, Saved


class Settings(NamedTuple):
    """All of `Experts` that is no tensor, and how they run."""

    names: str  # of the tensors
    scales: list[float]
    dropouts: list[float]
    activation: str
    backend: str
    gradient_scale: float


class Work(NamedTuple):
    """Tokens for the experts. The arguments of `expert_mlp` say more."""

    x: Tensor
    expert_index: Tensor
    routing_weight: Tensor  # fp32 or wider
    num_pairs: int
    seed: Tensor | None


def unpack_experts(experts: Experts, backend: str, gradient_scale: float) -> tuple[list[Tensor], Settings]:
    tensors, loras = experts.tensors(), [experts.up.lora, experts.down.lora]
    scales = [lora.scale if lora is not None else 0.0 for lora in loras]
    dropouts = [lora.dropout if lora is not None else 0.0 for lora in loras]
    settings = Settings(",".join(tensors), scales, dropouts, experts.activation, backend, gradient_scale)
    return list(tensors.values()), settings


def draw_seed(settings: Settings) -> Tensor | None:
    """From torch's own generator, outside the operations, so that a recompute draws it again."""
    return torch.randint(2**62, (), device="cpu") if max(settings.dropouts) > 0 else None


def forward(work: Work, tensors: list[Tensor], settings: Settings, keep: bool) -> tuple[Tensor, list[Tensor]]:
    """Return the output, and with `keep` what the backward needs beside the inputs."""
    out, *kept = _forward(*work, tensors, *settings, keep)
    return out, kept if keep else []


def recompute(grad: Tensor, work: Work, tensors: list[Tensor], settings: Settings) -> list[Tensor]:
    """What a forward would have kept, from the up projection alone. `grad` keeps a compiler from doing it earlier."""
    return _recompute(*work, tensors, *settings, grad)


def backward(
    grad: Tensor,
    work: Work,
    tensors: list[Tensor],
    settings: Settings,
    kept: list[Tensor],
    needed: list[bool],
    grad_pre: Tensor | None = None,
) -> list[Tensor | None]:
    """Return the `needed` gradients of x, the routing weights, each of `tensors`, and the pre-activation.

    Given that last one from an earlier call, the gradients of `tensors` repeat no matmul of that call.
    """
    inputs = [work.x, work.routing_weight, *tensors]
    computed = _backward(grad, inputs, needed, kept, grad_pre, work.seed, *settings)
    return [computed[sum(needed[:place])] if need else None for place, need in enumerate(needed)]


def _experts(tensors: list[Tensor], settings: Settings) -> Experts:
    named = dict(zip(settings.names.split(","), tensors, strict=True))
    parts = zip(("up", "down"), settings.scales, settings.dropouts, strict=True)
    up, down = (Projection.from_tensors(named, *part) for part in parts)
    return Experts(up, down, settings.activation)


def _pairs(slot: Tensor, ends: Tensor, routing_weight: Tensor, seed: Tensor | None) -> Pairs:
    top_k = routing_weight.shape[1]
    return Pairs(slot, slot // top_k, routing_weight.flatten()[slot], ends, top_k, 0 if seed is None else int(seed))


def _empty_kept(work: Work, experts: Experts, keep: bool) -> list[Tensor]:
    ranks = [part.lora.a.shape[1] if part.lora else 0 for part in (experts.up, experts.down)]
    saved = [work.x.new_empty(work.num_pairs if keep else 0, size) for size in (experts.up.weight.shape[1], *ranks)]
    ends = work.x.new_empty(experts.up.weight.shape[0], dtype=torch.int32)
    return [work.x.new_empty(work.num_pairs, dtype=torch.int64), ends, *saved]


def _run(work: Work, tensors: list[Tensor], settings: Settings, keep: bool, output: bool) -> list[Tensor]:
    experts, x = _experts(tensors, settings), work.x.contiguous()
    slot, ends, *saved = _empty_kept(work, experts, keep)
    ordered, order = work.expert_index.flatten().int().sort(stable=True)
    slot.copy_(order[: work.num_pairs])
    ids = torch.arange(len(ends), device=x.device, dtype=torch.int32)
    torch.searchsorted(ordered, ids, right=True, out_int32=True, out=ends)
    if not work.num_pairs:
        return [torch.zeros_like(x), slot, ends, *saved]
    with torch.autocast(x.device.type, enabled=False):
        pairs, backend = _pairs(slot, ends, work.routing_weight, work.seed), load_backend(settings.backend)
        return [backend.forward(x, pairs, experts, Saved(*saved) if keep else None, output), slot, ends, *saved]


_WORK = "Tensor x, Tensor expert_index, Tensor routing_weight, SymInt num_pairs, Tensor? seed"
_SETTINGS = "str names, float[] scales, float[] dropouts, str activation, str backend, float gradient_scale"


def _split(args: Any) -> tuple[Work, list[Tensor], Settings]:
    """An operation's flat arguments: the fields of `Work`, the tensors, the fields of `Settings`, and a last one."""
    tensors, *settings, _ = args[len(Work._fields) :]
    return Work._make(args[: len(Work._fields)]), tensors, Settings._make(settings)


@torch.library.custom_op(
    "moe_kernels::expert_mlp",
    mutates_args=(),
    schema=f"({_WORK}, Tensor[] tensors, {_SETTINGS}, bool keep) -> Tensor[]",
)
def _forward(*args: Any) -> list[Tensor]:
    return _run(*_split(args), keep=args[-1], output=True)


@_forward.register_fake
def _(*args: Any) -> list[Tensor]:
    work, tensors, settings = _split(args)
    return [work.x.new_empty(work.x.shape), *_empty_kept(work, _experts(tensors, settings), args[-1])]


@torch.library.custom_op(
    "moe_kernels::expert_mlp_up",
    mutates_args=(),
    schema=f"({_WORK}, Tensor[] tensors, {_SETTINGS}, Tensor grad) -> Tensor[]",
)
def _recompute(*args: Any) -> list[Tensor]:
    return _run(*_split(args), keep=True, output=False)[1:]


@_recompute.register_fake
def _(*args: Any) -> list[Tensor]:
    work, tensors, settings = _split(args)
    return _empty_kept(work, _experts(tensors, settings), keep=True)


@torch.library.custom_op(
    "moe_kernels::expert_mlp_backward",
    mutates_args=(),
    schema="(Tensor grad, Tensor[] inputs, bool[] needed, Tensor[] kept, Tensor? grad_pre, Tensor? seed, "
    f"{_SETTINGS}) -> Tensor[]",
)
def _backward(
    grad: Tensor,
    inputs: list[Tensor],
    needed: list[bool],
    kept: list[Tensor],
    grad_pre: Tensor | None,
    seed: Tensor | None,
    *rest: Any,
) -> list[Tensor]:
    (x, routing_weight, *tensors), (slot, ends, pre, up_thin, down_thin), settings = inputs, kept, Settings(*rest)
    if not len(slot):
        return [empty.zero_() for empty in _empty_gradients(grad, inputs, needed, kept)]
    names = ["x", "routing", *settings.names.split(","), "pre"]
    wanted = [name for name, need in zip(names, needed, strict=True) if need]
    # Every gradient but the routing's is linear in the routing weights. So scaling those, and undoing it for x,
    # scales the experts' gradients with no pass over them.
    pairs = _pairs(slot, ends, routing_weight * settings.gradient_scale, seed)
    saved, experts = Saved(pre, up_thin, down_thin, grad_pre), _experts(tensors, settings)
    with torch.autocast(x.device.type, enabled=False):
        grads = load_backend(settings.backend).backward(
            grad.contiguous(), x.contiguous(), pairs, experts, saved, wanted
        )
    if "x" in grads and settings.gradient_scale != 1:
        grads["x"] /= settings.gradient_scale
    if "routing" in grads:
        by_slot = routing_weight.new_zeros(routing_weight.shape)
        by_slot.view(-1)[slot] = grads["routing"]
        grads["routing"] = by_slot
    return [grads[name] for name in wanted]


@_backward.register_fake
def _empty_gradients(grad: Tensor, inputs: list[Tensor], needed: list[bool], kept: list[Tensor], *rest: Any) -> Any:
    return [like.new_empty(like.shape) for like, need in zip([*inputs, kept[2]], needed, strict=True) if need]
