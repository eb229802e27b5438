"""The passes of the expert MLP as opaque operations in front of every backend, with no autograd.

`expert_mlp` joins them for one device. A caller that has transfers to hide schedules them itself.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_kernels import streaming
from moe_kernels.backends import load_backend
from moe_kernels.blocks import TokenSums, is_transposed
from moe_kernels.interface import Experts, Pairs, Projection, Saved
from moe_kernels.rows import dense_rows, empty_buffer, fields
from moe_kernels.sorting import empty_pairs, sort_pairs


class Settings(NamedTuple):
    """All of `Experts` that is no tensor, and how they run."""

    names: str  # of the tensors
    formats: str  # of the two weights, each empty unless it is quantized
    scales: list[float]
    dropouts: list[float]
    activation: str
    backend: str
    gradient_scale: float


class Work(NamedTuple):
    """Tokens for the experts. The arguments of `expert_mlp` say more."""

    x: Tensor  # whose rows may lie apart
    expert_index: Tensor  # below 0, an index marks an expert that is elsewhere too
    routing_weight: Tensor  # fp32 or wider
    num_pairs: int
    seed: Tensor | None


def unpack_experts(experts: Experts, backend: str, gradient_scale: float) -> tuple[list[Tensor], Settings]:
    tensors, loras = experts.tensors(), [experts.up.lora, experts.down.lora]
    scales = [lora.scale if lora is not None else 0.0 for lora in loras]
    dropouts = [lora.dropout if lora is not None else 0.0 for lora in loras]
    formats = ",".join([part.format.name if part.format else "" for part in (experts.up, experts.down)])
    settings = Settings(",".join(tensors), formats, scales, dropouts, experts.activation, backend, gradient_scale)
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
    joins_inputs: bool = False,
    after: Tensor | None = None,
) -> list[Tensor | None]:
    """Return the `needed` gradients of x, the routing weights, each of `tensors`, and the pre-activation.

    Given that last one from an earlier call, the up projection's gradients repeat nothing of that call. With
    `joins_inputs`, the first result is a buffer whose fields are the gradients of x and of the routing weights.
    A compiler computes `after` first.
    """
    inputs = [work.x, work.routing_weight, *tensors]
    computed = _backward(grad, inputs, needed, kept, joins_inputs, grad_pre, after, work.seed, *settings)
    return [computed[sum(needed[:place])] if need else None for place, need in enumerate(needed)]


def _experts(tensors: list[Tensor], settings: Settings) -> Experts:
    named = dict(zip(settings.names.split(","), tensors, strict=True))
    parts = zip(("up", "down"), settings.scales, settings.dropouts, settings.formats.split(","), strict=True)
    up, down = (Projection.from_tensors(named, *part) for part in parts)
    return Experts(up, down, settings.activation)


def _unpack_kept(kept: list[Tensor], seed: Tensor | None = None) -> tuple[Pairs, Saved]:
    token, weight, position, ends, pre, up_thin, down_thin = kept
    return Pairs(token, weight, position, ends, 0 if seed is None else int(seed)), Saved(pre, up_thin, down_thin)


def _kept(work: Work, experts: Experts, keep: bool, sort: Any) -> list[Tensor]:
    """The pairs from `sort`, and unwritten room for what a backend saves."""
    pairs = sort(work.expert_index, work.routing_weight, experts.up.weight.shape[0], work.num_pairs)
    ranks = [part.lora.a.shape[1] if part.lora else 0 for part in (experts.up, experts.down)]
    saved = [work.x.new_empty(work.num_pairs if keep else 0, size) for size in (experts.up.weight.shape[1], *ranks)]
    return [pairs.token, pairs.weight, pairs.position, pairs.ends, *saved]


def _run(work: Work, tensors: list[Tensor], settings: Settings, keep: bool, out: TokenSums | None) -> list[Tensor]:
    # With no output it is a recompute, which is part of the backward.
    direction = streaming.BACKWARD if out is None else streaming.FORWARD
    experts = _experts(streaming.on_device(tensors, work.x.device, direction), settings)
    kept = _kept(work, experts, keep, sort_pairs)
    if work.num_pairs:
        pairs, saved = _unpack_kept(kept, work.seed)
        with torch.autocast(work.x.device.type, enabled=False):
            load_backend(settings.backend).forward(dense_rows(work.x), pairs, experts, saved if keep else None, out)
    return kept


_WORK = "Tensor x, Tensor expert_index, Tensor routing_weight, SymInt num_pairs, Tensor? seed"
_SETTINGS = (
    "str names, str formats, float[] scales, float[] dropouts, str activation, str backend, float gradient_scale"
)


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
    work, tensors, settings = _split(args)
    sums = TokenSums(work.x.new_empty(work.x.shape))
    kept = _run(work, tensors, settings, keep=args[-1], out=sums)
    sums.finish()
    return [sums.out, *kept]


@_forward.register_fake
def _(*args: Any) -> list[Tensor]:
    work, tensors, settings = _split(args)
    return [work.x.new_empty(work.x.shape), *_kept(work, _experts(tensors, settings), args[-1], empty_pairs)]


@torch.library.custom_op(
    "moe_kernels::expert_mlp_up",
    mutates_args=(),
    schema=f"({_WORK}, Tensor[] tensors, {_SETTINGS}, Tensor grad) -> Tensor[]",
)
def _recompute(*args: Any) -> list[Tensor]:
    return _run(*_split(args), keep=True, out=None)


@_recompute.register_fake
def _(*args: Any) -> list[Tensor]:
    work, tensors, settings = _split(args)
    return _kept(work, _experts(tensors, settings), keep=True, sort=empty_pairs)


@torch.library.custom_op(
    "moe_kernels::expert_mlp_backward",
    mutates_args=(),
    schema="(Tensor grad, Tensor[] inputs, bool[] needed, Tensor[] kept, bool joins_inputs, Tensor? grad_pre, "
    f"Tensor? after, Tensor? seed, {_SETTINGS}) -> Tensor[]",
)
def _backward(
    grad: Tensor,
    inputs: list[Tensor],
    needed: list[bool],
    kept: list[Tensor],
    joins_inputs: bool,
    grad_pre: Tensor | None,
    after: Tensor | None,
    seed: Tensor | None,
    *rest: Any,
) -> list[Tensor]:
    (x, routing_weight, *tensors), settings = inputs, Settings(*rest)
    pairs, saved = _unpack_kept(kept, seed)
    results = _empty_gradients(grad, inputs, needed, kept, joins_inputs)
    if not len(pairs.token):
        return [result.zero_() for result in results]

    names = ["x", "routing", *settings.names.split(","), "pre"]
    grads = dict(zip((name for name, need in zip(names, needed, strict=True) if need), results, strict=True))
    if joins_inputs:
        grads["x"], grads["routing"] = fields(grads["x"], [x, routing_weight])
    by_choice = grads.get("routing")
    if by_choice is not None:
        grads["routing"] = torch.empty_like(pairs.weight)
    # Every gradient but the routing's is linear in the routing weights. So scaling those, and undoing it in the combine
    # of x's, scales the experts' gradients with no pass over them.
    if settings.gradient_scale != 1 and grad_pre is None:
        pairs = pairs._replace(weight=pairs.weight * settings.gradient_scale)
    grad_x = TokenSums(grads.pop("x"), 1 / settings.gradient_scale) if "x" in grads else None

    backend = load_backend(settings.backend)
    experts = _experts(streaming.on_device(tensors, x.device, streaming.BACKWARD), settings)
    with torch.autocast(x.device.type, enabled=False):
        saved = saved._replace(grad_pre=grad_pre)
        backend.backward(dense_rows(grad), dense_rows(x), pairs, experts, saved, grads, grad_x)
    if grad_x:
        grad_x.finish()
    if by_choice is not None:  # a position of -1 reads the zero at the end
        by_choice.copy_(F.pad(grads["routing"], (0, 1))[pairs.position])
    return results


@_backward.register_fake
def _empty_gradients(
    grad: Tensor, inputs: list[Tensor], needed: list[bool], kept: list[Tensor], joins_inputs: bool, *rest: Any
) -> list[Tensor]:
    """Each has the layout of its tensor, so that autograd takes it as it is."""
    likes = [like for like, need in zip([*inputs, _unpack_kept(kept)[1].pre], needed, strict=True) if need]
    joined = [empty_buffer(inputs[0].shape[0], likes[:2]), likes[1].new_empty(0)] if joins_inputs else []
    rest_of_them = likes[len(joined) :]
    return joined + [
        torch.empty_like(like) if is_transposed(like) else like.new_empty(like.shape) for like in rest_of_them
    ]
