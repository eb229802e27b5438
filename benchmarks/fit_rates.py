"""Fitting the time model's rates to the steps that gpu.py has timed on a card."""

import json
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from traced_steps import Case, step_counts

from moe_parallel.planner.gpus import Gpu, find_gpu
from moe_parallel.planner.timing import RATES, Counts, Rates, Setting, kernel_seconds


class Sample(NamedTuple):
    name: str
    gpu: Gpu
    counts: Counts  # of a whole step
    device_seconds: float  # in which a kernel ran
    host_seconds: float


def read_samples(path: Path, ranks: int) -> list[Sample]:
    """The eager steps at real sizes on a card that is listed, each with its traced counts."""
    try:
        results = {result["case"]: result for result in map(json.loads, path.read_text().splitlines())}
    except (OSError, ValueError, KeyError) as error:
        raise SystemExit(f"error: {path} is not a results.jsonl of benchmarks/gpu.py: {error}") from error
    samples = []
    for name, result in results.items():
        settings, gpu = result["settings"], find_gpu(result.get("machine", "").replace(",", " "))
        if gpu and _is_traceable(result) and settings.get("ranks", ranks) == ranks:
            case = Case(settings["examples"], settings["length"], settings["lora"], result["backend"])
            step = step_counts(case, result["layer_modes"], result["reshards"], gpu)
            counts = Counts.sum([step.layers, step.rest])
            samples.append(Sample(name, gpu, counts, result["device_seconds"], result["host_seconds"]))
    if not samples:
        raise SystemExit(f"error: {path} has no profiled eager step of Qwen3. Run benchmarks/gpu.py --part 1 on a GPU.")
    return samples


def _is_traceable(result: dict[str, Any]) -> bool:
    settings = result["settings"]
    is_eager_qwen3 = settings.get("model") == "qwen3" and not settings.get("compiled") and not settings["tiny"]
    return is_eager_qwen3 and "device_seconds" in result and result.get("backend") in ("grouped_mm", "triton")


def fit(samples: list[Sample]) -> Rates:
    """One factor for the matmuls and the memory together, since a few steps cannot tell them apart, and the host's."""
    slowdowns = []
    for sample in samples:
        attention = busy_seconds(sample._replace(counts=Counts(attention_flops=sample.counts.attention_flops)), RATES)
        slowdowns.append((sample.device_seconds - attention) / (busy_seconds(sample, RATES) - attention))
    slowdown = statistics.median(slowdowns)
    return RATES._replace(
        matmul_share=RATES.matmul_share / slowdown,
        bandwidth_share=RATES.bandwidth_share / slowdown,
        launch_seconds=statistics.median(sample.host_seconds / sample.counts.launches for sample in samples),
    )


def busy_seconds(sample: Sample, rates: Rates) -> float:
    """What the profiler would show: the kernels, and not the gaps between them."""
    return kernel_seconds(sample.counts._replace(launches=0, collectives=0), Setting(sample.gpu, rates=rates))


def print_fit(samples: list[Sample], rates: Rates) -> None:
    print(f"\nFitted: {rates}\n\n| ms | device, measured | fitted | host, measured | fitted |\n|{'---|' * 5}")
    for sample in samples:
        device = sample.device_seconds, busy_seconds(sample, rates)
        host = sample.host_seconds, sample.counts.launches * rates.launch_seconds
        print(f"| {sample.name} | {' | '.join(f'{1000 * seconds:,.0f}' for seconds in (*device, *host))} |")
