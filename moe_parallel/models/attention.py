"""Packed attention: keeping a sequence's examples apart in a transformers model, by `cu_seqlens` and with no mask.

We register an attention that wraps the model's own, sdpa or eager. For a packed sequence its mask function returns a
`PackedMask`, which transformers hands to each layer in a mask's place. Any other call goes to the wrapped attention.
"""

import contextlib
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from moe_parallel import _compat
from moe_parallel.errors import UsageError
from moe_parallel.models import varlen
from moe_parallel.models.layers import find_layers
from moe_parallel.state import get_state

_PREFIX = "moe_parallel_"
_WRAPPED = ("sdpa", "eager")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_QUERY_BLOCK = 1024

_cu_seqlens: ContextVar[Tensor | None] = ContextVar("cu_seqlens", default=None)
_ATTENTIONS, _MASKS = AttentionInterface(), AttentionMaskInterface()


@dataclass
class PackedMask:
    cu_seqlens: Tensor  # where each example starts, and the last one ends, among the batch's tokens
    max_seqlen: Tensor  # empty, and as long as the longest example: the compiler takes a size as a variable
    window: int | None  # how many tokens a query sees, if any example is longer
    blocks: Any  # a function that gives `_blocks`, for attention that no variable-length kernel can do
    regular: bool  # plainly causal, or a sliding window


def packing_unsupported_reason(model: PreTrainedModel) -> str | None:
    """Complete "The model ...", if the examples of one sequence would affect each other."""
    config, implementation = model.config.get_text_config(), attention_of(model)
    kinds = {*(getattr(config, "layer_types", None) or ()), *(getattr(config, "layers_block_type", None) or ())}
    modules = [module for layer in find_layers(model) for module in layer.modules()]
    if others := kinds - _ATTENTION_LAYERS:
        return f"has layers of type {min(map(str, others))}"
    if any(isinstance(module, nn.Conv1d) for module in modules):
        return "has convolutions over its tokens"
    if not model.is_backend_compatible() or "position_ids" not in inspect.signature(model.forward).parameters:
        return "does not use transformers' attention interface"
    if getattr(config, "attn_temperature_tuning", False):
        return "scales attention by a token's place in the sequence"
    if any(type(m).__name__.endswith(("Indexer", "NgramEmbedding")) or hasattr(m, "dt_proj") for m in model.modules()):
        return "looks at other tokens outside its attention"
    if implementation not in _WRAPPED and "flash" not in implementation and implementation != "flex_attention":
        return f"runs {implementation} attention"
    return None


def attention_of(model: PreTrainedModel) -> str:
    return _compat.attention_implementation(model.config.get_text_config()).removeprefix(_PREFIX)


def example_starts(batch: Mapping[str, Any]) -> Tensor | None:
    """Mark each example's first token, if the batch has `position_ids` and no padding that a mask must hide."""
    positions, mask = batch.get("position_ids"), batch.get("attention_mask")
    if (
        positions is None
        or positions.ndim != 2
        or (mask is not None and (not isinstance(mask, Tensor) or mask.ndim > 2))
    ):
        return None
    positions = positions.cpu().expand_as(batch["labels"])
    restarts = positions.diff() != 1
    if mask is not None and not (mask := mask.cpu().bool()).all():
        if not (restarts & mask[:, 1:] & mask[:, :-1]).any():
            return None
        restarts |= mask[:, 1:] != mask[:, :-1]
    return F.pad(restarts, (1, 0), value=True)


@contextlib.contextmanager
def packed_attention(model: PreTrainedModel, starts: Tensor | None, device: torch.device) -> Iterator[dict[str, Any]]:
    """Yield the inputs that, within this context, make the model keep apart the examples that `starts` marks."""
    if starts is None or (_cached_unsupported_reason(model) and not starts[:, 1:].any()):
        yield {}
        return
    if reason := _cached_unsupported_reason(model):
        raise UsageError(f"The batch is packed, and the model {reason}, which would mix its examples. Pad them.")
    cu_seqlens = F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel()).int()
    implementation = attention_of(model)
    if implementation not in _WRAPPED:
        # flash and flex attention go by the position ids. With cu_seqlens, flash needs no host sync to find them.
        sizes = {"cu_seq_lens": cu_seqlens.to(device, non_blocking=True), "max_length": int(cu_seqlens.diff().max())}
        hints = {f"{name}_{side}": value for name, value in sizes.items() for side in "qk"}
        yield {"attention_mask": None, **(hints if "flash" in implementation else {})}
        return
    wrap_attention(model)
    with _cu_seqlens_set(cu_seqlens):
        # With a mask, transformers does not search the position ids for packing, which takes a host sync.
        yield {"attention_mask": torch.ones(starts.shape, dtype=torch.bool, device=device)}


def wrap_attention(model: PreTrainedModel) -> bool:
    """Have the model call our attention, if its own is one that we wrap."""
    if wraps := attention_of(model) in _WRAPPED:
        _compat.set_attention_implementation(model.config.get_text_config(), _PREFIX + attention_of(model))
    return wraps


