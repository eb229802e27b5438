"""Packed attention: keeping a sequence's examples apart in a transformers model, by `cu_seqlens` and with no mask.

We register an attention that wraps the model's own, sdpa or eager. For a packed sequence its mask function returns a
`PackedMask`, which transformers hands to each layer in a mask's place. Any other call goes to the wrapped attention.

A family with sinks or a soft cap has only eager attention, which keeps a probability for every query and key. Where our
kernels have been found to give its values, they take its place, for a padded batch too.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PretrainedConfig, PreTrainedModel

from moe_parallel import _compat
from moe_parallel.data.prefixes import Branch
from moe_parallel.errors import UsageError
from moe_parallel.models.attention import blockwise as blockwise_attention
from moe_parallel.models.attention import by_example, selected
from moe_parallel.models.attention.varlen import op as varlen
from moe_parallel.models.moe import llama4
from moe_parallel.models.packed_batch import PackedBatch, current_packed_batch
from moe_parallel.models.paths import ByLength, Paths
from moe_parallel.models.vision import images_see_ahead

_PREFIX = "moe_parallel_"
_REPLACING_EAGER = "varlen"  # our kernels in the place of eager attention
_WRAPPED = {"sdpa": "sdpa", "eager": "eager", _REPLACING_EAGER: "eager"}  # what each of our attentions wraps

_ATTENTIONS, _MASKS = AttentionInterface(), AttentionMaskInterface()


@dataclass
class PackedMask(ByLength):
    """The object that a layer gets instead of a mask. Under chunked attention, each chunk counts as an example."""

    cu_seqlens: Tensor  # where each example starts, and the last one ends, among the batch's tokens
    host_cu_seqlens: Tensor
    window: int | None  # how many tokens a query sees
    blocks: Any  # a function that gives the blocks of `by_example`, for attention that none of our kernels can do
    is_causal: bool = True
    paths: Paths | None = None  # which lead from each branch of a prefix tree to the ancestors that it sees

    def __getitem__(self, index: tuple[slice, ...]) -> "PackedMask":
        """Return the mask itself for a full slice, and refuse any other slice.

        Before its layers that share keys and values, Gemma 4 slices its masks to the queries whose logits it needs.
        """
        if any(part.start or part.stop is not None for part in index):
            raise UsageError("This model cannot take logits_to_keep with a packed batch. Leave it out.")
        return self


class OwnHeads:
    """A view of an attention module that has only this rank's heads."""

    def __init__(self, module: Any, groups: int, sinks: Tensor | None) -> None:
        self.module, self.num_key_value_groups, self.sinks = module, groups, sinks

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


def attention_of(model: PreTrainedModel) -> str:
    """Return transformers' name for the model's attention implementation, whether or not we have wrapped it."""
    name = _compat.attention_implementation(model.config.get_text_config()).removeprefix(_PREFIX)
    return _WRAPPED.get(name, name)


def can_wrap_attention(model: PreTrainedModel) -> bool:
    return attention_of(model) in _WRAPPED


def wrap_attention(model: PreTrainedModel, replaces_eager: bool = False) -> bool:
    """Switch the model to our attention if we can wrap its implementation, and return whether we can.

    A model that already calls our attention stays as it is, unless `replaces_eager` is set.
    """
    config, name = model.config.get_text_config(), attention_of(model)
    if name in _WRAPPED and replaces_eager:
        _compat.set_attention_implementation(config, _PREFIX + _REPLACING_EAGER)
    elif name in _WRAPPED and not _compat.attention_implementation(config).startswith(_PREFIX):
        _compat.set_attention_implementation(config, _PREFIX + name)
    return name in _WRAPPED


@contextlib.contextmanager
def own_attention(config: PretrainedConfig) -> Iterator[None]:
    """Switch a model back to the attention that ours wraps, within this context."""
    name = _compat.attention_implementation(config)
    _compat.set_attention_implementation(config, _WRAPPED.get(name.removeprefix(_PREFIX), name))
    try:
        yield
    finally:
        _compat.set_attention_implementation(config, name)


def has_only_eager(model: PreTrainedModel) -> bool:
    """Whether the model runs eager attention because it has a soft cap or does not support sdpa."""
    is_capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return attention_of(model) == "eager" and (bool(is_capped) or not _compat.supports_sdpa(model))


def _mask(name: str, **settings: Any) -> Any:
    wrapped, packed = _WRAPPED[name], current_packed_batch()
    if packed is None and name == _REPLACING_EAGER:
        packed = _as_packed(settings)
    if packed is None:
        # Gemma 4 drops queries before its last layers. It keeps them for want of a mask only under the name "sdpa".
        if getattr(settings.get("config"), "num_kv_shared_layers", 0):
            settings["allow_is_causal_skip"] = False
        return _MASKS[wrapped](**settings)
    is_causal = bool(settings.get("allow_is_causal_skip"))
    if not (is_causal or images_see_ahead(settings["config"])):
        raise UsageError(
            "This model's mask is not plainly causal, so it cannot take a packed batch. Pad the examples instead of "
            "packing them."
        )
    cu_seqlens, window, device = packed.cu_seqlens, settings.get("local_size"), settings["device"]
    is_chunked = bool(window) and window == getattr(settings["config"], "attention_chunk_size", None)
    branches = packed.branches if packed.forest or is_chunked else []
    if window and is_chunked:
        branches, window = [chunk for branch in branches for chunk in _in_chunks(branch, window)], None
        cu_seqlens = cu_seqlens.new_tensor([0, *itertools.accumulate(chunk.length for chunk in branches)])
    elif window:
        branches = [Branch(ancestors[max(len(ancestors) - window + 1, 0) :], length) for ancestors, length in branches]
    paths = Paths.of(branches, device) if packed.forest else Paths.without_ancestors(cu_seqlens, device)
    lengths = cu_seqlens.diff().tolist()
    if is_causal:
        blocks = functools.partial(
            by_example.causal_blocks,
            _MASKS[wrapped],
            wrapped == "sdpa",
            lengths,
            paths.host_bounds.diff().tolist(),
            window,
            settings,
        )
    else:
        blocks = functools.partial(by_example.blocks_of_any_mask, _MASKS[wrapped], lengths, settings)
    return PackedMask(
        cu_seqlens=cu_seqlens.to(device, non_blocking=True, copy=True),
        host_cu_seqlens=cu_seqlens,
        window=window,
        blocks=functools.cache(blocks),
        is_causal=is_causal,
        paths=paths,
        of_length=functools.partial(by_example.mask_of_example, _MASKS[wrapped], settings),
    )


