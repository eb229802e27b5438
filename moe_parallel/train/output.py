"""A run's output folder: holding it against other runs, and the checkpoints in it."""

import contextlib
import errno
import fcntl
import os
import re
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

from moe_parallel.checkpoint.folder import remove
from moe_parallel.checkpoint.writer import LOCK, PARTIAL, check_output_dir
from moe_parallel.messages import UsageError, notice
from moe_parallel.train.options import Options

METRICS = "metrics.jsonl"


class OutputFolder:
    """Rank 0's hold on the folder. The system lets go of the lock when the process ends, however it ends."""

    def __init__(self, path: Path, options: Options, sources: list[str]) -> None:
        self.path, self.options, self.started = path, options, False
        check_output_dir(path, True, sources)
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
            notice(f"warning: {path} cannot be locked ({error.strerror}), so take care that no other run writes to it.")
        self.lock.seek(0)
        self.holder = self.lock.read()
        # torchrun starts a failed run anew with the same flags. The folder is then its own.
        self.restarted = may_restart() and self.holder == _launch()

    def check(self, resumed: Path | None) -> None:
        """Refuse to replace another run's results, unless told to. `resumed` is the checkpoint that is named."""
        if self.restarted or self.options.overwrite_output_dir:
            return
        if resumed is not None and resumed.resolve().parent == self.path.resolve():
            names = [checkpoint.name for checkpoint in checkpoints(self.path)]
            if resumed.name in names[1:]:
                raise UsageError(
                    f"{self.path} has a checkpoint after {resumed.name}, which this run would replace. "
                    "Choose another --output_dir, or pass --overwrite_output_dir."
                )
            return
        if self.options.resume_from_checkpoint is True:
            ours = {LOCK, METRICS, "logs", "profile"}
            if checkpoints(self.path) or all(f.name in ours or f.name.startswith(PARTIAL) for f in self.path.iterdir()):
                return
        check_output_dir(self.path, False, [])

    def start(self, step: int, damaged: list[Path]) -> None:
        """Clear away what comes after `step`, now that nothing can refuse the run."""
        with self._writing():
            for path in damaged:
                shutil.rmtree(aside := path.with_name(f"damaged-{path.name}"), ignore_errors=True)
                path.rename(aside)
            for path in self.path.glob(f"{PARTIAL}*"):
                shutil.rmtree(path, ignore_errors=True)
            for path in checkpoints(self.path):
                if _step(path) > step:
                    remove(path)
            self.lock.truncate(0)
            self.lock.write(_launch())
            self.lock.flush()
        self.started = True

    def prune(self) -> None:
        with self._writing():
            for path in (
                checkpoints(self.path)[self.options.save_total_limit :] if self.options.save_total_limit else ()
            ):
                remove(path)

    def release(self, finished: bool) -> None:
        """After a failure the lock file stays, to tell a restart that the folder is its own."""
        with contextlib.suppress(OSError):
            if finished or not (self.started or self.holder):
                (self.path / LOCK).unlink()
            self.lock.close()
            for folder in () if self.started else self.created:
                folder.rmdir()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"{self.path} cannot be written: {error.strerror}. Check the disk, and resume.") from error


def checkpoints(folder: Path) -> list[Path]:
    """The newest first."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=_step, reverse=True)


def may_restart() -> bool:
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0


def _launch() -> str:
    """What the attempts of one torchrun have in common."""
    name = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    return name if name != "none" else f"{socket.gethostname()} {os.getppid()}"


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
