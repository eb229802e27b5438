"""Caching the digests of files, so that a large file is read again only after it has changed."""

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import xxhash

from moe_parallel.files.names import cache_folder

LEAST_BYTES = 2**16  # fewer are read faster than a digest is looked up
# A file that is written again within its file system's resolution keeps its times, so a new one is not trusted.
SETTLING_SECONDS = 2.0


def remembered(kind: str, paths: Sequence[Path], compute: Callable[[], str]) -> str:
    """Return `compute()`, a 128-bit hexadecimal digest of these files. Each `kind` of digest is cached separately.

    A file counts as unchanged while it keeps its path, inode, size and times. One of those times is the ctime, which no
    program can set.
    """
    stats = [path.stat() for path in paths]
    is_settled = all(time.time() - stat.st_ctime >= SETTLING_SECONDS for stat in stats)
    if not is_settled or sum(stat.st_size for stat in stats) < LEAST_BYTES:
        return compute()
    stamps = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    name = xxhash.xxh3_128_hexdigest(ascii([kind, [path.resolve() for path in paths], stamps]).encode())
    note = cache_folder() / "digests" / name
    with contextlib.suppress(OSError, ValueError):
        if len(known := bytes.fromhex(note.read_text())) == xxhash.xxh3_128().digest_size:
            return known.hex()
    digest = compute()
    with contextlib.suppress(OSError):  # then the next start reads the files again
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest
