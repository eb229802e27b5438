"""Making sure that all nodes name the same data, and giving rank 0's token cache to those that lack it."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import xxhash

from moe_parallel.data.batching import cache
from moe_parallel.data.sources.find import Source, find_sources
from moe_parallel.distributed.agreement import raise_on_all_ranks, require_same_content
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError

_BYTES_AT_A_TIME = 2**26


def require_same_data(name: str, paths: Sequence[str], splits: Sequence[str], of_rank_zero: list[Source]) -> None:
    """Refuse nodes whose data differs from rank 0's.

    Another node need not have the data at all. It may have an empty folder, or mistake a path that it lacks for a hub
    name.
    """
    uses_hub = gather_objects(any(source.hub_name for source in of_rank_zero))[0]

    def own_sources() -> list[Source]:
        with contextlib.suppress(UsageError):
            sources = find_sources(paths, splits, local_only=True)
            return sources if uses_hub or not any(source.hub_name for source in sources) else []
        return []

    require_same_content(name, tuple(paths), lambda: _fingerprint(of_rank_zero or own_sources()))


def _fingerprint(sources: list[Source]) -> str | None:
    names = " ".join(source.hub_name or source.digest for source in sources)
    return xxhash.xxh3_64_hexdigest(names.encode(errors="replace")) if sources else None


def broadcast_cache(key: str, device: torch.device) -> str:
    """Give rank 0's cache to the ranks that cannot see it, and return its key."""
    own = (key, cache.cache_path(key).stat().st_size, cache.stored_checksum(key)) if key else None
    key, size, checksum = gather_objects(own)[0]
    # First one rank of each node writes. If others still lack the file, they have folders of their own.
    for writes in (os.environ.get("LOCAL_RANK", "0") == "0", True):
        lacks = cache.checksum_of(key) != checksum  # under one key, the images' files may have changed
        lacking = torch.tensor(int(lacks), device=device)
        dist.all_reduce(lacking)
        if not lacking:
            break
        chunks = _broadcast_file(cache.cache_path(key), size, device)
        with raise_on_all_ranks():
            try:
                if lacks and writes:
                    with cache.writing(key) as path, path.open("wb") as file:
                        file.writelines(chunk.cpu().numpy().data for chunk in chunks)
            finally:
                list(map(len, chunks))  # a rank that does not write, or cannot, still joins every broadcast
    return key


def _broadcast_file(path: Path, size: int, device: torch.device) -> Iterator[torch.Tensor]:
    for start in range(0, size, _BYTES_AT_A_TIME):
        chunk = torch.empty(min(_BYTES_AT_A_TIME, size - start), dtype=torch.uint8, device=device)
        if dist.get_rank() == 0:
            chunk.copy_(torch.from_numpy(np.fromfile(path, np.uint8, len(chunk), offset=start)))
        dist.broadcast(chunk, src=0)
        yield chunk
