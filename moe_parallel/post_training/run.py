"""One rank's job of DPO, KTO, GRPO or distillation: check everything, load, train with TRL's trainer, and export."""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist

from moe_parallel.config import ParallelConfig
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.devices import apply_tf32
from moe_parallel.distributed.process_group import from_rank_zero, get_rank
from moe_parallel.errors import UsageError, logger, spelled_as
from moe_parallel.integrations.own_checkpoints import take_over, train_from
from moe_parallel.loading import load_pretrained
from moe_parallel.models.wrappers import Model
from moe_parallel.options.as_yaml import as_yaml
from moe_parallel.options.commands import MethodCommand
from moe_parallel.options.flags import NEVER, Trait
from moe_parallel.options.method import MethodOptions
from moe_parallel.options.optim import BatchOptions
from moe_parallel.options.parallel import parallel_config
from moe_parallel.parallel.fsdp import reshard
from moe_parallel.post_training.rows import Rows, digest_of, read_rows, tokenizer_for
from moe_parallel.post_training.steps import Steps
from moe_parallel.post_training.trainers import (
    frozen_models_of,
    load_rewards,
    new_trainer,
    refusing_for_trl,
    trl_config,
)
from moe_parallel.pretrained.spec import ModelSpec
from moe_parallel.state import get_state
from moe_parallel.train.best import BestTracker
from moe_parallel.train.checkpointer import stop_requests
from moe_parallel.train.finishing import export_or_keep, hand_over, record_finish
from moe_parallel.train.intervals import Intervals
from moe_parallel.train.launch.ranks import set_timeout
from moe_parallel.train.launch.same_run import agree_on_options
from moe_parallel.train.model.announce import announce_model
from moe_parallel.train.model.sharding import shard_for_run
from moe_parallel.train.output.disk import DiskNeeds, checkpoint_bytes
from moe_parallel.train.output.export import check_export, model_bytes, open_upload
from moe_parallel.train.output.record import Finish, settings_of
from moe_parallel.train.resume import (
    Progress,
    Resume,
    accept_changes,
    announce_followed,
    changes_since,
    identity_of,
    source_digest,
)
from moe_parallel.train.stages import check_output, close_if_finished, new_checkpointer, start_reports, take_over_folder
from moe_parallel.train.start import start_job
from moe_parallel.train.trainer import new_optimizer

_LEARNING_RATE, _LEARNING_RATE_OF_ADAPTERS = 1e-6, 1e-5  # TRL's default, and what it advises for LoRA


