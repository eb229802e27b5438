"""Sharding a sequence over ranks, for sequence parallelism (SP) and context parallelism (CP).

The decoder takes and returns whole sequences. It pads them so that they divide, and its layers get one rank's shard:

    context rank    0       1
    tensor rank     0   1   0   1
    positions       0-3 4-7 8-b c-f
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from moe_parallel.distributed.collectives import all_gather, local_chunk, pad_to
from moe_parallel.distributed.meshes import Meshes
from moe_parallel.errors import UsageError, setting
from moe_parallel.models.attention.packed import PackedMask, wrap_attention
from moe_parallel.models.layers import LayerStack, find_layers
from moe_parallel.models.moe.structure import find_attention
from moe_parallel.models.packed_batch import current_packed_batch, running_packed
from moe_parallel.models.packing.apply import findings_of, recurrent_sizes
from moe_parallel.models.packing.probe import LayerInput
from moe_parallel.models.patching import argument_names, wrap_forward
from moe_parallel.models.recurrent.ops import SequenceOps
from moe_parallel.parallel.context import (
    ShardedSequenceOps,
    require_context_parallel,
    require_wrapped_attention,
    ulysses_attention,
)

_OF_WHOLE_SEQUENCES = ("attention_mask", "conv_mask", "seq_idx")
_POSITIONS = ("position_embeddings", "position_ids")
_PADDED_DECODER_INPUTS = ("input_ids", "inputs_embeds", "per_layer_inputs", "ple_input_ids", "visual_pos_masks")


@dataclass
class SequenceSharding:
    tensor: ProcessGroup | None  # under sequence parallelism
    context: ProcessGroup | None
    is_sharded: bool = True  # False while the model generates, token by token

    @property
    def groups(self) -> list[ProcessGroup]:
        return [group for group in (self.context, self.tensor) if group is not None]

    def attend(self, *arguments: Any) -> tuple[Tensor, None]:
        """Run Ulysses attention over the context group. Our attention function calls this under CP."""
        assert self.context is not None
        return ulysses_attention(self.context, *arguments)

    def shard_recurrent(self, ops: SequenceOps, kwargs: dict[str, Any]) -> tuple[ShardedSequenceOps, dict[str, Any]]:
        """Return a recurrent block's operations under CP, and its keywords with this rank's part of any mask."""
        assert self.context is not None
        masks = {name: kwargs[name] for name in ("attention_mask", "conv_mask") if isinstance(kwargs.get(name), Tensor)}
        own = {name: _own_slice(mask, [self.context]) for name, mask in masks.items()}
        return ShardedSequenceOps(ops, self.context), kwargs | own


def apply_sequence_sharding(model: PreTrainedModel, meshes: Meshes) -> SequenceSharding | None:
    """Have the decoder hand each layer this rank's shard of the sequence. Return None with neither SP nor CP."""
    sharding = _sharding_of(meshes)
    if not sharding.groups:
        return None
    stack = shardable_stack(model, context_parallel=sharding.context is not None)
    layer_inputs = findings_of(model).layer_inputs if isinstance(model, PreTrainedModel) else {}
    wrap_forward(stack.decoder, _run_decoder, stack, sharding, layer_inputs)
    return sharding


def shardable_stack(model: PreTrainedModel, context_parallel: bool) -> LayerStack:
    """Return the model's stack of layers, and refuse a model whose sequences cannot be sharded."""
    flag = setting("context_degree" if context_parallel else "sequence_parallel")
    stack = LayerStack.of(model, flag, allows_towers=isinstance(model, PreTrainedModel))
    modules = [module for layer in stack.layers for module in layer.modules()]
    mixing = {module for layer in stack.layers for block in find_attention(layer) for module in block.modules()}
    if not context_parallel and any(isinstance(module, nn.Conv1d) and module not in mixing for module in modules):
        raise UsageError(f"The model has convolutions outside its attention. Leave {flag} out.")
    return stack


def own_tokens(meshes: Meshes, mask: Tensor) -> Tensor:
    """Return the part of a mask [batch, tokens] that this rank's MoE blocks get, with zeros for added padding."""
    groups = _sharding_of(meshes).groups
    return _own_slice(pad_to(mask, 1, _padded_length(mask.shape[1], groups)), groups) if groups else mask


def all_tokens(meshes: Meshes, part: Tensor, length: int) -> Tensor:
    """Gather the ranks' parts into whole sequences of this `length`, reversing `own_tokens`. All ranks call this."""
    for group in reversed(_sharding_of(meshes).groups):
        part = all_gather(part, 1, group)
    return part[:, :length]


