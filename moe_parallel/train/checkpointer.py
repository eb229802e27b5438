"""Saving a run's checkpoints: at an interval of minutes or steps, and when a signal tells the run to stop."""

import contextlib
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from transformers import PreTrainedTokenizerBase

from moe_parallel.checkpoint.folder import CheckpointWriter
from moe_parallel.checkpoint.state import start_saving
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError, logger, warn
from moe_parallel.files.names import METRICS
from moe_parallel.models.wrappers import Model
from moe_parallel.train.launch.command import Command
from moe_parallel.train.launch.ranks import STOP_SIGNALS
from moe_parallel.train.launch.restarts import is_orphaned
from moe_parallel.train.output.disk import DiskNeeds, bytes_in
from moe_parallel.train.output.folder import TEMPORARY, OutputFolder

# Why a checkpoint is written: the user asks for it by a flag or a signal, the default interval has passed, or the
# export needs a way back to the last step. Only the first kind stays, and only its failure ends the run.
Reason = Literal["request", "time", "export"]
_GOES_ON = {"time": " Training continues.", "export": ""}


class _Pending(NamedTuple):
    writer: CheckpointWriter
    step: int
    reason: Reason
    prunes: bool  # once it is written
    best_step: int | None  # as this checkpoint knows it


@dataclass(kw_only=True)
class Checkpointer:
    """Writes a run's checkpoints in the background while the next steps train. All ranks call every method."""

    model: Model
    optimizer: Optimizer
    tokenizer: PreTrainedTokenizerBase | None
    folder: Path
    held: OutputFolder | None  # on rank 0
    disk: DiskNeeds
    command: Command
    run_info: dict[str, Any]  # what every checkpoint of the run has beside the trainer's state
    stop_request: Callable[[], int]  # from `stop_requests`
    interval: float  # seconds between the default checkpoints, which is infinite where there are none
    newest_step: int | None  # of the newest whole checkpoint in the folder

    _pending: _Pending | None = field(default=None, init=False)
    _last_time: float = field(default_factory=time.monotonic, init=False)
    _has_said_how_to_resume: bool = field(default=False, init=False)

    @property
    def busy(self) -> bool:
        return self._pending is not None and self._pending.writer.busy

    @property
    def is_time(self) -> bool:
        """Whether a default checkpoint is due by this rank's clock."""
        return time.monotonic() - self._last_time >= self.interval

    def how_to_resume(self) -> str:
        return self.command.how_to_resume(self.folder, self.newest_step is not None)

    def save(
        self,
        step: int,
        trainer_state: dict[str, Any],
        reason: Reason,
        healthy: bool,
        best_step: int | None,
        more: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Start writing a checkpoint in the background, with any `more` tensors beside the model's.

        Weights that give no finite gradient are not `healthy`, and their checkpoint does not replace an earlier one.
        """
        self.finish()
        lack = None
        if reason != "request" and self.held:
            lack = self.disk.lack_of_room(bytes_in(self.held.temporary_checkpoints()))
        if lack := gather_objects(lack)[0]:
            warn(f"No checkpoint is written after step {step:,}. {lack}{_GOES_ON[reason]}")
        else:
            writer = start_saving(
                self.model,
                self.folder / f"checkpoint-{step}",
                self.optimizer,
                scheduler=None,
                extra=self.run_info | trainer_state | {TEMPORARY: reason != "request"},
                add_files=self._add_files,
                background=True,
                more=more,
            )
            self._pending = _Pending(writer, step, reason, healthy, best_step)
        self._last_time = time.monotonic()

    def finish(self) -> None:
        """Wait for the checkpoint that is being written, and then remove those that it supersedes."""
        if (pending := self._pending) is None:
            return
        self._pending = None
        try:
            pending.writer.finish()
            self.newest_step = pending.step
            logger.info(f"Saved {pending.writer.path}.")
            with raise_on_all_ranks():
                if self.held and pending.prunes:
                    self.held.prune(pending.best_step, only_temporary=pending.reason != "request")
        except UsageError as error:
            if pending.reason == "request":
                raise UsageError(f"{error} {self.how_to_resume()}") from error
            warn(f"{error}{_GOES_ON[pending.reason]}")
        else:
            if pending.reason == "time" and not self._has_said_how_to_resume:
                logger.info(
                    f"A checkpoint has been saved, so this run can be resumed if it fails. {self.how_to_resume()}"
                )
                self._has_said_how_to_resume = True

    def _add_files(self, folder: Path) -> None:
        shutil.copyfile(self.folder / METRICS, folder / METRICS)
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], int]]:
    """Yield a function that returns the signal that has asked this rank to stop, or 0."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            os._exit(128 + number)
        received.append(number)

    def requested() -> int:
        return received[0] if received else signal.SIGHUP if is_orphaned() else 0

    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    previous = {n: signal.signal(n, note) for n in STOP_SIGNALS if not (nohup and n == signal.SIGHUP)}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
