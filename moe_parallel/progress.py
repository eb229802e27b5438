"""Showing what a process is doing, so that no long wait is silent.

A task that lasts over a second gets a line on the terminal, which disappears when the task ends. In a log, the
innermost task writes a line every 30 seconds. A thread does both, since most waits are inside one blocking call.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tqdm import tqdm

from moe_parallel.errors import print_line

Item = TypeVar("Item")

TICK_SECONDS = 0.5
SECONDS_BEFORE_A_BAR = 1.0
SECONDS_BETWEEN_LOG_LINES = 30.0


@dataclass(eq=False)
class Task:
    title: str
    total: int | None = None
    unit: str = ""  # of `done`, which is shown if there is a unit or a total
    done: int = 0
    bar: Any = None
    start: float = field(default_factory=time.monotonic)

    def draw(self, seconds: float) -> None:
        if self.bar is None:
            self.bar = tqdm(
                desc=self.title, total=self.total, bar_format=self._format(), leave=False, dynamic_ncols=True
            )
            self.bar.start_t -= seconds
        self.bar.n = self.done
        self.bar.refresh()

    def describe(self, seconds: float) -> str:
        count = f"{self.done / self.total:.0%}" if self.total else f"{self.done:,} {self.unit}" if self.unit else ""
        node = os.environ.get("GROUP_RANK", "0")
        return f"{f'Node {node}: ' * (node != '0')}{self.title}: {count or 'still running'} after {seconds:,.0f} s."

    def _format(self) -> str:
        if self.total:
            return "{l_bar}{bar}| " + f"{{n:,}}/{{total:,}} {self.unit} " * bool(self.unit) + "[{elapsed}<{remaining}]"
        return "{desc}" + f": {{n:,}} {self.unit}" * bool(self.unit) + " [{elapsed}]"


class _Display:
    """The running tasks of one process, from the outermost in, and the thread that shows them."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.bars: list[tqdm] = []  # that their owners draw, and whose clocks have to keep running
        self.lock, self.last_line = threading.RLock(), 0.0
        self.thread = threading.Thread(target=self._run, daemon=True, name="moe_parallel progress")

    @contextlib.contextmanager
    def showing(self, entries: list[Any], entry: Any) -> Iterator[None]:
        with self.lock:
            entries.append(entry)
            if self.thread.ident is None and os.environ.get("LOCAL_RANK", "0") == "0":
                self.thread.start()
        try:
            yield
        finally:
            with self.lock:
                entries[:] = [other for other in entries if other is not entry]

    def _run(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            with self.lock, contextlib.suppress(OSError, ValueError):  # the terminal may have been closed
                self._tick(time.monotonic())

    def _tick(self, now: float) -> None:
        if sys.stderr.isatty():
            for bar in self.bars:
                bar.refresh()
            for task in (task for task in self.tasks if now - task.start > SECONDS_BEFORE_A_BAR):
                task.draw(now - task.start)
            return
        lasting = [task for task in self.tasks if now - task.start > SECONDS_BETWEEN_LOG_LINES]
        if lasting and now - self.last_line > SECONDS_BETWEEN_LOG_LINES:
            task = next((task for task in reversed(self.tasks) if task.total or task.unit), lasting[-1])
            print_line(task.describe(now - task.start))
            self.last_line = now


# A forked process has neither its parent's thread nor its tasks, and must not use a lock that the thread held.
_displays: dict[int, _Display] = {}


def _display() -> _Display:
    return _displays.get(os.getpid()) or _displays.setdefault(os.getpid(), _Display())


@contextlib.contextmanager
def working_on(title: str, total: int | None = None, unit: str = "") -> Iterator[Task]:
    """Show `title` while this block runs. Add to the task's `done` to show how much of the `total` is finished."""
    task, display = Task(title, total, unit), _display()
    try:
        with display.showing(display.tasks, task):
            yield task
    finally:
        if task.bar is not None:
            task.bar.close()


def with_progress(items: Collection[Item], title: str, unit: str = "") -> Iterator[Item]:
    """Yield the items, and show how many of them are finished."""
    with working_on(title, len(items), unit) as task:
        for item in items:
            yield item
            task.done += 1


def ticking(bar: tqdm) -> contextlib.AbstractContextManager[None]:
    """Keep a tqdm bar's clock running on a terminal, however long each of its steps takes."""
    return _display().showing(_display().bars, bar)
