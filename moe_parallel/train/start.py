"""The start of a run: its output folder, the checkpoint that it resumes from, and its model's spec."""

import contextlib
import dataclasses
import glob
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from moe_parallel.data.sources.find import separate
from moe_parallel.data.sources.slices import without_slice
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError, logger
from moe_parallel.options.data import DataOptions
from moe_parallel.options.output import OutputOptions
from moe_parallel.options.parallel import parallel_config
from moe_parallel.options.run import Options
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.spec import ModelSpec
from moe_parallel.resolve import at_commit_of
from moe_parallel.train.launch.command import Command
from moe_parallel.train.launch.restarts import launch_name
from moe_parallel.train.launch.same_run import require_same_source
from moe_parallel.train.metrics.reports import check_reports
from moe_parallel.train.model.trainable import Trainable, resolve_run, wanted_spec
from moe_parallel.train.output.folder import OutputFolder, check_shared, checkpoints, folder_of_launch
from moe_parallel.train.output.record import Finish
from moe_parallel.train.resume import Resume, find_checkpoint


@dataclass(frozen=True, kw_only=True)
class Job:
    """The state that all ranks have agreed on before any data or weight is loaded."""

    device: torch.device
    trainable: Trainable
    started: datetime  # the time of the run's first attempt
    folder: Path
    output: OutputFolder | None  # on rank 0
    resume: Resume
    command: Command
    finish: Finish | None  # of the run that this one was told to resume
    inherited: dict[str, Any]  # the settings that a run of an earlier release began under


@contextlib.contextmanager
def start_job(
    options: Options,
    device: torch.device,
    config_files: Sequence[str],
    arguments: Sequence[str] | None,
    tool_defaults: Collection[str],
    name: str = "train",
) -> Iterator[tuple[Options, Job]]:
    """Make the checks that need no data and no weights, and lock the output folder.

    `name` is the command's. Yield the options with what a resumed run inherits, and the job.
    """
    output, launches = None, set(gather_objects(launch_name())) - {""}
    now, folder = _agree_on_run(options.output, launches)
    command = gather_objects(Command.of(arguments, options.output, name))[0]
    wanted = wanted_spec(options.model, options.lora.adapter_name_or_path, options.lora.allow_other_base)
    try:
        with raise_on_all_ranks():
            check_reports(options.logs)
            parallel_config(options)  # which refuses settings that conflict
            if dist.get_rank() == 0:
                named = [wanted.configs.name, options.lora.adapter_name_or_path, options.logs.results_csv]
                read = [*config_files, *filter(None, named), *_paths_of(options.data)]
                output = OutputFolder(folder, options.output, list(dict.fromkeys(read)), launches)
                is_whole = options.export.merge_lora or not options.lora.trains_adapters
                output.check(command, options.flat(), is_whole if options.export.save_model else None)
        resume, finish = _find_resume(options.output, folder, output, options.plans_checkpoints)
        if (began := resume.saved.get("method", name)) != name:
            raise UsageError(
                f"{resume.path} is from moe-parallel {began}. Resume it with that command. To start {name} from that "
                "run's result, give its export as --adapter_name_or_path or --model_name_or_path."
            )
        inherited = _inherited(resume, tool_defaults)
        options = options.with_inherited(inherited, tool_defaults)
        asked = gather_objects(output and output.record.options.get("model_revision"))[0]
        trainable = resolve_run(options, _as_begun(wanted, resume, finish, asked))
        require_same_source(trainable.spec)
        started = resume.saved["started"] if resume.stored else finish and finish.started
        job = Job(
            device=device,
            trainable=trainable,
            started=datetime.fromisoformat(started) if started else now,
            folder=folder,
            output=output,
            resume=resume,
            command=command,
            finish=finish,
            inherited=inherited,
        )
        yield options, job
    finally:
        if output:
            output.release()


def _inherited(resume: Resume, tool_defaults: Collection[str]) -> dict[str, Any]:
    """Return the settings that the run began under.

    `tool_defaults` names the options that have another tool's default.
    """
    if not resume.stored:
        return {}
    saved, flags = resume.saved, resume.flags
    return {name: flags[name] for name in tool_defaults if saved["predates_tool_defaults"]} | saved["inherited"]


def _as_begun(wanted: ModelSpec, resume: Resume, finish: Finish | None, asked: str | None) -> ModelSpec:
    """Keep a resumed run on the commit and on the code that it began with, wherever its branch has moved since.

    `asked` is the revision that the folder's last attempt named.
    """
    source, export = wanted.configs, finish and finish.export
    if resume.stored:
        source = at_commit_of(resume.stored, source)
    elif export and source in (Repo(export.base), Repo(export.base, asked)):
        source = Repo(export.base, export.base_commit)
    # One rank alone would use the release's own code, where several have used transformers'.
    began_on_built_in = resume.stored is not None and "auto_map" not in resume.saved["identity"]["model"]
    return dataclasses.replace(wanted, source=source, keeps_built_in_code=began_on_built_in)


def _paths_of(options: DataOptions) -> list[str]:
    """Return the paths that reading the data may open."""
    data = separate([*(options.data_path or ()), *(options.eval_data_path or ())])
    data += list(map(without_slice, data))
    matches = [match for pattern in data for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207
    return [*filter(None, [options.tokenizer.chat_template, options.images.image_folder]), *data, *matches]


def _agree_on_run(options: OutputOptions, launches: set[str]) -> tuple[datetime, Path]:
    """Return rank 0's start time and output folder on all ranks.

    A run that torchrun restarts finds its default folder again.
    """
    now, runs = datetime.now(), Path("runs").absolute()
    if options.output_dir:
        return gather_objects((now, Path(options.output_dir).expanduser()))[0]
    return gather_objects((now, folder_of_launch(runs, launches) or runs / f"{now:%Y%m%d-%H%M%S}-{os.getpid()}"))[0]


def _find_resume(
    options: OutputOptions, folder: Path, held: OutputFolder | None, needs_checkpoints: bool
) -> tuple[Resume, Finish | None]:
    named = options.named_checkpoint
    again = held is not None and held.has_resumed(named)
    # A default checkpoint is removed by the run that goes on from it, once there is a later one or an export.
    is_removed = bool(again and named and not named.exists())
    newest = held is not None and (held.restarted or options.resume_from_checkpoint is True or is_removed)
    finish = held.record.finish if held and (newest or again) else None
    candidates = checkpoints(folder) if newest else []
    is_replaced = is_removed and bool(finish or candidates)
    newest, candidates, finish, is_replaced = gather_objects((newest, candidates, finish, is_replaced))[0]
    check_shared(folder, required=needs_checkpoints)
    resume = find_checkpoint(candidates, None if is_replaced else named)
    if newest and not (resume.stored or finish):
        logger.info(f"{folder} has no checkpoint yet, so the run starts from the beginning.")
    return resume, finish
