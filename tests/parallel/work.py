"""Counting the work that a step repeats in its backward."""

from collections import Counter
from unittest import mock

import torch

from moe_kernels import grouped_mm
from moe_parallel import causal_lm_loss
from moe_parallel.data.batching.loader import flatten
from tests.reference import make_examples


def count_work(model):
    """The all-to-alls, dispatch plans and passes over the experts that really run, in the forward and the backward."""
    counts, backend = Counter(), grouped_mm.forward

    def forward(x, pairs, experts, saved, output):
        counts.update(["up", "down"] if output else ["up"])
        return backend(x, pairs, experts, saved, output)

    work = []
    batch = flatten(make_examples(8, seed=5))
    for run in (lambda: work.append(causal_lm_loss(model, batch)[0]), lambda: work.pop(0).backward()):
        with mock.patch.object(grouped_mm, "forward", forward), torch.profiler.profile() as profile:
            run()
        # An operation that a recompute leaves out is called too, but has nothing below it.
        names = Counter(event.name for event in profile.events())
        kinds = {"all-to-all": "c10d::alltoall_base_", "plan": "aten::tril", "sum": "aten::embedding_bag"}
        work.append({**counts, **{kind: names[name] for kind, name in kinds.items() if names[name]}})
        counts.clear()
    return work


def assert_work(work, mode, layers, chunks=1):
    # The backward's sums are of the rows' and the routing weights' gradients. There is no second combine.
    forward = {"all-to-all": 1 + 2 * chunks, "plan": 1, "up": chunks, "down": chunks, "sum": 1}
    backward = {"all-to-all": 2 * chunks, "sum": 2} | ({"up": chunks} if mode == "full" else {})
    assert work == [{kind: layers * count for kind, count in part.items()} for part in (forward, backward)]
