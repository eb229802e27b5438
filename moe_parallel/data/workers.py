"""Mapping a function over a stream on all cores, in order and with bounded memory."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from moe_parallel.errors import UsageError

Item = TypeVar("Item")
Result = TypeVar("Result")

# One process reads the rows, and cannot feed more.
MOST_WORKERS = 16

_function: Callable[[Any], Any]  # in a worker


def map_on_cores(function: Callable[[Item], Result], items: Iterable[Item], cores: int) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order, computed by up to `cores` worker processes.

    The first item is computed in this process, so that short data starts no worker, and so that the workers inherit the
    function's warm caches.
    """
    items = iter(items)
    yield from map(function, itertools.islice(items, 1))
    if cores < 2:
        yield from map(function, items)
        return
    count = min(cores, MOST_WORKERS)
    # Forked, as a DataLoader's are: a fresh process would take seconds and hundreds of MB to import torch.
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (function,))
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(_call, item))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise UsageError(
            "A process that tokenizes the data was killed, most likely for lack of memory. Free some memory, or limit "
            "the run to fewer cores, for example with taskset."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends them
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(item: Any) -> Any:
    return _function(item)
