"""A step's micro-batches are merged into fewer, and the run is the same."""

import dataclasses
from unittest import mock

import torch
import torch.distributed as dist

from moe_parallel import Layout
from moe_parallel.options.optim import RouterOptions
from moe_parallel.planner import defaults
from moe_parallel.planner.memory_plan import plan_memory
from moe_parallel.planner.profile import ModelProfile, Workload
from moe_parallel.train.model.sharding import may_merge
from tests import tiny_models
from tests.ranks import on_ranks
from tests.train.jobs import EXACT, job, write_rows
from tests.train.resuming import history, stopped_job, weights

ACCUMULATED = "--per_device_train_batch_size 1 --gradient_accumulation_steps 4"
RUNS = {
    "batch": "--per_device_train_batch_size 4",
    "merged": ACCUMULATED,
    "apart": f"{ACCUMULATED} --merge_micro_batches False",
    "short": f"{ACCUMULATED} --max_seq_length 24",
    "aux": f"{ACCUMULATED} --router_aux_loss_coef 0.1",
}


def all_to_alls(folder, data, scratch):
    counts = {}
    for name, flags in RUNS.items():
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as start:
            job(folder, data, scratch / name, f"{EXACT} --max_steps 2 --learning_rate 1e-3 {flags}")
        counts[name] = start.call_count
    return counts


def test_accumulation_makes_the_all_to_alls_of_one_batch(saved, tmp_path):
    counts, other_rank = on_ranks(2, all_to_alls, saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path)
    assert counts == other_rank
    assert counts["merged"] == counts["batch"] < counts["short"] < counts["apart"] == 4 * counts["batch"]
    assert counts["aux"] == counts["apart"]
    for name in ("batch", "merged", "short"):
        torch.testing.assert_close(history(tmp_path / name), history(tmp_path / "apart"), rtol=1e-5, atol=0)
        torch.testing.assert_close(weights(tmp_path / name), weights(tmp_path / "apart"), rtol=0, atol=5e-5)


def test_a_model_that_cannot_pack_keeps_its_micro_batches():
    assert not may_merge(tiny_models.build("unpackable"), RouterOptions())


def test_micro_batches_are_merged_only_as_far_as_no_expert_is_recomputed():
    profile = ModelProfile(tiny_models.build("granite", num_hidden_layers=8))
    run = Workload(layout=Layout(expert=1), world_size=1, tokens=100, compute_dtype=torch.float32, device_type="cpu")
    run = dataclasses.replace(run, activation_checkpointing="auto")
    plans = [plan_memory(profile, run, int(2**26 * 0.7**power), merged_tokens=1600) for power in range(14)]
    assert list(dict.fromkeys(plan.tokens for plan in plans)) == [1600, 800, 400, 200, 100]
    keeping_experts = ("none", "projections", "selective")
    assert all(plan.fits and plan.describe().split()[0] in keeping_experts for plan in plans if plan.tokens > 100)


def test_a_step_that_is_merged_whole_is_planned_like_one_batch():
    profile = ModelProfile(tiny_models.build("granite"))
    batch = Workload(layout=Layout(expert=2), world_size=2, tokens=800, compute_dtype=torch.float32, device_type="cpu")
    accumulated = dataclasses.replace(batch, tokens=100, accumulation=8)
    assert plan_memory(profile, accumulated, 2**30, merged_tokens=800) == plan_memory(profile, batch, 2**30)


def resumed_with_more_memory(folder, data, scratch):
    flags = f"{EXACT} {ACCUMULATED} --max_steps 3 --learning_rate 1e-3 --resume_from_checkpoint True"
    plan = defaults.plan_memory
    with mock.patch.object(
        defaults, "plan_memory", lambda model, run, usable, most, host: plan(model, run, usable, most // 2, host)
    ):
        job(folder, data, scratch / "unbroken", flags)
        stopped_job(1, folder, data, scratch / "broken", flags)
    return job(folder, data, scratch / "broken", flags)[1]


def test_a_resumed_run_merges_as_it_did(saved, tmp_path):
    folder = saved("mixtral", router_jitter_noise=0.3)
    [notices] = on_ranks(1, resumed_with_more_memory, folder, write_rows(tmp_path / "rows"), tmp_path)
    assert "sequences of up to 26 tokens" in notices
    assert history(tmp_path / "broken") == history(tmp_path / "unbroken")
