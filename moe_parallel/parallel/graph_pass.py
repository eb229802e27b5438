"""Our pass over each compiled graph, which overlaps the collectives, checks their order, and lists them."""

import contextlib
import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ProcessGroup
from torch.fx import Graph, Node
from torch.fx.traceback import annotate

from moe_parallel import _compat
from moe_parallel.errors import UsageError, logger, setting

_KINDS = ("FSDP", "tensor", "context", "expert")
_LAYER = "moe_parallel_layer"
_checks = itertools.count()


class Collective(NamedTuple):
    kind: str
    operation: str
    size: int  # bytes of the larger of what it takes and gives, for the example inputs
    per_token: bool  # the size is that of one token, and the routing decides how many there are
    work: int  # the matmuls, attentions and expert passes between its launch and its wait


def in_layer(number: int) -> contextlib.AbstractContextManager[Any]:
    """Return a context that marks the traced nodes with their layer, in both the forward and the backward graph."""
    return annotate({_LAYER: number})


@dataclass
class GraphPass:
    overlaps: bool = False
    inspects: bool = False
    checks_order: bool = False
    graphs: list[list[Collective]] = field(default_factory=list)  # a forward's, then its backward's, and so on

    def __post_init__(self) -> None:
        if self.overlaps and _compat.overlap_pass() is None:
            raise UsageError(
                f"torch {torch.__version__} has no pass for {setting('enable_overlap')}. Upgrade torch, or leave that "
                "setting out."
            )

    def __call__(self, graph: Graph) -> None:
        if self.overlaps and (overlap := _compat.overlap_pass()):
            buckets = _buckets(graph)
            paths = {node: [(path, nn.Module)] for path, nodes in buckets.items() for node in nodes}
            overlap(graph.owning_module, list(buckets), module_stack_fn=lambda node: paths.get(node, []))
        self.graphs.append(found := list_collectives(graph))
        if self.checks_order:
            self._check_order(found)
        if self.inspects:
            logger.info(
                describe(found, f"{('Backward', 'Forward')[len(self.graphs) % 2]} graph {(len(self.graphs) + 1) // 2}")
            )

    def _check_order(self, found: list[Collective]) -> None:
        """Raise if the graph's collectives are in a different order than on other ranks or in this rank's first graph.

        All ranks compile their first two graphs at the same time, and compare them. A rank may compile later graphs
        alone, so it compares those with its own first forward or backward graph.
        """
        first = self.graphs[(len(self.graphs) - 1) % 2]
        orders = [str([collective[:2] for collective in graph]) for graph in (found, first)]
        if found is first:
            # Through the store: in the middle of a compilation, a collective can deadlock on Python's lock.
            store, check = dist.GroupMember.WORLD.get_group_store(), next(_checks)  # type: ignore[union-attr]
            store.set(f"collectives {check} {dist.get_rank()}", orders[0])
            orders = [store.get(f"collectives {check} {rank}").decode() for rank in range(dist.get_world_size())]
        if len(set(orders)) > 1:
            raise RuntimeError(
                "The ranks' graphs could have their collectives in different orders, and hang. In graph mode, every "
                "rank must freeze the same parameters, and must do so before its first step."
            )


def list_collectives(graph: Graph) -> list[Collective]:
    done, work = {}, 0
    for node in graph.nodes:
        work += _is_work(node)
        done[node] = work
    found = []
    for node in graph.nodes:
        if started := _compat.collective_of(node):
            operation, group = started
            sizes = [_size(each.meta["val"]) for each in (node, node.all_input_nodes[0])]
            waited = min((done[user] for user in node.users if _compat.is_wait(user)), default=done[node])
            short = operation.removesuffix("_out").removesuffix("_single").removesuffix("_tensor").removesuffix("_into")
            found.append(Collective(_kind(group), short, *max(sizes), waited - done[node]))
        elif "moe_parallel.dispatch" in str(node.target):  # which has its all-to-alls inside, and hides them itself
            by_token = node.all_input_nodes[0].meta["val"]
            found.append(Collective("expert", "round_trip", by_token.shape[1] * by_token.element_size(), True, 1))
    return found


def describe(collectives: list[Collective], title: str) -> str:
    rows = defaultdict(list)
    for collective in collectives:
        rows[_KINDS.index(collective.kind), collective.operation, collective.per_token].append(collective)
    lines = [f"{title}: {len(collectives)} collectives.", f"  {'group':9}{'collective':16}count  overlapped  bytes"]
    for (kind, operation, per_token), alike in sorted(rows.items()):
        size = f"{sum(collective.size for collective in alike):,}{' a routed token' if per_token else ''}"
        overlapped = sum(collective.work > 0 for collective in alike)
        lines.append(f"  {_KINDS[kind]:9}{operation:16}{len(alike):5}  {overlapped:10}  {size}")
    return "\n".join(lines if collectives else lines[:1])


def _buckets(graph: Graph) -> dict[str, list[Node]]:
    """Group FSDP's collectives into one bucket for each layer.

    A bucket's all-gathers all start where its first one does, so their inputs are moved before that node.
    """
    buckets, layer = defaultdict(list), 0
    first: dict[int, Node] = {}
    places = {node: place for place, node in enumerate(graph.nodes)}

    def hoist(node: Node, before: Node) -> None:
        for needed in node.all_input_nodes:
            if places[needed] > places[before]:
                hoist(needed, before)
                before.prepend(needed)
                places[needed] = places[before]

    for node in list(graph.nodes):
        # The backward of an autograd function carries no mark, and follows the nodes that make its input.
        layer = node.meta.get("custom", {}).get(_LAYER, layer)
        if (started := _compat.collective_of(node)) and _kind(started[1]) == "FSDP":
            buckets[f"layers.{layer}"].append(node)
            if "all_gather" in started[0]:
                hoist(node, first.setdefault(layer, node))
    return buckets


def _kind(group: ProcessGroup) -> str:
    kind = group.group_desc.removeprefix("mesh_")
    return kind if kind in _KINDS else "FSDP"


def _is_work(node: Node) -> bool:
    return node.op == "call_function" and any(
        word in str(node.target) for word in ("mm.", "attention", "attn", "expert_mlp", "moe_parallel.dispatch")
    )


def _size(tensor: torch.Tensor) -> tuple[int, bool]:
    sizes = [_compat.size_hint(size) for size in tensor.shape]
    return math.prod(size for size in sizes if size is not None) * tensor.element_size(), None in sizes
