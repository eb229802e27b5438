"""One contender's expert MLP at the shapes that a rank sees: its speed, its memory, and its error in every gradient."""

import itertools
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from harness import memory
from torch import Tensor

from card.contenders import PEERS, Forward, Problem, make_problem, ours
from card.steps import Report
from moe_kernels import reference_mlp
from moe_parallel.distributed.devices import default_device_type
from moe_parallel.planner.flops import measure_matmul

RANKS = 8
# GPT-OSS lends its sizes alone here, since no peer has its biases and its gate. Part 4 runs the real thing.
SHAPES = {"qwen3": (128, 8, 2048, 768), "mixtral": (8, 2, 4096, 14336), "gpt-oss": (32, 4, 2880, 2880)}
TOLERANCE = 3e-2
TINY_SHAPE, TINY_TOKENS = (16, 2, 32, 16), 8


def measure_contender(
    report: Report, folder: Path, *, model: str, contender: str, is_peer: bool, tokens: int, tiny: bool
) -> None:
    device = torch.device(default_device_type())
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    shape, tokens = (TINY_SHAPE, TINY_TOKENS) if tiny else (SHAPES[model], tokens)
    # The dense rate is that of a large matmul, of which a toy problem would reach no share worth the wait.
    dense = None if tiny else measure_matmul(device, dtype)
    problems: dict[str, dict[str, Any]] = {}
    for trains, routing in itertools.product(("full", "LoRA"), ("even", "skewed")):
        problem = make_problem(shape, RANKS, tokens, routing == "skewed", trains == "LoRA", device, dtype)
        problem = problem.by_pair() if is_peer else problem
        forward = PEERS[contender](problem) if is_peer else ours(contender, problem)
        figures = measure(problem, forward, rounds=1 if tiny else 3, repeats=1 if tiny else 10)
        if dense:
            figures["share_of_dense"] = figures["flops_per_second"] / dense
        problems[f"{trains}, {routing}"] = figures
        report(problems=problems)


def measure(problem: Problem, forward: Forward, rounds: int, repeats: int) -> dict[str, Any]:
    """Check a forward and a backward against the reference, and return their speed, memory and errors."""
    device, inputs, grad = problem.x.device, problem.inputs, torch.randn_like(problem.x)

    def with_gradients(out: Tensor) -> dict[str, Tensor]:
        grads = torch.autograd.grad(out, list(inputs.values()), grad.to(out.dtype))
        return {"output": out.detach(), **dict(zip(inputs, grads, strict=True))}

    def timed(repeats: int) -> float:
        """Return the mean time of one forward and backward, in seconds.

        The passes are queued without a sync, as a model's layers are, so the launch overhead hides behind the kernels.
        """
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            with_gradients(forward())
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) / repeats

    expected = with_gradients(reference_mlp(problem.x.float(), problem.index, problem.weight, problem.experts))
    errors = {name: _error(found, expected.pop(name)) for name, found in with_gradients(forward()).items()}
    if wrong := {name: error for name, error in errors.items() if not error < TOLERANCE}:
        raise AssertionError(f"These miss the reference, by these shares of their norms: {wrong}")
    before = memory.reset_peak(device)
    out = forward()
    kept = memory.in_use(device) - before - out.nbytes
    with_gradients(out)
    peak = memory.peak(device) - before
    seconds = statistics.median(timed(repeats) for _ in range(rounds))
    figures = {"rows": len(problem.x), "pairs": problem.num_pairs, "flops_per_second": problem.flops / seconds}
    return figures | {"kept_bytes": kept, "peak_bytes": peak, "worst_error": max(errors.values()), "errors": errors}


def _error(found: Tensor, expected: Tensor) -> float:
    return float(((found.float() - expected.float()).norm() / expected.float().norm()).nan_to_num(1.0))
