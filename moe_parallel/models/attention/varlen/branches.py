"""Attention for the branches of a prefix tree: a branch is one sequence of queries, and its path gives the keys."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from moe_parallel.models.attention.varlen.interface import Call, Kernel
from moe_parallel.models.paths import Paths, from_zero, groups_of

GATHERED_TOKENS = 2**14  # whose keys and values one call may gather, or as many as the batch has


def over_paths(flash: Kernel, host_cu_seqlens: Tensor, paths: Paths) -> Kernel:
    """Return a kernel that runs `flash` on a few branches at a time, with the keys and values of their paths."""

    def calls(call: Call) -> Iterator[tuple[slice, Tensor, Call]]:
        """Yield each group's own tokens, the tokens of its paths, and its call."""
        for group in groups_of(host_cu_seqlens, paths.host_bounds, max(GATHERED_TOKENS, call.bounds[-1])):
            queries, keys = (
                call._replace(cu_seqlens=cu_seqlens[group.edges] - bounds[0], bounds=from_zero(bounds))
                for cu_seqlens, bounds in ((call.cu_seqlens, group.bounds), (paths.bounds, group.path_bounds))
            )
            yield group.own, paths.tokens[group.gathered], queries._replace(keys=keys)

    def forward(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
        query, key, value = tensors
        results = [
            flash.forward([query[own], key.index_select(0, tokens), value.index_select(0, tokens)], of_group)
            for own, tokens, of_group in calls(call)
        ]
        outs, logsumexps = zip(*results, strict=True)
        return torch.cat(outs), torch.cat(logsumexps, dim=1)

    def backward(tensors: Sequence[Tensor], call: Call) -> Sequence[Tensor]:
        grad, query, key, value, out, logsumexp = tensors
        of_query = query.new_empty(query.shape)
        # In fp32, since a trunk's gradient is a sum over all of its branches.
        of_key, of_value = (tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in (key, value))
        for own, tokens, of_group in calls(call):
            gathered = key.index_select(0, tokens), value.index_select(0, tokens)
            inputs = [grad[own], query[own], *gathered, out[own], logsumexp[:, own].contiguous()]
            of_query[own], *others = flash.backward(inputs, of_group)
            for total, part in zip((of_key, of_value), others, strict=True):
                total.index_add_(0, tokens, part.float())
        return of_query, of_key.to(key.dtype), of_value.to(value.dtype)

    return Kernel(flash.title, forward, backward)
