"""A RoPE whose frequencies depend on the length (LongRoPE, dynamic NTK), scaled for each example by its own length.

transformers scales it by the highest position in the batch, so an example's result would depend on its neighbours.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_parallel.models.packed_batch import PackedBatch, current_packed_batch
from moe_parallel.models.packing.decoder_call import has_cache, tokens_in
from moe_parallel.models.patching import as_keywords, wrap_forward


@dataclass
class _Call:
    """The example lengths of the current decoder call, kept for the rotary embedding, which gets only positions."""

    lengths: Tensor | None = None  # [batch, tokens], on the CPU: that of each token's example, and 0 for padding

    def begin(self, decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        inputs = as_keywords(decoder, args, kwargs)
        tokens = tokens_in(inputs)
        self.lengths = None if tokens is None or has_cache(inputs) else _example_lengths(inputs, tokens.shape[:2])


def scale_rope_by_example(decoder: nn.Module) -> None:
    """Make the decoder's length-dependent RoPE scale each example by that example's own length.

    A hook reads the lengths before any wrapper of the forward runs, so it sees no padding from sequence sharding.
    """
    if adaptive := [module for module in decoder.children() if _adapts(module)]:
        decoder.register_forward_pre_hook((call := _Call()).begin, with_kwargs=True)
        for rotary in adaptive:
            wrap_forward(rotary, _embed, call, _longest_unscaled(rotary.config))


def longest_unscaled_in(model: nn.Module) -> int | None:
    """Return the length from which the model's RoPE depends on an example's length, or None if it never does."""
    return min((_longest_unscaled(module.config) for module in model.modules() if _adapts(module)), default=None)


def context_length(config: Any) -> int | None:
    """Return how many positions a model takes. A config may scale its RoPE without updating its stated maximum."""
    if not (stated := getattr(text := config.get_text_config(), "max_position_embeddings", None)):
        return None
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("yarn", "linear", "dynamic"):
        return stated
    return max(stated, int((rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1)))


def _adapts(module: nn.Module) -> bool:
    kinds = getattr(module, "rope_type", "")
    return any(kind in ("longrope", "dynamic") for kind in (kinds.values() if isinstance(kinds, dict) else [kinds]))


def _longest_unscaled(config: Any) -> int:
    rope = config.rope_parameters
    parts = (rope, *(part for part in rope.values() if isinstance(part, dict)))
    return min(config.max_position_embeddings, *(p.get("original_max_position_embeddings") or 2**62 for p in parts))


def _example_lengths(inputs: dict[str, Any], shape: torch.Size) -> Tensor:
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    positions = torch.arange(shape[1]) if positions is None else positions.cpu()
    ends = (positions[-3:].amax(0) if positions.ndim == 3 else positions).expand(shape) + 1  # M-RoPE has three
    if isinstance(mask, Tensor) and mask.ndim == 2:
        ends = ends * mask.cpu().bool()
    packed = current_packed_batch() or PackedBatch.of_decoder_inputs(inputs, shape) or PackedBatch.unpacked(shape)
    examples = packed.example_numbers.flatten()
    longest = ends.new_zeros(shape.numel()).scatter_reduce(0, examples, ends.flatten(), "amax")
    return longest[examples].view(shape) * (ends > 0)


def _embed(
    forward: Callable[..., Any], call: _Call, unscaled: int, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Run the model's own rotary embedding once for the short examples, and once for each greater length."""
    if call.lengths is not None or position_ids.shape[-1] > 1:
        forward(x, torch.zeros_like(position_ids[..., :1]), *args, **kwargs)  # dynamic NTK forgets its last length
    if call.lengths is None:
        return forward(x, position_ids, *args, **kwargs)
    lengths = F.pad(call.lengths, (0, position_ids.shape[-1] - call.lengths.shape[1])).clamp(min=unscaled)
    tables: list[Tensor] = []
    for length in lengths.unique().tolist():
        is_own = (lengths == length).to(position_ids.device)
        made = forward(x, (position_ids * is_own).clamp(max=length - 1), *args, **kwargs)
        parts = made if isinstance(made, tuple) else (made,)
        tables = [new.where(is_own[..., None], old) for new, old in zip(parts, tables or parts, strict=True)]
    return tuple(tables) if isinstance(made, tuple) else tables[0]
