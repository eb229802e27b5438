"""Context parallelism, as in DeepSpeed's Ulysses: around attention, all-to-alls trade heads for positions and back.

    before and after    rank 0: heads 0 1 2 3, first half     rank 1: heads 0 1 2 3, second half
    in attention        rank 0: heads 0 1, whole sequence     rank 1: heads 2 3, whole sequence

Every rank then has whole sequences, so any mask and any packing work as on one rank, and the causal work is even.
"""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from moe_parallel.distributed.collectives import all_to_all, local_chunk
from moe_parallel.errors import UsageError, setting
from moe_parallel.models.attention import attention_of, packing_unsupported_reason, wrap_attention
from moe_parallel.models.layers import find_layers

if TYPE_CHECKING:
    from moe_parallel.parallel.sequence import SequenceSharding


def apply_cp(model: PreTrainedModel, sharding: "SequenceSharding") -> None:
    """Have every attention run as `ulysses_attention`."""
    if reason := packing_unsupported_reason(model):
        raise UsageError(
            f"The model {reason}, so its sequences cannot be sharded. Leave {setting('context_degree')} out."
        )
    require_wrapped_attention(model)
    for layer in find_layers(model):
        for module in layer.modules():
            module.__dict__["sequence_sharding"] = sharding


def require_wrapped_attention(model: PreTrainedModel) -> None:
    if not wrap_attention(model):
        raise UsageError(
            f"{setting('context_degree')} does not work with {attention_of(model)}. Use "
            f"{setting('attn_implementation', 'sdpa')}, which runs flash attention's kernel on a GPU."
        )


def ulysses_attention(
    group: ProcessGroup,
    attend: Callable[..., Any],
    module: Any,
    tensors: list[Tensor],
    mask: Any,
    options: dict[str, Any],
) -> tuple[Tensor, None]:
    """`tensors` are the query, key and value as [batch, heads, tokens, size]. The result has tokens before heads."""
    query, key, value = tensors
    cp_size, heads, kv_heads = group.size(), query.shape[1], key.shape[1]
    if heads % cp_size or options.get("position_bias") is not None:
        raise UsageError(
            f"This attention's {heads} heads cannot be sharded over {cp_size} ranks. Lower {setting('context_degree')}."
        )
    # With too few key-value heads, each goes to all the ranks whose queries use it.
    if (copies := cp_size // math.gcd(kv_heads, cp_size)) > 1:
        key, value = key.repeat_interleave(copies, dim=1), value.repeat_interleave(copies, dim=1)

    parts = [tensor.unflatten(1, (cp_size, -1)).permute(1, 3, 0, 2, 4) for tensor in (query, key, value)]
    sizes = [part.shape[3] * part.shape[4] for part in parts]
    sequences = all_to_all(torch.cat([part.flatten(3) for part in parts], dim=3), group).flatten(0, 1)
    query, key, value = (
        sequence.unflatten(2, part.shape[3:]).permute(1, 2, 0, 3).to(part.dtype)
        for sequence, part in zip(sequences.split(sizes, dim=2), parts, strict=True)
    )

    sinks = options.get("s_aux")
    sinks = None if sinks is None else sinks[local_chunk(heads, group)]
    view = _OwnHeads(module, heads // (kv_heads * copies), sinks)
    out = attend(view, query, key, value, mask, **(options if sinks is None else {**options, "s_aux": sinks}))[0]
    returned = all_to_all(out.unflatten(1, (cp_size, -1)).transpose(0, 1), group)
    return returned.permute(1, 2, 0, 3, 4).flatten(2, 3), None


class _OwnHeads:
    """An attention module, as it would be with this rank's heads alone."""

    def __init__(self, module: Any, groups: int, sinks: Tensor | None) -> None:
        self.module, self.num_key_value_groups, self.sinks = module, groups, sinks

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)
