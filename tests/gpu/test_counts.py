"""A step at Qwen3-30B-A3B's sizes keeps to its budgets, and the planner's counts are near the traced ones."""

import dataclasses
import json
from unittest import mock

import counts
import pytest
import torch
import torch.distributed as dist
from card.cases import list_cases
from dry_run import fit_rates, traced_steps, tracing
from dry_run.traced_steps import Case
from harness import loopback

from moe_parallel.experts import pipeline
from moe_parallel.planner.step_counts import count_step
from moe_parallel.planner.timing import RATES, Counts, Setting, StepCounts, step_time
from tests.marks import slow
from tests.ranks import on_simulated_gpus
from tests.simulated_gpu.card import Card


def as_rank_zero(function, *args):
    dist.destroy_process_group()
    loopback.join_as_rank_zero(counts.RANKS)
    return function(*args)


def traced(function, *args):
    return on_simulated_gpus(Card(marks_unwritten=False), 1, as_rank_zero, function, *args, end=False)[0]


def all_counts():
    found = {title: counts.counted(budget) for title, budget in counts.BUDGETS.items()}
    return found, counts.repeated_attentions(), planned_beside_traced(counts.LORA, "none")


@pytest.mark.slow
def test_every_count_is_within_its_budget():
    found, repeated_attentions, comparison = traced(all_counts)
    assert {title: count for title, count in found.items() if not 0 < count <= counts.BUDGETS[title].most} == {}
    assert repeated_attentions == 0
    assert_near(*comparison)


def what_a_copy_adds():
    before, combine = traced_steps.layer_work(counts.FULL, "none").total("experts"), pipeline._combine
    traced_steps._trace.cache_clear()
    mock.patch.object(pipeline, "_combine", lambda *args: combine(*args) or [t.clone() for t in args[-1]]).start()
    after = traced_steps.layer_work(counts.FULL, "none").total("experts")
    return after.launches - before.launches, after.bytes - before.bytes


@pytest.mark.slow
def test_a_planted_copy_is_counted():
    """Of the output, its input's gradient, and the routing weights' gradient."""
    assert traced(what_a_copy_adds) == (3, 2 * 4096 * (2 * 2048 * 2 + 8 * 4))


def planned_beside_traced(case, mode):
    planner, planned = traced_steps.plan_of(case, counts.GPU)
    run = dataclasses.replace(planned.run, layer_modes=(mode,) * case.layers, reshard_after_forward=True)
    analytic = count_step(planner.profile, run, counts.GPU)
    return analytic, traced_steps.step_counts(case, run.layer_modes, True, counts.GPU)


def assert_near(planned, found):
    # The trace has the update of a layer's weights in that layer.
    totals = [Counts.sum([step.layers, step.rest])._asdict() for step in (planned, found)]
    assert totals[0] == pytest.approx(totals[1], rel=0.2)
    for name in ("all_to_all_seconds", "fsdp_seconds"):
        assert getattr(planned, name) == pytest.approx(getattr(found, name), rel=0.05)
    seconds = [step_time(step, Setting(counts.GPU)).seconds for step in (planned, found)]
    assert seconds[0] == pytest.approx(seconds[1], rel=0.05)


@pytest.mark.parametrize(
    ("case", "mode"),
    [
        slow(Case(backend="triton"), "none"),
        slow(Case(examples=4, backend="triton"), "selective"),
        slow(Case(examples=4, backend="triton", chunks=3), "projections"),
        slow(Case(length=8192, backend="triton"), "attention"),
        slow(Case(length=512, lora=True), "full"),
    ],
    ids=str,
)
def test_the_planners_counts_are_near_the_traced_ones(case, mode):
    assert_near(*traced(planned_beside_traced, case, mode))


def fitted(path):
    """To a card on which each part has another speed than is assumed, with a step that the host bounds."""
    real = RATES._replace(expert_share=0.5, attention_share=0.4, pointwise_share=0.6)
    real = real._replace(launch_seconds=2 * RATES.launch_seconds, sync_seconds=0.5 * RATES.sync_seconds)
    cases, modes, lines = {case.name: case for case in list_cases(False, 4096)}, ["none"] * 48, []
    for name, examples in (("qwen3-4k-full-eager", 1), ("qwen3-4x4k-full-eager-grouped_mm", 4)):
        step = traced_steps.step_counts(traced_steps.Case(examples, backend="grouped_mm"), modes, True, counts.GPU)
        step = StepCounts(step.layers, step.rest, activation_seconds=0.01)
        seconds = fit_rates.predicted_seconds(fit_rates.Sample(name, Setting(counts.GPU), step, {}, False), real)
        kernels = {"cudnn_sdpa": seconds["attention"], "project_up": seconds["experts"], "Memcpy DtoD": 0.01}
        result = {"case": name, "settings": cases[name].settings, "machine": "NVIDIA H100 80GB HBM3, torch 2.13"}
        result |= {"backend": "grouped_mm", "attention": "cuDNN", "layer_modes": modes, "reshards": True}
        result["kernels"] = {kernel: {"seconds": time} for kernel, time in kernels.items()}
        result |= {"device_seconds": sum(kernels.values()) + seconds["rest"], "step_seconds": seconds["step"]}
        lines.append(json.dumps(result))
    path.write_text("\n".join(lines))
    return fit_rates.fit(fit_rates.read_samples(path, counts.RANKS)), real


@pytest.mark.slow
def test_a_fit_finds_the_rates_that_made_the_times(tmp_path):
    found, real = traced(fitted, tmp_path / "results.jsonl")
    assert found == pytest.approx(real)


def syncs_by_the_tracer_and_by_the_card():
    from tests.simulated_gpu.native import state

    x, found = torch.ones(4, device="cuda"), []
    blocking = [x.tolist, x.nonzero, lambda: x[x > 0], lambda: torch.ones(4).copy_(x), lambda: torch.ones(4).cuda()]
    for run in (*blocking, x.sum, lambda: torch.ones(4).pin_memory().cuda(non_blocking=True)):
        before = state.host_syncs
        with tracing.dry_run() as events:
            run()
        found.append((sum(event.kind == "sync" for event in events), state.host_syncs - before))
    return found


def test_the_tracer_sees_the_syncs_that_the_card_does():
    assert traced(syncs_by_the_tracer_and_by_the_card) == [(1, 1)] * 5 + [(0, 0)] * 2
