"""One rank's training job: check everything, load, train and export."""

import atexit
import contextlib
import gc
import glob
import itertools
import math
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from moe_parallel.apply import load_pretrained
from moe_parallel.checkpoint.state import restore
from moe_parallel.data.batching.loader import Loader
from moe_parallel.data.sources.find import separate
from moe_parallel.data.sources.slices import without_slice
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.finite import non_finite
from moe_parallel.distributed.layout import as_flags, ranks_of_one_seed
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError, logger, spelled_as, writing_to
from moe_parallel.files.names import METRICS
from moe_parallel.lora.fit import for_whole_class
from moe_parallel.models.wrappers import Model
from moe_parallel.options.parallel import parallel_config
from moe_parallel.options.run import Options
from moe_parallel.planner.flops import FlopCounter, peak_flops
from moe_parallel.pretrained.adapter import Adapter
from moe_parallel.pretrained.load import plan_load
from moe_parallel.pretrained.weights import HFWeights
from moe_parallel.state import get_state
from moe_parallel.train.best import BestTracker
from moe_parallel.train.checkpointer import Checkpointer, stop_requests
from moe_parallel.train.data.batching import make_loaders, sizes_of_the_run, training_sequences
from moe_parallel.train.data.reader import read_data, vision_of_the_run
from moe_parallel.train.evaluation import metric_names
from moe_parallel.train.expert_balancer import ExpertBalancer
from moe_parallel.train.finishing import export_or_keep, hand_over, record_finish
from moe_parallel.train.inherited import INHERITED, inherited_settings, with_inherited
from moe_parallel.train.launch.command import Command
from moe_parallel.train.launch.ranks import set_timeout, share_cores
from moe_parallel.train.launch.restarts import launch_name
from moe_parallel.train.launch.same_run import agree_on_options, require_same_source
from moe_parallel.train.metrics.expert_load import ExpertLoad
from moe_parallel.train.metrics.meters import Meters
from moe_parallel.train.metrics.reports import Reports, check_reports
from moe_parallel.train.model.announce import announce
from moe_parallel.train.model.long_examples import longest_that_fits, without_too_long
from moe_parallel.train.model.tokens import trainable_tokens
from moe_parallel.train.model.trainable import name_model, shard_for_run
from moe_parallel.train.output.disk import DiskNeeds, bytes_in, checkpoint_bytes
from moe_parallel.train.output.export import check_export, model_bytes
from moe_parallel.train.output.folder import OutputFolder, check_shared, checkpoints, folder_of_launch
from moe_parallel.train.output.record import Finish, settings_of
from moe_parallel.train.resume import Identity, Progress, Resume, check_same_run, find_checkpoint, identity
from moe_parallel.train.trainer import Trainer


@dataclass(frozen=True, kw_only=True)
class _Job:
    """What all ranks have agreed on before anything is loaded."""

    options: Options
    device: torch.device
    model_name: str
    adapter: Adapter | None
    started: datetime  # of the run's first attempt
    folder: Path
    output: OutputFolder | None  # on rank 0
    resume: Resume
    command: Command
    finish: Finish | None  # of the run that this one was told to resume
    inherited: dict[str, Any]  # from `inherited_settings`


