"""The all-to-all between tokens and experts: packing several tensors into its buffer, waiting for it, and unpacking.

`_compat.start_all_to_all` launches it as a functional collective, which the compiler sees. Every rank joins every
all-to-all, even with no tokens to send: a rank that skipped one would hang the others. A buffer has a row for each
token that is sent.
"""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from moe_kernels import sum_rows
from moe_parallel import _compat

ALIGNMENT = 16


class WaitClock:
    """How long this rank has waited for all-to-alls. On a GPU that is its stream's time, and takes no sync."""

    def __init__(self) -> None:
        self.running = False
        self.seconds = 0.0
        self.events: list[tuple[Any, Any]] = []
        self.now: Callable[[], float] = time.perf_counter

    def start(self, clock: Callable[[], float]) -> None:
        """`clock` times the waits of a CPU."""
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
        """The seconds since the last call. The device must have caught up."""
        seconds = self.seconds + sum(start.elapsed_time(end) for start, end in self.events) / 1000
        self.seconds, self.events = 0.0, []
        return seconds


# One for the process, since a compiled graph can be handed no object.
CLOCK = WaitClock()


def wait_all_to_all(in_flight: Tensor, after: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Wait, but not before `after` are computed.

    Return the buffer, and an empty tensor that a reader of the buffer takes too, so that it comes after the wait.
    """
    wait_dependency = _wait(in_flight, after)
    return _compat.wait(in_flight), wait_dependency


@torch.library.custom_op("moe_parallel::wait", mutates_args=())
def _wait(in_flight: Tensor, after: list[Tensor]) -> Tensor:
    """The wait that is timed, and that the compiler cannot move up. The compiler's own then finds the data there."""
    with CLOCK.waiting(in_flight.device):
        _compat.wait(in_flight)
    return in_flight.new_empty(0)


@_wait.register_fake
def _(in_flight: Tensor, after: list[Tensor]) -> Tensor:
    return in_flight.new_empty(0)


def _fields(buffer: Tensor, like: list[Tensor]) -> list[Tensor]:
    """Views of the bytes of `buffer`, with the widths and dtypes of `like`."""
    starts = itertools.accumulate((_padded_bytes(tensor) for tensor in like), initial=0)
    return [buffer[:, start:].view(t.dtype)[:, : t.shape[1]] for start, t in zip(starts, like, strict=False)]


def _padded_bytes(tensor: Tensor) -> int:
    return -(-tensor.shape[1] * tensor.element_size() // ALIGNMENT) * ALIGNMENT


@torch.library.custom_op("moe_parallel::pack", mutates_args=())
def pack(by_token: list[Tensor], token: Tensor | None, by_row: list[Tensor]) -> Tensor:
    """Rows of bytes, each with `by_token[...][token]` and `by_row[...]` side by side."""
    buffer = _empty_rows(by_token, token, by_row)
    if len(buffer):
        fields = _fields(buffer, by_token + by_row)
        for tensor, field in zip(by_token, fields, strict=False):
            torch.index_select(tensor, 0, token, out=field)  # type: ignore[arg-type]
        for tensor, field in zip(by_row, fields[len(by_token) :], strict=True):
            field.copy_(tensor)
    return buffer


@pack.register_fake
def _empty_rows(by_token: list[Tensor], token: Tensor | None, by_row: list[Tensor]) -> Tensor:
    rows = (by_row[0] if token is None else token).shape[0]
    return (by_token + by_row)[0].new_empty(rows, sum(map(_padded_bytes, by_token + by_row)), dtype=torch.uint8)


def unpack(arrived: tuple[Tensor, Tensor], like: list[Tensor]) -> list[Tensor]:
    """The tensors that `pack` was given, of which `like` has the widths and dtypes."""
    return _unpack(*arrived, [tensor.new_empty(0, tensor.shape[1]) for tensor in like])


@torch.library.custom_op("moe_parallel::unpack", mutates_args=())
def _unpack(buffer: Tensor, wait_dependency: Tensor, like: list[Tensor]) -> list[Tensor]:
    tensors = _empty_fields(buffer, wait_dependency, like)
    if len(buffer):
        for tensor, field in zip(tensors, _fields(buffer, like), strict=True):
            tensor.copy_(field)
    return tensors


@_unpack.register_fake
def _empty_fields(buffer: Tensor, wait_dependency: Tensor, like: list[Tensor]) -> list[Tensor]:
    return [tensor.new_empty(buffer.shape[0], tensor.shape[1]) for tensor in like]


@torch.library.custom_op("moe_parallel::combine", mutates_args=())
def combine(rows: Tensor, wait_dependency: Tensor | None, token: Tensor, num_tokens: int, own: Tensor | None) -> Tensor:
    """Sum each token's rows, and add what this rank computed for it."""
    total = sum_rows(rows, token, num_tokens)
    return total if own is None else total.add_(own)


@combine.register_fake
def _(rows: Tensor, wait_dependency: Tensor | None, token: Tensor, num_tokens: int, own: Tensor | None) -> Tensor:
    return rows.new_empty(num_tokens, rows.shape[1])
