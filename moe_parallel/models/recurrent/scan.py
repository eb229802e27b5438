"""Linear attention in plain torch, within each example of a packed sequence. Its time and memory are linear in length.

Each head has a state S [K, V] that starts at zero. For each token it decays by exp(g), takes in k^T u, and gives q S:

    mamba2         u = beta * v
    gated_delta    u = beta * (v - k S), with q and k of unit length, and q scaled by K ** -0.5
    kda            the same, with a decay for each of the state's K rows

An example is cut into chunks, within which all is matmuls. Only the states go from chunk to chunk, for all examples at
once. Shapes: T tokens, G key heads, R value heads for each, K and V head sizes, N chunks of C tokens.
"""

import functools
import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK_SIZES = {"gated_delta": 64, "mamba2": 64, "kda": 16}  # kda decays each pair of a chunk's tokens K times
_NEGLIGIBLE = -30.0  # a smaller decay counts as zero, or its products would be denormal, and slow on a CPU
_EPS = 1e-6


class _Chunks(NamedTuple):
    """The order of the chunks: all examples' first chunks, then their second ones, and so on, longer examples first."""

    counts: list[int]  # how many examples have a first chunk, a second one, ...
    tokens: Tensor  # [N * C]: the token in each place, or T for padding
    places: Tensor  # [T]: the place of each token


def scan(rule: str, cu_seqlens: tuple[int, ...], q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """Compute linear attention by `rule` within each example of a packed sequence.

    `q` and `k` are [T, G, K], `v` is [T, G * R, V], `beta` is [T, G * R], and `g` is [T, G * R] or [T, G * R, K].
    """
    size, groups, dtype = CHUNK_SIZES[rule], q.shape[1], v.dtype
    chunks = _cut_into_chunks(cu_seqlens, size, v.device)

    def chunked(tensor: Tensor) -> Tensor:
        """Rearrange a tensor into chunks, as [N, G, R or 1, C, columns] in at least fp32."""
        padded = F.pad(tensor.reshape(*tensor.shape[:2], -1), (0, 0, 0, 0, 0, 1)).index_select(0, chunks.tokens)
        in_order = padded.unflatten(1, (groups, -1)).unflatten(0, (-1, size)).permute(0, 2, 3, 1, 4)
        return in_order.to(torch.promote_types(dtype, torch.float32)).contiguous()

    q, k, v, g, beta = map(chunked, (q, k, v, g, beta))
    if rule != "mamba2":
        q, k = _unit(q, q.shape[-1] ** -0.5), _unit(k, 1.0)
    total = g.cumsum(-2)  # the log of the decay since the chunk's start
    is_later = torch.ones(size, size, dtype=torch.bool, device=v.device).triu_(1)[..., None]
    between = _decay(total[..., None, :] - total[..., None, :, :], is_later)

    def with_keys(rows: Tensor) -> Tensor:
        """Return each row's products with the keys up to its position, decayed in between, as [N, G, R, C, C]."""
        if between.shape[-1] == 1:
            return rows @ k.mT * between[..., 0]
        return (rows[..., None, :] * between * k[..., None, :, :]).sum(-1)

    from_start, to_end = _decay(total), _decay(total[..., -1:, :] - total)
    if rule == "mamba2":
        updates, states = _carry(chunks.counts, v * beta, k * to_end, from_start[..., -1:, :])
    else:
        # A token's update corrects for those before it in its chunk, which is a triangular system.
        identity = torch.eye(size, dtype=v.dtype, device=v.device)
        solved = torch.linalg.solve_triangular(with_keys(k) * beta, identity, upper=False, unitriangular=True)
        delta = _Delta(solved * beta.mT, k * from_start)
        updates, states = _carry(chunks.counts, v, k * to_end, from_start[..., -1:, :], delta)
    out = with_keys(q) @ updates
    if states is not None:
        later = slice(chunks.counts[0], None)
        out[later] += q[later] * from_start[later] @ states
    return out.to(dtype).permute(0, 3, 1, 2, 4).flatten(2, 3).flatten(0, 1).index_select(0, chunks.places)


class _Delta(NamedTuple):
    solved: Tensor  # [N, G, R, C, C]: from what the state does not predict of the values to the updates
    reading: Tensor  # the keys, decayed from the chunk's start


def _carry(
    counts: list[int], values: Tensor, writing: Tensor, decays: Tensor, delta: _Delta | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return every chunk's updates, and the state at the start of each chunk that is not its example's first."""
    # Split, and not sliced: the backward of each slice would fill a tensor as large as the sequence.
    steps = zip(*(tensor.split(counts) for tensor in (values, writing, decays, *(delta or ()))), strict=True)
    updates: list[Tensor] = []
    states: list[Tensor] = []
    for going_on, (update, keys, decay, *correction) in zip([*counts[1:], 0], steps, strict=True):
        if correction:
            solved, reading = correction
            update = solved @ (update - reading @ states[-1] if states else update)
        updates.append(update)
        if going_on:
            written = _first(keys, going_on).mT @ _first(update, going_on)
            states.append(written.addcmul(_first(states[-1], going_on), decay[:going_on].mT) if states else written)
    return torch.cat(updates), torch.cat(states) if states else None


def _first(tensor: Tensor, count: int) -> Tensor:
    return tensor if len(tensor) == count else tensor[:count]


def _decay(log: Tensor, is_zero: Tensor | None = None) -> Tensor:
    is_small = log < _NEGLIGIBLE
    return log.masked_fill(is_small if is_zero is None else is_small | is_zero, -torch.inf).exp_()


def _unit(tensor: Tensor, length: float) -> Tensor:
    return tensor * (length * (tensor.square().sum(-1, keepdim=True) + _EPS).rsqrt())


@functools.lru_cache(maxsize=2)
def _cut_into_chunks(cu_seqlens: tuple[int, ...], size: int, device: torch.device) -> _Chunks:
    """Split the examples into chunks of `size` tokens. This is cached, since all layers have the same examples."""
    examples = sorted(itertools.pairwise(cu_seqlens), key=lambda example: example[0] - example[1])
    steps = [
        [(start + offset, stop) for start, stop in examples if start + offset < stop]
        for offset in range(0, examples[0][1] - examples[0][0], size)
    ]
    with torch.inference_mode(False):  # or a later backward could not save them
        starts, stops = torch.tensor([chunk for step in steps for chunk in step], device="cpu").T[..., None]
        tokens = starts + torch.arange(size, device="cpu")
        tokens = tokens.masked_fill(tokens >= stops, cu_seqlens[-1]).flatten()
        places = tokens.argsort()[: cu_seqlens[-1]]
        return _Chunks(list(map(len, steps)), *(tensor.to(device, non_blocking=True) for tensor in (tokens, places)))