@spelled_as("flags")
def run(
    options: Options,
    device: torch.device,
    config_files: Sequence[str] = (),
    arguments: Sequence[str] | None = None,
    tool_defaults: Collection[str] = (),
) -> None:
    """Train and export. The options were read from the `config_files` and from the command line's `arguments`.

    `tool_defaults` names those that have another tool's default.
    """
    with _start_job(agree_on_options(options), device, config_files, arguments, tool_defaults) as job:
        options = job.options
        data = read_data(options, job.model_name, job.started, device, job.adapter, bool(job.inherited))
        if job.adapter and data.images:
            job = replace(job, adapter=for_whole_class(job.adapter, job.model_name))
        of_the_model = _code_to_resume_on(options, job.resume), job.model_name, job.adapter
        # The free memory must not decide anew which examples a resumed run has.
        longest = (
            job.resume.saved.get("longest_example")
            if job.resume.stored
            else longest_that_fits(*of_the_model, device, data)
        )
        data = without_too_long(data, longest, options.skip_bad_rows)
        sequences = training_sequences(data, options)
        of_the_run = sizes_of_the_run(options, data, sequences) | _backend_to_resume_on(job) | _merging_to_resume(job)
        tokens = trainable_tokens(*of_the_model, data)
        model = shard_for_run(*of_the_model, device, vision_of_the_run(options, data), tokens, **of_the_run)
        loader, eval_loaders = make_loaders(options, data, sequences, model, get_state(model).merge_up_to)
        trainer = Trainer(model, options)
        if trainer.optimizer.offload:
            share_cores()

        this_run = identity(options, model, data, loader.global_batch_size)
        if job.finish and _has_nothing_to_train(job, job.finish, this_run, model, data.evaluation_digest):
            _close_finished_run(job, job.finish, model)
            return
        with raise_on_all_ranks():
            progress, unfit = check_same_run(job.resume, this_run, model, job.model_name, data, loader, options)
            total_steps = _total_steps(options, loader, progress)
            _check_output(job, progress.step, total_steps)
        if options.tracks_best:
            trainer.best_tracker = BestTracker(options, metric_names(eval_loaders), data.evaluation_digest, job.folder)
            trainer.best_tracker.resume(job.resume, has_other_weights=bool(unfit))
        uploaded_to = job.output.uploaded_to(job.resume.path) if job.output else None
        repository, adapter_size = check_export(options, model, job.model_name, job.folder, uploaded_to)
        announce(options, model, loader, total_steps)

        if job.resume.stored:
            trainer.load_state_dict(job.resume.saved | {"progress": asdict(progress)})
        _load_weights(job, trainer, unfit)
        disk = DiskNeeds(job.folder, adapter_size + model_bytes(options, model), checkpoint_bytes(model, options))
        with raise_on_all_ranks():
            if job.output:
                freed = bytes_in(job.output.superseded(job.resume.path, trainer.progress.step))
                disk.check(freed, options.saves_by_the_clock or options.plans_checkpoints)
                job.output.start(job.resume.path, trainer.progress.step, job.resume.damaged)
        _place_experts(job, trainer.balancer, loader)
        set_timeout(model, options.ddp_timeout)
        reports, meters = _start_metrics(job, model)
        # What has been loaded lives on, and each full collection would pause to visit it.
        gc.freeze()
        atexit.register(gc.unfreeze)

        with stop_requests() as stop_request:  # one that comes during the export lets it finish
            checkpointer = Checkpointer(
                model=model,
                optimizer=trainer.optimizer,
                tokenizer=data.tokenizer,
                folder=job.folder,
                held=job.output,
                disk=disk,
                command=job.command,
                run_info={
                    "started": job.started.isoformat(),
                    "identity": this_run,
                    "data_inputs": data.inputs,
                    "longest_example": longest,
                    INHERITED: job.inherited,
                },
                stop_request=stop_request,
                interval=60 * options.save_minutes if options.saves_by_the_clock else math.inf,
                newest_step=progress.step if _is_in_folder(job.resume.path, job.folder) else None,
            )
            trainer.train(
                loader,
                total_steps,
                eval_loaders=eval_loaders,
                meters=meters,
                reports=reports,
                checkpointer=checkpointer,
            )
            reports.finish(meters, loader, trainer.state)
            if not trainer.progress.updates:
                raise UsageError(
                    "Every step was skipped, so nothing was learned and nothing is saved. See the reasons above."
                )
            export = export_or_keep(trainer, checkpointer, loader, len(data.training)) if options.save_model else None
            source = trainer.state.origin.digest if trainer.state.origin else None
            settings = settings_of(this_run, options, source, data.evaluation_digest)
            finish = Finish(trainer.progress.step, job.started.isoformat(), settings, export)
            record_finish(job.output, finish)
        hand_over(job.output, job.folder, finish, repository, options.push_to_hub)


