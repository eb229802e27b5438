"""Count what the script's step does on a GPU, at the sizes of Qwen3-30B-A3B on 8 H100s, and predict its time.

    python benchmarks/counts.py              # the counts beside their budgets, and the predicted speed
    python benchmarks/counts.py --kernels    # also a layer's kernels by name
    python benchmarks/counts.py --fit results/results.jsonl    # predict at the rates that gpu.py has found on a card

It needs no GPU: with none, it runs on the simulated one. The counts are of the real step. The times are a model's.
"""

import argparse
import dataclasses
import os
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from dry_run.fit_rates import fit, print_fit, read_samples
from dry_run.traced_steps import Case, Work, layer_work, plan_of, step_counts, work_beside_layers
from harness import loopback

from moe_parallel.planner.gpus import GPUS
from moe_parallel.planner.timing import RATES, Rates, Setting, expected_imbalance, step_time
from moe_parallel.train.layout_search import Candidate

RANKS, GPU, GB = 8, GPUS["H100"], 1e9
FULL, LORA = Case(backend="grouped_mm"), Case(lora=True)
GPT_OSS = Case(backend="triton", model="gpt-oss")
# For full training, "auto" times the two backends on the card.
PREDICTED = {
    "Full, 4k, grouped_mm": FULL,
    "Full, 4k, triton": Case(backend="triton"),
    "Full, 4 x 4k, grouped_mm": Case(examples=4, backend="grouped_mm"),
    "Full, 4 x 4k, triton": Case(examples=4, backend="triton"),
    "LoRA, 4k": LORA,
    "Full, one example of 512": Case(length=512, backend="grouped_mm"),
}
# What others have measured on an H100: 294 TFLOP/s for FlashAttention-2, and about 500 for a whole layer of experts.
# No one has published the rest, so this takes pointwise work to run at the memory's speed, and the host to be fast.
PUBLISHED_RATES = Rates(
    expert_share=0.57, flash_2_share=0.297, pointwise_share=0.82, launch_seconds=25e-6, sync_seconds=150e-6
)


class Budget(NamedTuple):
    case: Case
    measure: Callable[[Work, Work], float]  # from a layer's work, and from the whole step's
    most: float


BUDGETS = {
    "A layer's kernels, full": Budget(FULL, lambda layer, _: layer.total().launches, 155),
    "A layer's kernels, LoRA": Budget(LORA, lambda layer, _: layer.total().launches, 208),
    "Around the experts: kernels that are no matmul": Budget(
        FULL, lambda layer, _: layer.total("experts", "other").launches, 40
    ),
    "Around the experts: GB, full on grouped_mm": Budget(
        FULL, lambda layer, _: layer.total("experts", "other").bytes / GB, 2.9
    ),
    "Around the experts: GB, LoRA on triton": Budget(
        LORA, lambda layer, _: layer.total("experts", "other").bytes / GB, 1.2
    ),
    "Norms, RoPE and other dense pointwise work: GB": Budget(
        FULL, lambda layer, _: layer.total("dense", "other").bytes / GB, 2.5
    ),
    "A layer's host syncs": Budget(FULL, lambda layer, _: layer.total(kinds="sync").events, 1),
    "A layer's GB sent": Budget(FULL, lambda layer, _: layer.total(kinds="collective").bytes / GB, 0.5),
    "GPT-OSS-20B, a layer's attention: GB, with the flash kernel's own": Budget(
        GPT_OSS, lambda layer, _: layer.total("attention").bytes / GB, 1
    ),
    "GPT-OSS-20B, a layer's experts: GB, with the matmuls' own": Budget(
        GPT_OSS, lambda layer, _: layer.total("experts", "matmul other").bytes / GB, 4
    ),
    "A step's loss: GB, full": Budget(FULL, lambda _, step: step.total("loss", "other").bytes / GB, 12),
    "A step's loss: GB, LoRA": Budget(LORA, lambda _, step: step.total("loss", "other").bytes / GB, 4),
    "A step's optimizer and norm: kernels": Budget(FULL, lambda _, step: step.total("optimizer").launches, 110),
}


