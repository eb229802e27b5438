"""Packed attention on a GPU, beside its definition."""

import contextlib
import itertools
import random
from unittest import mock

import torch

from moe_parallel.models.attention import blockwise as blockwise_attention
from moe_parallel.models.attention import by_example, selected
from moe_parallel.models.attention.varlen import op
from moe_parallel.models.recurrent import scan
from moe_parallel.models.sparse import indexer


def plain_attention(query, key, value, sinks, lengths, window):
    example, place = torch.repeat_interleave(torch.tensor(lengths)), torch.arange(len(query))
    distance = place[:, None] - place
    seen = (example[:, None] == example) & (distance >= 0) & (distance < (window or len(query)))
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = (0.3 * torch.einsum("qhd,khd->hqk", query, key)).masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], dim=2)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(query)], value)


def assert_is_plain_attention(lengths, window=None, has_sinks=False):
    """The value is narrower than the key, and a view that starts 8 bytes into its rows, as in latent attention."""
    shapes = [(sum(lengths), 4, 16), (sum(lengths), 2, 16), (sum(lengths), 2, 20), (4,)]
    host = [torch.randn(shape).half().float().requires_grad_() for shape in shapes[: 3 + has_sinks]]
    ours = [tensor.detach().to("cuda", torch.float16).requires_grad_() for tensor in host]
    bounds, width = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32), random.choice([6, 16])
    expected = plain_attention(*host[:2], host[2][..., 4 : 4 + width], host[3] if has_sinks else None, lengths, window)
    out = op.attend(*ours[:2], ours[2][..., 4 : 4 + width], bounds.cuda(), bounds, window, 0.3, *ours[3:])
    grad = torch.randn_like(expected)
    found = out, *torch.autograd.grad(out, ours, grad.to(out))
    for actual, right in zip(found, (expected, *torch.autograd.grad(expected, host, grad)), strict=True):
        assert (actual.cpu() - right).norm() < 1e-2 * right.norm(), (lengths, window, has_sinks)


def use_small_blocks():
    """So that these short examples have several blocks of queries, and several chunks."""
    patches = contextlib.ExitStack()
    patches.enter_context(mock.patch.object(by_example, "_QUERY_BLOCK", 5))
    patches.enter_context(mock.patch.multiple(blockwise_attention, _FEWEST_QUERIES=3, MOST_SCORES=100))
    patches.enter_context(mock.patch.dict(scan.CHUNK_SIZES, dict.fromkeys(scan.CHUNK_SIZES, 4)))
    patches.enter_context(mock.patch.multiple(selected, TILE_QUERIES=4, TILE_KEYS=3))
    patches.enter_context(mock.patch.object(indexer, "MOST_SCORES", 900))
    return patches
