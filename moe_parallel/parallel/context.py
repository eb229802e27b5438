"""Context parallelism as in DeepSpeed's Ulysses: all-to-alls around attention trade positions for heads and back.

    before and after    rank 0: heads 0 1 2 3, first half     rank 1: heads 0 1 2 3, second half
    in attention        rank 0: heads 0 1, whole sequence     rank 1: heads 2 3, whole sequence

Every rank then has whole sequences, so any mask and any packing work as on one rank, and the causal work is even.

A recurrent block's scan is sharded by heads in the same way. Its convolution stays with the rank's own positions, and
gets the few tokens before them from the other ranks. In a prefix tree those may lie anywhere, so there the convolution
is sharded by channels. Indexers, compressors and blocks that run on their family's own code gather their inputs.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup
from transformers import PreTrainedModel

from moe_parallel.distributed.collectives import all_gather, all_to_all, local_chunk
from moe_parallel.errors import UsageError, setting
from moe_parallel.models.attention.packed import OwnHeads, attention_of, can_wrap_attention
from moe_parallel.models.attention.selected import Selection
from moe_parallel.models.layers import find_layers
from moe_parallel.models.packing.apply import packing_unsupported_reason, recurrent_sizes
from moe_parallel.models.recurrent.ops import SequenceOps

_CHANNEL_MULTIPLE = 8  # as causal-conv1d needs


def require_context_parallel(model: PreTrainedModel, degree: int) -> None:
    blocks = {block: sizes for layer in find_layers(model) for block, sizes in recurrent_sizes(model, layer).items()}
    if reason := packing_unsupported_reason(model):
        raise UsageError(
            f"The model {reason}, so its sequences cannot be sharded. Leave {setting('context_degree')} out."
        )
    for heads in {scan.value_heads for sizes in blocks.values() if sizes for scan in sizes.scans}:
        if heads % degree:
            raise UsageError(
                f"{setting('context_degree', degree)} does not divide the {heads} heads of the model's linear "
                f"attention. Use a degree that divides {heads}."
            )
    require_wrapped_attention(model)


def require_wrapped_attention(model: PreTrainedModel) -> None:
    if not can_wrap_attention(model):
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
    """Run Ulysses attention: trade positions for heads, attend over whole sequences, and trade back.

    `tensors` are the query, key and value as [batch, heads, tokens, size]. The output is [batch, tokens, heads, size].
    """
    query, key, value = (tensor.transpose(1, 2) for tensor in tensors)
    cp_size, heads = group.size(), query.shape[2]
    if heads % cp_size or options.get("position_bias") is not None:
        raise UsageError(
            f"This attention's {heads} heads cannot be sharded over {cp_size} ranks. Lower {setting('context_degree')}."
        )
    key, value = _enough_heads([key, value], cp_size)
    if isinstance(mask, Selection):
        mask = mask.of_key_heads(key.shape[2], local_chunk(key.shape[2], group))
    sharded = _shard_heads([query, key, value], group)
    query, key, value = (tensor.transpose(1, 2) for tensor in sharded)

    sinks = options.get("s_aux")
    sinks = None if sinks is None else sinks[local_chunk(heads, group)]
    view = OwnHeads(module, query.shape[1] // key.shape[1], sinks)
    out = attend(view, query, key, value, mask, **(options if sinks is None else {**options, "s_aux": sinks}))[0]
    return _shard_positions(out, group), None


@dataclass(frozen=True)
class ShardedSequenceOps:
    """A version of `SequenceOps` that takes and returns only this rank's positions."""

    whole: SequenceOps
    group: ProcessGroup

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        if self.whole.boundaries is not None and self.whole.boundaries.halos is not None:
            return self._convolve_by_channels(x, weight, bias, activation)
        reach, length, rank = weight.shape[1] - 1, x.shape[1], self.group.rank()
        # A shard may be shorter than the reach. The first rank takes only zeros, but must join the gather's backward.
        tail = torch.sym_min(reach, length)
        tails = F.pad(all_gather(x.narrow(1, length - tail, tail), 1, self.group), (0, 0, reach, 0))
        x, seq_idx = torch.cat([tails.narrow(1, rank * tail, reach), x], dim=1), None
        if self.whole.boundaries is not None:
            places = (torch.arange(-reach, length, device=x.device) + rank * length).clamp(min=0)
            seq_idx = self.whole.boundaries.seq_idx.index_select(1, places)
        return self.whole.convolve_by(seq_idx, x, weight, bias, activation)[:, reach:]

    def _convolve_by_channels(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        channels, ranks = x.shape[2], self.group.size()
        extra = -channels % (_CHANNEL_MULTIPLE * ranks)
        [own] = _shard_heads([F.pad(x, (0, extra)).unflatten(2, (ranks, -1))], self.group)
        part = local_chunk(channels + extra, self.group)
        weight, bias = F.pad(weight, (0, 0, 0, extra))[part], None if bias is None else F.pad(bias, (0, extra))[part]
        out = self.whole.convolve(own.squeeze(2), weight, bias, activation)
        return _shard_positions(out[:, :, None], self.group).flatten(2)[..., :channels]

    def scan(self, rule: str, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        q, k, v = _shard_heads([*_enough_heads([q, k], self.group.size()), v], self.group)
        g, beta = _shard_heads([g, beta], self.group)  # apart, since they are wider floats
        return _shard_positions(self.whole.scan(rule, q, k, v, g, beta), self.group)


def _enough_heads(tensors: Sequence[Tensor], cp_size: int) -> Sequence[Tensor]:
    """Repeat the key heads until they divide among the ranks, so that each goes to every rank whose heads use it."""
    copies = cp_size // math.gcd(tensors[0].shape[2], cp_size)
    return tensors if copies == 1 else [tensor.repeat_interleave(copies, dim=2) for tensor in tensors]


def _shard_heads(tensors: Sequence[Tensor], group: ProcessGroup) -> list[Tensor]:
    """Turn [batch, own tokens, heads, ...] into [batch, tokens, own heads, ...], in one all-to-all."""
    parts = [tensor.unflatten(2, (group.size(), -1)).transpose(0, 2) for tensor in tensors]
    flat = [part.flatten(3) for part in parts]
    sequences = all_to_all(torch.cat(flat, dim=3), group).flatten(0, 1).transpose(0, 1)
    return [
        sequence.unflatten(2, part.shape[3:]).to(part.dtype)
        for sequence, part in zip(sequences.split([each.shape[3] for each in flat], dim=2), parts, strict=True)
    ]


def _shard_positions(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Turn [batch, tokens, own heads, size] back into [batch, own tokens, heads, size], in one all-to-all."""
    returned = all_to_all(tensor.unflatten(1, (group.size(), -1)).transpose(0, 1), group)
    return returned.permute(1, 2, 0, 3, 4).flatten(2, 3)
