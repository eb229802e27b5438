"""Running a family's own indexer on a packed sequence, one block of one example's queries at a time.

Only a block's scores exist at once. An example that is too short to lose a key is skipped. Under context parallelism,
the ranks gather the indexer's inputs and take the blocks in turn. An indexer's choice has no gradient, so it never
trains, here as in transformers.

Shapes: N tokens in the flattened batch, S selected places.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from moe_parallel.distributed.collectives import all_gather
from moe_parallel.models.attention.selected import Selection
from moe_parallel.models.patching import argument_names, override_attrs
from moe_parallel.models.paths import Path
from moe_parallel.models.recompute import compute_once
from moe_parallel.models.sparse.keys import KeyCache, keys_of, token_counts
from moe_parallel.models.sparse.sizes import IndexerSizes

MOST_SCORES = 2**26  # of a block of queries, over all of the indexer's heads


class StoredMask(NamedTuple):
    """A mask of keys that one layer's indexer hands to a later one's, as each query's places [1, N, S]."""

    places: Tensor


def select_keys(
    forward: Callable[..., Any],
    indexer: nn.Module,
    inputs: dict[str, Any],
    selection: Selection,
    group: ProcessGroup | None,
) -> Any:
    """Run the indexer, and record its choice in `selection`. Return what the indexer would, for the flattened batch.

    The result is [1, N, S], with places within each query's example. S is 0 if all keys are selected.
    """
    sizes = IndexerSizes.of(indexer)
    # Pooled keys are selected one by one. Other indexers expand their choice into tokens, or into spans of tokens.
    keeps_all_up_to = sizes.selected * sizes.span * (selection.rate or 1)
    run = _Run(forward, indexer, sizes)
    # Dropout would blur the choice, and a recompute that skips the indexer would draw other numbers after it.
    with override_attrs({(module, "training"): False for module in indexer.modules()}):
        indices, *others = compute_once(functools.partial(run.on_batch, inputs, selection, keeps_all_up_to, group))
    selection.indices, selection.span = as_selected(indices), sizes.span
    return (indices, *(StoredMask(other) if other.numel() else None for other in others)) if others else indices


def as_selected(indices: Tensor) -> Tensor | None:
    """Return a result of `select_keys` in the form of `Selection.indices`."""
    return indices.flatten(0, -3) if indices.numel() else None


class _Run(NamedTuple):
    forward: Callable[..., Any]
    indexer: nn.Module
    sizes: IndexerSizes

    @torch.no_grad()
    def on_batch(
        self, given: dict[str, Any], selection: Selection, keeps_all_up_to: int, group: ProcessGroup | None
    ) -> list[Tensor]:
        shape, paths = selection.boundaries.seq_idx.shape, selection.boundaries.each_path()
        names = set(argument_names(self.indexer)) - {"attention_mask", "cache"}
        inputs = {name: _flattened(value, shape, group) for name, value in given.items() if name in names}
        long_paths = [path for path in paths if path.length > keeps_all_up_to]

        # The last query of the longest example shows how wide each result can be.
        longest = max(paths, key=lambda path: path.length)
        keys = {longest.start: self._keys(inputs, longest)}
        widest = self._on_block(inputs, longest, keys[longest.start], longest.length - 1, longest.length)
        results = [
            each.new_full((*each.shape[:-2], shape.numel(), each.shape[-1] if long_paths else 0), -1) for each in widest
        ]
        if not long_paths:
            return results
        for path in paths:
            if path.length <= keeps_all_up_to:
                every_place = torch.arange(results[0].shape[-1], device=results[0].device)
                results[0][..., path.own_rows(path.ancestors, path.length), :] = every_place

        blocks = [(path, *block) for path in long_paths for block in self._blocks(path)]
        for path, first, last in blocks if group is None else blocks[group.rank() :: group.size()]:
            if path.start not in keys:
                keys = {path.start: self._keys(inputs, path)}
            for result, part in zip(results, self._on_block(inputs, path, keys[path.start], first, last), strict=True):
                result[..., path.own_rows(first, last), : part.shape[-1]] = part
        for result in filter(Tensor.numel, results) if group is not None else ():
            dist.all_reduce(result, dist.ReduceOp.MAX, group)
        return results

    def _blocks(self, path: Path) -> list[tuple[int, int]]:
        size = max(MOST_SCORES * self.sizes.rate // (self.sizes.heads * path.length), 1)
        return list(itertools.pairwise([*range(path.ancestors, path.length, size), path.length]))

    def _keys(self, inputs: dict[str, Any], path: Path) -> Tensor | None:
        """Return the indexer's keys for a whole path, or None if it takes the attention's keys as an argument."""
        if "cache" not in argument_names(self.indexer):
            return None
        return keys_of(self.forward, {name: _take(value, path.rows(0, path.length)) for name, value in inputs.items()})

    def _on_block(self, inputs: dict[str, Any], path: Path, keys: Tensor | None, first: int, last: int) -> list[Tensor]:
        """Return the indexer's results, as places, for the queries between these depths."""
        arguments: dict[str, Any] = {}
        queries = path.own_rows(first, last)
        for name, value in inputs.items():
            if isinstance(value, StoredMask):
                arguments[name] = _as_mask(value.places[:, queries], last)
            else:
                arguments[name] = _take(value, path.rows(0, last) if name.startswith("key") else queries)
        if keys is not None:
            arguments["cache"] = KeyCache(keys[:, : -(-last // self.sizes.rate)])
        device = next(value.device for value in inputs.values() if isinstance(value, Tensor))
        out = self.forward(**arguments, attention_mask=token_counts(last, device))
        indices, *others = out if isinstance(out, tuple) else (out,)
        return [indices.int(), *(indices.int()[..., :0] if mask is None else _as_places(mask) for mask in others)]


def _token_dim(tensor: Tensor) -> int:
    return 2 if tensor.ndim == 4 else 1  # the attention's own queries and keys have their heads first


def _flattened(value: Any, shape: torch.Size, group: ProcessGroup | None) -> Any:
    """Return an input with all tokens of a batch of this shape, as one sequence."""
    if type(value) is tuple:
        return tuple(_flattened(part, shape, group) for part in value)
    if not isinstance(value, Tensor):
        return value
    dim = _token_dim(value)
    tokens_second = (value if group is None else all_gather(value, dim, group)).transpose(1, dim)
    return tokens_second.expand(*shape, *tokens_second.shape[2:]).flatten(0, 1)[None].transpose(1, dim)


def _take(value: Any, rows: slice | Tensor) -> Any:
    if type(value) is tuple:
        return tuple(_take(part, rows) for part in value)
    return value[(slice(None),) * _token_dim(value) + (rows,)] if isinstance(value, Tensor) else value


def _as_places(mask: Tensor) -> Tensor:
    is_set, places = mask.to(torch.uint8).topk(int(mask.sum(-1).max()))
    return places.int().masked_fill(is_set == 0, -1)


def _as_mask(places: Tensor, size: int) -> Tensor | None:
    """Reverse `_as_places`. Return None for queries that were given no mask."""
    if not (places >= 0).any():
        return None
    mask = torch.zeros(*places.shape[:-1], size + 1, dtype=torch.bool, device=places.device)
    return mask.scatter_(-1, places.long().masked_fill(places < 0, size), True)[..., :size]
