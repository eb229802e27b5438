"""The trainer: one step, and the loop over steps. `train`, `verify` and the benchmarks all drive it."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import record_function
from transformers import get_scheduler

from moe_parallel.data.batching.loader import Loader, Step, prefetched
from moe_parallel.errors import UsageError, logger, some, warn
from moe_parallel.models.wrappers import Model
from moe_parallel.optim.adamw import AdamW
from moe_parallel.optim.adamw_8bit import new_adamw
from moe_parallel.optim.grad_norm import clip_factor, total_norm
from moe_parallel.optim.groups import parameter_groups
from moe_parallel.optim.loss_scaler import LossScaler
from moe_parallel.options.data import DataOptions
from moe_parallel.options.lora import LoraOptions
from moe_parallel.options.optim import OptimOptions
from moe_parallel.options.run import Options
from moe_parallel.parallel.compile import compiler_of, count_compilations
from moe_parallel.parallel.fsdp import reshard
from moe_parallel.state import get_state
from moe_parallel.train.answers import AnswerEvaluator
from moe_parallel.train.best import BestTracker
from moe_parallel.train.checkpointer import Checkpointer, Reason
from moe_parallel.train.evaluation import evaluate_with_answers
from moe_parallel.train.expert_balancer import ExpertBalancer
from moe_parallel.train.intervals import Intervals
from moe_parallel.train.launch.ranks import Stopped
from moe_parallel.train.metrics.meters import Meters
from moe_parallel.train.metrics.reports import Reports, profiling
from moe_parallel.train.model.tokens import rate_of_rows
from moe_parallel.train.model.towers import rate_of_projectors
from moe_parallel.train.resume import Progress
from moe_parallel.train.router_bias import RouterBiasUpdater
from moe_parallel.train.step import accumulate_gradients


def new_optimizer(model: Model, optim: OptimOptions, lora: LoraOptions, data: DataOptions) -> AdamW:
    rates = rate_of_projectors(data.images, model) | (optim.learning_rates or {})
    groups = parameter_groups(model, optim.weight_decay, rates, rate_of_rows(lora, optim.peak_learning_rate))
    settings: dict[str, Any] = {"seed": data.seed, "eps": optim.adam_epsilon}
    settings["offload"] = "optimizer" in get_state(model).config.offload
    return new_adamw(model, optim.optim, groups, optim.peak_learning_rate, optim.betas, **settings)


class Trainer:
    """Runs the optimizer steps of a parallelized model, whose weights may be loaded later.

    All ranks call every method.
    """

    def __init__(self, model: Model, options: Options) -> None:
        self.model, self.state, self.flags = model, get_state(model), options.flat()
        self.optim, self.routers = options.optimizer, options.routers
        self.has_automatic_backend = options.kernels.has_automatic_backend
        self.optimizer = new_optimizer(model, options.optimizer, options.lora, options.data)
        self.loss_scaler = LossScaler(scales_loss=self.state.compute_dtype == torch.float16)
        if options.layout.balance_experts is True and self.state.layout.expert == 1:
            raise UsageError(
                "--balance_experts moves experts between ranks, but the expert degree is 1. Leave the flag out."
            )
        self.balancer = ExpertBalancer(model, self.optimizer, follows_load=options.layout.balance_experts == "auto")
        rate = self.routers.router_bias_update_rate
        self.bias_updater = RouterBiasUpdater(model, rate) if rate else None
        self.progress = Progress()
        self.best_tracker: BestTracker | None = None
        self.answers: AnswerEvaluator | None = None

    def train_step(self, step: Step) -> dict[str, Any]:
        """Update the weights, unless the step has no targets or its gradient is not finite. Return its metrics."""
        routers, optimizer, scale = self.routers, self.optimizer, self.loss_scaler.scale
        self.balancer.before_step(self.progress.step)
        losses = accumulate_gradients(
            self.model,
            step,
            routers.router_aux_loss_coef,
            scale,
            z_coef=routers.router_z_loss_coef,
            after_forward=self.bias_updater.count if self.bias_updater else None,
        )
        with record_function("gradient norm"):
            norm = total_norm(self._gradients()) / scale
        factor = clip_factor(norm, self.optim.max_grad_norm or math.inf) / scale
        # The device decides whether to skip, so the host reads nothing back until all the step's work is launched.
        optimizer.step(gradient_factor=factor.where(norm.isfinite() & (step.num_targets > 0), math.nan))

        loss, aux_loss, z_loss, accuracy, grad_norm = torch.cat([losses, norm[None]]).tolist()
        metrics: dict[str, Any] = {"loss": loss, "aux_loss": aux_loss, "z_loss": z_loss, "grad_norm": grad_norm}
        metrics["mean_token_accuracy"] = accuracy
        if not routers.router_aux_loss_coef:
            del metrics["aux_loss"]
        if not routers.router_z_loss_coef:
            del metrics["z_loss"]
        if step.num_targets and math.isfinite(grad_norm):
            self.progress.updates += 1
        else:
            metrics["skipped"] = True
            optimizer.uncount_step()
        if self.bias_updater:
            self.bias_updater.finish_step(updates="skipped" not in metrics)
        optimizer.zero_grad()
        self.progress.step += 1
        return metrics

    def train(
        self,
        loader: Loader,
        intervals: Intervals,
        *,
        eval_loaders: Mapping[str, Loader],
        meters: Meters,
        reports: Reports,
        checkpointer: Checkpointer,
    ) -> None:
        """Train from `self.progress` up to the last step, or until early stopping ends the run.

        After a stop signal, write a checkpoint and raise `Stopped`.
        """
        total_steps, progress, device, best = intervals.total_steps, self.progress, self.state.device, self.best_tracker
        set_learning_rates = self._schedule(intervals)
        evaluate = functools.partial(evaluate_with_answers, self.model, eval_loaders, self.answers, device)
        remaining = 0 if self._is_out_of_patience() else max(total_steps - progress.step, 0)
        steps = itertools.islice(loader.steps(progress.epoch, progress.row), remaining)
        with (
            reports.progress_bar(progress.step, total_steps),
            profiling(reports.options.profile, checkpointer.folder, remaining) as profiler_step,
        ):
            if intervals.evaluation.eval_on_start and progress.step == 0:
                with meters.paused():
                    reports.log({"step": 0, "epoch": 0.0, **evaluate()})
            for step in meters.timing(prefetched(steps, device)):
                metrics = {"learning_rate": set_learning_rates(progress.step)}
                metrics |= self.train_step(step)
                progress.epoch, progress.row = loader.after(progress.epoch, progress.row)
                if not step.num_targets:
                    logger.info(f"Step {progress.step} is skipped: none of its examples has a target.")
                meters.count(step, count_compilations(self.model))
                reports.bar.update()
                with meters.paused():
                    profiler_step()
                    if eval_loaders and intervals.evaluates(progress):
                        metrics |= evaluate()
                        if best:
                            best.record(progress.step, metrics)
                saves = intervals.saves(progress) or (best is not None and best.kept_step == progress.step)
                if intervals.logs(progress) or "eval_loss" in metrics:
                    epoch = loader.steps_before(progress.epoch, progress.row) / loader.steps_per_epoch
                    reports.log({"step": progress.step, "epoch": epoch, **metrics, **meters.read(self.balancer.owners)})
                    reports.log_load(meters.load, force=saves or intervals.is_last(progress))
                is_finite = math.isfinite(metrics["grad_norm"])
                self.loss_scaler.record(progress.step, is_finite)
                self._save_if_due(saves, checkpointer, loader, meters, is_finite, intervals.is_last(progress))
                if self._is_out_of_patience():
                    break
            checkpointer.finish()
            self.balancer.restore()
            reshard(self.model)

    def _is_out_of_patience(self) -> bool:
        best = self.best_tracker
        if best is None or not best.is_out_of_patience:
            return False
        logger.info(
            f"Stopping early after step {self.progress.step:,}: the last {best.no_better} evaluations brought no "
            f"better {best.metric}."
        )
        return True

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint holds besides the model and the optimizer. The keys are part of its format."""
        return {
            "progress": dataclasses.asdict(self.progress),
            "stability": dataclasses.asdict(self.loss_scaler),
            "placement": self.balancer.state_dict(),
            "automatic_backend": self._automatic_backend(),
            "merge_up_to": self.state.merge_up_to,
            "dispatch_chunks": [self.state.config.dispatch_chunks, self.state.layout.expert, dist.get_world_size()],
            "best_evaluation": self.best_tracker and self.best_tracker.state_dict(),
            "options": self.flags,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the progress and the loss scaler.

        The options stay those of this run. The experts' placement is restored later, once the weights are loaded.
        """
        self.progress = Progress(**state["progress"])
        self.loss_scaler.restore(state["stability"])

    def _automatic_backend(self) -> dict[str, str] | None:
        """Return the backend that "auto" has picked for all layers on a GPU, with the GPU's name, or else None."""
        names, device = {experts.backend for experts in self.balancer.layers}, self.state.device
        if not (self.has_automatic_backend and device.type == "cuda" and len(names) == 1):
            return None
        return {"name": names.pop(), "card": torch.cuda.get_device_name(device)}

    def _gradients(self) -> list[torch.Tensor]:
        groups = self.optimizer.param_groups
        named = [pair for group in groups for pair in zip(group["param_names"], group["params"], strict=True)]
        if unused := [name for name, parameter in named if parameter.grad is None]:
            warn(f"The loss does not depend on {some(unused)}, so those parameters are not trained.")
        return [parameter.grad for _, parameter in named if parameter.grad is not None]

    def save(self, checkpointer: Checkpointer, loader: Loader, reason: Reason, healthy: bool = True) -> None:
        progress, best_step = self.progress, self.best_tracker.kept_step if self.best_tracker else None
        state = self.state_dict() | {"order": loader.fingerprint(progress.epoch, progress.row)}
        with self.balancer.original_order():
            checkpointer.save(progress.step, state, reason, healthy, best_step)

    def _save_if_due(
        self, is_due: bool, checkpointer: Checkpointer, loader: Loader, meters: Meters, is_finite: bool, is_last: bool
    ) -> None:
        compiler = compiler_of(self.model)
        mine = [
            checkpointer.stop_request(),
            checkpointer.busy,
            checkpointer.is_time,
            bool(compiler and compiler.failure),
        ]
        flags = torch.tensor(mine, dtype=torch.int64, device=self.state.device)
        dist.all_reduce(flags, dist.ReduceOp.MAX)
        stop_signal, is_writing, is_time, has_gone_eager = flags.tolist()
        if compiler and has_gone_eager:
            compiler.stop_if_any_rank_failed()
        with meters.paused():
            if is_due or stop_signal:
                self.save(checkpointer, loader, "request", is_finite)
            elif is_time and is_finite and not (is_writing or is_last):
                self.save(checkpointer, loader, "time")
            elif not is_writing:
                checkpointer.finish()
        if stop_signal:
            checkpointer.finish()
            raise Stopped(stop_signal, checkpointer.how_to_resume())

    def _schedule(self, intervals: Intervals) -> Callable[[int], float]:
        """Return a function that sets the learning rates for a number of completed steps.

        The rates depend only on that number, so the schedule has no state to save or lose.
        """
        options, groups = self.optim, self.optimizer.param_groups
        schedule = get_scheduler(
            options.lr_scheduler_type,
            self.optimizer,
            intervals.warmup_steps,
            intervals.total_steps,
            options.lr_scheduler_kwargs,
        )

        def set_learning_rates(done: int) -> float:
            for group, peak, factor in zip(groups, schedule.base_lrs, schedule.lr_lambdas, strict=True):
                group["lr"] = peak * factor(done)
            return groups[0]["lr"]  # which follows --learning_rate

        return set_learning_rates