@contextlib.contextmanager
def _start_job(
    options: Options,
    device: torch.device,
    config_files: Sequence[str],
    arguments: Sequence[str] | None,
    tool_defaults: Collection[str],
) -> Iterator[_Job]:
    """Make the checks that need no data and no model, and hold the output folder."""
    output, launches = None, set(gather_objects(launch_name())) - {""}
    now, folder = _agree_on_run(options, launches)
    command = gather_objects(Command.of(arguments, options))[0]
    try:
        with raise_on_all_ranks():
            name, adapter = name_model(options)
            check_reports(options)
            parallel_config(options)  # which refuses settings that conflict
            if dist.get_rank() == 0:
                output = OutputFolder(folder, options, [*config_files, *_paths_read(options, name)], launches)
                output.check(options.named_checkpoint, command)
        require_same_source(options, name, adapter)
        resume, finish = _find_resume(options, folder, output)
        if resume.stored and "use_images" not in resume.saved["options"]:  # a release that left them out began it
            options = replace(options, use_images=False)
        inherited = inherited_settings(resume.saved, tool_defaults)
        options = with_inherited(options, inherited, tool_defaults)
        if adapter and adapter.uses_own_code:
            with raise_on_all_ranks():
                adapter = name_model(_code_to_resume_on(options, resume))[1]
        started = resume.saved["started"] if resume.stored else finish and finish.started
        yield _Job(
            options=options,
            device=device,
            model_name=name,
            adapter=adapter,
            started=datetime.fromisoformat(started) if started else now,
            folder=folder,
            output=output,
            resume=resume,
            command=command,
            finish=finish,
            inherited=inherited,
        )
    finally:
        if output:
            output.release()


def _total_steps(options: Options, loader: Loader, progress: Progress) -> int:
    if options.max_steps:
        return options.max_steps
    in_all_epochs = math.ceil(options.num_epochs * loader.steps_per_epoch)
    return progress.step + in_all_epochs - loader.steps_before(progress.epoch, progress.row)


def _check_output(job: _Job, step: int, total_steps: int) -> None:
    if job.output:
        if job.resume.path:
            job.output.check_later(job.resume.path, step, job.resume.damaged)
        job.output.check_room(step, total_steps, job.resume.damaged)


