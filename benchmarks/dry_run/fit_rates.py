"""Fitting the time model's rates to the steps that gpu.py has profiled on a card."""

import json
import re
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from dry_run.traced_steps import Case, step_counts
from moe_parallel.planner.gpus import Gpu, find_gpu
from moe_parallel.planner.timing import (
    RATES,
    Counts,
    Rates,
    Setting,
    StepCounts,
    as_compiled,
    kernel_seconds,
    step_time,
)

# A kernel belongs to the first part whose pattern its name matches. The loopback's copies stand in for the links.
_PARTS = {
    "attention": "flash|cudnn",
    "experts": "^(project|outer|_combine|_spread|_activate|_count)|GroupProblemShape|vectorized_gather",
    "loopback": "^Memcpy DtoD",
}
_BUSY_SHARE = 0.75  # of a step in which kernels run, from which the device and not the host bounds it


class Sample(NamedTuple):
    name: str
    setting: Setting
    step: StepCounts
    seconds: dict[str, float]  # in which each part's kernels ran, and of the whole step
    is_device_bound: bool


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
    case = Case(
        settings["examples"], settings["length"], settings["lora"], result["backend"], chunks=result.get("chunks", 1)
    )
    step = step_counts(case, result["layer_modes"], result["reshards"], gpu)
    seconds = dict.fromkeys(_PARTS, 0.0)
    for kernel, times in result["kernels"].items():
        if part := next((part for part, pattern in _PARTS.items() if re.search(pattern, kernel)), None):
            seconds[part] += times["seconds"]
    seconds["rest"] = result["device_seconds"] - sum(seconds.values())
    seconds["step"] = result["step_seconds"]
    # The copies take the place of the time on the links.
    step = StepCounts(step.layers, step.rest, activation_seconds=seconds.pop("loopback"))
    setting = Setting(gpu, compiled=is_compiled, on_flash_2=result["attention"] == "FlashAttention-2")
    return Sample(name, setting, step, seconds, result["device_seconds"] > _BUSY_SHARE * seconds["step"])


def predicted_seconds(sample: Sample, rates: Rates) -> dict[str, float]:
    """Return the time of each part's kernels, without the gaps between them, and the time of the whole step."""
    setting, step = sample.setting._replace(rates=rates), sample.step
    counts = Counts.sum([as_compiled(step.layers) if setting.compiled else step.layers, step.rest])
    parts = {
        "attention": Counts(attention_flops=counts.attention_flops),
        "experts": Counts(expert_flops=counts.expert_flops, expert_bytes=counts.expert_bytes),
        "rest": Counts(flops=counts.flops, bytes=counts.bytes, pointwise_bytes=counts.pointwise_bytes),
    }
    seconds = {part: kernel_seconds(own, setting) for part, own in parts.items()}
    return seconds | {"step": step_time(step, setting).seconds}


def fit(samples: list[Sample]) -> Rates:
    """Fit one rate after another, each to the part that shows it. A rate that no sample shows stays as it is."""
    rates, eager = RATES, [sample for sample in samples if not sample.setting.compiled]
    for field, part, among in (
        ("attention_share", "attention", [sample for sample in samples if not sample.setting.on_flash_2]),
        ("flash_2_share", "attention", [sample for sample in samples if sample.setting.on_flash_2]),
        ("expert_share", "experts", samples),
        ("pointwise_share", "rest", eager),
        ("sync_seconds", "step", [sample for sample in samples if sample.is_device_bound]),
        ("launch_seconds", "step", [sample for sample in eager if not sample.is_device_bound]),
    ):
        if among:
            rates = rates._replace(**{field: statistics.median(_solve(own, rates, field, part) for own in among)})
    return rates


def _solve(sample: Sample, rates: Rates, field: str, part: str) -> float:
    """Return the value of `field`, between 0 and 1, at which the model gives `part` its measured time."""
    low, high = 0.0, 1.0
    for _ in range(50):
        middle = (low + high) / 2
        is_too_slow = predicted_seconds(sample, rates._replace(**{field: middle}))[part] > sample.seconds[part]
        # A larger share makes a step faster, and more seconds make it slower.
        low, high = (middle, high) if is_too_slow == field.endswith("_share") else (low, middle)
    return middle


def print_fit(samples: list[Sample], rates: Rates) -> None:
    parts = list(samples[0].seconds)
    titles = " | ".join(f"{part}, measured | fitted" for part in parts)
    print(f"\nFitted: {rates}\n\n| ms | {titles} |\n|{'---|' * (1 + 2 * len(parts))}")
    for sample in samples:
        cells = [times[part] for part in parts for times in (sample.seconds, predicted_seconds(sample, rates))]
        print(f"| {sample.name} | {' | '.join(f'{1000 * seconds:,.0f}' for seconds in cells)} |")
