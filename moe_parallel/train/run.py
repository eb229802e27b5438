"""One rank's training job: check everything, load, train and export."""

import atexit
import functools
import gc
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
import torch.distributed as dist

from moe_parallel.answers.scores import find_metrics
from moe_parallel.checkpoint.state import restore
from moe_parallel.data.batching.loader import Loader
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.devices import apply_tf32
from moe_parallel.distributed.finite import non_finite
from moe_parallel.distributed.layout import ranks_of_one_seed
from moe_parallel.errors import UsageError, logger, spelled_as
from moe_parallel.loading import load_pretrained
from moe_parallel.options.as_yaml import as_yaml
from moe_parallel.options.flags import Trait
from moe_parallel.options.optim import BatchOptions
from moe_parallel.options.parallel import inference_config, parallel_config
from moe_parallel.options.run import Options
from moe_parallel.planner.flops import FlopCounter, peak_flops
from moe_parallel.planner.memory_plan import memory_plan_of
from moe_parallel.pretrained.adapter import Adapter
from moe_parallel.pretrained.spec import ModelSpec, provenance_of
from moe_parallel.progress import working_on
from moe_parallel.state import get_state
from moe_parallel.train.answers import AnswerEvaluator
from moe_parallel.train.best import BestTracker
from moe_parallel.train.checkpointer import stop_requests
from moe_parallel.train.data.batching import make_loaders, sized_for, training_sequences
from moe_parallel.train.data.reader import Data, read_data
from moe_parallel.train.evaluation import metric_names
from moe_parallel.train.expert_balancer import ExpertBalancer
from moe_parallel.train.export_losses import report_losses
from moe_parallel.train.finishing import export_or_keep, hand_over, record_finish
from moe_parallel.train.intervals import Intervals
from moe_parallel.train.launch.ranks import set_timeout, share_cores
from moe_parallel.train.launch.same_run import agree_on_options
from moe_parallel.train.metrics.expert_load import ExpertLoad
from moe_parallel.train.metrics.meters import Meters
from moe_parallel.train.model.announce import announce
from moe_parallel.train.model.long_examples import longest_that_fits, without_too_long
from moe_parallel.train.model.sharding import shard_for_run
from moe_parallel.train.model.trainable import for_data
from moe_parallel.train.output.disk import DiskNeeds, checkpoint_bytes
from moe_parallel.train.output.export import check_export, model_bytes, open_upload, training_facts
from moe_parallel.train.output.record import Finish, settings_of
from moe_parallel.train.resume import (
    Identity,
    Progress,
    Resume,
    announce_followed,
    as_resumed,
    check_same_run,
    identity,
    source_digest,
)
from moe_parallel.train.stages import check_output, close_if_finished, new_checkpointer, start_reports, take_over_folder
from moe_parallel.train.start import Job, start_job
from moe_parallel.train.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class _Prepared:
    """A run whose data is read and whose model is sharded. No weight is loaded yet."""

    data: Data
    longest_example: int | None  # that the memory holds, where some are longer
    spec: ModelSpec
    trainer: Trainer
    loader: Loader
    eval_loaders: dict[str, Loader]
    identity: Identity
    deciding_flags: dict[str, Any]
    evaluation_digest: str | None  # where the evaluation chooses the best model

    def settings(self, source: str | None) -> Identity:
        """Return all settings that decide the result, given a digest of the pretrained weights."""
        return settings_of(self.identity, self.deciding_flags, source, self.evaluation_digest)


@spelled_as("flags")
def run(
    options: Options,
    device: torch.device,
    config_files: Sequence[str] = (),
    arguments: Sequence[str] | None = None,
    tool_defaults: Collection[str] = (),
) -> None:
    """Train and export. The options were read from the `config_files` and from the command line's `arguments`.

    `tool_defaults` names the options that have another tool's default.
    """
    with start_job(agree_on_options(options), device, config_files, arguments, tool_defaults) as (options, job):
        prepared = _prepare(options, job)
        model = prepared.trainer.model
        if not close_if_finished(
            job, lambda: prepared.settings(source_digest(model)), options.output, options.export.upload
        ):
            _train(options, job, prepared)


