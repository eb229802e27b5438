"""Measuring speed, waiting time and memory over a moving window of steps."""

import contextlib
import resource
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch.profiler import record_function

from moe_parallel.data.batching.loader import Step
from moe_parallel.experts.all_to_all import CLOCK
from moe_parallel.planner.flops import FlopCounter
from moe_parallel.train.metrics.expert_load import ExpertLoad

WINDOW = 20


class _Reading(NamedTuple):
    seconds: float
    tokens: float  # that are computed
    shared_tokens: float
    flops: float
    all_to_all_seconds: float
    data_seconds: float


class Meters:
    """The meters of a run's speed, waiting time and memory. All ranks call every method.

    A run's first step, and any step that compiles, count only until a warm step has run.
    """

    def __init__(
        self,
        flops: FlopCounter,
        peak: float,
        load: ExpertLoad,
        device: torch.device,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.flops, self.peak, self.load, self.device, self.clock = flops, peak, load, device, clock
        self.window: deque[_Reading] = deque(maxlen=WINDOW)
        self.warm = False
        self.steps = self.tokens = self.warm_tokens = self.compilations = self.peak_memory = 0
        self.data_seconds = self.warm_seconds = 0.0
        self.started = self.step_started = self.clock()
        CLOCK.start(clock)

    def timing(self, steps: Iterator[Step]) -> Iterator[Step]:
        while True:
            start = self.clock()
            with record_function("data"):
                step = next(steps, None)
            self.data_seconds = self.clock() - start
            if step is None:
                return
            yield step

    def count(self, step: Step, compilations: int) -> None:
        now, tokens = self.clock(), sum(step.lengths) - sum(step.shared)
        flops = self.flops.count(step.lengths, step.num_targets - step.shared_targets, step.shared)
        reading = _Reading(now - self.step_started, tokens, sum(step.shared), flops, CLOCK.take(), self.data_seconds)
        warm = self.steps > 0 and compilations == self.compilations
        if not self.warm:
            self.window.clear()
        if warm or not self.warm:
            self.window.append(reading)
        if warm:
            self.warm, self.warm_tokens = True, self.warm_tokens + tokens
            self.warm_seconds += reading.seconds
        self.steps, self.tokens, self.compilations, self.step_started = (
            self.steps + 1,
            self.tokens + tokens,
            compilations,
            now,
        )

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Exclude the time spent in this block from the training speed."""
        start = self.clock()
        try:
            yield
            CLOCK.take()
        finally:
            seconds = self.clock() - start
            self.started += seconds
            self.step_started += seconds

    def read(self, owners: list[list[int]] | None = None) -> dict[str, float]:
        """Return the metrics over the window of recent steps.

        The memory is that of the rank that uses the most, and each share of waiting time is that of the rank that waits
        the longest.
        """
        total = _Reading(*map(sum, zip(*self.window, strict=True)))
        mine = {
            "exchange_wait_share": total.all_to_all_seconds / total.seconds,
            "data_wait_share": total.data_seconds / total.seconds,
            **memory_used(self.device),
        }
        most = torch.tensor(list(mine.values()), dtype=torch.float64, device=self.device)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        readings = torch.cat([most, self.load.counter.take()]).cpu()
        most, counts = readings.split([len(mine), len(readings) - len(mine)])
        of_any_rank = {name: type(mine[name])(value) for name, value in zip(mine, most.tolist(), strict=True)}
        self.peak_memory = int(of_any_rank["gpu_mem_used_peak"])
        return {
            "tokens_per_second": total.tokens / total.seconds,
            "mfu": total.flops / total.seconds / self.peak,
            "shared_token_share": total.shared_tokens / max(total.tokens + total.shared_tokens, 1),
            **of_any_rank,
            **(self.load.read(counts, owners) if self.load.layers else {}),
        }

    @property
    def steady_tokens_per_second(self) -> float:
        """The throughput over all warm steps, or over the last step if none was warm."""
        return self.warm_tokens / self.warm_seconds if self.warm else sum(r.tokens / r.seconds for r in self.window)

    def summary(self) -> dict[str, float]:
        runtime = self.clock() - self.started
        rates = {"train_steps_per_second": self.steps / runtime, "train_tokens_per_second": self.tokens / runtime}
        return {"train_runtime": runtime, **rates}


def memory_used(device: torch.device) -> dict[str, int]:
    """Return this rank's current and peak memory in bytes: allocated on a GPU, and resident on a CPU.

    On a GPU, the result also has the peak that the caching allocator has reserved.
    """
    if device.type != "cpu":
        module = torch.get_device_module(device.type)
        return {
            "gpu_mem_used_now": module.memory_allocated(device),
            "gpu_mem_used_peak": module.max_memory_allocated(device),
            "gpu_mem_reserved_peak": module.max_memory_reserved(device),
        }
    now = psutil.Process().memory_info().rss
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"gpu_mem_used_now": now, "gpu_mem_used_peak": max(now, peak)}
