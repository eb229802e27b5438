"""CUDA's flash and memory-efficient attention, with their contracts.

As in the real kernels, the backward trusts the output and the logsumexp that it is given, and takes no gradient for the
logsumexp. Shapes, for one sequence: H query heads, G key-value heads, Q queries, K keys, D head size.
"""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.simulated_gpu.native import require, stand_in

aten = torch.ops.aten
_QUERY_BLOCK = 256
MOST_FLASH_HEAD_SIZE = 256
HALF = (torch.float16, torch.bfloat16)


def install():
    stand_in(aten._flash_attention_forward.default, varlen_forward)
    stand_in(aten._flash_attention_backward.default, varlen_backward)
    stand_in(aten._scaled_dot_product_flash_attention.default, _flash_forward)
    stand_in(aten._scaled_dot_product_flash_attention_backward.default, _flash_backward)
    stand_in(aten._scaled_dot_product_efficient_attention.default, _efficient_forward)
    stand_in(aten._scaled_dot_product_efficient_attention_backward.default, _efficient_backward)


class _Sequence(NamedTuple):
    query: torch.Tensor  # [H, Q, D]
    key: torch.Tensor  # [G, K, D]
    value: torch.Tensor
    scale: float | None
    behind: int | None  # how many keys a query sees before its own place, if not all
    ahead: int | None
    bias: torch.Tensor | None = None  # [H, Q, K]
    first: int = 0  # the place of the first query among the keys

    def blocks(self):
        """Yield some queries at a time, and their scaled scores in fp32."""
        queries, keys = self.query.shape[1], self.key.shape[1]
        key = self.repeated(self.key)
        for start in range(0, queries, _QUERY_BLOCK):
            block = slice(start, start + _QUERY_BLOCK)
            scores = self.query[:, block].float() @ key.mT * self.factor
            distance = self.first + torch.arange(queries)[block, None] - torch.arange(keys)
            if self.behind is not None:
                scores.masked_fill_(distance > self.behind, -torch.inf)
            if self.ahead is not None:
                scores.masked_fill_(-distance > self.ahead, -torch.inf)
            yield block, scores if self.bias is None else scores + self.bias[:, block]

    @property
    def factor(self):
        return self.query.shape[2] ** -0.5 if self.scale is None else self.scale

    def repeated(self, tensor):
        return tensor.float().repeat_interleave(len(self.query) // len(tensor), dim=0)

    def forward(self, out, logsumexp):
        """Fill `out` [H, Q, D] and `logsumexp` [H, Q]."""
        value = self.repeated(self.value)
        for block, scores in self.blocks():
            logsumexp[:, block] = scores.logsumexp(-1).nan_to_num(torch.nan, neginf=0)
            out[:, block] = (scores - logsumexp[:, block, None]).exp() @ value

    def backward(self, grad, out, logsumexp, grad_query, grad_key, grad_value):
        key, value = self.repeated(self.key), self.repeated(self.value)
        key_total, value_total = torch.zeros_like(key), torch.zeros_like(value)
        for block, scores in self.blocks():
            probabilities, grad_out = (scores - logsumexp[:, block, None]).exp(), grad[:, block].float()
            mean = (grad_out * out[:, block]).sum(-1, keepdim=True)
            grad_scores = probabilities * (grad_out @ value.mT - mean) * self.factor
            grad_query[:, block] = grad_scores @ key
            key_total += grad_scores.mT @ self.query[:, block].float()
            value_total += probabilities.mT @ grad_out
        grad_key.copy_(key_total.unflatten(0, (len(self.key), -1)).sum(1))
        grad_value.copy_(value_total.unflatten(0, (len(self.key), -1)).sum(1))


def _require_flash_inputs(query, key, value, dropout):
    """The heads are dimension 1, whether the tensors are packed or batched."""
    require(query.dtype in HALF and query.dtype == key.dtype == value.dtype, "FlashAttention only takes fp16 and bf16")
    require(all(t.stride(-1) == 1 for t in (query, key, value)), "FlashAttention needs a contiguous last dimension")
    offsets = [offset for t in (query, key, value) for offset in (t.storage_offset(), *t.stride()[:-1])]
    require(all(offset % 8 == 0 for offset in offsets), "CUDA error: misaligned address")
    size = query.shape[-1]
    require(size % 8 == 0 and size <= MOST_FLASH_HEAD_SIZE, f"FlashAttention cannot take a head size of {size}")
    require(key.shape == value.shape and key.shape[-1] == size, "FlashAttention takes one head size")
    require(query.shape[1] % key.shape[1] == 0, "FlashAttention needs key-value heads that divide the query heads")
    require(not dropout, "FlashAttention's dropout is not simulated")


def _packed_sequences(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, options):
    """Yield each sequence of [tokens, heads, D] tensors, and the slices of its queries and its keys.

    As in FlashAttention 2.1 and later, the masks are aligned at the bottom right.
    """
    _require_flash_inputs(query, key, value, dropout)
    for cu_seqlens, tensor, max_seqlen in ((cu_q, query, max_q), (cu_k, key, max_k)):
        require(cu_seqlens.dtype == torch.int32 and cu_seqlens.is_contiguous(), "cu_seqlens must be contiguous int32")
        require(cu_seqlens[0] == 0 and cu_seqlens[-1] <= len(tensor), "cu_seqlens is out of bounds")
        require(
            0 <= cu_seqlens.diff().min() <= cu_seqlens.diff().max() <= max_seqlen,
            "A sequence is longer than max_seqlen",
        )
    window = (options.get(f"window_size_{side}") for side in ("left", "right"))
    behind, ahead = (None if size is None or size < 0 else size for size in window)
    for queries, keys in zip(
        *(itertools.starmap(slice, itertools.pairwise(cu.tolist())) for cu in (cu_q, cu_k)), strict=True
    ):
        tensors = [tensor.transpose(0, 1) for tensor in (query[queries], key[keys], value[keys])]
        first = tensors[1].shape[1] - tensors[0].shape[1]
        yield queries, keys, _Sequence(*tensors, options.get("scale"), behind, 0 if causal else ahead, first=first)


def varlen_forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
    out, logsumexp = torch.full_like(query, torch.nan), torch.full((query.shape[1], len(query)), torch.nan)
    for tokens, _, sequence in _packed_sequences(query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, options):
        sequence.forward(out[tokens].transpose(0, 1), logsumexp[:, tokens])
    return out, logsumexp, *_unused_results(query)


def varlen_backward(grad, query, key, value, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, *seeds, **options):
    require(
        lse.shape == (query.shape[1], len(query)) and lse.dtype == torch.float32, "The logsumexp must be [H, T] fp32"
    )
    grads = [torch.full_like(tensor, torch.nan) for tensor in (query, key, value)]
    for tokens, keys, sequence in _packed_sequences(
        query, key, value, cu_q, cu_k, max_q, max_k, dropout, causal, options
    ):
        own_grad, own_out, own_query = (tensor[tokens].transpose(0, 1) for tensor in (grad, out, grads[0]))
        sequence.backward(
            own_grad, own_out, lse[:, tokens], own_query, *(each[keys].transpose(0, 1) for each in grads[1:])
        )
    return tuple(grads)


def _unused_results(query):
    """The dropout's seed and offset, and the debug mask."""
    return torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64), query.new_empty(0)


