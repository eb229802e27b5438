"""FSDP as a graph, and compiled layers under the other axes."""

import contextlib
import io
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_parallel import Layout, UsageError, causal_lm_loss, load_model
from moe_parallel.data.batching.loader import flatten
from moe_parallel.parallel import graph_pass
from tests.compiling import use_backend, without_code_generation
from tests.marks import slow
from tests.parallel.layouts import LOSS, SEQUENCE, WIDTH, check, table_id, train_jobs
from tests.ranks import on_ranks
from tests.steps import EXAMPLES

GRAPH, OVERLAP = {"fsdp_mode": "graph"}, {"fsdp_mode": "graph", "enable_overlap": True}
FULL, NONE = ({"activation_checkpointing": mode} for mode in ("full", "none"))


def train_compiled(jobs, layout, compiler=without_code_generation, **options):
    use_backend(compiler)
    results = train_jobs(jobs, layout, **options)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == len(jobs)
    return results


@pytest.mark.parametrize(
    ("ranks", "layout", "name", "options"),
    [
        (2, Layout(expert=2), "granite", OVERLAP),
        slow(2, Layout(expert=1), "dense+", GRAPH | NONE),
        slow(2, Layout(expert=2), "qwen3+", OVERLAP | {"max_tokens": 64}),
        slow(4, Layout(expert=2, tensor=2, **SEQUENCE, **LOSS), "qwen2", OVERLAP | FULL),
        slow(4, Layout(expert=2, context=2, **WIDTH), "mixtral+", OVERLAP | NONE),
        slow(4, Layout(replicate=2, tensor=2, **LOSS), "dense+", OVERLAP),
        slow(2, Layout(expert=2, tensor=2), "qwen2+", {"torch_compile": True}),
        slow(4, Layout(expert=2, tensor=2, context=2, **WIDTH, **SEQUENCE), "granite", {"torch_compile": True}),
        slow(2, Layout(tensor=2, **SEQUENCE), "granite", OVERLAP | {"compiler": "inductor"}),
    ],
    ids=table_id,
)
def test_one_graph_matches_one_process(case, ranks, layout, name, options):
    check([case(name)], ranks, layout, train_compiled, 1e-4 if "compiler" in options else 1e-5, **options)


def inspect(folder, layout, **options):
    use_backend()
    model = load_model(folder, layout, dtype=torch.float32, inspect_graph=True, **options)
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        causal_lm_loss(model, flatten(EXAMPLES[:3]))[0].backward()
    rows = [
        re.findall(r"  (\w+) +(\w+) +(\d+) +(\d+)  ([\d,]+)", part) for part in printed.getvalue().split("Backward")
    ]
    tables = [{row[:2]: [int(n.replace(",", "")) for n in row[2:]] for row in part} for part in rows]
    return tables, sum(p.numel() for p in model.model.layers.parameters())


@pytest.mark.slow
def test_overlap_buckets_each_layer_and_moves_the_waits(saved):
    folder = saved("dense", num_hidden_layers=3)
    (forward, backward), parameters = on_ranks(2, inspect, folder, Layout(), **GRAPH, **FULL)[0]
    assert forward == {("FSDP", "all_gather"): [27, 0, 4 * parameters]}
    assert backward["FSDP", "reduce_scatter"] == [27, 0, 4 * parameters]
    (forward, backward), _ = on_ranks(2, inspect, folder, Layout(), **OVERLAP, **FULL)[0]
    # Nothing comes before the first gather, or after the last reduction, to hide them behind.
    assert forward == {("FSDP", "all_gather"): [3, 2, 4 * parameters]}
    assert backward["FSDP", "all_gather"][:2] == [3, 2]
    assert backward["FSDP", "reduce_scatter"] == [3, 2, 4 * parameters]


@pytest.mark.slow
def test_the_listing_names_every_axis(saved):
    layout = Layout(expert=2, tensor=2, context=2, **SEQUENCE)
    (forward, _), _ = on_ranks(4, inspect, saved("mixtral"), layout, **GRAPH)[0]
    assert {kind for kind, _ in forward} == {"FSDP", "tensor", "context", "expert"}
    assert forward["context", "all_to_all"][0] == 4
    assert forward["tensor", "all_gather"][0] == forward["tensor", "reduce_scatter"][0] == 2


def graphs_that_differ():
    listed = [graph_pass.Collective(kind, "all_gather", 8, False, 0) for kind in ("FSDP", "tensor")]
    mock.patch.object(graph_pass, "list_collectives", lambda graph: listed[:: 1 - 2 * dist.get_rank()]).start()
    with pytest.raises(RuntimeError, match="different orders"):
        graph_pass.GraphPass(checks_order=True)(torch.fx.Graph())


def test_ranks_whose_collectives_are_in_different_orders_stop():
    on_ranks(2, graphs_that_differ)


def refusals(mixtral, windowed):
    use_backend("eager")
    for options, message in [
        ({"enable_overlap": True}, "Add that"),
        ({"inspect_graph": True}, "no graph to show"),
        ({"fsdp_mode": "fast"}, "Use hooks or graph"),
        (GRAPH, "4 experts on 3 ranks, some own none"),
    ]:
        with pytest.raises(UsageError, match=message):
            load_model(mixtral, Layout(expert=3), **options)
    model = load_model(windowed, **GRAPH)
    with torch.no_grad():
        causal_lm_loss(model, flatten(EXAMPLES[:3]))
    with pytest.raises(UsageError, match="no rank can go on eagerly alone"):
        causal_lm_loss(model, flatten(EXAMPLES[:3]))


def test_what_cannot_be_one_graph_is_refused(saved):
    on_ranks(3, refusals, saved("mixtral"), saved("dense", attention_dropout=0.1))
