"""The trainer: one step, and the loop over steps. `train`, `verify` and the benchmarks all drive it."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import record_function
from transformers import get_scheduler

from moe_parallel.data.loader import Loader, Step, prefetched
from moe_parallel.errors import logger, some, warn
from moe_parallel.models.wrappers import Model
from moe_parallel.optim.adamw import AdamW
from moe_parallel.optim.grad_norm import clip_factor, total_norm
from moe_parallel.optim.groups import parameter_groups
from moe_parallel.optim.loss_scaler import LossScaler
from moe_parallel.state import get_state
from moe_parallel.train.checkpointer import Checkpointer
from moe_parallel.train.evaluation import evaluate
from moe_parallel.train.expert_balancer import ExpertBalancer
from moe_parallel.train.launch import Stopped
from moe_parallel.train.metrics.meters import Meters
from moe_parallel.train.metrics.reports import Reports, profiling
from moe_parallel.train.options import Options
from moe_parallel.train.resume import Progress
from moe_parallel.train.step import accumulate_gradients


class Trainer:
    """All ranks call every method. The model is parallelized, and its weights may be loaded later."""

    def __init__(self, model: Model, options: Options) -> None:
        self.model, self.options, self.state = model, options, get_state(model)
        groups = parameter_groups(model, options.weight_decay, options.learning_rates)
        self.optimizer = AdamW(groups, options.peak_learning_rate, options.betas, seed=options.seed)
        self.loss_scaler = LossScaler(scales_loss=self.state.compute_dtype == torch.float16)
        self.balancer = ExpertBalancer(model, self.optimizer)
        self.progress = Progress()

    def train_step(self, step: Step) -> dict[str, Any]:
        """Update the weights, unless the step has no targets or its gradient is not finite. Return its metrics."""
        options, optimizer, scale = self.options, self.optimizer, self.loss_scaler.scale
        losses = accumulate_gradients(self.model, step, options.router_aux_loss_coef, scale)
        with record_function("gradient norm"):
            norm = total_norm(self._gradients()) / scale
        factor = clip_factor(norm, options.max_grad_norm or math.inf) / scale
        # The device decides whether to skip, so the host reads nothing back until all the step's work is launched.
        optimizer.step(gradient_factor=factor.where(norm.isfinite() & (step.num_targets > 0), math.nan))

        loss, aux_loss, grad_norm = torch.cat([losses, norm[None]]).tolist()
        metrics: dict[str, Any] = {"loss": loss, "aux_loss": aux_loss, "grad_norm": grad_norm}
        if not options.router_aux_loss_coef:
            del metrics["aux_loss"]
        if step.num_targets and math.isfinite(grad_norm):
            self.progress.updates += 1
        else:
            metrics["skipped"] = True
            optimizer.uncount_step()
        optimizer.zero_grad()
        self.progress.step += 1
        return metrics

    def train(
        self,
        loader: Loader,
        total_steps: int,
        *,
        eval_loader: Loader | None,
        meters: Meters,
        reports: Reports,
        checkpointer: Checkpointer,
    ) -> None:
        """Go on from `self.progress` up to `total_steps`. Raise `Stopped` once a signal's checkpoint is written."""
        options, progress, device = self.options, self.progress, self.state.device
        set_learning_rates = self._schedule(total_steps)
        remaining = max(total_steps - progress.step, 0)
        steps = itertools.islice(loader.steps(progress.epoch, progress.row), remaining)

        def is_due(every: int | None) -> bool:
            return progress.step == total_steps or (every is not None and progress.step % every == 0)

        with (
            reports.progress_bar(progress.step, total_steps),
            profiling(options.profile, checkpointer.folder, remaining) as profiler_step,
        ):
            for step in meters.timing(prefetched(steps, device)):
                metrics = {"learning_rate": set_learning_rates(progress.step)}
                metrics |= self.train_step(step)
                progress.epoch, progress.row = loader.after(progress.epoch, progress.row)
                if not step.num_targets:
                    logger.info(f"Step {progress.step} is skipped: none of its examples has a target.")
                meters.count(step, self.state.compilations)
                reports.bar.update()
                with meters.paused():
                    profiler_step()
                    if eval_loader and is_due(options.eval_steps):
                        metrics["eval_loss"] = evaluate(self.model, eval_loader, device)
                if is_due(options.logging_steps) or "eval_loss" in metrics:
                    epoch = loader.steps_before(progress.epoch, progress.row) / loader.steps_per_epoch
                    reports.log({"step": progress.step, "epoch": epoch, **metrics, **meters.read(self.balancer.owners)})
                    reports.log_load(meters.load, force=is_due(options.save_steps))
                is_finite = math.isfinite(metrics["grad_norm"])
                self.loss_scaler.record(progress.step, is_finite)
                self._save_if_due(checkpointer, loader, meters, is_finite)
            checkpointer.finish()
            self.balancer.restore()

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint holds beside the model and the optimizer. These names are part of its format."""
        return {
            "progress": dataclasses.asdict(self.progress),
            "stability": dataclasses.asdict(self.loss_scaler),
            "placement": {"ranks": self.balancer.ranks, "owners": self.balancer.owners},
            "options": dataclasses.asdict(self.options),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The options are those of this run. The experts are placed once the weights are there."""
        self.progress = Progress(**state["progress"])
        self.loss_scaler.restore(state["stability"])

    def _gradients(self) -> list[torch.Tensor]:
        groups = self.optimizer.param_groups
        named = [pair for group in groups for pair in zip(group["param_names"], group["params"], strict=True)]
        if unused := [name for name, parameter in named if parameter.grad is None]:
            warn(f"The loss does not depend on {some(unused)}, so they are not trained.")
        return [parameter.grad for _, parameter in named if parameter.grad is not None]

    def _save_if_due(self, checkpointer: Checkpointer, loader: Loader, meters: Meters, is_finite: bool) -> None:
        progress, save_steps = self.progress, self.options.save_steps
        flags = torch.tensor(
            [checkpointer.stop_request(), checkpointer.busy], dtype=torch.int64, device=self.state.device
        )
        dist.all_reduce(flags, dist.ReduceOp.MAX)
        stop_signal, is_writing = flags.tolist()
        with meters.paused():
            if stop_signal or (save_steps and progress.step % save_steps == 0):
                state = self.state_dict() | {"order": loader.fingerprint(progress.epoch, progress.row)}
                with self.balancer.original_order():
                    checkpointer.save(progress.step, state, healthy=is_finite)
            elif not is_writing:
                checkpointer.finish()
        if stop_signal:
            checkpointer.finish()
            raise Stopped(stop_signal, f"Go on with --output_dir {checkpointer.folder} --resume_from_checkpoint True.")

    def _schedule(self, total_steps: int) -> Callable[[int], float]:
        """The rates are a function of the steps done, so the schedule has no state of its own to lose."""
        options, groups = self.options, self.optimizer.param_groups
        schedule = get_scheduler(options.lr_scheduler_type, self.optimizer, options.num_warmup_steps, total_steps)

        def set_learning_rates(done: int) -> float:
            for group, peak, factor in zip(groups, schedule.base_lrs, schedule.lr_lambdas, strict=True):
                group["lr"] = peak * factor(done)
            return groups[0]["lr"]  # which follows --learning_rate

        return set_learning_rates
