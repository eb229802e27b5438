"""The run's JSON lines and its progress bar."""

import contextlib
import json
import math
import resource
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from tqdm import tqdm

from moe_parallel.data.loader import Step
from moe_parallel.messages import UsageError
from moe_parallel.train.flops import FlopCounter


class Metrics:
    """All ranks call every method. Rank 0 writes each line to standard output and to `path`.

    `history` holds the lines up to the checkpoint that the run resumes from.
    """

    def __init__(
        self,
        path: Path,
        history: Path | None,
        done: int,
        total_steps: int,
        flops: FlopCounter,
        peak: float,
        device: torch.device,
    ) -> None:
        self.path, self.flops, self.peak, self.device = path, flops, peak, device
        self.writes = dist.get_rank() == 0
        if self.writes:
            self._store(history.read_text() if history else "", "w")
        self.bar = tqdm(
            initial=done, total=max(total_steps, done), disable=not self.writes, unit="step", dynamic_ncols=True
        )
        self.started = self.window_started = time.perf_counter()
        self.steps = self.tokens = self.window_tokens = 0
        self.window_flops = 0.0

    def count(self, step: Step) -> None:
        self.steps += 1
        self.tokens += sum(step.lengths)
        self.window_tokens += sum(step.lengths)
        self.window_flops += self.flops.count(step.lengths, step.num_targets)
        self.bar.update()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The time of this block does not count against the training's speed."""
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        self.started += seconds
        self.window_started += seconds

    def log(self, values: dict[str, Any]) -> None:
        """Write a step's line. Its rates are those since the line before, and its memory is the fullest rank's."""
        memory = torch.tensor(memory_used(self.device), device=self.device)
        dist.all_reduce(memory, dist.ReduceOp.MAX)
        used_now, used_peak = memory.tolist()
        now = time.perf_counter()
        seconds = now - self.window_started
        rates = {"tokens_per_second": self.window_tokens / seconds, "mfu": self.window_flops / seconds / self.peak}
        self.bar.set_postfix(loss=f"{values['loss']:.4f}", refresh=False)
        self._write({**values, **rates, "gpu_mem_used_now": used_now, "gpu_mem_used_peak": used_peak})
        self.window_started, self.window_tokens, self.window_flops = now, 0, 0.0

    def finish(self) -> None:
        self.bar.close()
        runtime = time.perf_counter() - self.started
        rates = {"train_steps_per_second": self.steps / runtime, "train_tokens_per_second": self.tokens / runtime}
        self._write({"train_runtime": runtime, **rates})

    def _write(self, values: dict[str, Any]) -> None:
        if not self.writes:
            return
        # JSON has no NaN.
        line = json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()})
        self._store(line + "\n", "a")
        # The reader of a pipe may have died of the signal that asks the run to save.
        with tqdm.external_write_mode(), contextlib.suppress(BrokenPipeError):
            print(line, flush=True)

    def _store(self, text: str, mode: str) -> None:
        try:
            with self.path.open(mode) as file:
                file.write(text)
        except OSError as error:
            raise UsageError(
                f"{self.path} cannot be written: {error.strerror}. The checkpoints are whole. Check the disk."
            ) from error


def memory_used(device: torch.device) -> tuple[int, int]:
    """This rank's bytes now and at their peak: allocated on a GPU, and resident on a CPU."""
    if device.type != "cpu":
        module = torch.get_device_module(device.type)
        return module.memory_allocated(device), module.max_memory_allocated(device)
    now = psutil.Process().memory_info().rss
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return now, max(now, peak)
