"""Under "auto" a card's backends are timed once, by one rank, and the answer is remembered."""

import os
import warnings
from unittest import mock

import pytest
import torch
from peft import LoraConfig

from moe_kernels import ExpertShapes, choice, trials
from moe_parallel import load_model
from moe_parallel.experts import backend
from moe_parallel.experts.module import sharded_experts
from tests.ranks import on_simulated_gpus
from tests.simulated_gpu.card import Card
from tests.train.jobs import job, write_rows


def backend_of(folder, lora=False, **options):
    config = LoraConfig(r=4, target_modules="all-linear") if lora else None
    [name] = {experts.backend for experts in sharded_experts(load_model(folder, peft_config=config, **options))}
    return name


def choices(folder, cache):
    os.environ["MOE_PARALLEL_CACHE"] = str(cache)
    mock.patch.object(choice, "check_itself", return_value=None).start()
    found = {"untimed": [backend_of(folder), backend_of(folder, lora=True)]}
    with mock.patch.object(backend, "time_backends", side_effect=torch.OutOfMemoryError("the card is full")):
        with warnings.catch_warnings(record=True, action="always") as caught:
            found["failed"] = backend_of(folder)
        found["warnings"] = [str(warning.message) for warning in caught if "timed" in str(warning.message)]
    with mock.patch.object(backend, "time_backends", return_value={"grouped_mm": 2.0, "triton": 1.0}) as timing:
        found["timed"] = [backend_of(folder), backend_of(folder), backend_of(folder, experts_backend="grouped_mm")]
        found["timings"] = [timing.call_count]
        backend_of(folder, max_tokens=64)
        found["timings"].append(timing.call_count)
    return found


def test_auto_takes_the_fastest_and_remembers_it(saved, tmp_path):
    first, second = on_simulated_gpus(Card(), 2, choices, saved("mixtral"), tmp_path)
    for found in (first, second):
        assert found["untimed"] == ["grouped_mm", "triton"]
        assert (found["failed"], found["timed"]) == ("grouped_mm", ["triton", "triton", "grouped_mm"])
    assert (first["timings"], second["timings"]) == ([1, 2], [0, 0])
    [warning] = first["warnings"]
    assert warning.endswith("the card is full")


def times():
    mock.patch.object(trials, "_PASSES", 1).start()
    mock.patch.object(choice, "check_itself", return_value=None).start()
    mock.patch("moe_kernels.triton_kernels.launch.is_interpreted", side_effect=[False] + [True] * 999).start()
    shapes = ExpertShapes(2, 16, 8, trains_weights=False, lora_ranks=(4, 4), lora_dropout=0.1)
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    seconds = choice.time_backends(torch.device("cuda", 0), torch.bfloat16, shapes, 8)
    torch.testing.assert_close((torch.get_rng_state(), torch.cuda.get_rng_state()), before)
    return seconds


def with_a_broken_kernel():
    def seconds_a_pass(name, *settings):
        return 1.0 if name == "grouped_mm" else int("no tile fits")

    mock.patch.object(choice, "seconds_a_pass", seconds_a_pass).start()
    with pytest.warns(UserWarning, match="The triton backend fails at these experts' shapes.*no tile fits"):
        return times()


def test_a_backend_that_fails_at_the_real_shapes_is_no_candidate():
    assert on_simulated_gpus(Card(), 1, with_a_broken_kernel) == [{"grouped_mm": 1.0}]


def test_timing_runs_both_backends_and_draws_no_random_number():
    [seconds] = on_simulated_gpus(Card(), 1, times)
    assert seconds.keys() == {"grouped_mm", "triton"}
    assert min(seconds.values()) > 0


def backends_of_a_run_and_its_resume(folder, data, out):
    mock.patch.object(choice, "check_itself", return_value=None).start()
    notices = []
    for steps, fastest in ((1, "grouped_mm"), (2, "triton")):
        with mock.patch.object(backend, "_fastest", return_value=fastest):
            flags = f"--max_steps {steps} --save_steps 1 --resume_from_checkpoint True --save_model False"
            notices.append(job(folder, data, out, flags)[1])
    return notices


def test_a_resumed_run_keeps_its_backend(saved, tmp_path):
    arguments = saved("mixtral", hidden_size=32), write_rows(tmp_path / "rows"), tmp_path / "out"
    first, resumed = on_simulated_gpus(Card(triton=False), 1, backends_of_a_run_and_its_resume, *arguments)[0]
    assert "experts use the grouped_mm backend" in first
    assert "experts use the grouped_mm backend" in resumed
    assert "Resumed from" in resumed
