"""A run's best evaluation so far, for early stopping and for exporting the best model."""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_parallel.checkpoint.folder import CheckpointReader
from moe_parallel.errors import UsageError, either, warn
from moe_parallel.options.output import EvaluationOptions
from moe_parallel.train.resume import Resume


@dataclass(frozen=True)
class Best:
    """The best evaluation so far. The field names are part of the checkpoint format."""

    step: int
    value: float
    checkpoint: str | None  # its absolute path, if one is kept


class BestTracker:
    """Tracks a run's best evaluation. All ranks call every method, with the same metrics."""

    def __init__(
        self,
        options: EvaluationOptions,
        metrics: Collection[str] | None,
        data_digest: str,
        folder: Path,
        default: str = "loss",
    ) -> None:
        """Choose the metric to track among any known `metrics`. `data_digest` identifies its examples."""
        self.options, self.folder = options, folder
        self.metric = "eval_" + (options.metric_for_best_model or default).removeprefix("eval_")
        if metrics is not None and self.metric not in metrics:
            raise UsageError(
                f"--metric_for_best_model {self.metric} is not a metric of this run. Use {either(metrics)}."
            )
        is_greater_better = options.greater_is_better
        self.sign = -1 if (not self.metric.endswith("loss") if is_greater_better is None else is_greater_better) else 1
        self.measure = [self.metric, self.sign, data_digest]  # values of another measure cannot be compared
        self.best: Best | None = None
        self.no_better = 0  # evaluations since the best

    @property
    def kept_step(self) -> int | None:
        return self.best.step if self.best and self.best.checkpoint else None

    @property
    def is_out_of_patience(self) -> bool:
        return self.no_better >= (self.options.early_stopping_patience or math.inf)

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        value = metrics[self.metric]
        if math.isfinite(value) and (self.best is None or self.sign * value < self.sign * self.best.value):
            path = str(self.folder.absolute() / f"checkpoint-{step}") if self.options.keeps_best else None
            self.best, self.no_better = Best(step, value, path), 0
        else:
            self.no_better += 1

    def state_dict(self) -> dict[str, Any]:
        best = self.best and dataclasses.asdict(self.best)
        return {"measure": self.measure, "best": best, "no_better": self.no_better}

    def resume(self, resume: Resume, has_other_weights: bool) -> None:
        """Restore the best evaluation from a checkpoint, or warn that it no longer counts.

        It counts if it was measured in the same way, and if its own checkpoint still exists where one is needed.
        """
        saved = resume.saved["best_evaluation"] if resume.stored else None
        if not (saved and resume.path):
            return
        best = saved["best"] and Best(**saved["best"])
        if saved["measure"] != self.measure or has_other_weights:
            reason = "used another metric, other evaluation data or other weights"
        elif best and self.options.keeps_best and not (best := _with_checkpoint(best, resume.path.parent)):
            reason = "has no complete checkpoint"
        else:
            self.best, self.no_better = best, saved["no_better"]
            return
        warn(f"The best evaluation up to {resume.path.name} {reason}, so only the evaluations from here on count.")


def _with_checkpoint(best: Best, folder: Path) -> Best | None:
    """Return `best` with the current path of its checkpoint, or None if that checkpoint is not found.

    The run's folder may have moved, and another run may have saved under the old name.
    """
    for path in dict.fromkeys(
        [folder.absolute() / f"checkpoint-{best.step}", *map(Path, filter(None, [best.checkpoint]))]
    ):
        with contextlib.suppress(UsageError):
            found = (Resume(CheckpointReader(path)).saved.get("best_evaluation") or {}).get("best") or {}
            if (found.get("step"), found.get("value")) == (best.step, best.value):
                return dataclasses.replace(best, checkpoint=str(path))
    return None
