"""A run's output folder: locking it against other runs, and managing the checkpoints in it."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import re
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

from moe_parallel.checkpoint.ownership import MANIFEST, foreign_files, is_ours, remove
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError, some, warn, writing_to
from moe_parallel.files.model_folder import (
    ADAPTER_FOLDER,
    LOCK,
    check_output_dir,
    holds_model,
    is_of_an_export,
    require_no_files_of_the_user,
)
from moe_parallel.files.names import LOAD, METRICS, OPTIONS, RUN, TRACE
from moe_parallel.files.partial import PARTIAL
from moe_parallel.options.output import OutputOptions
from moe_parallel.train.launch.command import Command
from moe_parallel.train.output.record import read_record, update_record

TEMPORARY = "is_temporary"  # in a checkpoint's `extra`, if the run deletes it once it is no longer needed
SHARING_SECONDS = 65
_SHARING_SECONDS_BEFORE_A_WARNING = 3
_CHECKPOINT = re.compile(r"checkpoint-([0-9]{1,18})")


class OutputFolder:
    """The output folder, locked by rank 0. The operating system releases the lock however the process ends."""

    def __init__(self, path: Path, options: OutputOptions, sources: list[str], launches: set[str]) -> None:
        """Check, create and lock the folder.

        `sources` are the paths that the run reads. `launches` names each node's torchrun that may restart the run.
        """
        self.path, self.options, self.launches, self.started = path, options, launches, False
        check_output_dir(path, True, sources, _may_be_replaced)
        self.created = [folder for folder in (path, *path.parents) if not folder.exists()]
        path.mkdir(parents=True, exist_ok=True)
        self.lock = (path / LOCK).open("a+")
        try:
            fcntl.lockf(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise UsageError(
                    f"Another run is writing to {path}. Stop it, or choose another --output_dir."
                ) from error
            warn(f"{path} cannot be locked ({error.strerror}), so take care that no other run writes to it.")
        self.lock.seek(0)
        self.holder = self.lock.read()
        # torchrun starts a failed run anew with the same flags. The folder is then its own.
        self.restarted = not launches.isdisjoint(self.holder.split())
        self.record = read_record(path)

    def check(self, command: Command, flags: Mapping[str, Any], writes_whole_model: bool | None) -> None:
        """Refuse to replace another run's results, unless told to.

        `flags` are the values of this attempt's options. `writes_whole_model` is None if nothing is exported.
        """
        options, record, found = self.options, self.record, checkpoints(self.path)
        goes_on = self.restarted or self._holds(options.named_checkpoint)
        if options.resume_from_checkpoint is True:
            ours = {LOCK, METRICS, LOAD, f".{LOAD}", RUN, OPTIONS, "logs", "profile"}
            has_only_ours = all(file.name in ours or file.name.startswith(PARTIAL) for file in self.path.iterdir())
            goes_on |= bool(found or record.is_unfinished or record.finish) or has_only_ours
        # A job that is queued again repeats its --overwrite_output_dir, which was meant for the run before it.
        is_repeated = record.is_unfinished and record.has_options(flags) and bool(found)
        if is_repeated and options.overwrite_output_dir and not goes_on:
            raise UsageError(
                f"--output_dir {self.path} holds an unfinished run of this same command, with a checkpoint after step "
                f"{_step(found[0]):,}. To start over, delete {some(map(str, found))}. "
                f"{command.how_to_resume(self.path, True)}"
            )
        if not (goes_on or options.overwrite_output_dir):
            has_no_result = not (record.finish or holds_model(self.path))
            if record.is_unfinished or (found and has_no_result) or any(map(_is_temporary, found)):
                state = f"a checkpoint after step {_step(found[0]):,}" if found else "no checkpoint"
                raise UsageError(
                    f"--output_dir {self.path} is not empty: it holds an unfinished run, with {state}. To start over, "
                    f"pass --overwrite_output_dir. {command.how_to_resume(self.path, bool(found))}"
                )
            check_output_dir(self.path, False)
        if writes_whole_model is not None and not (goes_on and (record.is_unfinished or record.finish)):
            require_no_files_of_the_user(self.path, writes_whole_model)

    def check_later(self, resumed: Path, step: int, damaged: list[Path]) -> None:
        later = [path for path in checkpoints(self.path) if _step(path) > step and path not in damaged]
        if later and not (self.restarted or self.options.overwrite_output_dir):
            raise UsageError(
                f"{self.path} has a checkpoint after {resumed.name}, which this run would replace. "
                "Choose another --output_dir, or pass --overwrite_output_dir."
            )

    def check_room(self, step: int, last_step: int, damaged: list[Path]) -> None:
        """Refuse foreign files under the name of a checkpoint that the steps after `step` may write."""
        foreign = [path for path in _named_like_checkpoints(self.path) if not is_ours(path)]
        for path in _named_like_checkpoints(self.path):
            if step < _step(path) <= last_step and path not in damaged and (path in foreign or foreign_files(path)):
                raise UsageError(
                    f"{path} is not a moe_parallel checkpoint, or holds other files too, and this run may save a "
                    "checkpoint under that name. Move it away, or choose another --output_dir."
                )
        if foreign:
            warn(f"{some(map(str, foreign))} is not a moe_parallel checkpoint, and is left alone.")

    def superseded(self, resumed: Path | None, step: int) -> list[Path]:
        """Return the checkpoints that come after `step`, or all checkpoints if they are from another run."""
        others = [path for path in checkpoints(self.path) if resumed is None or path.resolve() != resumed.resolve()]
        return [path for path in others if _step(path) > step or not self._holds(resumed)]

    def start(self, resumed: Path | None, step: int, damaged: list[Path]) -> None:
        """Clear away the files that this run supersedes. Call it once the run has passed all its checks."""
        with writing_to(self.path):
            for path in damaged:
                names = (f"damaged-{path.name}{f'.{number}' if number else ''}" for number in itertools.count())
                path.rename(next(aside for aside in map(path.with_name, names) if not os.path.lexists(aside)))
            for path in self.superseded(resumed, step):
                remove(path)
            update_record(self.path, finished=None, uploaded_to=self.uploaded_to(resumed))
            if not self._holds(resumed):
                for name in (LOAD, TRACE):
                    (self.path / name).unlink(missing_ok=True)
            self.lock.truncate(0)
            self.lock.write("\n".join(self.launches))
            self.lock.flush()
        self.started = True

    def has_resumed(self, checkpoint: Path | None) -> bool:
        """Whether the previous attempt was also told to resume from this checkpoint of the folder."""
        before = self.record.options.get("resume_from_checkpoint")
        return self._holds(checkpoint) and before == self.options.resume_from_checkpoint

    def uploaded_to(self, resumed: Path | None) -> str | None:
        """Return the repository that an earlier attempt of this run has uploaded to."""
        return self.record.uploaded_to if self._holds(resumed) else None

    def temporary_checkpoints(self) -> list[Path]:
        return list(filter(_is_temporary, checkpoints(self.path)))

    def remove_temporary(self) -> None:
        with writing_to(self.path):
            for path in self.temporary_checkpoints():
                remove(path)

    def prune(self, best_step: int | None, only_temporary: bool) -> None:
        """Delete the oldest checkpoints beyond --save_total_limit, or without a limit the superseded temporary ones.

        The best checkpoint counts towards the limit, as in transformers, but never displaces the newest. A temporary
        checkpoint is removed after the export, so it never displaces one that the user has asked for. The folder may
        therefore hold one checkpoint more than the limit.
        """
        limit = self.options.save_total_limit
        with writing_to(self.path):
            if limit and not only_temporary:
                requested = [path for path in checkpoints(self.path) if not _is_temporary(path)]
                for path in sorted(requested[1:], key=lambda path: _step(path) != best_step)[limit - 1 :]:
                    if _step(path) != best_step:
                        remove(path)
            left = checkpoints(self.path)
            temporary = list(filter(_is_temporary, left))
            room = max((limit or 1) - (len(left) - len(temporary)), 0)
            for path in temporary[room:]:
                if path != left[0]:
                    remove(path)

    def release(self) -> None:
        """Release the lock, and remove the folders that were created for a run that never started.

        The lock file stays if a restart by torchrun needs it to recognize the folder as its own.
        """
        with contextlib.suppress(OSError):
            if not (self.launches if self.started else self.holder):
                (self.path / LOCK).unlink()
            self.lock.close()
            if not self.started:
                for folder in self.created:
                    folder.rmdir()

    def _holds(self, checkpoint: Path | None) -> bool:
        return checkpoint is not None and self.path.resolve() in (
            checkpoint.parent.resolve(),
            checkpoint.resolve().parent,
        )


def checkpoints(folder: Path) -> list[Path]:
    """Return our checkpoints in the folder, complete or damaged, newest first."""
    return list(filter(is_ours, _named_like_checkpoints(folder)))


def _named_like_checkpoints(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("checkpoint-*") if _CHECKPOINT.fullmatch(path.name)]
    return sorted(found, key=_step, reverse=True)


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def _is_temporary(checkpoint: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        return json.loads((checkpoint / MANIFEST).read_bytes())["state"]["extra"][TEMPORARY] is True
    return False


def folder_of_launch(parent: Path, launches: set[str]) -> Path | None:
    """Return the folder in `parent` that an earlier attempt of one of these launches has written to."""
    for lock in parent.glob(f"*/{LOCK}") if launches else ():
        with contextlib.suppress(OSError, ValueError):
            if launches.intersection(lock.read_text().split()):
                return lock.parent
    return None


def _may_be_replaced(name: str) -> bool:
    ours = name in (ADAPTER_FOLDER, METRICS, LOAD, RUN) or name.startswith(PARTIAL)
    return ours or is_of_an_export(name) or bool(_CHECKPOINT.fullmatch(name))


def check_shared(folder: Path, required: bool) -> None:
    """Check now, and not at the first checkpoint, that every rank can see the folder. All ranks call it.

    A rank that cannot see it is an error if `required`, as when the user has asked for checkpoints, and otherwise a
    warning.
    """
    token = folder / gather_objects(f"{PARTIAL}{uuid.uuid4().hex}")[0]
    with raise_on_all_ranks():
        if dist.get_rank() == 0:
            token.mkdir()
    # A network file system may take a moment to show it.
    deadline = time.monotonic() + (SHARING_SECONDS if required else _SHARING_SECONDS_BEFORE_A_WARNING)
    while not (visible := os.path.isdir(token)) and time.monotonic() < deadline:  # noqa: PTH112
        time.sleep(0.2)
    blind = [rank for rank, sees in enumerate(gather_objects(visible)) if not sees]
    if dist.get_rank() == 0:
        token.rmdir()
    if blind and required:
        raise UsageError(f"Rank {blind[0]} cannot see {folder}. Put --output_dir on a shared disk.")
    if blind:
        warn(
            f"Rank {blind[0]} cannot see {folder}, so no checkpoint can be written, and a crash or a signal that "
            "stops this run loses all its progress. Put --output_dir on a shared disk."
        )
