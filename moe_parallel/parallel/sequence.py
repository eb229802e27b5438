"""Sharding a sequence over ranks, for sequence parallelism (SP) and context parallelism (CP).

The decoder takes and returns whole sequences. It pads them so that they divide, and its layers get one rank's shard:

    context rank    0       1
    tensor rank     0   1   0   1
    positions       0-3 4-7 8-b c-f
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from moe_parallel.distributed.collectives import all_gather, local_chunk, pad_to
from moe_parallel.distributed.meshes import Meshes
from moe_parallel.errors import UsageError, setting
from moe_parallel.models.attention import padded_cu_seqlens
from moe_parallel.models.patching import LayerStack, wrap_forward
from moe_parallel.models.structure import find_attention
from moe_parallel.parallel.context import require_wrapped_attention, ulysses_attention

_OF_WHOLE_SEQUENCES = ("attention_mask", "position_embeddings", "position_ids", "seq_idx")


@dataclass
class SequenceSharding:
    tensor: ProcessGroup | None  # under sequence parallelism
    context: ProcessGroup | None
    is_sharded: bool = True  # False while the model generates, token by token

    @property
    def groups(self) -> list[ProcessGroup]:
        return [group for group in (self.context, self.tensor) if group is not None]

    def attend(self, *arguments: Any) -> tuple[Tensor, None]:
        """What our attention function calls under CP."""
        assert self.context is not None
        return ulysses_attention(self.context, *arguments)


def apply_sequence_sharding(model: PreTrainedModel, meshes: Meshes) -> SequenceSharding | None:
    """Have the decoder hand each layer this rank's shard of the sequence. Return None with neither SP nor CP."""
    sp_group = meshes.groups["tensor"] if meshes.layout.sequence_parallel else None
    sharding = SequenceSharding(tensor=sp_group, context=meshes.groups.get("context"))
    if not sharding.groups:
        return None
    stack = LayerStack.of(model, setting("context_degree" if sharding.context else "sequence_parallel"))
    modules = [module for layer in stack.layers for module in layer.modules()]
    mixing = {module for layer in stack.layers for block in find_attention(layer) for module in block.modules()}
    if not sharding.context and any(isinstance(module, nn.Conv1d) and module not in mixing for module in modules):
        raise UsageError(f"The model has convolutions outside its attention. Leave {setting('sequence_parallel')} out.")
    wrap_forward(stack.decoder, _run_decoder, stack, sharding)
    return sharding


def _run_decoder(
    forward: Callable[..., Any], stack: LayerStack, sharding: SequenceSharding, *args: Any, **kwargs: Any
) -> Any:
    kwargs.update(zip(_argument_names(stack.decoder), args, strict=False))
    if kwargs.get("past_key_values") is not None or (kwargs.get("use_cache") and not torch.is_grad_enabled()):
        if torch.is_grad_enabled():
            raise UsageError("A sequence that is sharded over ranks takes no cache. Generate under torch.no_grad().")
        sharding.is_sharded = False
        try:
            return forward(**kwargs)
        finally:
            sharding.is_sharded = True
    if sharding.context:
        require_wrapped_attention(stack.decoder)

    batch, length = kwargs["inputs_embeds" if kwargs.get("input_ids") is None else "input_ids"].shape[:2]
    ranks = torch.Size(group.size() for group in sharding.groups).numel()
    # The compiler would make a graph of its own for a slice of 1.
    extra = max(length + -length % ranks, 2 * ranks) - length

    def of_tokens(value: Tensor) -> bool:
        """Under sequence parallelism alone, attention has whole sequences, and its inputs have heads before tokens."""
        return length + extra in value.shape[1 : None if sharding.context else 2]

    def call(number: int, layer: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if number == 0:
            hidden = _own_slice(hidden, sharding.groups).clone()  # so that the layer does not keep the whole
        names = _argument_names(stack.layers[number])[1:]
        for name, value in (*zip(names, args, strict=False), *kwargs.items()):
            if isinstance(value, Tensor) and name not in _OF_WHOLE_SEQUENCES and of_tokens(value):
                raise UsageError(
                    f"The model hands its layers {name} for each token, so its sequences cannot be sharded. "
                    f"Leave {setting('sequence_parallel')} and {setting('context_degree')} out."
                )
        if sharding.context:
            args = tuple(_for_own_slice(*pair, sharding.context) for pair in zip(names, args, strict=False))
            kwargs = {name: _for_own_slice(name, value, sharding.context) for name, value in kwargs.items()}
        return layer(hidden, *args, **kwargs)

    def whole(part: Tensor) -> Tensor:
        sequences = part.unflatten(0, (batch, -1)) if part.ndim == 2 else part
        for group in reversed(sharding.groups):
            sequences = all_gather(sequences, 1, group)
        return sequences[:, :length].flatten(0, 1) if part.ndim == 2 else sequences[:, :length]

    with padded_cu_seqlens(length, extra), stack.through(call):
        output = forward(**_padded(kwargs, length, extra) | {"use_cache": False, "return_dict": True})
    for name, value in list(output.items()):
        if name not in ("last_hidden_state", "hidden_states", "router_logits"):
            raise UsageError(f"A sequence that is sharded over ranks cannot return its {name}. Do not ask for them.")
        output[name] = whole(value) if isinstance(value, Tensor) else tuple(map(whole, value))
    return output.to_tuple() if kwargs.get("return_dict") is False else output


def _padded(inputs: dict[str, Any], length: int, extra: int) -> dict[str, Any]:
    """The new tokens go on from each sequence's last, so no real token sees them."""
    if not extra:
        return inputs
    padded = dict(inputs)
    for name, value in inputs.items():
        if value is None:
            continue
        if name in ("input_ids", "inputs_embeds"):
            padded[name] = pad_to(value, 1, length + extra)
        elif name == "attention_mask":
            if getattr(value, "ndim", None) != 2:
                raise UsageError(
                    "A sequence that is sharded over ranks takes no square mask. Pass a mask of its tokens."
                )
            padded[name] = pad_to(value, 1, length + extra, value=1)
        elif name == "position_ids":
            padded[name] = torch.cat([value, value[..., -1:] + torch.arange(1, extra + 1, device=value.device)], -1)
        elif name.startswith("cu_seq_lens_"):
            padded[name] = value + value // length * extra
        elif name.startswith("max_length_"):
            padded[name] = value + extra
    return padded


def _argument_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def _own_slice(sequences: Tensor, groups: list[ProcessGroup]) -> Tensor:
    for group in groups:
        sequences = sequences[:, local_chunk(sequences.shape[1], group)]
    return sequences


def _for_own_slice(name: str, value: Any, group: ProcessGroup) -> Any:
    if name not in ("position_embeddings", "position_ids") or value is None:
        return value
    if isinstance(value, dict):
        return {key: _for_own_slice(name, part, group) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(_for_own_slice(name, part, group) for part in value)
    # A copy, since the compiler guards on a view's offset and strides.
    return _own_slice(value, [group]).clone(memory_format=torch.contiguous_format)
