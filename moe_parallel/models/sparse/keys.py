"""Getting a selector's keys out of its family's own code, and putting them back in.

A selector stores its keys in the cache before it scores any query against them. A stand-in for the cache can therefore
stop the selector at that point and take the keys, or give the selector an example's keys while it runs on a few
queries, as in chunked prefill.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _KeysFound(Exception):
    pass


class KeyCache:
    """A stand-in for transformers' cache. Without `keys`, it stops the selector once that has computed its own."""

    def __init__(self, keys: Tensor | None = None) -> None:
        self.keys = keys

    def get_compression_tail(self, *args: Any, **kwargs: Any) -> None:
        """Return no tokens of an unfinished group, since the keys of a block of queries are never used."""

    def update_compressed_states(self, keys: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.keys is None:
            raise _KeysFound(keys)
        return self.keys


def token_counts(length: int, device: torch.device) -> Tensor:
    """Return the mask that selectors take for an example with no padding: how many tokens precede each boundary."""
    return torch.arange(length + 1, device=device)[None]


def keys_of(forward: Callable[..., Any], inputs: dict[str, Any]) -> Tensor:
    """Return the keys [1, keys, size] that a selector computes from one example's inputs."""
    hidden = inputs["hidden_states"]
    try:
        forward(**inputs, attention_mask=token_counts(hidden.shape[1], hidden.device), cache=KeyCache())
    except _KeysFound as found:
        return found.args[0]
    raise LookupError("its indexer or compressor stores no keys in the cache")
