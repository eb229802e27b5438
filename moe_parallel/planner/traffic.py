"""The bytes that a rank sends in a training step, estimated from a model's sizes and assuming even routing.

An all-gather or a reduce-scatter over n ranks sends (n - 1) / n of the whole tensor, and an all-reduce twice that.
"""

from collections.abc import Iterator
from typing import NamedTuple

from moe_kernels.rows import ALIGNMENT
from moe_parallel.config import RECOMPUTES_EXPERTS
from moe_parallel.planner.activations import FP32
from moe_parallel.planner.profile import LayerSizes, ModelProfile, Workload, is_fsdp_managed, ranks_per_token


class Flow(NamedTuple):
    kind: str  # "FSDP", "expert", "relay", "tensor" or "context"
    sent: float
    ranks: int  # in the group
    stride: int  # between their numbers

    def between_nodes(self, ranks_per_node: int) -> float:
        """Return the bytes of this flow that cross between nodes, averaged over the ranks.

        An all-to-all sends to every rank directly, and the other collectives send around a ring.
        """
        near = min(max(ranks_per_node // self.stride, 1), self.ranks)
        if near == self.ranks:
            return 0.0
        return self.sent * ((self.ranks - near) / (self.ranks - 1) if self.kind in ("expert", "context") else 1 / near)


def traffic(model: ModelProfile, run: Workload) -> list[Flow]:
    flows = (*_of_parameters(model, run), *_of_activations(model, run))
    return [flow._replace(sent=flow.sent * (flow.ranks - 1) / flow.ranks) for flow in flows if flow.ranks > 1]


def _of_parameters(model: ModelProfile, run: Workload) -> Iterator[Flow]:
    layout, units = run.layout, model.parts(run)
    ranks, times = run.world_size // layout.replicate, run.accumulation if run.reshard_after_forward else 1
    last_layer, embedding, root = range(len(units) - 3, len(units))
    for number, unit in enumerate(units):
        # The last layer and the root stay gathered for the backward, and a frozen embedding has none.
        gathers_once = number in (last_layer, root) or (number == embedding and not model.embedding_trains)
        all_gathers = 1 if gathers_once or not run.reshard_after_forward else 2
        for share in unit:
            grad_bytes = share.reduced_itemsize(run) * share.elements if share.trains else 0
            if is_fsdp_managed(share, run):
                weight_bytes = all_gathers * share.elements * share.gathered_itemsize(run)
                yield Flow("FSDP", times * (weight_bytes + grad_bytes), share.shards, ranks // share.shards)
                yield Flow("FSDP", times * 2 * grad_bytes / share.shards, layout.replicate, ranks)
                yield Flow("expert", times * 2 * grad_bytes, share.copies // layout.replicate, 1)
            else:  # whole replicas are reduced once a step, behind the backward
                yield Flow("FSDP", 2 * grad_bytes, share.copies, run.world_size // share.copies)


def _of_activations(model: ModelProfile, run: Workload) -> Iterator[Flow]:
    layout, itemsize = run.layout, run.compute_dtype.itemsize
    tokens = run.accumulation * run.tokens / layout.context
    hidden_states = tokens * model.hidden * itemsize
    for number, sizes in enumerate(model.layer_sizes):
        mode = run.mode_of(number)
        sent = tokens / layout.tensor * _all_to_all_bytes(sizes, run, mode)
        local = run.relay_size if sizes.top_k > 1 or layout.split_experts else 1
        yield Flow("expert", sent * ranks_per_token(sizes, layout, local), (layout.expert or 1) // local, local)
        yield Flow("relay", sent * ranks_per_token(sizes, layout), local, 1)
        yield Flow("tensor", hidden_states * _tp_collectives(sizes, run, mode), layout.tensor, 1)
        yield Flow("context", tokens * _ulysses_elements(sizes, run, mode) * itemsize, layout.context, layout.tensor)

    # The embedding's all-reduce, and the last hidden states, which every rank gets whole.
    *_, embedding, root = model.parts(run)
    collectives = 2 if layout.sequence_parallel else 0
    if any(share.axis == "tensor" for share in (*embedding, *root)):
        collectives += 2 * layout.context * (2 if model.embedding_trains else 1)
    yield Flow("tensor", hidden_states * collectives, layout.tensor, 1)
    yield Flow("context", 2 * hidden_states * layout.context, layout.context, layout.tensor)


def _all_to_all_bytes(sizes: LayerSizes, run: Workload, ac_mode: str) -> float:
    """Return the bytes for each token that is sent: the dispatch, the combine, and their gradients."""
    hidden, routing = sizes.hidden * run.compute_dtype.itemsize, -(-FP32 * sizes.top_k // ALIGNMENT) * ALIGNMENT
    dispatch = hidden + 2 * routing  # with its weights and its experts' indices
    resent = dispatch if ac_mode in RECOMPUTES_EXPERTS else hidden if ac_mode == "projections" else 0
    return dispatch + hidden + (hidden + resent) + (hidden + routing)


def _tp_collectives(sizes: LayerSizes, run: Workload, ac_mode: str) -> int:
    """Count a layer's all-gathers and reduce-scatters of the hidden states. An all-reduce counts as one of each."""
    sequence_parallel, mlps = run.layout.sequence_parallel, len(sizes.mlps)
    count = 4 * (1 + mlps)  # each block's, in the forward and the backward
    if ac_mode != "none":
        # The attention's again, and a gated MLP's. Under sequence parallelism, every MLP gathers its input again.
        count += 2 + (mlps + sizes.gated_mlps if sequence_parallel else 2 * sizes.gated_mlps)
    if sizes.experts and not sequence_parallel:  # each rank dispatches a slice of the tokens
        count += 2
    return count


def _ulysses_elements(sizes: LayerSizes, run: Workload, ac_mode: str) -> float:
    """Return the elements per token in Ulysses' all-to-alls, over the forward, any recompute and the backward.

    The all-to-alls carry the queries, keys, values and outputs.
    """
    layout, head_size = run.layout, sizes.queries / max(sizes.heads, 1)
    # Every rank of the context group gets at least one key head and one value head.
    least = 2 * head_size * layout.context if sizes.keys else 0
    keys_and_values = max((sizes.keys + sizes.values) / layout.tensor, least)
    passes = 2 if ac_mode == "none" else 3
    return passes * ((sizes.queries + sizes.attended) / layout.tensor + keys_and_values + sizes.recurrent.exchanged)
