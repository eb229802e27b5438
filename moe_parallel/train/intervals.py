"""The intervals at which a run logs, evaluates and saves.

An interval below 1 is a fraction of the total steps, as in transformers.
"""

import math
from dataclasses import dataclass

from moe_parallel.options.optim import OptimOptions
from moe_parallel.options.output import EvaluationOptions, OutputOptions
from moe_parallel.train.resume import Progress

_SAVE_STEPS = 500  # transformers' default


@dataclass(frozen=True)
class Intervals:
    """Decides after which steps a run logs, evaluates and saves. Call each method right after a step."""

    total_steps: int
    optimizer: OptimOptions
    output: OutputOptions
    logging_steps: float
    evaluation: EvaluationOptions

    @property
    def warmup_steps(self) -> int:
        if ratio := self.optimizer.warmup_ratio:
            return math.ceil(self.total_steps * ratio)
        steps = self.optimizer.num_warmup_steps
        return min(self.total_steps * 3 // 100, 100) if steps == "auto" else self._in_steps(steps)

    def is_last(self, progress: Progress) -> bool:
        return progress.step == self.total_steps

    def logs(self, progress: Progress) -> bool:
        return self.is_last(progress) or self._every(self.logging_steps, progress)

    def evaluates(self, progress: Progress) -> bool:
        options = self.evaluation
        if options.eval_strategy == "epoch":
            return self._ends_an_epoch(progress)
        steps = options.eval_steps or (self.logging_steps if options.eval_strategy == "steps" else None)
        return self.is_last(progress) or self._every(steps, progress)

    def saves(self, progress: Progress) -> bool:
        options = self.output
        if options.save_strategy == "epoch":
            return self._ends_an_epoch(progress)
        return self._every(options.save_steps or (_SAVE_STEPS if options.save_strategy == "steps" else None), progress)

    def _ends_an_epoch(self, progress: Progress) -> bool:
        return progress.row == 0 or self.is_last(progress)

    def _every(self, steps: float | None, progress: Progress) -> bool:
        return steps is not None and progress.step % self._in_steps(steps) == 0

    def _in_steps(self, steps: float) -> int:
        return int(steps) if steps >= 1 else math.ceil(self.total_steps * steps)
