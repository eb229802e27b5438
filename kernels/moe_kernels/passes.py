"""The forward and backward passes of the expert MLP, for any backend and without autograd.

`expert_mlp` joins the passes for one device. A caller that overlaps them with communication schedules them itself. Both
call the passes from custom operations, whose arguments are a list of tensors and the fields of `Settings`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_kernels import streaming
from moe_kernels.backends import load_backend
from moe_kernels.blocks import TokenSums, is_transposed
from moe_kernels.interface import Experts, Pairs, Projection, Saved
from moe_kernels.rows import dense_rows
from moe_kernels.sorting import empty_pairs, sort_pairs

NUM_KEPT = 7  # tensors that a forward keeps for its backward
# For each weight, the name of the per-pair tensor from which `weight_gradients` forms its gradient.
TERMS = {"up.weight": "pre", "down.weight": "hidden"}


class Settings(NamedTuple):
    """The parts of `Experts` that are not tensors, and how the experts run."""

    names: str  # of the tensors
    formats: str  # of the two weights, each empty unless it is quantized
    scales: list[float]
    dropouts: list[float]
    activation: str
    backend: str
    gradient_scale: float


SETTINGS_SCHEMA = (
    "str names, str formats, float[] scales, float[] dropouts, str activation, str backend, float gradient_scale"
)


class Work(NamedTuple):
    """The tokens that the experts compute in one pass. `expert_mlp` documents the fields."""

    x: Tensor  # its rows may be strided
    expert_index: Tensor  # an index outside this rank's experts, even a negative one, is skipped
    routing_weight: Tensor  # fp32 or wider
    num_pairs: int
    seed: int = 0


def unpack_experts(experts: Experts, backend: str, gradient_scale: float) -> tuple[list[Tensor], Settings]:
    tensors, loras = experts.tensors(), [experts.up.lora, experts.down.lora]
    scales = [lora.scale if lora is not None else 0.0 for lora in loras]
    dropouts = [lora.dropout if lora is not None else 0.0 for lora in loras]
    formats = ",".join([part.format.name if part.format else "" for part in (experts.up, experts.down)])
    settings = Settings(",".join(tensors), formats, scales, dropouts, experts.activation, backend, gradient_scale)
    return list(tensors.values()), settings


def pack_experts(tensors: list[Tensor], settings: Settings) -> Experts:
    """Undo `unpack_experts`."""
    named = dict(zip(settings.names.split(","), tensors, strict=True))
    parts = zip(("up", "down"), settings.scales, settings.dropouts, settings.formats.split(","), strict=True)
    up, down = (Projection.from_tensors(named, *part) for part in parts)
    return Experts(up, down, settings.activation)


def experts_on(device: torch.device, tensors: list[Tensor], settings: Settings, direction: int) -> Experts:
    """Return the experts, with the device's copies in the place of any weights that are streamed from the host."""
    return pack_experts(streaming.on_device(tensors, device, direction), settings)


def draw_seed(settings: Settings) -> Tensor | None:
    """Draw the seed of LoRA's dropout from torch's generator, outside the operations, so a recompute draws it again."""
    return torch.randint(2**62, (), device="cpu") if max(settings.dropouts) > 0 else None


def seed_of(drawn: Tensor | None) -> int:
    return 0 if drawn is None else int(drawn)


def forward(work: Work, experts: Experts, backend: str, keep: bool, out: Tensor | None) -> list[Tensor]:
    """Write the experts' weighted sum to `out`. With `keep`, return what the backward needs beside the inputs.

    With no `out` this is a recompute, which runs only the up projection.
    """
    kept, sums = _kept(work, experts, keep, sort_pairs), None if out is None else TokenSums(out)
    if work.num_pairs:
        pairs, saved = _unpack_kept(kept, work.seed)
        with torch.autocast(work.x.device.type, enabled=False):
            load_backend(backend).forward(dense_rows(work.x), pairs, experts, saved if keep else None, sums)
    if sums:
        sums.finish()
    return kept if keep else []


def empty_kept(work: Work, experts: Experts) -> list[Tensor]:
    """Return uninitialized tensors with the shapes of those that `forward` keeps."""
    return _kept(work, experts, True, empty_pairs)


