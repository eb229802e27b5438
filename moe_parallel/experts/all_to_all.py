"""One all-to-all between tokens and experts: starting it, and timing the wait for it.

Every rank joins every all-to-all, even with no tokens to send: a rank that skipped one would hang the others.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.profiler import record_function


class WaitClock:
    """Measures how long this rank waits for all-to-alls. On a GPU it times the stream, and needs no sync."""

    def __init__(self) -> None:
        self.running = False
        self.seconds = 0.0
        self.events: list[tuple[Any, Any]] = []
        self.now: Callable[[], float] = time.perf_counter

    def start(self, clock: Callable[[], float]) -> None:
        """Reset the total and start timing. `clock` times the waits on a CPU."""
        self.running, self.now = True, clock
        self.take()

    @contextlib.contextmanager
    def waiting(self, device: torch.device) -> Iterator[None]:
        if self.running and device.type != "cpu":
            start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
            start.record()
            yield
            end.record()
            self.events.append((start, end))
            return
        started = self.now()
        yield
        self.seconds += self.now() - started

    def take(self) -> float:
        """Return the seconds waited since the last call. The device must have finished its queued work."""
        seconds = self.seconds + sum(start.elapsed_time(end) for start, end in self.events) / 1000
        self.seconds, self.events = 0.0, []
        return seconds


# One for the process, since a compiled graph can be handed no object.
CLOCK = WaitClock()


class Splits(NamedTuple):
    """How many rows this rank sends to each rank of a group, and how many it receives from each."""

    sent: list[int]
    received: list[int]

    @classmethod
    def halves_of(cls, sizes: list[int]) -> "Splits":
        return cls(sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :])

    @property
    def back(self) -> "Splits":
        """The splits of the all-to-all in the opposite direction, which returns the results."""
        return Splits(self.received, self.sent)


class InFlight:
    """An all-to-all that has been started."""

    def __init__(self, work: Any, received: Tensor) -> None:
        self.work, self.received = work, received

    def wait(self) -> Tensor:
        """Wait for the rows, and return them. The buffer that was sent is released."""
        with CLOCK.waiting(self.received.device), record_function("all-to-all wait"):
            self.work.wait()
        self.work = None
        return self.received


def start_all_to_all(rows: Tensor, splits: Splits, group: ProcessGroup, room: Tensor | None = None) -> InFlight:
    """Start sending the `rows`. The received rows are written to the buffer `room`, or else to a new tensor."""
    room = rows.new_empty(sum(splits.received), rows.shape[1]) if room is None else room
    return InFlight(dist.all_to_all_single(room, rows, splits.received, splits.sent, group, async_op=True), room)
