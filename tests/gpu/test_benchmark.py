"""benchmarks/gpu.py, at toy sizes."""

import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

import gpu
import pytest
import torch
import torch.distributed as dist
from card import checks
from card.cases import PARTS, Case, list_cases
from card.steps import summarize_trace
from harness import loopback
from harness.random_weights import fill_randomly, give_routers_distinct_rows
from harness.shapes import released_config
from harness.sharding import shard_by_options

from moe_kernels import grouped_mm
from moe_parallel.experts.module import sharded_experts
from moe_parallel.models.shrink import shrunk
from moe_parallel.options.layout import KernelOptions
from moe_parallel.options.run import Options
from tests.cli.processes import PIPES, finish
from tests.paths import ROOT
from tests.ranks import on_ranks, require_simulated_gpu
from tests.simulated_gpu.card import Card
from tests.simulated_gpu.commands import run_on_cards

COMMAND = [sys.executable, str(ROOT / "benchmarks/gpu.py")]
# One case for each function and each part.
SAMPLE = [
    "qwen3-4k-lora-compiled",
    "script-over-nccl",
    "one-gpu-lora-peft",
    "gpu-tests",
    "kernels-qwen3-ours-triton",
    "kernels-qwen3-peer-transformers",
    "attention-kernels",
    "tiles-qwen3",
    "gpt-oss-4k-full-eager",
    "qwen3.5-verify",
    "gpt-oss-24gb",
]
NOT_NEEDED = ("fire", "datasets", "xdist", "trl")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "simulated"])
def test_every_part_runs_with_few_packages_and_no_network(tmp_path, monkeypatch, device):
    # On the CPU, for the simulated card has a sitecustomize of its own.
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({NOT_NEEDED}))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = [*COMMAND, "--tiny", "--store", tmp_path, "--output", tmp_path / "out", "--case", *SAMPLE]
    if device == "cpu":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        done = finish(*command)
    else:
        require_simulated_gpu()
        done = run_on_cards(Card(), command, timeout=1200, **PIPES)
    results = gpu.read_results(tmp_path / "out/results.jsonl")
    assert {name: result.get("log", "ok") for name, result in results.items()} == dict.fromkeys(SAMPLE, "ok")
    assert (done.returncode, {result["part"] for result in results.values()}) == (0, set(PARTS))
    step = results[SAMPLE[0]]
    assert min(step[key] for key in ("tokens_per_second", "mfu", "peak_bytes", "estimated_peak_bytes")) > 0
    assert (step["compilations"], step["backend"]) == (1, "grouped_mm" if device == "cpu" else "triton")
    assert bool(results["tiles-qwen3"]["timings"]) == ("timings" in results["attention-kernels"]) == (device != "cpu")
    assert f"| {SAMPLE[0]} | {step['tokens_per_second']:,.0f} |" in done.stdout
    assert {"x", "routing", "up.a", "down.b"} < results[SAMPLE[4]]["problems"]["LoRA, skewed"]["errors"].keys()


@pytest.mark.slow
def test_a_case_that_hangs_or_fails_costs_only_itself(tmp_path):
    settings = {"model": "qwen3", "contender": "grouped_mm", "is_peer": False, "tokens": 8, "tiny": True}
    cases = [
        Case("slow", 2, "kernels", settings, seconds=0.1),
        Case("broken", 2, "kernels", settings | {"contender": "nonsense"}),
        Case("absent", 2, "kernels", settings, package="no_such_package"),
        Case("right", 2, "kernels", settings),
    ]
    gpu.run_part(cases, 600, dict(os.environ), path := tmp_path / "results.jsonl")
    gpu.run_part(cases[-1:], 1, dict(os.environ), path)
    lines = list(map(json.loads, path.read_text().splitlines()))
    assert [line["status"] for line in lines] == ["timed out", "failed", "not installed", "ok", "out of time"]
    assert "There is no experts backend 'nonsense'" in lines[1]["log"]


def test_a_second_run_of_the_same_code_leaves_out_what_has_passed_whatever_its_output(tmp_path, monkeypatch):
    cases, asked = list_cases(True, 4096), []

    def run_part(cases, seconds, environment, path):
        asked.append([case.name for case in cases])
        with path.open("a") as file:
            for case in cases:
                status = "failed" if case.name == "gpt-oss-verify" else "ok"
                file.write(json.dumps({"case": case.name, "status": status, "settings": case.settings}) + "\n")

    monkeypatch.setattr(gpu, "run_part", run_part)
    monkeypatch.setattr(gpu.signal, "signal", lambda number, handler: None)
    codes = []
    runs = [("old", "--part", "2"), ("old", "--part", "2"), ("old", "--case", "qwen3.5-v*"), ("new", "--part", "2")]
    for number, (source, *extra) in enumerate(runs):
        monkeypatch.setattr(gpu, "source_fingerprint", lambda source=source: source)
        folders = ["--store", str(tmp_path), "--output", str(tmp_path / str(number))]
        monkeypatch.setattr(sys, "argv", ["gpu.py", "--tiny", *folders, *extra])
        codes.append(gpu.main())
    whole_part = [case.name for case in cases if case.part == 2]
    assert asked == [whole_part, ["gpt-oss-verify"], ["qwen3.5-verify"], whole_part]
    assert codes == [1, 1, 0, 1]
    assert list(gpu.read_results(tmp_path / "1/results.jsonl")) == whole_part