def _load_weights(job: _Job, trainer: Trainer, unfit: set[str]) -> None:
    """Those of the pretrained model, and then those of the checkpoint but for the `unfit`."""
    options, model = job.options, load_pretrained(trainer.model, job.adapter)
    torch.manual_seed(options.seed + dist.get_rank() // ranks_of_one_seed(trainer.state.layout))
    if stored := job.resume.stored:
        restore(model, stored, trainer.optimizer, hyperparameters=False, skipped=unfit)
        with raise_on_all_ranks():
            if non_finite({name: weight for name, weight in model.named_parameters() if weight.requires_grad}):
                raise UsageError(f"{stored.path} has weights that are not finite. Name an earlier checkpoint.")
        logger.info(f"Resumed from {stored.path}, after step {trainer.progress.step:,}.")
    if options.tf32 and job.device.type == "cuda":
        torch.set_float32_matmul_precision("high")


def _has_nothing_to_train(job: _Job, finish: Finish, this_run: Identity, model: Model, evaluation: str | None) -> bool:
    """Whether the run that has finished is this one. If it is not, this one needs a checkpoint to go on from."""
    with raise_on_all_ranks():
        source = plan_load(model, HFWeights(job.model_name)).origin.digest
    settings = settings_of(this_run, job.options, source, evaluation)
    differences = gather_objects(finish.differences(settings, job.folder) if job.output else None)[0]
    if differences and not (job.resume.stored or job.options.overwrite_output_dir):
        raise UsageError(
            f"The run in {job.folder} has finished and has no checkpoint, so it cannot go on with a change "
            f"({'; '.join(differences)}). Train on from its export in another --output_dir, or pass "
            "--overwrite_output_dir to start over. --save_strategy epoch keeps a checkpoint of a run's end."
        )
    return not (differences or job.resume.damaged)


def _close_finished_run(job: _Job, finish: Finish, model: Model) -> None:
    """Do only what an attempt that died after its export has left undone."""
    logger.info(f"The run in {job.folder} has finished, after step {finish.step:,}. There is nothing to train.")
    repository, uploaded_to = None, job.output.record.uploaded_to if job.output else None
    if uploads := job.options.push_to_hub and not finish.is_uploaded:
        repository = check_export(job.options, model, job.model_name, job.folder, uploaded_to)[0]
    with raise_on_all_ranks():
        if job.output:
            job.output.remove_temporary()
    if uploads:
        hand_over(job.output, job.folder, finish, repository, uploads)


def _is_in_folder(checkpoint: Path | None, folder: Path) -> bool:
    return gather_objects(checkpoint is not None and checkpoint.parent.resolve() == folder.resolve())[0]


def _code_to_resume_on(options: Options, resume: Resume) -> Options:
    """A run that began on transformers' code stays on it, though one rank alone would use the release's own."""
    began_on_built_in = resume.stored and "auto_map" not in resume.saved["identity"]["model"]
    return replace(options, trust_remote_code=False) if began_on_built_in else options


def _backend_to_resume_on(job: _Job) -> dict[str, Any]:
    """Under "auto", timing the backends anew might pick another, whose rounding differs."""
    before, options = job.resume.saved.get("automatic_backend"), job.options
    if not before or options.experts_backend != "auto" or options.preferred_backend:
        return {}
    if not all(gather_objects(job.device.type == "cuda" and torch.cuda.get_device_name(job.device) == before["card"])):
        return {}
    return {"experts_backend": before["name"], "backend_may_fall_back": True}


def _merging_to_resume(job: _Job) -> dict[str, Any]:
    """With more free memory the micro-batches would be merged otherwise, and the rounding and the dropout with them."""
    before, options = job.resume.saved.get("merge_up_to"), job.resume.saved.get("options", {})
    names = ("per_device_train_batch_size", "gradient_accumulation_steps", "max_seq_length")
    return {"merged_tokens": before} if before and all(options[n] == getattr(job.options, n) for n in names) else {}


def _place_experts(job: _Job, balancer: ExpertBalancer, loader: Loader) -> None:
    """A resumed run keeps its placement if it can, and then goes on bit for bit."""
    is_kept = bool(job.options.balance_experts) and balancer.load_state_dict(job.resume.saved.get("placement", {}))
    if job.options.balance_experts is True and not is_kept:
        balancer.measure(itertools.islice(loader, loader.steps_per_epoch))


def _start_metrics(job: _Job, model: Model) -> tuple[Reports, Meters]:
    state, device = get_state(model), job.device
    about = f"{job.model_name} on {dist.get_world_size()} ranks, {as_flags(state.layout)}"
    history = job.resume.path / "run" / METRICS if job.resume.path else None
    with raise_on_all_ranks(), writing_to(job.folder):
        reports = Reports(job.options, job.folder, history, about, device)
        reports.write_options(job.model_name)
    peak = peak_flops(device, state.compute_dtype)
    return reports, Meters(FlopCounter.of(model), peak, ExpertLoad(model, device), device)


def _paths_read(options: Options, name: str) -> list[str]:
    data = separate([*(options.data_path or ()), *(options.eval_data_path or ())])
    named = [name, options.adapter_name_or_path, options.chat_template, options.results_csv, options.image_folder]
    data += list(map(without_slice, data))
    matches = [match for pattern in data for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207
    return list(dict.fromkeys([*filter(None, named), *data, *matches]))


def _agree_on_run(options: Options, launches: set[str]) -> tuple[datetime, Path]:
    """Rank 0's clock and output folder hold for all. A run that torchrun restarts finds its default folder again."""
    now, runs = datetime.now(), Path("runs").absolute()
    if options.output_dir:
        return gather_objects((now, Path(options.output_dir).expanduser()))[0]
    return gather_objects((now, folder_of_launch(runs, launches) or runs / f"{now:%Y%m%d-%H%M%S}-{os.getpid()}"))[0]


def _find_resume(options: Options, folder: Path, held: OutputFolder | None) -> tuple[Resume, Finish | None]:
    named = options.named_checkpoint
    again = held is not None and held.has_resumed(named)
    # A default checkpoint is removed by the run that goes on from it, once there is a later one or an export.
    is_removed = bool(again and named and not named.exists())
    newest = held is not None and (held.restarted or options.resume_from_checkpoint is True or is_removed)
    finish = held.record.finish if held and (newest or again) else None
    candidates = checkpoints(folder) if newest else []
    is_replaced = is_removed and bool(finish or candidates)
    newest, candidates, finish, is_replaced = gather_objects((newest, candidates, finish, is_replaced))[0]
    check_shared(folder, required=options.plans_checkpoints)
    resume = find_checkpoint(candidates, None if is_replaced else named)
    if newest and not (resume.stored or finish):
        logger.info(f"{folder} has no checkpoint yet, so the run starts from the beginning.")
    return resume, finish