def generates(inputs: Mapping[str, Any]) -> bool:
    """Whether this call of a decoder has a cache or makes one. Its sequences are then not sharded."""
    has_cache = any(inputs.get(name) is not None for name in ("cache", "past_key_values"))
    return has_cache or (bool(inputs.get("use_cache")) and not torch.is_grad_enabled())


def _sharding_of(meshes: Meshes) -> SequenceSharding:
    sp_group = meshes.groups["tensor"] if meshes.layout.sequence_parallel else None
    return SequenceSharding(tensor=sp_group, context=meshes.groups.get("context"))


def _padded_length(length: int, groups: list[ProcessGroup]) -> int:
    """Return the length padded to a multiple of the ranks, with at least two tokens for each rank.

    The compiler would make a separate graph for a shard of one token.
    """
    ranks = math.prod(group.size() for group in groups)
    return max(length + -length % ranks, 2 * ranks)


def _layer_input(name: str, value: Any, found: LayerInput | None, length: int, sharding: SequenceSharding) -> Any:
    """Return the part of a layer's input that this rank needs, for sequences of this `length`.

    Under SP, attention gathers the tensor group's tokens, so its inputs are sharded only over the context group.
    """
    of_attention = [sharding.context] if sharding.context else []
    if name in _POSITIONS:
        return _own_positions(value, of_attention)
    if not isinstance(value, Tensor) or name in _OF_WHOLE_SEQUENCES:
        return value
    if found is None:  # the model's tiny copy got no such input
        if length in (value.shape[1:] if sharding.context else value.shape[1:2]):
            raise UsageError(
                f"The model hands its layers {name} for each token, and moe_parallel cannot tell how to shard that "
                f"input. Leave {setting('sequence_parallel')} and {setting('context_degree')} out."
            )
        return value
    if found.is_carried or len(found.token_dims) > 1:  # a layer has made it to fit, or it is like a mask
        return value
    part = _own_slice(value, of_attention if found.is_for_attention else sharding.groups, min(found.token_dims))
    return part.clone(memory_format=torch.contiguous_format)


