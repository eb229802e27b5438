"""Causal attention within each example of a packed sequence, for the cases that CUDA's flash kernel cannot run.

It is one operation whatever the examples' lengths. It takes a block of queries at a time, and like the flash kernel it
keeps only its output and the logsumexp. A CPU runs each block on its own flash kernel. On a GPU, or with a soft cap,
plain matmuls are used instead. A branch of a prefix tree attends to its ancestors in blocks of their own, which the
logsumexp joins to its other blocks.

Shapes: T tokens, H query heads, G key-value heads, D head size, and in a block Q queries and K keys.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_parallel import _compat
from moe_parallel.models.attention.sinks import add_sinks, sink_gradient
from moe_parallel.models.paths import Paths

MOST_SCORES = 2**25  # of a block that takes matmuls
_FEWEST_QUERIES, _MOST_QUERIES = 128, 1024  # of a block under a window


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    host_cu_seqlens: Tensor,
    window: int | None,
    scale: float | None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    paths: Paths | None = None,
) -> Tensor:
    """Compute causal attention within each packed example, a block of queries at a time.

    `query` is [T, H, D], and `key` and `value` are [T, G, D].
    """
    scale = query.shape[2] ** -0.5 if scale is None else scale
    tokens, _, bounds = paths or (None, None, None)
    padded = with_one_head_size(query, key, value)
    return _forward(*padded, sinks, host_cu_seqlens, tokens, bounds, window, scale, softcap)[0][..., : value.shape[2]]


def with_one_head_size(*tensors: Tensor) -> list[Tensor]:
    """Pad the tensors to one head size, which the kernels need and latent attention does not have."""
    size = max(tensor.shape[2] for tensor in tensors)
    return [F.pad(t, (0, size - t.shape[2])) if t.shape[2] < size else t for t in tensors]


class Block(NamedTuple):
    queries: slice
    keys: slice  # for ancestors, the places that they would have right before the branch
    window: int | None
    scale: float
    softcap: float | None
    on_kernel: bool
    ancestors: Tensor | None = None  # the tokens that are its keys, if those are not the branch's own
    joins: bool = False  # whether an earlier block has the same queries, and other keys
    bias: Tensor | None = None  # [1 or H, Q, K], in the place of the causal mask and the window

    def take(self, *keys_and_values: Tensor) -> list[Tensor]:
        """Return the block's part of each tensor, as [G, K, D]."""
        if self.ancestors is None:
            return _heads_first(self.keys, *keys_and_values)
        return [tensor.index_select(0, self.ancestors).transpose(0, 1) for tensor in keys_and_values]

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output [H, Q, D] and its logsumexp [H, Q]."""
        if self.on_kernel and self.bias is not None and query.is_cuda:
            key, value = _for_each_head(query, key, value)
            return _compat.biased_attention(query, key, value, self.bias, self.scale)
        if self.on_kernel:
            out, logsumexp = _compat.cpu_attention(query[None], key[None], value[None], **self._kernel_options(query))
            return out[0], logsumexp[0]
        scores = self._masked(self._scores(query, key))
        logsumexp = scores.logsumexp(-1)
        probabilities = scores.sub_(logsumexp[..., None]).exp_().to(value.dtype)
        return (_grouped(probabilities, key) @ value).view(query.shape), logsumexp

    def backward(
        self, grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, logsumexp: Tensor
    ) -> list[Tensor]:
        if self.on_kernel and self.bias is not None and query.is_cuda:
            inputs = query, *_for_each_head(query, key, value), self.bias
            of_query, *others = _compat.biased_attention_backward(grad, inputs, out, logsumexp, self.scale)
            return [of_query, *(each.unflatten(0, (len(key), -1)).sum(1, dtype=_wide(key)) for each in others)]
        if self.on_kernel:
            tensors = (tensor[None] for tensor in (grad, query, key, value, out, logsumexp))
            return [each[0] for each in _compat.cpu_attention_backward(*tensors, **self._kernel_options(query))]
        scores = self._scores(query, key)
        slope = self.scale * (1 - (scores / self.softcap).square_()) if self.softcap else self.scale
        probabilities = self._masked(scores).sub_(logsumexp[..., None]).exp_()
        mean = (grad.to(scores.dtype) * out).sum(-1, keepdim=True)
        of_scores = (_grouped(grad, key) @ value.mT).view(scores.shape).to(scores.dtype)
        of_scores = _grouped(of_scores.sub_(mean).mul_(probabilities).mul_(slope).to(query.dtype), key)
        of_value = _grouped(probabilities.to(value.dtype), key).mT @ _grouped(grad, key)
        return [(of_scores @ key).view(query.shape), of_scores.mT @ _grouped(query, key), of_value]

    def _scores(self, query: Tensor, key: Tensor) -> Tensor:
        """Return the attention scores as [H, Q, K], in at least fp32."""
        scores = (_grouped(query, key) @ key.mT).view(*query.shape[:2], -1).to(_wide(query)).mul_(self.scale)
        return scores.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else scores

    def _masked(self, scores: Tensor) -> Tensor:
        if self.bias is not None:
            return scores.add_(self.bias)
        queries, keys = (
            torch.arange(part.start, part.stop, device=scores.device) for part in (self.queries, self.keys)
        )
        distance = queries[:, None] - keys
        unseen = (distance < 0) | (distance >= self.window) if self.window else distance < 0
        return scores.masked_fill_(unseen, -torch.inf)

    def _kernel_options(self, query: Tensor) -> dict[str, Any]:
        if self.bias is not None:
            return {"is_causal": False, "attn_mask": self.bias[None], "scale": self.scale}
        queries, keys = query.shape[1], self.keys.stop - self.keys.start
        is_within_window = not self.window or self.queries.stop - self.keys.start <= self.window
        if is_within_window and (queries == keys or self.ancestors is not None):
            return {"is_causal": self.ancestors is None, "scale": self.scale}
        return {"is_causal": False, "attn_mask": self._masked(query.new_zeros(queries, keys)), "scale": self.scale}


def _blocks(
    query: Tensor,
    cu_seqlens: Tensor,
    path_tokens: Tensor | None,
    path_bounds: Tensor | None,
    window: int | None,
    scale: float,
    cap: float | None,
) -> Iterator[Block]:
    """Yield the blocks. A query's block of its own branch comes before its block of ancestors."""
    on_kernel = query.is_cpu and not cap
    paths = itertools.pairwise((cu_seqlens if path_bounds is None else path_bounds).tolist())
    for (start, stop), (path_start, path_stop) in zip(itertools.pairwise(cu_seqlens.tolist()), paths, strict=True):
        size, ancestors = max(stop - start, 1), path_stop - path_start - (stop - start)
        if window and window < size + ancestors:
            size = min(max(window, _FEWEST_QUERIES), _MOST_QUERIES)
        if not on_kernel:
            most_keys = min(path_stop - path_start, size + window) if window else path_stop - path_start
            size = min(size, max(MOST_SCORES // (query.shape[1] * max(most_keys, 1)), 1))
        for first, last in itertools.pairwise([*range(start, stop, size), stop]):
            keys = slice(max(first - window + 1, start) if window else start, last)
            yield Block(slice(first, last), keys, window, scale, cap, on_kernel)
            seen = min(ancestors, start - (first - window + 1)) if window else ancestors
            if seen > 0 and path_tokens is not None:
                queries = slice(first, min(last, start + window - 1) if window else last)
                tokens = path_tokens[path_start + ancestors - seen : path_start + ancestors]
                yield Block(queries, slice(start - seen, start), window, scale, cap, on_kernel, tokens, joins=True)


def _join(out: Tensor, logsumexp: Tensor, other_out: Tensor, other_logsumexp: Tensor) -> None:
    """Update an attention's results in place with those of the same queries over other keys."""
    joined = torch.logaddexp(logsumexp, other_logsumexp)
    out.copy_(torch.lerp(out.to(joined.dtype), other_out.to(joined.dtype), (other_logsumexp - joined).exp()[..., None]))
    logsumexp.copy_(joined)


def _grouped(tensor: Tensor, key: Tensor) -> Tensor:
    """Reshape [H, Q, ...] to [G, the queries of all heads that share a key-value head, ...]."""
    return tensor.reshape(len(key), -1, tensor.shape[2])


def _for_each_head(query: Tensor, *keys_and_values: Tensor) -> list[Tensor]:
    """Repeat [G, K, D] as [H, K, D]. A single key-value head is repeated without a copy."""
    return [t[:, None].expand(-1, len(query) // len(t), -1, -1).flatten(0, 1) for t in keys_and_values]


def _heads_first(tokens: slice, *tensors: Tensor) -> list[Tensor]:
    return [tensor[tokens].transpose(0, 1) for tensor in tensors]


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


@torch.library.custom_op("moe_parallel::varlen_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    cu_seqlens: Tensor,
    path_tokens: Tensor | None,
    path_bounds: Tensor | None,
    window: int | None,
    scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    blocks = _blocks(query, cu_seqlens, path_tokens, path_bounds, window, scale, softcap)
    return forward_by_blocks(blocks, query, key, value, sinks)


def forward_by_blocks(
    blocks: Iterator[Block], query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the attention's output and its logsumexp."""
    out, logsumexp = _empty_results(query)
    query, key, value = (t if t.stride(2) == 1 else t.contiguous() for t in (query, key, value))
    for block in blocks:
        results = block.forward(*_heads_first(block.queries, query), *block.take(key, value))
        own_out, own_logsumexp = _heads_first(block.queries, out, logsumexp)
        if block.joins:
            _join(own_out, own_logsumexp, *results)
        else:
            own_out.copy_(results[0])
            own_logsumexp.copy_(results[1])
    if sinks is not None:
        add_sinks(out, logsumexp, sinks)
    return out, logsumexp


@_forward.register_fake
def _empty_results(query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=_wide(query))


@torch.library.custom_op("moe_parallel::varlen_backward", mutates_args=())
def _backward(
    tensors: list[Tensor],
    cu_seqlens: Tensor,
    path_tokens: Tensor | None,
    path_bounds: Tensor | None,
    window: int | None,
    scale: float,
    softcap: float | None,
) -> list[Tensor]:
    return backward_by_blocks(
        _blocks(tensors[1], cu_seqlens, path_tokens, path_bounds, window, scale, softcap), tensors
    )


def backward_by_blocks(blocks: Iterator[Block], tensors: list[Tensor]) -> list[Tensor]:
    """Return the gradients of the query, key and value.

    `tensors` are the output's gradient, the query, key and value, the output and its logsumexp.
    """
    grad, query, key, value, out, logsumexp = (t if t.stride(-1) == 1 else t.contiguous() for t in tensors)
    of_query = query.new_empty(query.shape)
    of_key, of_value = (tensor.new_zeros(tensor.shape, dtype=_wide(tensor)) for tensor in (key, value))
    for block in blocks:
        own_query, *others = block.backward(
            *_heads_first(block.queries, grad, query),
            *block.take(key, value),
            *_heads_first(block.queries, out, logsumexp),
        )
        if block.joins:
            of_query[block.queries] += own_query.transpose(0, 1)
        else:
            of_query[block.queries] = own_query.transpose(0, 1)
        for total, part in zip((of_key, of_value), others, strict=True):
            if block.ancestors is None:
                total[block.keys] += part.transpose(0, 1)
            else:
                total.index_add_(0, block.ancestors, part.transpose(0, 1).to(total.dtype))
    return [of_query, of_key.to(key.dtype), of_value.to(value.dtype)]


@_backward.register_fake
def _empty_gradients(tensors: list[Tensor], *others: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors[1:4]]


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:7], *output)
    ctx.settings = inputs[7:]


def _gradients(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    query, key, value, sinks, *examples, out, logsumexp = ctx.saved_tensors
    grads = _backward([grad, query, key, value, out, logsumexp], *examples, *ctx.settings)
    of_sinks = sink_gradient(grad, out, logsumexp, sinks) if sinks is not None and ctx.needs_input_grad[3] else None
    return *grads, of_sinks, *[None] * 6


_forward.register_autograd(_gradients, setup_context=_keep)