def test_the_headline_comes_first():
    first, *others = list_cases(False, 4096)[:5]
    defaults = {"compiled": KernelOptions.torch_compile, "backend": KernelOptions.experts_backend}
    assert first.settings.items() >= {"model": "qwen3", "examples": 4, "length": 4096, **defaults}.items()
    assert [case.function for case in others] == ["our_steps", "peft_steps", "peft_steps", "script_run"]


def test_kernels_that_overlap_count_once_and_the_hosts_waits_not_at_all():
    def event(category, name, start, length):
        return {"cat": category, "name": name, "ts": start * 1e6, "dur": length * 1e6}

    events = [event("kernel", "mm", 0, 4), event("kernel", "copy", 1, 1), event("kernel", "mm", 6, 2), {"name": "?"}]
    events += [event("cuda_runtime", "cudaLaunchKernel", 0, 1), event("cuda_runtime", "cudaStreamSynchronize", 1, 3)]
    events += [event("cuda_driver", "cuLaunchKernel", 4, 1), event("cuda_driver", "cuLaunchKernel", 5, 5)]  # blocked
    summary = summarize_trace(events, 10, ("kernel",))
    assert (summary["device_seconds"], summary["host_seconds"], summary["kernel_launches"]) == (6, 3, 3)
    assert summary["kernels"] == {"mm": {"launches": 2, "seconds": 6}, "copy": {"launches": 1, "seconds": 1}}
    assert "saw no kernel" in summarize_trace([], 10, ("kernel",))["summary"]


def looped_back():
    dist.destroy_process_group()
    loopback.join_as_rank_zero(3)
    own, gathered, scattered, received = torch.arange(6.0), torch.empty(18), torch.empty(2), torch.empty(6)
    dist.all_gather_into_tensor(gathered, own)
    dist.reduce_scatter_tensor(scattered, own)
    dist.all_to_all_single(received, own, [1, 2, 3], [1, 2, 3])
    return [tensor.tolist() for tensor in (gathered.view(3, 6), scattered, received)]


def test_the_loopback_repeats_its_shard_and_returns_what_is_sent():
    [(gathered, scattered, received)] = on_ranks(1, looped_back, end=False)
    assert gathered == 3 * [[0, 1, 2, 3, 4, 5]]
    assert (scattered, received) == ([0, 1], [0, 1, 2, 3, 4, 5])


def pairs_of_each_expert(folder):
    dist.destroy_process_group()
    loopback.join_as_rank_zero(8)
    options = Options.of(model_name_or_path=folder, load_model_dtype="float32", mixed_precision="no")
    model, chosen = fill_randomly(shard_by_options(options, folder, torch.device("cpu"))), []
    give_routers_distinct_rows(model, torch.device("cpu"))
    sharded_experts(model)[0].register_forward_pre_hook(lambda module, args: chosen.append(args[1]))
    with mock.patch.object(grouped_mm, "forward", wraps=grouped_mm.forward) as forward:
        model(input_ids=torch.arange(512)[None], use_cache=False)
    # Every choice comes back as one of this rank's two experts.
    ends = forward.call_args_list[0].args[1].ends
    assert ends.tolist() == [int((chosen[0] % 2 == 0).sum()), chosen[0].numel()]
    return torch.bincount(chosen[0].flatten(), minlength=16), (chosen[0] % 2).float().std(1).mean()


@pytest.mark.parametrize("model", ["qwen3", "gpt-oss"])
def test_the_looped_back_routing_is_even(tmp_path, model):
    config = shrunk(released_config(model), {r"^num_(local_)?experts$": 16, "num_experts_per_tok": 4})
    config.update({"hidden_size": 512, "vocab_size": 4096})
    config.save_pretrained(tmp_path)
    [(pairs, spread_within_a_token)] = on_ranks(1, pairs_of_each_expert, str(tmp_path), end=False)
    assert pairs.tolist() == pytest.approx(16 * [512 * 4 / 16], rel=0.3)
    assert spread_within_a_token > 0.3


def test_tests_that_have_passed_are_not_run_again():
    figures = {}
    progress = checks._Progress(lambda **values: figures.update(values), float("inf"), ["first"])
    items = [SimpleNamespace(nodeid=name) for name in ("first", "second")]
    assert [progress.pytest_runtest_protocol(item) for item in items] == [True, None]
    progress.pytest_runtest_logreport(
        SimpleNamespace(nodeid="second", when="call", passed=True, failed=False, outcome="passed")
    )
    assert (figures["passed"], figures["summary"]) == (["first", "second"], "2 passed")
