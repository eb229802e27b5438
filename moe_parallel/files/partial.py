"""Files and folders that are written under a hidden name, and the removal of those whose writer has died.

A writer holds a lock on a file beside its own. The system releases the lock however the process ends, so whoever can
take it knows that nobody will finish that work.
"""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

PARTIAL = ".partial-"  # starts the name of what is being written or removed
_LOCK = ".lock"
_OURS = re.compile(rf"{re.escape(PARTIAL)}(.+-[0-9a-f]{{8}}|[0-9a-f]{{32}})", re.DOTALL)


def partial_path(path: Path) -> Path:
    """Return a new hidden name beside `path`."""
    return path.with_name(f"{PARTIAL}{path.name}-{uuid.uuid4().hex[:8]}")


@contextlib.contextmanager
def claimed(partial: Path) -> Iterator[Path]:
    """Lock `partial` against cleanup while the block writes and renames it, and then remove what is left of it."""
    lock = partial.with_name(partial.name + _LOCK)
    with contextlib.ExitStack() as stack:
        while not lock.exists():  # again, if another process has removed it before it was locked
            file = stack.enter_context(lock.open("w"))
            with contextlib.suppress(OSError):  # on a file system with no locks, nobody removes it
                fcntl.flock(file, fcntl.LOCK_EX)
        try:
            remove_abandoned(partial.parent)
            yield partial
        finally:
            _remove(partial)
            _remove(lock)


def remove_abandoned(folder: Path) -> None:
    names = {path.name.removesuffix(_LOCK) for path in folder.glob(f"{PARTIAL}*")}
    for name in filter(_OURS.fullmatch, names):
        lock = folder / (name + _LOCK)
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if lock.exists():
                fcntl.flock(stack.enter_context(lock.open("r+")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            _remove(folder / name)
            _remove(lock)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def flush(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot, for a folder
            raise
    finally:
        os.close(descriptor)
