"""Tokenizing a corpus on all nodes that see its files, and giving each part to the ranks that lack it."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.distributed as dist
import xxhash

from moe_parallel.data.batching import parts
from moe_parallel.data.batching.cache import Corpus, Tokenized
from moe_parallel.data.batching.parts import Part
from moe_parallel.data.encoding import Encoder
from moe_parallel.data.sources.find import Source, find_sources
from moe_parallel.distributed.agreement import raise_on_all_ranks, require_same_content
from moe_parallel.distributed.devices import usable_cores
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError, logger
from moe_parallel.files.names import cache_folder

_BYTES_AT_A_TIME = 2**26


def sources_of_this_node(
    name: str, paths: Sequence[str], splits: Sequence[str], of_rank_zero: list[Source]
) -> list[Source]:
    """Return the sources that this rank tokenizes for its node, and refuse nodes whose data differs from rank 0's.

    Another node need not have the data at all. It may have an empty folder, or mistake a path that it lacks for a hub
    name. Only rank 0 downloads from the hub.
    """
    uses_hub = gather_objects(any(source.hub_name for source in of_rank_zero))[0]

    def own_sources() -> list[Source]:
        with contextlib.suppress(UsageError):
            sources = find_sources(paths, splits, local_only=True)
            return sources if uses_hub or not any(source.hub_name for source in sources) else []
        return []

    require_same_content(name, tuple(paths), lambda: _fingerprint(of_rank_zero or own_sources()))
    return own_sources() if dist.get_rank() and _leads_its_node() and not uses_hub else of_rank_zero


def _fingerprint(sources: list[Source]) -> str | None:
    names = " ".join(source.hub_name or source.digest for source in sources)
    return xxhash.xxh3_64_hexdigest(names.encode(errors="replace")) if sources else None


def _leads_its_node() -> bool:
    return os.environ.get("LOCAL_RANK", "0") == "0"


def tokenize_alone(sources: Sequence[Source], encoder: Encoder, cores: int) -> Tokenized:
    """Return the sources' tokens in a single process, reusing any parts that the cache has."""
    corpus = Corpus(sources, encoder)
    if corpus.is_complete(found := corpus.find_parts()):
        _say_cached()
    else:
        corpus.tokenize(found, cores)
        found = corpus.find_parts()
    return corpus.manifest(found).open()


def tokenize_together(sources: Sequence[Source], encoder: Encoder, device: torch.device) -> Tokenized:
    """Return rank 0's tokens on all ranks. The other ranks that are given the same `sources` share the work."""
    rank, corpus = dist.get_rank(), None
    with raise_on_all_ranks():
        # A node that lacks the images would skip their rows as broken.
        if rank == 0 or (sources and not (encoder.images and encoder.skip_bad_rows)):
            corpus = Corpus(sources, encoder)
    keys = gather_objects(corpus and [bundle.key for bundle in corpus.bundles])
    workers = [number for number, own in enumerate(keys) if own == keys[0]]
    corpus = corpus if rank in workers else None

    found, holders = _find_everywhere(corpus)
    if gather_objects(corpus and corpus.is_complete(found))[0]:
        _say_cached()
    else:
        with raise_on_all_ranks():
            if corpus:
                corpus.tokenize(found, usable_cores(), workers.index(rank), len(workers))
        found, holders = _find_everywhere(corpus)
    _copy_to_all([(found[name], holders[name]) for name in sorted(found)], device)
    with raise_on_all_ranks():
        manifest = corpus.manifest(found) if corpus and rank == 0 else None
    return gather_objects(manifest)[0].open()


def _say_cached() -> None:
    logger.info(f"Reading the tokenized data from the cache {cache_folder()}.")


def _find_everywhere(corpus: Corpus | None) -> tuple[dict[str, Part], dict[str, int]]:
    """Return the parts that any rank holds, and for each one the first rank that does."""
    with raise_on_all_ranks():
        own = corpus.find_parts() if corpus else {}
    held = list(enumerate(gather_objects(own)))[::-1]
    found = {name: part for _, each in held for name, part in each.items()}
    return found, {name: rank for rank, each in held for name in each}


def _copy_to_all(held: list[tuple[Part, int]], device: torch.device) -> None:
    """Broadcast each part, from the rank that holds it, if some rank's cache has none or a different one."""
    # First one rank of each node writes. If others still lack a part, they have folders of their own.
    for writes in (_leads_its_node(), True):
        lacking = {part.name for part, _ in held if writes and parts.find_part(part.name) != part}
        wanted = set().union(*gather_objects(lacking))
        for part, holder in (each for each in held if each[0].name in wanted):
            chunks = _broadcast(part, holder, device)
            with raise_on_all_ranks():
                try:
                    if part.name in lacking:
                        with parts.writing(part.name) as path, path.open("wb") as file:
                            file.writelines(chunk.cpu().numpy().data for chunk in chunks)
                finally:
                    list(map(len, chunks))  # a rank that does not write, or cannot, still joins every broadcast


def _broadcast(part: Part, holder: int, device: torch.device) -> Iterator[torch.Tensor]:
    for start in range(0, part.size, _BYTES_AT_A_TIME):
        chunk = torch.empty(min(_BYTES_AT_A_TIME, part.size - start), dtype=torch.uint8, device=device)
        if dist.get_rank() == holder:
            chunk.copy_(torch.from_numpy(np.fromfile(parts.part_path(part.name), np.uint8, len(chunk), offset=start)))
        dist.broadcast(chunk, src=holder)
        yield chunk
