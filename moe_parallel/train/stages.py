"""The stages that all kinds of run share: taking over the output folder, and starting the reports and checkpoints."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer
from transformers import PreTrainedTokenizerBase

from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.layout import as_flags
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError, logger, writing_to
from moe_parallel.files.names import METRICS
from moe_parallel.models.wrappers import Model
from moe_parallel.options.export import UploadOptions
from moe_parallel.options.output import LogOptions, OutputOptions
from moe_parallel.state import get_state
from moe_parallel.train.checkpointer import Checkpointer
from moe_parallel.train.finishing import hand_over
from moe_parallel.train.metrics.reports import Reports
from moe_parallel.train.output.disk import DiskNeeds, bytes_in
from moe_parallel.train.output.export import open_upload
from moe_parallel.train.resume import Identity
from moe_parallel.train.start import Job


def close_if_finished(job: Job, settings: Callable[[], Identity], output: OutputOptions, upload: UploadOptions) -> bool:
    """Return whether the run with these `settings` has finished in its folder, and if so, do what it has left undone.

    If another run has finished there, this one needs a checkpoint to continue from, or --overwrite_output_dir.
    """
    if (finish := job.finish) is None:
        return False
    with raise_on_all_ranks():
        own = settings()
    differences = gather_objects(finish.differences(own, job.folder) if job.output else None)[0]
    if differences and not (job.resume.stored or output.overwrite_output_dir):
        raise UsageError(
            f"The run in {job.folder} has finished and has no checkpoint, so it cannot continue with changed settings "
            f"({'; '.join(differences)}). Start a new run from its export with another --output_dir, or pass "
            "--overwrite_output_dir to start over. --save_strategy epoch keeps a checkpoint at the end of a run."
        )
    if differences or job.resume.damaged:
        return False
    logger.info(f"The run in {job.folder} has finished, after step {finish.step:,}. There is nothing to train.")
    repository = None
    if uploads := upload.push_to_hub and not finish.is_uploaded:
        uploaded_to = job.output.record.uploaded_to if job.output else None
        repository = open_upload(upload, job.trainable.spec, job.folder, uploaded_to)
    with raise_on_all_ranks():
        if job.output:
            job.output.remove_temporary()
    if uploads:
        hand_over(job.output, job.folder, finish, repository, uploads)
    return True


def check_output(job: Job, step: int, total_steps: int) -> None:
    if job.output:
        if job.resume.path:
            job.output.check_later(job.resume.path, step, job.resume.damaged)
        job.output.check_room(step, total_steps, job.resume.damaged)


def take_over_folder(job: Job, disk: DiskNeeds, step: int, writes_checkpoints: bool) -> None:
    """Check the disk, and clear away what this run supersedes."""
    with raise_on_all_ranks():
        if job.output:
            disk.check(bytes_in(job.output.superseded(job.resume.path, step)), writes_checkpoints)
            job.output.start(job.resume.path, step, job.resume.damaged)


def start_reports(job: Job, options: LogOptions, model: Model, flags: Mapping[str, Any], config_text: str) -> Reports:
    about = f"{job.trainable.spec.source} on {dist.get_world_size()} ranks, {as_flags(get_state(model).layout)}"
    history = job.resume.path / "run" / METRICS if job.resume.path else None
    with raise_on_all_ranks(), writing_to(job.folder):
        reports = Reports(options, job.folder, history, about, flags, job.device)
        reports.write_options(config_text)
    return reports


def new_checkpointer(
    job: Job,
    model: Model,
    optimizer: Optimizer,
    tokenizer: PreTrainedTokenizerBase | None,
    options: OutputOptions,
    disk: DiskNeeds,
    run_info: dict[str, Any],
    step: int,
    stop_request: Callable[[], int],
) -> Checkpointer:
    """Return the checkpointer of a run that starts after `step`. Each of its checkpoints has the `run_info`."""
    resumed = job.resume.path
    is_in_folder = gather_objects(resumed is not None and resumed.parent.resolve() == job.folder.resolve())[0]
    return Checkpointer(
        model=model,
        optimizer=optimizer,
        tokenizer=tokenizer,
        folder=job.folder,
        held=job.output,
        disk=disk,
        command=job.command,
        run_info={"started": job.started.isoformat(), "inherited": job.inherited, **run_info},
        stop_request=stop_request,
        interval=60 * options.save_minutes if options.saves_by_the_clock else math.inf,
        newest_step=step if is_in_folder else None,
    )