def _batched_sequences(query, key, value, scale, causal, bias=None):
    for row in range(len(query)):
        own_bias = None if bias is None else bias.expand(*query.shape[:3], -1)[row]
        yield row, _Sequence(query[row], key[row], value[row], scale, None, 0 if causal else None, own_bias)


def batched_forward(query, key, value, scale, causal, bias=None):
    """Of [batch, heads, tokens, D] tensors. The output has its tokens before its heads in memory."""
    batch, heads, tokens, _ = query.shape
    out, logsumexp = query.new_empty(batch, tokens, heads, value.shape[3]).transpose(1, 2), torch.empty(query.shape[:3])
    for row, sequence in _batched_sequences(query, key, value, scale, causal, bias):
        sequence.forward(out[row], logsumexp[row])
    return out.detach(), logsumexp


def batched_backward(grad, query, key, value, out, logsumexp, scale, causal, bias=None):
    grads = [torch.empty_like(tensor) for tensor in (query, key, value)]
    for row, sequence in _batched_sequences(query, key, value, scale, causal, bias):
        sequence.backward(grad[row], out[row], logsumexp[row], *(each[row] for each in grads))
    return tuple(grads)


def _flash_forward(query, key, value, dropout=0.0, causal=False, debug=False, *, scale=None):
    _require_flash_inputs(query, key, value, dropout)
    lengths = query.shape[2], key.shape[2]
    return *batched_forward(query, key, value, scale, causal), None, None, *lengths, *_unused_results(query)


def _flash_backward(grad, query, key, value, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, *seeds, scale=None):
    return batched_backward(grad, query, key, value, out, lse, scale, causal)


def _efficient_forward(query, key, value, bias, wants_logsumexp, dropout=0.0, causal=False, *, scale=None):
    out, logsumexp = batched_forward(query, key, value, scale, causal, bias)
    seed, offset = torch.zeros((), dtype=torch.int64), torch.zeros((), dtype=torch.int64)
    return out, F.pad(logsumexp, (0, -query.shape[2] % 32)), seed, offset


def _efficient_backward(
    grad, query, key, value, bias, out, lse, seed, offset, dropout, needed, causal=False, *, scale=None
):
    return *batched_backward(grad, query, key, value, out, lse[..., : query.shape[2]], scale, causal, bias), None
