"""The call of a decoder, from our loss or from a loop of the user's own.

transformers' attention knows a packed batch by its position ids, and its recurrent blocks by `cu_seq_lens_q` or
`seq_idx`, or not at all. Here any of these reaches all of them.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe_parallel.errors import UsageError, warn
from moe_parallel.models.attention.packed import attention_of, wrap_attention
from moe_parallel.models.packed_batch import KEYWORD, PackedBatch, current_packed_batch, running_packed
from moe_parallel.models.recurrent.blocks import CACHES, PACKING_KEYWORDS


def call_decoder(
    forward: Callable[..., Any],
    decoder: Any,
    is_hybrid: bool,
    why_unpackable: Callable[[], str | None],
    *args: Any,
    **kwargs: Any,
) -> Any:
    kwargs = as_keywords(decoder, args, kwargs)
    tokens = tokens_in(kwargs)
    trains, packed = decoder.training and torch.is_grad_enabled(), current_packed_batch()
    if tokens is None or (has_cache(kwargs) and packed is None):
        return forward(**kwargs)
    if packed is None:
        packed = PackedBatch.of_decoder_inputs(kwargs, tokens.shape[:2], at_gaps=is_hybrid)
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
        return forward(**kwargs)
    if has_cache(kwargs):
        raise UsageError("A packed batch takes no cache, through which its examples would mix. Leave it out.")
    if is_hybrid:
        kwargs[KEYWORD] = packed.boundaries(tokens.device)
    with running_packed(packed):
        return forward(**kwargs | {"use_cache": False})


def unpackable(reason: str) -> UsageError:
    return UsageError(f"The batch is packed, and the model {reason}, which would mix its examples. Pad them.")


def as_keywords(decoder: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(type(decoder).forward).parameters)[1:] if args else []
    return kwargs | dict(zip(names, args, strict=False))


def tokens_in(inputs: dict[str, Any]) -> Tensor | None:
    """Return the token ids among a decoder's inputs, or else the input embeddings."""
    return inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]


def has_cache(inputs: dict[str, Any]) -> bool:
    return any(inputs.get(name) is not None for name in CACHES)
