"""The all-to-all between tokens and experts: packing several tensors into its buffer, waiting for it, and unpacking.

`_compat.start_all_to_all` launches it as a functional collective, which the compiler sees. Every rank joins every
all-to-all, even with no tokens to send: a rank that skipped one would hang the others. A buffer has a row for each
token that is sent.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from moe_kernels import fused
from moe_kernels.rows import empty_buffer, field_starts, fields
from moe_parallel import _compat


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


def wait_all_to_all(in_flight: Tensor, after: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Wait for an all-to-all, but not before the tensors in `after` are computed.

    Return the buffer and an empty tensor. An op that reads the buffer takes the empty tensor too, which orders the op
    after the wait.
    """
    wait_dependency = _wait(in_flight, after)
    return _compat.wait(in_flight), wait_dependency


@torch.library.custom_op("moe_parallel::wait", mutates_args=())
def _wait(in_flight: Tensor, after: list[Tensor]) -> Tensor:
    """Wait for an all-to-all in a timed op that the compiler cannot move earlier.

    The compiler's own wait then finds that the data has arrived.
    """
    # torch 2.16 leaves a custom operation out of a profile, so the wait gets a name of its own.
    with CLOCK.waiting(in_flight.device), record_function("all-to-all wait"):
        _compat.wait(in_flight)
    return in_flight.new_empty(0)


@_wait.register_fake
def _(in_flight: Tensor, after: list[Tensor]) -> Tensor:
    return in_flight.new_empty(0)


@torch.library.custom_op("moe_parallel::pack", mutates_args=())
def pack(by_token: list[Tensor], position: Tensor, num_rows: int) -> Tensor:
    """Return a buffer with each token's rows of these tensors, side by side, at each of its `position`s [T, C]."""
    buffer = empty_buffer(num_rows, by_token)
    if num_rows:
        fused.spread(by_token, position, fields(buffer, by_token))
    return buffer


@pack.register_fake
def _(by_token: list[Tensor], position: Tensor, num_rows: int) -> Tensor:
    return empty_buffer(num_rows, by_token)


def unpack(arrived: tuple[Tensor, Tensor], like: list[Tensor], wide: int) -> list[Tensor]:
    """Split a received buffer into its fields, whose widths and dtypes are those of `like`.

    The first `wide` fields have the buffer's dtype, and are returned as views. The others are the routing, and are
    copied.
    """
    buffer, starts = arrived[0], field_starts(like)
    views = [buffer[:, starts[number] : starts[number] + like[number].shape[1]] for number in range(wide)]
    if wide == len(like):
        return views
    return views + _unpack(*arrived, [tensor.new_empty(0, tensor.shape[1]) for tensor in like], wide)


@torch.library.custom_op("moe_parallel::unpack", mutates_args=())
def _unpack(buffer: Tensor, wait_dependency: Tensor, like: list[Tensor], first: int) -> list[Tensor]:
    tensors = _empty_fields(buffer, wait_dependency, like, first)
    if len(buffer):
        for tensor, field in zip(tensors, fields(buffer, like)[first:], strict=True):
            tensor.copy_(field)
    return tensors


@_unpack.register_fake
def _empty_fields(buffer: Tensor, wait_dependency: Tensor, like: list[Tensor], first: int) -> list[Tensor]:
    return [tensor.new_empty(buffer.shape[0], tensor.shape[1]) for tensor in like[first:]]


@torch.library.custom_op("moe_parallel::combine", mutates_args=())
def combine(rows: Tensor, wait_dependency: Tensor, position: Tensor, own: Tensor | None) -> Tensor:
    """Sum each token's returned rows and this rank's `own` output for it, writing the result once."""
    return fused.combine(rows, position, base=own)


@combine.register_fake
def _(rows: Tensor, wait_dependency: Tensor, position: Tensor, own: Tensor | None) -> Tensor:
    return rows.new_empty(position.shape[0], rows.shape[1])