def backward(
    grad: Tensor,
    x: Tensor,
    kept: list[Tensor],
    seed: int,
    experts: Experts,
    settings: Settings,
    wanted: dict[str, Tensor],
) -> None:
    """Fill in the `wanted` tensors, and compute nothing else.

    Their names are "x", "routing" [T, K] and those of `Experts.tensors` for gradients, and the values of `TERMS`.
    """
    (pairs, saved), grads = _unpack_kept(kept, seed), dict(wanted)
    if not len(pairs.token):
        for tensor in wanted.values():
            tensor.zero_()
        return
    if "routing" in wanted:
        grads["routing"] = torch.empty_like(pairs.weight)
    # Every gradient but the routing's is linear in the routing weights. So scaling those, and undoing it in the combine
    # of x's, scales the experts' gradients with no pass over them.
    if settings.gradient_scale != 1:
        pairs = pairs._replace(weight=pairs.weight * settings.gradient_scale)
    grad_x = TokenSums(grads.pop("x"), 1 / settings.gradient_scale) if "x" in grads else None
    with torch.autocast(x.device.type, enabled=False):
        load_backend(settings.backend).backward(dense_rows(grad), dense_rows(x), pairs, experts, saved, grads, grad_x)
    if grad_x:
        grad_x.finish()
    if "routing" in wanted:  # a position of -1 reads the zero at the end
        wanted["routing"].copy_(F.pad(grads["routing"], (0, 1))[pairs.position])


def pairs_of(kept: list[Tensor]) -> Pairs:
    """Return the pairs from the tensors that a forward has kept. `weight_gradients` needs none of the others."""
    return _unpack_kept(kept)[0]


def weight_gradients(
    grad: Tensor,
    x: Tensor,
    chunks: Sequence[tuple[int, Pairs]],
    terms: dict[str, Tensor],
    experts: Experts,
    backend: str,
    grads: dict[str, Tensor],
) -> None:
    """Fill in the gradients of the weights in `grads`, each in one pass over all chunks of the tokens.

    A chunk is its first row in `grad` and `x`, and its pairs. `terms` has what the chunks' calls of
    `backward` have written, one chunk after the other. At least one chunk must have a pair.
    """
    tokens, ends, first_pair = [], [], 0
    for first_row, pairs in chunks:
        tokens.append(pairs.token + first_row if first_row else pairs.token)
        ends.append(pairs.ends + first_pair if first_pair else pairs.ends)
        first_pair += len(pairs.token)
    token, end = (torch.cat(parts) if len(parts) > 1 else parts[0] for parts in (tokens, ends))
    pairs = pairs._replace(token=token, ends=end)
    with torch.autocast(x.device.type, enabled=False):
        load_backend(backend).weight_gradients(dense_rows(grad), dense_rows(x), pairs, experts, terms, grads)


def empty_gradient(like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Allocate a gradient in the memory layout of its tensor, so that autograd takes it without a copy."""
    return torch.empty_like(like, dtype=dtype) if is_transposed(like) else like.new_empty(like.shape, dtype=dtype)


def empty_gradients(inputs: list[Tensor], needed: list[bool], settings: Settings) -> dict[str, Tensor]:
    """Allocate the `needed` gradients of the tokens, the routing weights and the experts' tensors, by name."""
    named = zip(["x", "routing", *settings.names.split(",")], inputs, needed, strict=True)
    return {name: empty_gradient(like) for name, like, need in named if need}


def _unpack_kept(kept: list[Tensor], seed: int = 0) -> tuple[Pairs, Saved]:
    token, weight, position, ends, pre, up_thin, down_thin = kept
    return Pairs(token, weight, position, ends, seed), Saved(pre, up_thin, down_thin)


def _kept(work: Work, experts: Experts, keep: bool, sort: Any) -> list[Tensor]:
    """Return the pairs from `sort`, and uninitialized tensors for what a backend saves."""
    pairs = sort(work.expert_index, work.routing_weight, experts.up.weight.shape[0], work.num_pairs)
    ranks = [part.lora.a.shape[1] if part.lora else 0 for part in (experts.up, experts.down)]
    saved = [work.x.new_empty(work.num_pairs if keep else 0, size) for size in (experts.up.weight.shape[1], *ranks)]
    return [pairs.token, pairs.weight, pairs.position, pairs.ends, *saved]
