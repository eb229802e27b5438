"""What a run does between the steps of TRL's trainer: log, evaluate, save, stop and resume, as `train` does."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback, TrainerControl, TrainerState

from moe_parallel.errors import UsageError, either, logger
from moe_parallel.integrations.own_checkpoints import method_state
from moe_parallel.state import get_state
from moe_parallel.train.best import BestTracker
from moe_parallel.train.checkpointer import Checkpointer, Reason
from moe_parallel.train.intervals import Intervals
from moe_parallel.train.launch.ranks import Stopped
from moe_parallel.train.metrics.reports import Reports
from moe_parallel.train.resume import Progress


@dataclass(kw_only=True, eq=False)
class Steps(TrainerCallback):
    """A callback that tells the trainer when to log and to evaluate. The trainer then calls `after_step`."""

    trainer: Any
    intervals_for: Callable[[int], Intervals]  # from the number of all steps
    reports: Reports
    checkpointer: Checkpointer
    best: BestTracker | None
    flags: dict[str, Any]
    progress: Progress

    _line: dict[str, Any] = field(default_factory=dict, init=False)

    @property
    def intervals(self) -> Intervals:
        return self.intervals_for(self.trainer.state.max_steps)

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **others: Any) -> None:
        self.reports.bar.total = state.max_steps
        if self.intervals.evaluation.eval_on_start and self.progress.step == 0:
            self.trainer.evaluate()
            self._write_line(0.0)

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **others: Any) -> None:
        self.progress = Progress(
            state.global_step, int(state.epoch or 0), row=int(not float(state.epoch or 0).is_integer())
        )
        control.should_evaluate = self.trainer.eval_dataset is not None and self.intervals.evaluates(self.progress)
        control.should_log = control.should_evaluate or self.intervals.logs(self.progress)
        control.should_save = True

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, **others: Any) -> None:
        state.log_history.clear()
        if "train_runtime" not in others["logs"]:
            self._line |= others["logs"]

    def after_step(self) -> None:
        """Write the step's metrics, and any checkpoint. After a stop signal, raise `Stopped`."""
        step, best, checkpointer, line = self.progress.step, self.best, self.checkpointer, self._line
        self.reports.bar.update()
        self._write_line(self.trainer.state.epoch)
        if not math.isfinite(line.get("grad_norm", 0)):
            checkpointer.finish()
            raise UsageError(
                f"The gradient is not finite after step {step:,}, so nothing more is saved. Lower --learning_rate, or "
                f"use --load_model_dtype float32. {checkpointer.how_to_resume()}"
            )
        if best and "eval_loss" in line:
            if best.metric not in line:
                metrics = either(name for name in line if name.startswith("eval_"))
                raise UsageError(f"--metric_for_best_model {best.metric} is no metric of this run. Use {metrics}.")
            best.record(step, line)
        own = [checkpointer.stop_request(), checkpointer.busy, checkpointer.is_time]
        flags = torch.tensor(own, dtype=torch.int64, device=get_state(self.trainer.model).device)
        dist.all_reduce(flags, dist.ReduceOp.MAX)
        stop_signal, is_writing, is_time = flags.tolist()
        if stop_signal or self.intervals.saves(self.progress) or (best and best.kept_step == step):
            self.save("request")
        elif is_time and not (is_writing or self.intervals.is_last(self.progress)):
            self.save("time")
        elif not is_writing:
            checkpointer.finish()
        if stop_signal:
            checkpointer.finish()
            raise Stopped(stop_signal, checkpointer.how_to_resume())
        if best and best.is_out_of_patience:
            logger.info(
                f"Stopping early after step {step:,}: {best.no_better} evaluations brought no better {best.metric}."
            )
            self.trainer.control.should_training_stop = True

    def save(self, reason: Reason) -> None:
        values, tensors = method_state(self.trainer)
        state: dict[str, Any] = {
            "progress": dataclasses.asdict(self.progress),
            "options": self.flags,
            "order": None,
            "trl": values,
        }
        state["best_evaluation"] = self.best and self.best.state_dict()
        self.checkpointer.save(
            self.progress.step, state, reason, True, self.best.kept_step if self.best else None, tensors
        )

    def _write_line(self, epoch: float) -> None:
        if self._line:
            self.reports.log({"step": self.progress.step, **self._line, "epoch": epoch})
        self._line = {}
