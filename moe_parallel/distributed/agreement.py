"""Keeping the ranks consistent: they start with the same inputs, and when one fails, all do."""

import contextlib
import functools
import os
import socket
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
import xxhash

import moe_kernels
from moe_parallel.distributed.process_group import gather_objects, get_rank
from moe_parallel.errors import UsageError, explain_os_error, first_line


@contextlib.contextmanager
def raise_on_all_ranks() -> Iterator[None]:
    """Raise on all ranks an error that the block raises on any rank, so that every node reports the cause.

    The block must contain no collectives.
    """
    failure: Exception | None = None
    mine: tuple[bool, str] | None = None  # whether the user can mend it, and the message
    try:
        yield
    except UsageError as error:
        mine = True, str(error)
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            mine = True, explain_os_error(error)
        else:
            failure = error
            mine = False, f"{type(error).__name__}: {first_line(error)}\n{traceback.format_exc()}"
    everyones = gather_objects(mine)
    if failure:
        raise failure
    for rank, theirs in enumerate(everyones):
        if theirs:
            is_usage_error, message = theirs
            if not is_usage_error:
                raise RuntimeError(f"Rank {rank} failed with {message}")
            raise UsageError(f"On rank {rank}: {message}" if rank else message)


def require_same(values: Mapping[str, Any], advice: str) -> None:
    """Refuse, by its name, a value that differs between ranks. All ranks call this, and any may omit a name."""
    firsts: dict[str, tuple[int, Any]] = {}
    for rank, theirs in enumerate(gather_objects(dict(values))):
        for name, value in theirs.items():
            first_rank, first = firsts.setdefault(name, (rank, value))
            if value != first:
                raise UsageError(
                    f"The ranks differ in {name}: {str(first)[:200]} on rank {first_rank}, and {str(value)[:200]} on "
                    f"rank {rank}. {advice}"
                )


def require_same_content(name: str, location: Hashable, fingerprint: Callable[[], str | None]) -> None:
    """Refuse files whose content differs between ranks, wherever they are stored. All ranks call this.

    Among a node's ranks that have the same `location`, one calls `fingerprint`. If `fingerprint` returns None, that
    location is left out of the comparison.
    """
    place = socket.gethostname(), os.environ.get("GROUP_RANK"), str(Path.cwd()), location
    places = gather_objects(place)
    if len(set(places)) == 1:
        return
    found = None
    with raise_on_all_ranks():
        if places.index(place) == get_rank():
            found = fingerprint()
    require_same({} if found is None else {name: f"fingerprint {found[:16]}"}, "Give every node the same files.")


def require_same_versions() -> None:
    versions = {
        "the version of moe_parallel": f"source {source_fingerprint()}",
        "the version of torch": str(torch.__version__),
        "the version of transformers": transformers.__version__,
    }
    require_same(versions, "Install the same versions on every node.")


@functools.cache
def source_fingerprint() -> str:
    """Return a hash of the source of moe_parallel and moe_kernels, since two clones may share a version number."""
    digest = xxhash.xxh3_64()
    for package in (Path(__file__).parents[1], Path(moe_kernels.__file__).parent):
        for path in sorted(package.rglob("*.py")):
            if not any(part.startswith(".") for part in path.relative_to(package).parts):
                digest.update(path.read_text(encoding="utf-8").encode())
    return digest.hexdigest()


class Lockstep:
    """Keeps the ranks in step where collectives alternate with work that may fail on one rank, as in an export.

    Each rank does the work that may fail, and then enters `step` for the collectives. A rank that fails meets the
    others at their next `step`, or at the end of `run`, so no rank waits for a rank that has left.
    """

    class _Aborted(Exception):
        pass

    def __init__(self) -> None:
        self._in_collective = False

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        self._in_collective = True
        if self._any_rank(failed=False):
            raise self._Aborted
        yield
        self._in_collective = False

    @contextlib.contextmanager
    def run(self, describe: Callable[[Exception], str]) -> Iterator[None]:
        """Run the block, and raise a UsageError on all ranks if it fails on any rank.

        `describe` turns a failure that is not already a UsageError into the message.
        """
        failure = None
        try:
            yield
            with self.step():
                return
        except self._Aborted:
            pass
        except Exception as error:
            if self._in_collective:  # a rank is lost or stuck, and no further collective would end
                raise
            failure = error
            self._any_rank(failed=True)
        message = failure and (str(failure) if isinstance(failure, UsageError) else describe(failure))
        raise UsageError(next(filter(None, gather_objects(message)))) from failure

    @staticmethod
    def _any_rank(failed: bool) -> bool:
        if not dist.is_initialized() or dist.get_world_size() == 1:
            return failed
        device = "cpu" if "cpu" in dist.get_backend_config() else torch.accelerator.current_accelerator()
        flag = torch.tensor([int(failed)], device=device)
        dist.all_reduce(flag)
        return bool(flag)
