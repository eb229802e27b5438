"""The training loop."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from transformers import get_scheduler

from moe_parallel.data.loader import Loader, Step, prefetched
from moe_parallel.errors import notice
from moe_parallel.models.wrappers import unwrap
from moe_parallel.optim.adamw import AdamW
from moe_parallel.optim.loss_scaler import LossScaler
from moe_parallel.parallel.compile import compilations
from moe_parallel.train.checkpointer import Checkpointer
from moe_parallel.train.evaluation import evaluate
from moe_parallel.train.expert_balancer import ExpertBalancer
from moe_parallel.train.launch import Stopped
from moe_parallel.train.metrics.meters import Meters
from moe_parallel.train.metrics.reports import Reports
from moe_parallel.train.options import Options
from moe_parallel.train.resume import Progress
from moe_parallel.train.step import train_step


@dataclass
class Trainer:
    options: Options
    model: Any
    optimizer: AdamW
    loader: Loader
    held_out: Loader | None
    steps: int  # in all
    progress: Progress
    loss_scaler: LossScaler
    balancer: ExpertBalancer
    device: torch.device

    def run(
        self,
        meters: Meters,
        reports: Reports,
        checkpointer: Checkpointer,
        stop_request: Callable[[], int],
        tick: Callable[[], None],
    ) -> None:
        options, progress = self.options, self.progress
        set_learning_rates = _schedule(self.optimizer, options, self.steps)
        remaining = itertools.islice(
            self.loader.steps(progress.epoch, progress.row), max(self.steps - progress.step, 0)
        )
        for step in meters.timing(prefetched(remaining, self.device)):
            values = {"learning_rate": set_learning_rates(progress.step)}
            values |= self._take(step)
            meters.count(step, compilations(unwrap(self.model)))
            reports.bar.update()
            with meters.paused():
                tick()
            if self.held_out and self._due(options.eval_steps, or_last=True):
                with meters.paused():
                    values["eval_loss"] = evaluate(self.model, self.held_out, self.device)
            if self._due(options.logging_steps, or_last=True) or "eval_loss" in values:
                epoch = self.loader.steps_before(progress.epoch, progress.row) / self.loader.steps_per_epoch
                reports.log({"step": progress.step, "epoch": epoch, **values, **meters.read(self.balancer.owners)})
                reports.log_load(meters.load, force=self._due(options.save_steps, or_last=True))
            self.loss_scaler.record(progress.step, math.isfinite(values["grad_norm"]))

            stop, writing = self._most_of_any_rank(stop_request(), checkpointer.busy)
            with meters.paused():
                if stop or self._due(options.save_steps):
                    with self.balancer.original_order():
                        checkpointer.save(progress.step, healthy=math.isfinite(values["grad_norm"]))
                elif not writing:
                    checkpointer.finish()
            if stop:
                checkpointer.finish()
                raise Stopped(stop, f"Go on with --output_dir {checkpointer.folder} --resume_from_checkpoint True.")
        checkpointer.finish()
        self.balancer.restore()

    def _take(self, step: Step) -> dict[str, Any]:
        settings = self.options.router_aux_loss_coef, self.options.max_grad_norm, self.loss_scaler.scale
        values, progress = train_step(self.model, self.optimizer, step, *settings), self.progress
        progress.step += 1
        progress.epoch, progress.row = self.loader.after(progress.epoch, progress.row)
        progress.updates += not values.get("skipped")
        if not step.num_targets:
            notice(f"Step {progress.step} is skipped: none of its rows has a target.")
        return values

    def _due(self, every: int | None, or_last: bool = False) -> bool:
        return (every is not None and self.progress.step % every == 0) or (or_last and self.progress.step == self.steps)

    def _most_of_any_rank(self, *values: int) -> list[int]:
        shared = torch.tensor(values, dtype=torch.int64, device=self.device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return shared.tolist()


def _schedule(optimizer: AdamW, options: Options, steps: int) -> Callable[[int], float]:
    """The rates are a function of the steps done, so the schedule has no state of its own to lose."""
    schedule = get_scheduler(options.lr_scheduler_type, optimizer, options.num_warmup_steps, steps)

    def set_learning_rates(done: int) -> float:
        for group, peak, factor in zip(optimizer.param_groups, schedule.base_lrs, schedule.lr_lambdas, strict=True):
            group["lr"] = peak * factor(done)
        return optimizer.param_groups[0]["lr"]  # which follows --learning_rate

    return set_learning_rates
