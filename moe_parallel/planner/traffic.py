"""The bytes that a rank sends in a training step, from a model's sizes. It takes the routing to be even.

An all-gather or a reduce-scatter over n ranks sends (n - 1) / n of the whole tensor, and an all-reduce twice that.
"""

from collections.abc import Iterator
from typing import NamedTuple

from moe_parallel.planner.profile import ModelProfile, Workload, is_fsdp_managed, ranks_per_token


class Flow(NamedTuple):
    kind: str  # "FSDP", "expert", "tensor" or "context"
    sent: float
    ranks: int  # in the group
    stride: int  # between their numbers

    def between_nodes(self, ranks_per_node: int) -> float:
        """The mean over the ranks. An exchange goes to every rank directly, and the other collectives round a ring."""
        near = min(max(ranks_per_node // self.stride, 1), self.ranks)
        if near == self.ranks:
            return 0.0
        return self.sent * ((self.ranks - near) / (self.ranks - 1) if self.kind in ("expert", "context") else 1 / near)


def traffic(model: ModelProfile, run: Workload) -> list[Flow]:
    flows = (*_of_parameters(model, run), *_of_activations(model, run))
    return [flow._replace(sent=flow.sent * (flow.ranks - 1) / flow.ranks) for flow in flows if flow.ranks > 1]


def _of_parameters(model: ModelProfile, run: Workload) -> Iterator[Flow]:
    layout, units = run.layout, model.parts(run.layout, run.world_size)
    ranks, times = run.world_size // layout.replicate, run.accumulation if run.reshard_after_forward else 1
    for number, unit in enumerate(units):
        # The last layer and the root stay gathered for the backward, and a frozen embedding has none.
        once = not run.reshard_after_forward or number in (len(units) - 3, len(units) - 1)
        once = once or (number == len(units) - 2 and not model.embedding_trains)
        for part in unit:
            size = run.compute_dtype.itemsize * (1 if once else 2) + 4 * part.trains
            if is_fsdp_managed(part, layout):
                yield Flow("FSDP", times * part.elements * size, part.shards, ranks // part.shards)
            reduced = times * 8 * part.elements * part.trains
            yield Flow("FSDP", reduced / part.shards, layout.replicate, ranks)
            yield Flow("expert", reduced, part.copies // layout.replicate, 1)


def _of_activations(model: ModelProfile, run: Workload) -> Iterator[Flow]:
    layout, size, again = run.layout, run.compute_dtype.itemsize, run.activation_checkpointing != "none"
    tokens = run.accumulation * run.tokens / layout.context
    row = tokens * model.hidden * size
    for widths in model.widths:
        # Rows and results, and the gradients of both. Under "full" the backward sends the rows again.
        routing, resent = -(-4 * widths.top_k // 16) * 16, run.activation_checkpointing == "full"
        sent = (4 + resent) * widths.hidden * size + (3 + 2 * resent) * routing
        yield Flow("expert", tokens / layout.tensor * ranks_per_token(widths, layout) * sent, layout.expert or 1, 1)
        # Each block sums its output. A recompute repeats that for the attention, and gathers an MLP's input again.
        blocks = 4 * (1 + len(widths.mlps)) + again * (2 + len(widths.mlps) * layout.sequence_parallel)
        blocks += again * widths.gated_mlps * (2 - layout.sequence_parallel)
        yield Flow(
            "tensor", row * (blocks + 2 * bool(widths.experts) * (not layout.sequence_parallel)), layout.tensor, 1
        )
        head = widths.queries / max(widths.heads, 1)
        shared = max((widths.keys + widths.values) / layout.tensor, 2 * head * layout.context * bool(widths.keys))
        exchanged = (widths.queries + widths.attended) / layout.tensor + shared
        yield Flow("context", tokens * exchanged * size * (2 + again), layout.context, layout.tensor)
    # The embedding's sum, and the last hidden states, which every rank gets whole.
    split = any(part.axis == "tensor" for unit in model.parts(layout, run.world_size)[-2:] for part in unit)
    lookups = 2 * layout.context * split * (1 + model.embedding_trains)
    yield Flow("tensor", row * (lookups + 2 * layout.sequence_parallel), layout.tensor, 1)
    yield Flow("context", 2 * row * layout.context, layout.context, layout.tensor)