@working_on("Preparing the run")
def _prepare(options: Options, job: Job) -> _Prepared:
    """Read the data, and shard the model for the sizes that the data has."""
    config, device, batches = parallel_config(options), job.device, options.batches
    with raise_on_all_ranks():
        metrics = find_metrics(options.evaluation.eval_metric or (), "--eval_metric")
    as_before = "long_examples" in job.inherited  # release 0.2.0 has begun the run
    data = read_data(options.data, job.trainable.spec, job.started, device, options.evaluates, as_before)
    trainable = for_data(job.trainable, data, config)
    if job.resume.stored:  # the free memory must not decide anew which examples a resumed run has
        longest = job.resume.saved["longest_example"]
    else:
        longest = longest_that_fits(trainable, config, device, data, batches.per_device_train_batch_size)
    data = without_too_long(data, longest)
    sequences = training_sequences(data)
    config = sized_for(config, trainable.spec, data, sequences, batches, dist.get_world_size())
    config = as_resumed(config, job.resume, data, batches, device)
    model = shard_for_run(trainable, config, device)
    loader, eval_loaders = make_loaders(data, sequences, batches, model, get_state(model).merge_up_to)
    trainer = Trainer(model, options)
    trainer.answers = AnswerEvaluator.of(model, data, options.evaluation, metrics, job.started)
    if trainer.optimizer.offload:
        share_cores()
    return _Prepared(
        data=data,
        longest_example=longest,
        spec=trainable.spec,
        trainer=trainer,
        loader=loader,
        eval_loaders=eval_loaders,
        identity=identity(model, data, loader.global_batch_size),
        deciding_flags=options.deciding_the_result(),
        evaluation_digest=data.evaluation_digest if options.evaluation.tracks_best else None,
    )


