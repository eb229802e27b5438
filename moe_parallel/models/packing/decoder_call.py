"""The call of a decoder, from our loss or from a loop of the user's own.

transformers' attention knows a packed batch by its position ids, and its recurrent blocks by `cu_seq_lens_q` or
`seq_idx`, or not at all. Here any of these reaches all of them.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_parallel.errors import UsageError, warn
from moe_parallel.models.attention.packed import attention_of, current_cu_seqlens, using_cu_seqlens, wrap_attention
from moe_parallel.models.boundaries import KEYWORD, Boundaries, cu_seqlens_of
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
    trains, cu_seqlens = decoder.training and torch.is_grad_enabled(), current_cu_seqlens()
    if tokens is None or (has_cache(kwargs) and cu_seqlens is None):
        return forward(**kwargs)
    if cu_seqlens is None:
        if (starts := starts_in(kwargs, tokens.shape[:2], at_gaps=is_hybrid)) is None:  # so these have nothing to say
            kwargs = {name: value for name, value in kwargs.items() if name not in PACKING_KEYWORDS}
        elif reason := why_unpackable():
            raise unpackable(reason)
        elif wrap_attention(decoder):
            cu_seqlens = cu_seqlens_of(starts)
            kwargs["attention_mask"] = torch.ones(starts.shape, dtype=torch.bool, device=tokens.device)
        elif kwargs.get("position_ids") is None or kwargs.get("attention_mask") is not None:
            raise UsageError(f"{attention_of(decoder)} needs a packed batch to have position_ids, and no mask.")
        else:
            cu_seqlens = cu_seqlens_of(starts)
    if cu_seqlens is None:
        # With a cache, a recurrent block runs on its family's own code. The config asks for one, to generate with.
        if is_hybrid and trains and kwargs.get("use_cache") is None:
            kwargs["use_cache"] = False
        elif is_hybrid and trains and kwargs["use_cache"]:
            warn("With use_cache=True the recurrent blocks run on transformers' own code. Pass use_cache=False.")
        return forward(**kwargs)
    if has_cache(kwargs):
        raise UsageError("A packed batch takes no cache, through which its examples would mix. Leave it out.")
    if is_hybrid:
        kwargs[KEYWORD] = Boundaries.of(cu_seqlens, len(tokens), tokens.device)
    with using_cu_seqlens(cu_seqlens):
        return forward(**kwargs | {"use_cache": False})


def unpackable(reason: str) -> UsageError:
    return UsageError(f"The batch is packed, and the model {reason}, which would mix its examples. Pad them.")


def as_keywords(decoder: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = list(inspect.signature(type(decoder).forward).parameters)[1:] if args else []
    return kwargs | dict(zip(names, args, strict=False))


def tokens_in(inputs: dict[str, Any]) -> Tensor | None:
    """Their ids, or else their embeddings."""
    return inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]


def has_cache(inputs: dict[str, Any]) -> bool:
    return any(inputs.get(name) is not None for name in CACHES)


def starts_in(inputs: dict[str, Any], shape: torch.Size, at_gaps: bool = False) -> Tensor | None:
    """Mark each example's first token, if the inputs say that they are packed. It waits for the device.

    With no cache, transformers' attention also starts an example where the positions skip forward. A hybrid makes no
    cache in training, so its recurrent blocks have to start one `at_gaps` too.
    """
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if (cu_seqlens := inputs.get("cu_seq_lens_q")) is not None:
        restarts = torch.isin(torch.arange(shape.numel(), device="cpu"), cu_seqlens.cpu()).view(shape)[:, 1:]
    elif (seq_idx := inputs.get("seq_idx")) is not None:
        restarts = seq_idx.cpu().diff() != 0
    elif mask is None and positions is not None and (positions.ndim == 2 or len(positions) == 4):
        # Of four kinds of position, the first counts tokens.
        steps = (positions if positions.ndim == 2 else positions[0]).cpu().expand(shape).diff()
        restarts = steps != 1 if at_gaps else steps < 1
    else:
        return None
    if not restarts.any():
        return None
    if isinstance(mask, Tensor) and mask.ndim == 2:
        restarts = restarts | (mask.cpu().int().diff() != 0)
    return F.pad(restarts, (1, 0), value=True)