@spelled_as("flags")
def run(
    command: MethodCommand,
    device: torch.device,
    config_files: Sequence[str] = (),
    arguments: Sequence[str] | None = None,
    tool_defaults: Collection[str] = (),
) -> None:
    """Train and export. The arguments are those of `train`'s run."""
    if command.run.optimizer.learning_rate is None:
        rate = _LEARNING_RATE_OF_ADAPTERS if command.run.lora.trains_adapters else _LEARNING_RATE
        command = command.changed(learning_rate=rate)
    command = agree_on_options(command)
    loss = command.loss
    with start_job(command.run, device, config_files, arguments, tool_defaults, loss.method) as (options, job):
        spec, resume, output, export = job.trainable.spec, job.resume, options.output, options.export
        with raise_on_all_ranks():
            config = trl_config(options, loss, job.folder, device)
            rewards, tokenizer = load_rewards(loss), tokenizer_for(options.data, spec)
            rows = None if get_rank() else read_rows(options.data, loss, spec, tokenizer, options.evaluates)
        rows = from_rank_zero(rows)
        model = shard_for_run(
            job.trainable, _sized(parallel_config(options), loss, options.batches, rows, spec), device
        )
        batch = _global_batch(model, options.batches)
        data = {
            "tokens": digest_of(rows.training),
            **{f"--{name}": value for name, value in options.data.flat(Trait.DATA_ORDER).items()},
        }
        identity = identity_of(model, data, batch)
        identity["model"]["the adapter that it began with"] = spec.adapter and spec.adapter.weights.fingerprint()
        of_evaluation = digest_of(rows.evaluation)
        with raise_on_all_ranks():
            deciding = options.deciding_the_result() | loss.flat()
            settings = settings_of(
                identity, deciding, source_digest(model), of_evaluation if options.evaluation.tracks_best else None
            )
        if close_if_finished(job, lambda: settings, output, export.upload):
            return

        progress, unfit = Progress(**resume.saved.get("progress", {})), set[str]()
        with raise_on_all_ranks():
            if resume.stored:
                changes = changes_since(resume, identity, model, options.optimizer.optim)
                unfit = accept_changes(resume, changes, model, output.resume_despite_changes)
            check_output(job, progress.step, options.batches.max_steps or NEVER)
            _require_a_batch(rows, loss, config)
        announce_followed(resume, options.flat(Trait.FOLLOWED))
        best = None
        if options.evaluation.tracks_best:
            best = BestTracker(options.evaluation, None, of_evaluation, job.folder)
            best.resume(resume, has_other_weights=bool(unfit))
        adapter_size = check_export(export, model)
        repository = open_upload(
            export.upload, spec, job.folder, job.output.uploaded_to(resume.path) if job.output else None
        )
        announce_model(model)

        load_pretrained(model, spec.adapter)
        apply_tf32(options.kernels.tf32, device)
        optimizer = new_optimizer(model, options.optimizer, options.lora, options.data)
        with refusing_for_trl():
            trainer = new_trainer(model, optimizer, config, loss, rewards, rows, tokenizer, options.data.share_prefixes)
        disk = DiskNeeds(
            job.folder, adapter_size + model_bytes(export, model), checkpoint_bytes(model, options.optimizer.optim)
        )
        take_over_folder(job, disk, progress.step, output.saves_by_the_clock or options.plans_checkpoints)
        set_timeout(model, options.layout.ddp_timeout)
        as_config = as_yaml(options, spec.configs.name, spec.configs.commit, loss)
        reports = start_reports(job, options.logs, model, options.flat(), as_config)
        logger.info(f"Training with {loss.method} at a global batch size of {batch:,}.")

        with stop_requests() as stop_request:
            info = {"identity": identity, "method": loss.method}
            checkpointer = new_checkpointer(
                job, model, optimizer, tokenizer, output, disk, info, progress.step, stop_request
            )
            steps = Steps(
                trainer=trainer,
                intervals_for=functools.partial(
                    Intervals,
                    optimizer=options.optimizer,
                    output=output,
                    logging_steps=options.logs.logging_steps,
                    evaluation=options.evaluation,
                ),
                reports=reports,
                checkpointer=checkpointer,
                best=best,
                flags=options.flat(),
                progress=progress,
            )
            _take_steps(steps, resume, unfit)
            facts: dict[str, object] = {
                "method": loss.method,
                "examples": f"{len(rows.training):,}",
                "global batch size": f"{batch:,}",
                "peak learning rate": f"{options.optimizer.peak_learning_rate:g}",
            }
            last, exported = steps.progress.step, None
            if export.save_model:
                exported = export_or_keep(checkpointer, last, best, steps.save, export, facts, options.data.seed)
            finish = Finish(last, job.started.isoformat(), settings, exported)
            record_finish(job.output, finish)
        hand_over(job.output, job.folder, finish, repository, export.upload.push_to_hub)


def _sized(
    config: ParallelConfig, loss: MethodOptions, batches: BatchOptions, rows: Rows, spec: ModelSpec
) -> ParallelConfig:
    """Return the config with what the memory plan needs to know. Layers are compiled only if that is asked for."""
    assert spec.dtype is not None
    return dataclasses.replace(
        config,
        max_tokens=batches.per_device_train_batch_size * loss.sequences_per_row * rows.longest,
        max_seqlen=rows.longest,
        frozen_models=frozen_models_of(loss, spec.dtype),
        torch_compile=config.torch_compile is True,
    )


def _global_batch(model: Model, batches: BatchOptions) -> int:
    ranks = get_state(model).layout.batch_share(0, dist.get_world_size())[1]
    return batches.per_device_train_batch_size * batches.gradient_accumulation_steps * ranks


def _require_a_batch(rows: Rows, loss: MethodOptions, config: Any) -> None:
    """Refuse fewer prompts than one generation takes, of which TRL would make no step."""
    if loss.method == "grpo" and len(rows.training) < (
        needed := config.generation_batch_size // config.num_generations
    ):
        raise UsageError(
            f"A step takes {needed:,} prompts, and the data has {len(rows.training):,}. Lower the batch size."
        )


def _take_steps(steps: Steps, resume: Resume, unfit: set[str]) -> None:
    trainer, done = steps.trainer, steps.progress.step
    trainer.add_callback(steps)
    take_over(trainer, steps.after_step, lambda total: steps.intervals_for(total).warmup_steps)
    with steps.reports.progress_bar(done, 0), refusing_for_trl():
        if resume.stored:
            logger.info(f"Resuming from {resume.path}, after step {done:,}.")
            train_from(trainer, resume.stored, done, resume.saved["trl"], unfit)
        else:
            trainer.train()
    steps.checkpointer.finish()
    reshard(trainer.model)
