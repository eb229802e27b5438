"""A run's output folder: holding it against other runs, and the checkpoints in it."""

import contextlib
import errno
import fcntl
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import torch.distributed as dist

from moe_parallel.checkpoint.folder import remove
from moe_parallel.checkpoint.writer import LOCK, PARTIAL, check_output_dir
from moe_parallel.messages import UsageError, notice
from moe_parallel.run_files import LOAD, METRICS, RUN
from moe_parallel.train.launch import refusing_together
from moe_parallel.train.options import Options

SHARING_SECONDS = 65


class OutputFolder:
    """Rank 0's hold on the folder. The system lets go of the lock when the process ends, however it ends."""

    def __init__(self, path: Path, options: Options, sources: list[str], launches: set[str]) -> None:
        """`launches` names each node's torchrun, if it may restart the run."""
        self.path, self.options, self.launches, self.started = path, options, launches, False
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
        self.restarted = not launches.isdisjoint(self.holder.split())

    def check(self, resumed: Path | None) -> None:
        """Refuse to replace another run's results, unless told to. `resumed` is the checkpoint that is named."""
        if self.restarted or self.options.overwrite_output_dir:
            return
        if self._holds(resumed):
            return
        if self.options.resume_from_checkpoint is True:
            ours = {LOCK, METRICS, LOAD, f".{LOAD}", RUN, "logs", "profile"}
            if checkpoints(self.path) or all(f.name in ours or f.name.startswith(PARTIAL) for f in self.path.iterdir()):
                return
        check_output_dir(self.path, False, [])

    def check_later(self, resumed: Path, step: int, damaged: list[Path]) -> None:
        later = [path for path in checkpoints(self.path) if _step(path) > step and path not in damaged]
        if later and not (self.restarted or self.options.overwrite_output_dir):
            raise UsageError(
                f"{self.path} has a checkpoint after {resumed.name}, which this run would replace. "
                "Choose another --output_dir, or pass --overwrite_output_dir."
            )

    def start(self, resumed: Path | None, step: int, damaged: list[Path]) -> None:
        """Clear away what comes after `step`, or all of another run, now that nothing can refuse this one."""
        with self._writing():
            for path in damaged:
                shutil.rmtree(aside := path.with_name(f"damaged-{path.name}"), ignore_errors=True)
                path.rename(aside)
            for path in self.path.glob(f"{PARTIAL}*"):
                shutil.rmtree(path, ignore_errors=True)
            for path in checkpoints(self.path):
                if _step(path) > step or not self._holds(resumed):
                    remove(path)
            self.lock.truncate(0)
            self.lock.write("\n".join(self.launches))
            self.lock.flush()
        self.started = True

    def prune(self) -> None:
        with self._writing():
            for path in (
                checkpoints(self.path)[self.options.save_total_limit :] if self.options.save_total_limit else ()
            ):
                remove(path)

    def release(self) -> None:
        """The lock file stays if it has to tell a restart that the folder is its own."""
        with contextlib.suppress(OSError):
            if not (self.launches if self.started else self.holder):
                (self.path / LOCK).unlink()
            self.lock.close()
            for folder in () if self.started else self.created:
                folder.rmdir()

    def _holds(self, checkpoint: Path | None) -> bool:
        return checkpoint is not None and self.path.resolve() in (
            checkpoint.parent.resolve(),
            checkpoint.resolve().parent,
        )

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


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def require_shared(path: Path) -> None:
    """Refuse now, and not at the first checkpoint. A network file system may take a moment to show a new file."""
    with refusing_together():
        deadline = time.monotonic() + SHARING_SECONDS
        while not path.exists():
            if time.monotonic() > deadline:
                raise UsageError(f"Rank {dist.get_rank()} cannot see {path.parent}. Put --output_dir on a shared disk.")
            time.sleep(0.5)
