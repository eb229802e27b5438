"""The cases of gpu.py that time nothing, and show that the card computes rightly."""

import json
import math
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from card.steps import Report, make_config
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.files.names import METRICS
from moe_parallel.options.run import Options
from moe_parallel.train.run import run
from moe_parallel.verify.run import save_random_model, verify

TESTS = Path(__file__).resolve().parents[2] / "tests"
_SECONDS_FOR_A_TEST = 40


class _Progress:
    """A plugin of pytest that reports each test as it ends, and starts none close to the time limit."""

    def __init__(self, report: Report, deadline: float, passed: list[str]) -> None:
        """Set up the plugin. It skips the tests in `passed`, which passed in an earlier run."""
        self.report, self.deadline, self.passed = report, deadline, passed
        self.counts: Counter[str] = Counter(passed=len(passed))
        self.failures: dict[str, str] = {}

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items.sort(key=lambda item: item.get_closest_marker("slow") is not None)

    def pytest_runtest_protocol(self, item: Any) -> bool | None:
        if item.nodeid in self.passed:
            return True
        if time.monotonic() < self.deadline - _SECONDS_FOR_A_TEST:
            return None
        self._count("left out for time")
        return True

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self.failures[report.nodeid] = report.longreprtext[-2000:]
        if report.when == "call" and report.passed:
            self.passed.append(report.nodeid)
        if report.when == "call" or not report.passed:
            self._count(report.outcome)

    def _count(self, outcome: str) -> None:
        self.counts[outcome] += 1
        summary = ", ".join(f"{count} {outcome}" for outcome, count in self.counts.items())
        self.report(summary=summary, failures=self.failures, passed=self.passed)


def gpu_tests(report: Report, folder: Path, *, tiny: bool, deadline: float, passed: list[str]) -> None:
    """Run the tests marked `gpu` with pytest.

    Only the files that contain such tests are collected, since other files import packages that this machine need not
    have.
    """
    import pytest

    files = sorted(str(path) for path in TESTS.rglob("test_*.py") if "pytest.mark.gpu" in path.read_text())
    selection = ["-k", "test_it_follows_torchs_adamw_on_a_gpu and float32"] if tiny else []
    report(passed=passed)
    progress = _Progress(report, deadline, passed)
    code = pytest.main([*files, "-m", "gpu", *selection, "-o", "addopts=", "-q", "--tb=short"], plugins=[progress])
    if progress.counts["left out for time"] and not progress.failures:
        report(status="out of time")
    if code:
        raise AssertionError(f"pytest ended with {code!r}.")


def script_run(report: Report, folder: Path, *, tiny: bool) -> None:
    """Run the training script on a toy model and check the result.

    The model must learn, the run must save and export, and a run resumed from the middle must give the same losses.
    """
    save_random_model(config := make_config("qwen3", tiny=True), folder / "model", torch.bfloat16)
    rows = np.random.default_rng(0).integers(2, config.vocab_size, size=(4, 12)).tolist()
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    options = Options.of(
        model_name_or_path=str(folder / "model"),
        data_path=(str(folder / "rows.jsonl"),),
        output_dir=str(folder / "first"),
        packing=True,
        max_seq_length=48,
        learning_rate=1e-2,
        max_steps=4,
        save_steps=2,
    )
    device, checkpoint = join_process_group(), str(folder / "first/checkpoint-2")
    run(options, device)
    run(options.changed(output_dir=str(folder / "resumed"), resume_from_checkpoint=checkpoint), device)
    first, resumed = (_losses(folder / name) for name in ("first", "resumed"))
    report(losses=first, resumed_losses=resumed, process_group=str(torch.distributed.get_backend()))
    exported = AutoModelForCausalLM.from_pretrained(folder / "resumed", dtype=torch.float32)
    final = exported(input_ids=torch.tensor(rows), labels=torch.tensor(rows)).loss.item()
    report(summary=f"the loss went from {first[0]:.3f} to {first[-1]:.3f}, and the export's is {final:.3f}")
    if not all(math.isclose(*pair, rel_tol=1e-2) for pair in zip(first, resumed, strict=True)):
        raise AssertionError("The resumed run has other losses.")
    if not final < first[-1] < first[0]:
        raise AssertionError("The model has not learned its four rows.")


def verify_shrunk(report: Report, folder: Path, *, model: str, tiny: bool) -> None:
    """Run `moe-parallel verify --shrink`, which checks every gradient, a checkpoint and an export.

    The reference is plain transformers.
    """
    make_config(model, tiny).save_pretrained(folder)
    options = Options.of(
        model_name_or_path=str(folder), max_seq_length=12 if tiny else 48, per_device_train_batch_size=2
    )
    verdicts = verify(options, join_process_group(), shrink=True, steps=1 if tiny else 3)
    report(verdicts={verdict.name: [verdict.error, verdict.allowed, verdict.word] for verdict in verdicts})
    if wrong := [f"{verdict.name} ({verdict.word})" for verdict in verdicts if not verdict.passes]:
        raise AssertionError(f"These do not match one process: {', '.join(wrong)}.")


def _losses(run_folder: Path) -> list[float]:
    lines = map(json.loads, (run_folder / METRICS).read_text().splitlines())
    return [line["loss"] for line in lines if "step" in line]