def _in_chunks(branch: Branch, size: int) -> list[Branch]:
    """Cut a branch where its path enters a new chunk. Only the first piece has ancestors in its own chunk."""
    ancestors, length = branch
    seen = len(ancestors) % size
    first, *others = (
        stop - start for start, stop in itertools.pairwise([0, *range(size - seen, length, size), length])
    )
    return [Branch(ancestors[len(ancestors) - seen :], first), *(Branch(ancestors[:0], each) for each in others)]


def _as_packed(settings: dict[str, Any]) -> PackedBatch | None:
    """Return a padded batch as a packed one, or None if it needs a T x T mask."""
    mask, length = settings.get("attention_mask"), settings["kv_length"]
    is_causal = settings.get("allow_is_causal_skip") and settings.get("q_length") == length > 1
    if not is_causal or "attentions" in (_compat.OUTPUT_COLLECTOR.get() or {}):
        return None
    mask = torch.ones(settings["batch_size"], length, device="cpu") if mask is None else mask
    return PackedBatch.of_padded(mask) if mask.shape[1] == length else None


def _attention(
    name: str, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Any]:
    """Run a layer's attention. This is the function that we register with transformers.

    The query, key and value are [batch, heads, tokens, size], and the output is [batch, tokens, heads, size].
    """
    attend = functools.partial(_attend, name, _wrapped_attention(_WRAPPED[name], module))
    if (selection := options.pop(selected.KEYWORD, None)) and not isinstance(attention_mask, PackedMask):
        attention_mask = selection
    sharding = getattr(module, "sequence_sharding", None)  # from `apply_cp`
    group = sharding.context if sharding is not None and sharding.is_sharded else None
    paths = attention_mask.paths if isinstance(attention_mask, PackedMask) else None
    if llama4.tunes_temperature(module) and (paths is not None or group is not None):
        bounds = None if paths is None else (attention_mask.cu_seqlens, paths.bounds)
        query = llama4.with_right_temperature(module, query, bounds, group)
    if (heads := getattr(module, "heads_of_sinks", None)) is not None:  # from `apply_tp`
        options["s_aux"] = module.sinks[heads[0] : heads[1]]
        module = OwnHeads(module, module.num_key_value_groups, options["s_aux"])
    if sharding is not None and group is not None:
        return sharding.attend(attend, module, [query, key, value], attention_mask, options)
    return attend(module, query, key, value, attention_mask, **options)


def _attend(
    name: str,
    own: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    **options: Any,
) -> tuple[Tensor, Any]:
    if not isinstance(mask, PackedMask | selected.Selection):
        return own(module, query, key, value, mask, **options)
    batch = query.shape[0]
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (t.to(torch.get_autocast_dtype(query.device.type)) for t in (query, key, value))
    query, key, value = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (query, key, value))
    scale, sinks, softcap = options.get("scaling"), options.get("s_aux"), options.get("softcap")
    if isinstance(mask, selected.Selection):
        return selected.attend(query, key, value, mask, scale, sinks).unflatten(0, (batch, -1)), None
    is_usual = mask.is_causal and not options.get("dropout") and options.get("position_bias") is None
    is_ours = is_usual and (name == _REPLACING_EAGER or (name == "sdpa" and sinks is None and softcap is None))
    head_size = max(query.shape[2], value.shape[2])
    # For a head that is too wide for flash, sdpa has a faster kernel than our blocks, but its loop cannot be traced.
    must_trace = torch.compiler.is_compiling() and head_size > varlen.MOST_HEAD_SIZE
    if is_ours and not softcap and varlen.has_kernel(query.device, query.dtype, head_size):
        out = varlen.attend(
            query, key, value, mask.cu_seqlens, mask.host_cu_seqlens, mask.window, scale, sinks, mask.paths
        )
    elif is_ours and (query.is_cpu or name == _REPLACING_EAGER or must_trace):
        out = blockwise_attention.attend(
            query, key, value, mask.host_cu_seqlens, mask.window, scale, sinks, softcap, mask.paths
        )
    else:
        out = by_example.attend(functools.partial(own, module, **options), query, key, value, mask.blocks(), mask.paths)
    return out.unflatten(0, (batch, -1)), None


def _wrapped_attention(wrapped: str, module: nn.Module) -> Callable[..., Any]:
    """Return the attention function that ours wraps: sdpa, or the eager one in the family's own modeling file."""
    return (
        _ATTENTIONS[wrapped]
        if wrapped == "sdpa"
        else sys.modules[type(module).forward.__module__].eager_attention_forward
    )


for _name in _WRAPPED:
    AttentionInterface.register(_PREFIX + _name, functools.partial(_attention, _name))
    AttentionMaskInterface.register(_PREFIX + _name, functools.partial(_mask, _name))
