"""Fitting the time model's rates to the steps that gpu.py has profiled on a card."""

import json
import re
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from traced_steps import Case, step_counts

from moe_parallel.planner.gpus import Gpu, find_gpu
from moe_parallel.planner.timing import RATES, Counts, Rates, Setting, as_compiled, kernel_seconds

# A kernel belongs to the first part whose pattern its name matches. The loopback's copies stand in for the links.
_PARTS = {
    "attention": "flash|cudnn",
    "experts": "^(project|outer|_combine|_spread|_activate|_count)|GroupProblemShape|vectorized_gather",
    "loopback": "^Memcpy DtoD",
}
_FITTED_PARTS = ("attention", "experts", "rest")


class Sample(NamedTuple):
    name: str
    setting: Setting
    counts: Counts  # of a whole step
    seconds: dict[str, float]  # in which each part's kernels ran
    seconds_a_launch: float | None  # on the host, if the layers were eager


def read_samples(path: Path, ranks: int) -> list[Sample]:
    """Return the steps of Qwen3 at real sizes on a card that is listed, each with its traced counts."""
    try:
        results = {result["case"]: result for result in map(json.loads, path.read_text().splitlines())}
    except (OSError, ValueError, KeyError) as error:
        raise SystemExit(f"error: {path} is not a results.jsonl of benchmarks/gpu.py: {error}") from error
    samples = []
    for name, result in results.items():
        gpu = find_gpu(result.get("machine", "").replace(",", " "))
        if gpu and _is_traceable(result) and result["settings"].get("ranks", ranks) == ranks:
            samples.append(_sample(name, result, gpu))
    if not samples:
        raise SystemExit(f"error: {path} has no profiled step of Qwen3. Run benchmarks/gpu.py --part 1 on a GPU.")
    return samples


def _is_traceable(result: dict[str, Any]) -> bool:
    is_qwen3 = result["settings"].get("model") == "qwen3" and not result["settings"]["tiny"]
    return is_qwen3 and "device_seconds" in result and result.get("backend") in ("grouped_mm", "triton")


def _sample(name: str, result: dict[str, Any], gpu: Gpu) -> Sample:
    settings, is_compiled = result["settings"], bool(result.get("compilations"))
    case = Case(settings["examples"], settings["length"], settings["lora"], result["backend"])
    step = step_counts(case, result["layer_modes"], result["reshards"], gpu)
    counts = Counts.sum([as_compiled(step.layers) if is_compiled else step.layers, step.rest])
    seconds = dict.fromkeys(_PARTS, 0.0)
    for kernel, times in result["kernels"].items():
        if part := next((part for part, pattern in _PARTS.items() if re.search(pattern, kernel)), None):
            seconds[part] += times["seconds"]
    seconds["rest"] = result["device_seconds"] - sum(seconds.values())
    # The profiler slows the host, whose time cannot be more than that of a step without it.
    host = None if is_compiled else min(result["host_seconds"], result["step_seconds"]) / counts.launches
    return Sample(name, Setting(gpu, on_flash_2=result["attention"] == "FlashAttention-2"), counts, seconds, host)


def predicted_seconds(sample: Sample, rates: Rates) -> dict[str, float]:
    """Return what the profiler would show for each part: the kernels, and not the gaps between them."""
    counts = sample.counts._replace(launches=0, collectives=0)
    parts = {
        "attention": Counts(attention_flops=counts.attention_flops),
        "experts": Counts(expert_flops=counts.expert_flops, expert_bytes=counts.expert_bytes),
        "rest": counts._replace(attention_flops=0, expert_flops=0, expert_bytes=0),
    }
    return {part: kernel_seconds(own, sample.setting._replace(rates=rates)) for part, own in parts.items()}


def fit(samples: list[Sample]) -> Rates:
    """Dense matmuls and the memory get one factor, since a few steps cannot tell them apart."""

    def slowdown(part: str, among: list[Sample]) -> float:
        ratios = [sample.seconds[part] / predicted_seconds(sample, RATES)[part] for sample in among]
        return statistics.median(ratios or [1.0])

    on_flash_2 = [sample for sample in samples if sample.setting.on_flash_2]
    rates = RATES._replace(
        matmul_share=RATES.matmul_share / slowdown("rest", samples),
        bandwidth_share=RATES.bandwidth_share / slowdown("rest", samples),
        attention_share=RATES.attention_share / slowdown("attention", [s for s in samples if s not in on_flash_2]),
        flash_2_share=RATES.flash_2_share / slowdown("attention", on_flash_2),
        launch_seconds=min((s.seconds_a_launch for s in samples if s.seconds_a_launch), default=RATES.launch_seconds),
    )
    return rates._replace(expert_share=statistics.median(_expert_share(sample, rates) for sample in samples))


def _expert_share(sample: Sample, rates: Rates) -> float:
    """Return the share that explains the experts' time beyond that of their bytes."""
    of_bytes = kernel_seconds(Counts(expert_bytes=sample.counts.expert_bytes), sample.setting._replace(rates=rates))
    return sample.counts.expert_flops / (sample.setting.gpu.teraflops * 1e12 * (sample.seconds["experts"] - of_bytes))


def print_fit(samples: list[Sample], rates: Rates) -> None:
    titles = " | ".join(f"{part}, measured | fitted" for part in _FITTED_PARTS)
    print(f"\nFitted: {rates}\n\n| ms | {titles} |\n|{'---|' * 7}")
    for sample in samples:
        cells = [times[part] for part in _FITTED_PARTS for times in (sample.seconds, predicted_seconds(sample, rates))]
        print(f"| {sample.name} | {' | '.join(f'{1000 * seconds:,.0f}' for seconds in cells)} |")