def _train(options: Options, job: Job, prepared: _Prepared) -> None:
    """Make the last checks, load the weights, take the steps, and export."""
    trainer, data, loader, output = prepared.trainer, prepared.data, prepared.loader, options.output
    model, resume, export = trainer.model, job.resume, options.export
    with raise_on_all_ranks():
        progress, unfit = check_same_run(
            resume, prepared.identity, model, data, loader, options.optimizer.optim, output.resume_despite_changes
        )
        total_steps = _total_steps(options.batches, loader, progress)
        check_output(job, progress.step, total_steps)
    announce_followed(resume, options.flat(Trait.FOLLOWED))
    if options.evaluation.tracks_best:
        scores = trainer.answers.metric_names if trainer.answers else []
        metrics, default = [*metric_names(prepared.eval_loaders), *scores], next(iter(scores), "loss")
        digest = data.evaluation_digest + (f" {options.evaluation.eval_max_new_tokens}" if scores else "")
        trainer.best_tracker = BestTracker(options.evaluation, metrics, digest, job.folder, default)
        trainer.best_tracker.resume(resume, has_other_weights=bool(unfit))
    adapter_size = check_export(export, model)
    repository = open_upload(
        export.upload, prepared.spec, job.folder, job.output.uploaded_to(resume.path) if job.output else None
    )
    announce(model, loader, total_steps)

    if resume.stored:
        trainer.load_state_dict(resume.saved | {"progress": asdict(progress)})
    _load_weights(job, trainer, prepared.spec.adapter, unfit)
    apply_tf32(options.kernels.tf32, job.device)
    export_size = adapter_size + model_bytes(export, model)
    disk = DiskNeeds(job.folder, export_size, checkpoint_bytes(model, options.optimizer.optim))
    take_over_folder(job, disk, progress.step, output.saves_by_the_clock or options.plans_checkpoints)
    _place_experts(options.layout.balance_experts, resume, trainer.balancer, loader)
    set_timeout(model, options.layout.ddp_timeout)
    source = prepared.spec.configs
    reports = start_reports(job, options.logs, model, trainer.flags, as_yaml(options, source.name, source.commit))
    peak = peak_flops(job.device, trainer.state.compute_dtype)
    meters = Meters(FlopCounter.of(model), peak, ExpertLoad(model, job.device), job.device)
    # What has been loaded lives on, and each full collection would pause to visit it.
    gc.freeze()
    atexit.register(gc.unfreeze)

    intervals = Intervals(total_steps, options.optimizer, output, options.logs.logging_steps, options.evaluation)
    with stop_requests() as stop_request:  # one that comes during the export lets it finish
        info = {"identity": prepared.identity, "data_inputs": data.inputs, "longest_example": prepared.longest_example}
        checkpointer = new_checkpointer(
            job, model, trainer.optimizer, data.tokenizer, output, disk, info, trainer.progress.step, stop_request
        )
        trainer.train(
            loader,
            intervals,
            eval_loaders=prepared.eval_loaders,
            meters=meters,
            reports=reports,
            checkpointer=checkpointer,
        )
        reports.finish(meters, loader, memory_plan_of(model))
        if not trainer.progress.updates:
            raise UsageError(
                "Every step was skipped, so nothing was learned and nothing is saved. See the reasons above."
            )
        facts = training_facts(data, options.optimizer, loader, model)
        last, save, exported = trainer.progress.step, functools.partial(trainer.save, checkpointer, loader), None
        if export.save_model:
            exported = export_or_keep(checkpointer, last, trainer.best_tracker, save, export, facts, options.data.seed)
        origin = provenance_of(model).origin
        settings = prepared.settings(origin.digest if origin else None)
        finish = Finish(trainer.progress.step, job.started.isoformat(), settings, exported)
        record_finish(job.output, finish)
    hand_over(job.output, job.folder, finish, repository, export.upload.push_to_hub)
    if exported and exported.quantized_to and prepared.eval_loaders:
        report_losses(trainer, prepared.eval_loaders, prepared.spec, inference_config(options), job.folder)


def _total_steps(batches: BatchOptions, loader: Loader, progress: Progress) -> int:
    if batches.max_steps:
        return batches.max_steps
    in_all_epochs = math.ceil(batches.num_epochs * loader.steps_per_epoch)
    return progress.step + in_all_epochs - loader.steps_before(progress.epoch, progress.row)


def _load_weights(job: Job, trainer: Trainer, adapter: Adapter | None, unfit: set[str]) -> None:
    """Load the pretrained weights, and then those of the checkpoint except the `unfit`."""
    model = load_pretrained(trainer.model, adapter)
    torch.manual_seed(job.trainable.seed + dist.get_rank() // ranks_of_one_seed(trainer.state.layout))
    if stored := job.resume.stored:
        restore(model, stored, trainer.optimizer, hyperparameters=False, skipped=unfit)
        with raise_on_all_ranks():
            if non_finite({name: weight for name, weight in model.named_parameters() if weight.requires_grad}):
                raise UsageError(f"{stored.path} has weights that are not finite. Resume from an earlier checkpoint.")
        logger.info(f"Resumed from {stored.path}, after step {trainer.progress.step:,}.")


def _place_experts(balance_experts: str | bool, resume: Resume, balancer: ExpertBalancer, loader: Loader) -> None:
    """Restore the checkpoint's expert placement, or else measure one if --balance_experts is True.

    A resumed run keeps its placement if it can, and then continues bit for bit.
    """
    is_kept = bool(balance_experts and resume.stored) and balancer.load_state_dict(resume.saved["placement"])
    if balance_experts is True and not is_kept:
        balancer.measure(itertools.islice(loader, loader.steps_per_epoch))