def counted(budget: Budget) -> float:
    """Return the count that the budget limits, for eager layers with no activation checkpointing."""
    layer, layers = layer_work(budget.case, "none"), budget.case.layers
    return budget.measure(layer, work_beside_layers(budget.case).plus(layer, layers))


def repeated_attentions() -> int:
    case = Case(length=16384)
    return modes_of(plan_of(case, GPU)[1], case).count("full")


def modes_of(planned: Candidate, case: Case) -> list[str]:
    return [planned.run.mode_of(number) for number in range(case.layers)]


def print_budgets() -> None:
    print("| at 4k tokens | count | budget |\n|---|---|---|")
    for title, budget in BUDGETS.items():
        print(f"| {title} | {counted(budget):.3g} | {budget.most:g} |", flush=True)
    print(f"| Attentions that a step repeats at 16k tokens | {repeated_attentions()} | 0 |")


def print_kernels() -> None:
    for title, case in (("Full", FULL), ("LoRA", LORA), ("GPT-OSS-20B", GPT_OSS)):
        print(f"\n| a layer: {title} | part | calls | GB | TFLOP |\n|---|---|---|---|---|")
        kernels = layer_work(case, "none").by_kernel()
        for (part, name), total in sorted(kernels.items(), key=lambda item: (item[0][0], -item[1].bytes)):
            print(f"| {name} | {part} | {total.events:g} | {total.bytes / GB:.3f} | {total.flops / 1e12:.3f} |")


def print_predictions(rates: Rates) -> None:
    # Whether the layers are compiled, whether attention is FlashAttention-2, and the rates.
    settings = {
        "published rates, FlashAttention-2": (True, True, PUBLISHED_RATES),
        "eager": (False, False, rates),
        "compiled, FlashAttention-2": (True, True, rates),
        "compiled": (True, False, rates),
    }
    print(
        f"\n| predicted tokens/s a GPU (MFU) | recompute; chunks | {' | '.join(settings)} | by `plan` |\n|{'---|' * 7}"
    )
    for title, case in PREDICTED.items():
        planner, planned = plan_of(dataclasses.replace(case, chunks="auto"), GPU)
        case = dataclasses.replace(case, chunks=planned.run.dispatch_chunks)
        modes = modes_of(planned, case)
        step = step_counts(case, modes, planned.run.reshard_after_forward, GPU)
        imbalance = expected_imbalance(planner.sizes.experts, RANKS, placed=True)
        times = [step_time(step, Setting(GPU, imbalance, *setting)).seconds for setting in settings.values()]
        cells = [
            f"{round(case.examples * case.length / time, -2):,.0f} ({planned.mfu * planned.step_seconds / time:.0%})"
            for time in (*times, planned.step_seconds)
        ]
        recompute = ", ".join(f"{mode} in {count}" for mode, count in Counter(modes).items())
        print(f"| {title} | {recompute}; {case.chunks} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kernels", action="store_true", help="also list a layer's kernels")
    parser.add_argument("--fit", type=Path, help="a results.jsonl of gpu.py, to fit the time model's rates to")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        paths = [str(Path(__file__).resolve().parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        simulator = [sys.executable, "-m", "tests.simulated_gpu", "--lazy_memory"]
        command = [*simulator, sys.executable, *sys.argv]
        os.execve(sys.executable, command, os.environ | {"PYTHONPATH": os.pathsep.join(paths)})
    loopback.join_as_rank_zero(RANKS)
    samples = read_samples(arguments.fit, RANKS) if arguments.fit else []
    rates = fit(samples) if samples else RATES
    print_budgets()
    if arguments.kernels:
        print_kernels()
    if samples:
        print_fit(samples, rates)
    print_predictions(rates)


if __name__ == "__main__":
    main()