def padded_cu_seqlens(length: int, extra: int) -> contextlib.AbstractContextManager[None]:
    """A context in which each packed sequence of `length` tokens has `extra` more in its last example."""
    cu_seqlens = _cu_seqlens.get()
    return _cu_seqlens_set(None if cu_seqlens is None else cu_seqlens + cu_seqlens // length * extra)


@contextlib.contextmanager
def _cu_seqlens_set(cu_seqlens: Tensor | None) -> Iterator[None]:
    token = _cu_seqlens.set(cu_seqlens)
    try:
        yield
    finally:
        _cu_seqlens.reset(token)


def _cached_unsupported_reason(model: PreTrainedModel) -> str | None:
    known = get_state(model).packing_unsupported_reasons
    if (implementation := attention_of(model)) not in known:
        known[implementation] = packing_unsupported_reason(model)
    return known[implementation]


def _mask(wrapped: str, **settings: Any) -> Any:
    if (cu_seqlens := _cu_seqlens.get()) is None:
        return _MASKS[wrapped](**settings)
    if not settings.get("allow_is_causal_skip"):
        raise UsageError("This model's mask is not plainly causal, so it cannot take a packed batch. Pad the examples.")
    max_seqlen, window = int(cu_seqlens.diff().max()), settings.get("local_size")
    window = window if window and window < max_seqlen else None
    sliding = window is None or window != getattr(settings["config"], "attention_chunk_size", None)
    blocks = functools.cache(functools.partial(_blocks, wrapped, cu_seqlens.diff().tolist(), window, settings))
    on_device = cu_seqlens.to(settings["device"], non_blocking=True)
    return PackedMask(on_device, torch.empty(max(max_seqlen, 2), 0), window, blocks, sliding)


def query_blocks(length: int, window: int | None) -> list[tuple[range, range]]:
    """How attention with a mask takes one packed example: some queries at a time, with the keys that they see."""
    bounds = itertools.pairwise([*range(0, length, _QUERY_BLOCK), length])
    return [(range(start, stop), range(max(start - window + 1, 0) if window else 0, stop)) for start, stop in bounds]


def _blocks(wrapped: str, lengths: list[int], window: int | None, settings: dict[str, Any]) -> list[tuple[int, Any]]:
    """For each example, its length and its blocks: the queries, the keys that they can see, and their mask."""

    def block(queries: range, keys: range) -> tuple[slice, slice, Tensor | None]:
        sizes = {"q_length": len(queries), "kv_length": len(keys), "q_offset": queries.start, "kv_offset": keys.start}
        alone = {"batch_size": 1, "attention_mask": None, "allow_is_causal_skip": False}
        return (
            slice(queries.start, queries.stop),
            slice(keys.start, keys.stop),
            _MASKS[wrapped](**settings | sizes | alone),
        )

    @functools.cache
    def blocks(length: int) -> list[tuple[slice, slice, Tensor | None]]:
        if wrapped == "sdpa" and length <= (window or length):
            return [(slice(None), slice(None), None)]
        return [block(queries, keys) for queries, keys in query_blocks(length, window)]

    return [(length, blocks(length)) for length in lengths]


def _attention(
    wrapped: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Any]:
    """The three are [batch, heads, tokens, size], and the result is [batch, tokens, heads, size]."""
    attend = functools.partial(_attend, wrapped, _wrapped_attention(wrapped, module))
    sharding = getattr(module, "sequence_sharding", None)  # from `apply_cp`
    if sharding is not None and sharding.is_sharded:
        return sharding.attend(attend, module, [query, key, value], attention_mask, options)
    return attend(module, query, key, value, attention_mask, **options)


def _attend(
    wrapped: str,
    own: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    **options: Any,
) -> tuple[Tensor, Any]:
    if not isinstance(mask, PackedMask):
        return own(module, query, key, value, mask, **options)
    batch = query.shape[0]
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (t.to(torch.get_autocast_dtype(query.device.type)) for t in (query, key, value))
    query, key, value = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    plain = wrapped == "sdpa" and mask.regular and not options.get("dropout")
    plain = plain and all(options.get(name) is None for name in ("softcap", "s_aux", "position_bias"))
    if plain and varlen.has_kernel(query.device, query.dtype, max(query.shape[2], value.shape[2]), mask.window):
        out = varlen.attend(
            query, key, value, mask.cu_seqlens, mask.max_seqlen.shape[0], mask.window, options.get("scaling")
        )
    else:
        out = _block_by_block(functools.partial(own, module), query, key, value, mask, options)
    return out.unflatten(0, (batch, -1)), None


def _block_by_block(
    attend: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, mask: PackedMask, options: dict[str, Any]
) -> Tensor:
    lengths, blocks = zip(*mask.blocks(), strict=True)
    # Split, and not sliced: the backward of each slice would fill a tensor as large as the sequence.
    examples = zip(
        *(tensor.transpose(0, 1)[None].split(list(lengths), dim=2) for tensor in (query, key, value)), strict=True
    )
    results = [
        attend(q[:, :, queries], k[:, :, keys], v[:, :, keys], block_mask, **options)[0][0]
        for (q, k, v), example in zip(examples, blocks, strict=True)
        for queries, keys, block_mask in example
    ]
    return torch.cat(results)


def _wrapped_attention(wrapped: str, module: nn.Module) -> Callable[..., Any]:
    """Each family has an eager attention of its own, beside its modules."""
    return (
        _ATTENTIONS[wrapped]
        if wrapped == "sdpa"
        else sys.modules[type(module).forward.__module__].eager_attention_forward
    )


for _name in _WRAPPED:
    AttentionInterface.register(_PREFIX + _name, functools.partial(_attention, _name))
    AttentionMaskInterface.register(_PREFIX + _name, functools.partial(_mask, _name))
