"""cuDNN's attention. It builds a plan for each new shape, which takes 60 ms on an H100, so shapes are rounded up.

Its packed kernel takes a whole batch in one call. Before torch 2.16 that builds its plan anew in every call, so there
only long examples run on cuDNN, through its kernel for batches of one length.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_parallel import _compat
from moe_parallel.models.attention.varlen.flash import FLASH_2
from moe_parallel.models.attention.varlen.interface import Call, Kernel

MOST_HEAD_SIZE = 128
# A shorter example does not fill an H100 by itself, and is faster beside the others on FlashAttention-2.
SHORTEST_ALONE = 2048
# How many sizes there are from one power of two to the next. Padding an example costs time, and padding a batch memory.
_LENGTHS_PER_OCTAVE, _BATCH_SIZES_PER_OCTAVE = 8, 4
_FEWEST_TOKENS, _FEWEST_EXAMPLES, _LEAST_MAX_SEQLEN = 1024, 16, 256


def _rounded_up(size: int, per_octave: int) -> int:
    step = max(2 ** (size.bit_length() - 1) // per_octave, 1)
    return size + -size % step


def _quadrupled(least: int, size: int) -> int:
    """Return the first of `least`, `4 * least`, and so on, that holds `size`."""
    while least < size:
        least *= 4
    return least


def _padded(tensor: Tensor, tokens: int) -> Tensor:
    """Add rows of zeros to a [T, heads, D] tensor. Strides are part of a plan's shape, so it becomes contiguous."""
    return F.pad(tensor, (0, 0, 0, 0, 0, tokens - len(tensor))) if tokens > len(tensor) else tensor.contiguous()


def _padded_for_backward(tensors: Sequence[Tensor], tokens: int) -> list[Tensor]:
    *others, logsumexp = tensors
    return [*(_padded(tensor, tokens) for tensor in others), F.pad(logsumexp, (0, tokens - logsumexp.shape[1]))]


def _packed_tokens(tokens: int) -> int:
    return _rounded_up(max(tokens, _FEWEST_TOKENS), _BATCH_SIZES_PER_OCTAVE)


def _packed_shape(call: Call) -> tuple[int, Tensor, int]:
    """Return the tokens, `cu_seqlens` and `max_seqlen`. Empty examples and spare rows take the kernel no time."""
    empty = _quadrupled(_FEWEST_EXAMPLES, len(call.lengths)) - len(call.lengths)
    cu_seqlens = F.pad(call.cu_seqlens, (0, empty), value=call.bounds[-1])
    return _packed_tokens(call.bounds[-1]), cu_seqlens, _quadrupled(_LEAST_MAX_SEQLEN, call.max_seqlen)


def _overflows_offsets(query: Tensor) -> bool:
    return _packed_tokens(len(query)) * query[0].numel() >= 2**31


def _packed_forward(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    if _overflows_offsets(tensors[0]):
        return FLASH_2.forward(tensors, call)
    (tokens, cu_seqlens, max_seqlen), length = _packed_shape(call), len(tensors[0])
    padded = [_padded(tensor, tokens) for tensor in tensors]
    out, logsumexp = _compat.cudnn_attention(padded, call.scale, cu_seqlens, max_seqlen)
    # A view would keep the spare rows until the backward.
    return out if tokens == length else out[:length].clone(), logsumexp[:, :length]


def _packed_backward(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    if _overflows_offsets(tensors[0]):
        return FLASH_2.backward(tensors, call)
    tokens, cu_seqlens, max_seqlen = _packed_shape(call)
    grads = _compat.cudnn_attention_backward(_padded_for_backward(tensors, tokens), call.scale, cu_seqlens, max_seqlen)
    return [grad[: len(tensors[0])] for grad in grads]


CUDNN = Kernel("cuDNN", _packed_forward, _packed_backward, takes_windows=False)


class _Run(NamedTuple):
    """Consecutive examples that share one kernel call."""

    tokens: slice
    call: Call
    length: int | None  # to which each example is padded for cuDNN. None sends the run to FlashAttention-2.

    @property
    def examples(self) -> int:
        return len(self.call.bounds) - 1

    def as_batch(self, tensor: Tensor) -> Tensor:
        """View [T, heads, D] as [examples, heads, length, D]."""
        return tensor.unflatten(0, (self.examples, -1)).transpose(1, 2)

    def as_packed(self, batch: Tensor) -> Tensor:
        return batch.transpose(1, 2).flatten(0, 1)[: self.call.bounds[-1]]


def _runs(call: Call) -> Iterator[_Run]:
    """Yield the runs of examples that each take one kernel call.

    Long examples that have the same length and need no padding are batched, in batch sizes that are powers of two.
    """
    first = 0
    for length, group in itertools.groupby(call.lengths, key=lambda own: own if own >= SHORTEST_ALONE else None):
        remaining, rounded = len(list(group)), length and _rounded_up(length, _LENGTHS_PER_OCTAVE)
        while remaining:
            count = remaining if length is None else 2 ** (remaining.bit_length() - 1) if rounded == length else 1
            bounds, cu_seqlens = call.bounds[first : first + count + 1], call.cu_seqlens[first : first + count + 1]
            if length is None and bounds[0]:
                cu_seqlens = cu_seqlens - bounds[0]
            own = call._replace(cu_seqlens=cu_seqlens, bounds=[bound - bounds[0] for bound in bounds])
            yield _Run(slice(bounds[0], bounds[-1]), own, rounded)
            first, remaining = first + count, remaining - count


def _forward_by_example(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    """Run the forward with the long examples padded on cuDNN, and the short ones on FlashAttention-2.

    Under a causal mask, padding after an example changes none of its outputs.
    """
    results = []
    for run in _runs(call):
        own = [tensor[run.tokens] for tensor in tensors]
        if run.length is None:
            results.append(FLASH_2.forward(own, run.call))
            continue
        batch = [run.as_batch(_padded(tensor, run.examples * run.length)) for tensor in own]
        out, logsumexp = _compat.cudnn_attention(batch, call.scale)
        results.append([run.as_packed(out), run.as_packed(logsumexp)[..., 0].T])
    outs, logsumexps = zip(*results, strict=True)
    return _joined(outs), _joined(logsumexps, dim=1)


def _backward_by_example(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
    """Run the backward of `_forward_by_example`.

    The output's gradient is zero for the padding, so the padding adds nothing to the key and value gradients.
    """
    results = []
    for run in _runs(call):
        own = [*(tensor[run.tokens] for tensor in tensors[:-1]), tensors[-1][:, run.tokens]]
        if run.length is None:
            results.append(FLASH_2.backward(own, run.call))
            continue
        *others, logsumexp = _padded_for_backward(own, run.examples * run.length)
        batch = [*map(run.as_batch, others), run.as_batch(logsumexp.T[..., None]).contiguous()]
        results.append([run.as_packed(grad) for grad in _compat.cudnn_attention_backward(batch, call.scale)])
    return [_joined(parts) for parts in zip(*results, strict=True)]


def _joined(parts: Sequence[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


CUDNN_BY_EXAMPLE = Kernel("cuDNN for long examples", _forward_by_example, _backward_by_example, takes_windows=False)