def _run_decoder(
    forward: Callable[..., Any],
    stack: LayerStack,
    sharding: SequenceSharding,
    layer_inputs: dict[str, LayerInput],
    *args: Any,
    **kwargs: Any,
) -> Any:
    kwargs.update(zip(argument_names(stack.decoder), args, strict=False))
    if generates(kwargs):
        if torch.is_grad_enabled():
            raise UsageError("A sequence that is sharded over ranks takes no cache. Generate under torch.no_grad().")
        sharding.is_sharded = False
        try:
            return forward(**kwargs)
        finally:
            sharding.is_sharded = True
    if sharding.context:
        require_wrapped_attention(stack.decoder)
        wrap_attention(stack.decoder)
    # A decoder that works on the hidden states between its layers, as by adding images to them, gets them whole.
    gathers = kwargs.get("visual_pos_masks") is not None or any(each.grows for each in layer_inputs.values())
    if "logits_to_keep" in argument_names(stack.decoder):  # the last tokens of a shard are not those of the sequence
        kwargs["logits_to_keep"] = 0

    batch, length = kwargs["inputs_embeds" if kwargs.get("input_ids") is None else "input_ids"].shape[:2]
    extra = _padded_length(length, sharding.groups) - length

    def sharded(name: str, value: Any) -> Any:
        return _layer_input(name, value, layer_inputs.get(name), length + extra, sharding)

    def gathered(part: Tensor) -> Tensor:
        for group in reversed(sharding.groups):
            part = all_gather(part, 1, group)
        return part

    def call(number: int, layer: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if number == 0 or gathers:
            hidden = _own_slice(hidden, sharding.groups).clone()  # so that the layer does not keep the whole
        names = argument_names(stack.layers[number])[1:]
        out = layer(hidden, *map(sharded, names, args), **{name: sharded(name, each) for name, each in kwargs.items()})
        if not gathers:
            return out
        return (gathered(out[0]), *out[1:]) if isinstance(out, tuple) else gathered(out)

    def whole(part: Tensor) -> Tensor:
        sequences = part.unflatten(0, (batch, -1)) if part.ndim == 2 else part
        sequences = sequences if sequences.shape[1] == length + extra else gathered(sequences)
        return sequences[:, :length].flatten(0, 1) if part.ndim == 2 else sequences[:, :length]

    packed = current_packed_batch()
    with running_packed(packed and packed.padded(extra)), stack.through(call):
        output = forward(**_padded(kwargs, batch, length, extra) | {"use_cache": False, "return_dict": True})
    for name, value in list(output.items()):
        if name not in ("last_hidden_state", "hidden_states", "router_logits"):
            raise UsageError(f"A sequence that is sharded over ranks cannot return its {name}. Do not ask for them.")
        output[name] = whole(value) if isinstance(value, Tensor) else tuple(map(whole, value))
    return output.to_tuple() if kwargs.get("return_dict") is False else output


def _padded(inputs: dict[str, Any], batch: int, length: int, extra: int) -> dict[str, Any]:
    """Pad the decoder's inputs with `extra` tokens. They follow each sequence's last, so no real token sees them."""
    if not extra:
        return inputs
    padded = dict(inputs)
    for name, value in inputs.items():
        if value is None:
            continue
        if name in _PADDED_DECODER_INPUTS:
            padded[name] = pad_to(value, 1, length + extra)
        elif name == "attention_mask":
            padded[name] = _padded_mask(value, (batch, length + extra))
        elif name == "seq_idx":
            padded[name] = _with_last_repeated(value, length + extra)
        elif name == "position_ids":
            padded[name] = torch.cat([value, value[..., -1:] + torch.arange(1, extra + 1, device=value.device)], -1)
        elif name.startswith("cu_seq_lens_"):
            padded[name] = value + value // length * extra
        elif name.startswith("max_length_"):
            padded[name] = value + extra
    return padded


def _padded_mask(mask: Any, shape: tuple[int, int]) -> Any:
    """Pad an attention mask, or a dictionary of masks, to `shape`.

    A model with a vision tower may make its decoder's masks itself, one for each type of layer.
    """
    if isinstance(mask, dict):
        if packed := next((each for each in mask.values() if isinstance(each, PackedMask)), None):
            if not all(getattr(each, "is_causal", True) for each in mask.values()):
                raise UsageError(
                    "In this model an image's tokens attend to later tokens, so a packed batch with images cannot be "
                    "sharded over ranks. Pad the examples instead of packing them."
                )
            return torch.ones(shape, dtype=torch.bool, device=packed.cu_seqlens.device)  # the decoder makes them anew
        return {name: None if each is None else _padded_mask(each, shape) for name, each in mask.items()}
    length = shape[1]
    if getattr(mask, "ndim", None) == 2:
        return _with_last_repeated(mask, length)
    if not isinstance(mask, Tensor):
        raise UsageError(
            f"A sequence that is sharded over ranks takes no {type(mask).__name__} as its mask. Pass a 2D "
            "attention_mask."
        )
    seen, unseen = (True, False) if mask.dtype == torch.bool else (0, torch.finfo(mask.dtype).min)
    return pad_to(pad_to(mask, 3, length, value=unseen), 2, length, value=seen)


def _with_last_repeated(tensor: Tensor, length: int) -> Tensor:
    return torch.cat([tensor, tensor[:, -1:].expand(-1, length - tensor.shape[1])], dim=1)


def _own_slice(sequences: Tensor, groups: list[ProcessGroup], dim: int = 1) -> Tensor:
    for group in groups:
        sequences = sequences[(slice(None),) * dim + (local_chunk(sequences.shape[dim], group),)]
    return sequences


def _own_positions(value: Any, groups: list[ProcessGroup]) -> Any:
    if value is None or not groups:
        return value
    if isinstance(value, dict):
        return {key: _own_positions(part, groups) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_own_positions(part, groups) for part in value)
    # A copy, since the compiler guards on a view's offset and strides.
    return _own_slice(value, groups).clone(memory_format=torch.contiguous_format)


def apply_cp(model: PreTrainedModel, sharding: SequenceSharding) -> None:
    """Have every attention run as `ulysses_attention`, and every recurrent block on `ShardedSequenceOps`."""
    assert sharding.context is not None
    require_context_parallel(model, sharding.context.size())
    wrap_attention(model)
    for layer in find_layers(model):
        if call := vars(layer).get("layer_call"):
            call.sharding = sharding
        on_own_code = [block for block, sizes in recurrent_sizes(model, layer).items() if sizes is None]
        # Outside these blocks, a module may call the attention function on each token's own earlier states.
        mixing = {module for block in find_attention(layer) for module in block.modules()}
        for module in mixing.difference(*(block.modules() for block in on_own_code)):
            module.__dict__["sequence_sharding"] = sharding
