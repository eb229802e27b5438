"""The round trip of the tokens to their experts and back, with the all-to-alls hidden behind the experts' work.

    link       send 0 | send 1    | return 0, send 2 | return 1  | return 2
    experts           | compute 0 | compute 1        | compute 2 | (weight gradients)

The forward sends tokens and gets outputs back. The backward sends the outputs' gradients, and gets those of the tokens.
A relay within a node is part of a chunk's compute: it runs on the fast links, while the network carries other chunks.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from moe_kernels import fused
from moe_kernels.blocks import SHARES_THE_CARD
from moe_kernels.grouped_mm import has_native_kernel
from moe_kernels.rows import empty_buffer, fields
from moe_parallel import _compat
from moe_parallel.experts.all_to_all import InFlight, start_all_to_all
from moe_parallel.experts.plan import DispatchPlan, Route, place_for_relay

# Of a GPU's multiprocessors, for NCCL's kernels while transfers are hidden: one for each of its 32 channels on NVLink.
NCCL_PROCESSORS = 32

# It gets a chunk's number, the fields that have arrived, and the room for its answers.
Compute = Callable[[int, list[Tensor], list[Tensor]], None]


class RoundTrip:
    """One pass of a layer's tokens through the experts of the group, chunk by chunk. All ranks run it together."""

    def __init__(self, plan: DispatchPlan, route: Route, relay_positions: list[Tensor] | None = None) -> None:
        """Set up the trip. If `relay_positions` is not given, the last field sent must be the experts' indices.

        The positions are then computed from those indices.
        """
        self.position, self.route, self.chunks = plan.position, route, plan.chunks(route)
        self.whole, self.first, self.relay = route.hops()
        self.relay_positions = list(relay_positions or [])

    def room_for(self, by_token: list[Tensor]) -> Tensor:
        """Return a buffer for the rows of all chunks that this rank's experts receive."""
        return empty_buffer(sum(chunk.num_rows for chunk in self.chunks), by_token)

    def run(
        self,
        by_token: list[Tensor],
        received: Tensor,
        compute: Compute,
        results: list[Tensor],
        meanwhile: Callable[[], None] = lambda: None,
    ) -> None:
        """Send each token's rows of `by_token`, and write the sum of the returned rows to its rows of `results`.

        The rows from other ranks arrive in `received`. `meanwhile` runs while the last results are in flight.
        """
        rooms = received.split([chunk.num_rows for chunk in self.chunks])
        sizes = [sum(chunk.first.sent) for chunk in self.chunks]
        unsent = deque(_spread(by_token, self.position, sum(sizes)).split(sizes))

        def send(number: int) -> InFlight:
            room = None if self.relay else rooms[number]
            return start_all_to_all(unsent.popleft(), self.chunks[number].first, self.first, room)

        arriving, returning, returned = deque([send(0)]), deque[InFlight](), None
        with _leaving_room(received) if len(self.chunks) > 1 else contextlib.nullcontext():
            for number, chunk in enumerate(self.chunks):
                if unsent:
                    arriving.append(send(number + 1))
                answers = self._answer(number, arriving.popleft().wait(), rooms[number], by_token, compute, results)
                if answers is None:
                    continue
                # It is allocated late, so that with one chunk it does not add to the experts' temporaries.
                returned = empty_buffer(sum(sizes), results) if returned is None else returned
                if returning:
                    returning.popleft().wait()
                room = returned.split(sizes)[number]
                returning.append(start_all_to_all(answers, chunk.first.back, self.first, room))
                del answers
            meanwhile()
        if returned is not None:
            returning.popleft().wait()
            _combine(returned, self.position, results)

    def _answer(
        self, number: int, arrived: Tensor, room: Tensor, like: list[Tensor], compute: Compute, results: list[Tensor]
    ) -> Tensor | None:
        """Return a buffer with the result for each row that has `arrived`, or None if there are no `results`."""
        splits = self.chunks[number].relay
        if self.relay and splits:
            if len(self.relay_positions) == number:
                self.relay_positions.append(place_for_relay(fields(arrived, like)[-1], self.route))
            relayed = _spread([arrived], self.relay_positions[number], sum(splits.sent))
            start_all_to_all(relayed, splits, self.relay, room).wait()
            del relayed
        if not results:
            compute(number, fields(room, like), [])
            return None
        answers = empty_buffer(len(room), results)
        compute(number, fields(room, like), fields(answers, results))
        if self.relay and splits:
            of_owners = start_all_to_all(answers, splits.back, self.relay).wait()
            answers = empty_buffer(len(arrived), results)
            _combine(of_owners, self.relay_positions[number], fields(answers, results))
        return answers


def _spread(by_token: list[Tensor], position: Tensor, num_rows: int) -> Tensor:
    """Return a buffer with each token's rows of these tensors, side by side, at each of its `position`s."""
    buffer = empty_buffer(num_rows, by_token)
    if num_rows:
        fused.spread(by_token, position, fields(buffer, by_token))
    return buffer


def _combine(buffer: Tensor, position: Tensor, totals: list[Tensor]) -> None:
    """Write the sum of each token's rows of the buffer's fields to `totals`."""
    for field, total in zip(fields(buffer, totals), totals, strict=True):
        fused.combine(field, position, out=total)


@contextlib.contextmanager
def _leaving_room(like: Tensor) -> Iterator[None]:
    """Keep the experts' matmuls from holding all of a GPU's multiprocessors, which NCCL's kernels need too."""
    token = SHARES_THE_CARD.set(True)
    try:
        with contextlib.ExitStack() as stack:
            if has_native_kernel(like.device, like.dtype):  # a slice of a card may have few
                processors = torch.cuda.get_device_properties(like.device).multi_processor_count
                stack.enter_context(_compat.sparing_processors(min(NCCL_PROCESSORS, processors // 4)))
            yield
    finally:
        SHARES_THE_CARD.reset(token)
