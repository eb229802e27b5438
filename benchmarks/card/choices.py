"""The cases of gpu.py that compare what a run chooses among: the attention kernels, and the experts' tile configs."""

import dataclasses
import random
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from card.contenders import make_problem, ours
from card.kernels import RANKS, SHAPES, TINY_SHAPE, TINY_TOKENS, measure
from card.steps import Report
from moe_kernels import Experts, WeightFormat
from moe_kernels.trials import random_weight
from moe_parallel.distributed.devices import default_device_type
from moe_parallel.models.attention import choice

HEADS = {"qwen3": choice.Heads(32, 4, 128), "gpt-oss": choice.Heads(64, 8, 64)}
_MATMULS = 7  # two in attention's forward, and five in its backward


def _random_lengths(shortest: int, longest: int) -> list[int]:
    """Return seeded lengths that fill 16,384 tokens."""
    draw, lengths = random.Random(0), list[int]()
    while room := 16384 - sum(lengths):
        lengths.append(min(draw.randint(shortest, longest), room))
    return lengths


BATCHES = {
    "4 x 4k": [4096] * 4,
    "one of 16k": [16384],
    "2k to 8k": _random_lengths(2048, 8192),
    "100 to 4k": _random_lengths(100, 4096),
    "100 to 330": _random_lengths(100, 330),
}


def attention_kernels(report: Report, folder: Path, *, tiny: bool) -> None:
    """Check each candidate, and time its forward and backward on packed batches."""
    device, rows = torch.device(default_device_type()), {}
    if device.type != "cuda":
        report(summary="these kernels need a GPU")
        return
    for model, heads in {"tiny": choice.Heads(4, 2, 16)}.items() if tiny else HEADS.items():
        kernels = choice.usable_kernels(heads, device, torch.bfloat16)
        for name, lengths in {"short": [40, 9]}.items() if tiny else BATCHES.items():
            flops = _MATMULS * heads.queries * heads.size * sum(length**2 for length in lengths)
            for title, seconds in choice.time_kernels(kernels, heads, lengths, device, torch.bfloat16).items():
                rows[f"{model}, {name}, {title}"] = {"seconds": seconds, "flops_per_second": flops / seconds}
            report(timings=rows)


def tile_configs(report: Report, folder: Path, *, model: str, tokens: int, quantized: bool, tiny: bool) -> None:
    """Tune the `triton` backend at a rank's shapes, check its gradients, and list each candidate's time."""
    from moe_kernels.triton_kernels import tuning

    device = torch.device(default_device_type())
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    shape, tokens = (TINY_SHAPE, TINY_TOKENS) if tiny else (SHAPES[model], tokens)
    problem = make_problem(shape, RANKS, tokens, False, quantized, device, dtype)
    if quantized:
        problem = dataclasses.replace(problem, experts=_in_mxfp4(problem.experts, dtype, device))
    forward = ours("triton", problem)
    with mock.patch.object(tuning, "FEWEST_ROWS_TO_TUNE", 1):
        figures = measure(problem, forward, rounds=1 if tiny else 3, repeats=1 if tiny else 10)
    rows: dict[str, Any] = {}
    for (kernel, _, *constants), tuned in tuning.TUNED.items():
        sizes: Any = dict(constants)  # type: ignore[arg-type]
        inputs, outputs = sizes.get("K", sizes.get("M")), sizes["N"] * (2 if kernel == "project_up" else 1)
        for name, milliseconds in tuned.milliseconds.items():
            title = str(name).removeprefix("Config")
            rows[f"{kernel} {inputs} x {outputs}{' in MXFP4' if sizes.get('FORMAT') else ''}, {title}"] = {
                "seconds": milliseconds / 1000,
                "flops_per_second": 2000 * problem.num_pairs * inputs * outputs / milliseconds,
            }
    report(timings=rows, problems={"LoRA" if quantized else "full": figures})


def _in_mxfp4(experts: Experts, dtype: torch.dtype, device: torch.device) -> Experts:
    form, generator = WeightFormat("e2m1", (1, 32), torch.float8_e8m0fnu, dtype), torch.Generator(device).manual_seed(0)
    up, down = (
        dataclasses.replace(part, weight=random_weight(form, tuple(part.weight.shape), generator))  # type: ignore[arg-type]
        for part in (experts.up, experts.down)
    )
    return dataclasses.replace(experts, up=up, down=down)
