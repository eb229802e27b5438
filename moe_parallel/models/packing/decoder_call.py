"""Passing a packed batch's boundaries to every block, whether our loss or the user's own loop calls the decoder.

transformers' attention recognizes a packed batch by its position ids, and its recurrent blocks by `cu_seq_lens_q` or
`seq_idx`, or not at all. With this module, any one of those inputs is enough for all blocks.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_parallel.errors import UsageError, warn
from moe_parallel.models.attention.packed import attention_of, own_attention, wrap_attention
from moe_parallel.models.layers import find_layers
from moe_parallel.models.packed_batch import KEYWORD, PackedBatch, current_packed_batch, running_packed
from moe_parallel.models.patching import as_keywords, override_attrs
from moe_parallel.models.paths import ByLength
from moe_parallel.models.recurrent.blocks import CACHES, adds_position_bias, find_recurrent
from moe_parallel.models.recurrent.by_example import PACKING_KEYWORDS
from moe_parallel.models.sparse.sizes import sparse_blocks

_DISTANCES = "get_relative_distance"  # by which a decoder makes the T x T distances for its position bias


class Mixers(NamedTuple):
    """The kinds of block in a model, beside plain attention, that look at other tokens."""

    recurrent: bool
    sparse: bool
    position_bias: bool

    @classmethod
    def of(cls, model: nn.Module) -> "Mixers":
        recurrent = [block for layer in find_layers(model) for block in find_recurrent(layer)]
        return cls(bool(recurrent), bool(sparse_blocks(model)), any(map(adds_position_bias, recurrent)))

    @property
    def own_masks(self) -> bool:
        """Whether some attention works on its mask. Any batch of such a model runs as a packed one if it can."""
        return self.sparse or self.position_bias


def call_decoder(
    forward: Callable[..., Any],
    decoder: Any,
    mixers: Mixers,
    why_unpackable: Callable[[], str | None],
    *args: Any,
    **kwargs: Any,
) -> Any:
    kwargs, is_hybrid = as_keywords(decoder, args, kwargs), mixers.recurrent
    tokens = tokens_in(kwargs)
    trains, packed = decoder.training and torch.is_grad_enabled(), current_packed_batch()
    unpacked = functools.partial(own_attention, decoder.config) if mixers.own_masks else contextlib.nullcontext
    if tokens is None or (has_cache(kwargs) and packed is None):
        with unpacked():
            return forward(**kwargs)
    makes_cache = kwargs.get("use_cache") or (kwargs.get("use_cache") is None and not trains)
    if packed is None:
        packed = PackedBatch.of_decoder_inputs(kwargs, tokens.shape[:2], at_gaps=is_hybrid)
        if packed is None and mixers.own_masks and not makes_cache and not why_unpackable():
            packed = _of_padded(kwargs.get("attention_mask"), tokens.shape[:2])
        if packed is not None and mixers.own_masks and kwargs.get("position_ids") is None:
            kwargs["position_ids"] = packed.positions.to(tokens.device, non_blocking=True)
        if packed is None:  # so these keywords have nothing to say
            kwargs = {name: value for name, value in kwargs.items() if name not in PACKING_KEYWORDS}
        elif reason := why_unpackable():
            raise unpackable(reason)
        elif wrap_attention(decoder):
            kwargs["attention_mask"] = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
        elif kwargs.get("position_ids") is None or kwargs.get("attention_mask") is not None:
            raise UsageError(f"{attention_of(decoder)} needs a packed batch to have position_ids, and no mask.")
    if packed is None:
        # With a cache, a recurrent block runs on its family's own code. The config asks for one, to generate with.
        if is_hybrid and trains and kwargs.get("use_cache") is None:
            kwargs["use_cache"] = False
        elif is_hybrid and trains and kwargs["use_cache"]:
            warn("With use_cache=True the recurrent blocks run on transformers' own code. Pass use_cache=False.")
        with unpacked():
            return forward(**kwargs)
    if has_cache(kwargs):
        raise UsageError(
            "A packed batch takes no cache, because its examples would mix through the cache. Leave the cache, such "
            "as past_key_values, out of the call."
        )
    if any(mixers):
        kwargs[KEYWORD] = packed.boundaries(tokens.device)
    if mixers.sparse:  # its decoder would make masks of its own from these
        kwargs = {name: value for name, value in kwargs.items() if name not in PACKING_KEYWORDS}
    with running_packed(packed), _distances_by_example(decoder):
        return forward(**kwargs | {"use_cache": False})


def _of_padded(mask: Any, shape: torch.Size) -> PackedBatch | None:
    if mask is None:
        return PackedBatch.unpacked(shape)
    return PackedBatch.of_padded(mask) if isinstance(mask, Tensor) and mask.shape == shape else None


@contextlib.contextmanager
def _distances_by_example(decoder: nn.Module) -> Iterator[None]:
    """Within this context, keep a decoder from making the distances between all tokens of a packed sequence."""
    source: Any = sys.modules.get(type(decoder).forward.__module__)
    own = getattr(source, _DISTANCES, None)

    def later(embeddings: Tensor, *args: Any, **kwargs: Any) -> ByLength:
        assert own is not None
        like = embeddings.new_empty(1, 1)
        return ByLength(of_length=lambda length: own(like.expand(1, length), *args, **kwargs))

    with override_attrs({(source, _DISTANCES): later} if own else {}):
        yield


def unpackable(reason: str) -> UsageError:
    return UsageError(
        f"The batch is packed, and the model {reason}, which would mix its examples. Pad the examples instead of "
        "packing them."
    )


def tokens_in(inputs: dict[str, Any]) -> Tensor | None:
    """Return the token ids among a decoder's inputs, or else the input embeddings."""
    return inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]


def has_cache(inputs: dict[str, Any]) -> bool:
    return any(inputs.get(name) is not None for name in CACHES)
