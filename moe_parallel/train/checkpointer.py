"""When a run saves: every so many steps, and when it is told to stop."""

import contextlib
import os
import shutil
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.optim import Optimizer
from transformers import PreTrainedTokenizerBase

from moe_parallel.checkpoint.resume.folder import CheckpointWriter
from moe_parallel.checkpoint.resume.state import start_saving
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.errors import logger
from moe_parallel.models.wrappers import Model
from moe_parallel.run_files import METRICS
from moe_parallel.train.launch import STOP_SIGNALS
from moe_parallel.train.output import OutputFolder
from moe_parallel.train.restarts import is_orphaned


@dataclass(kw_only=True)
class Checkpointer:
    """All ranks call every method. A checkpoint is written while the next steps train."""

    model: Model
    optimizer: Optimizer
    tokenizer: PreTrainedTokenizerBase | None
    folder: Path
    held: OutputFolder | None  # on rank 0
    run_info: dict[str, Any]  # what every checkpoint of the run has beside the trainer's state
    stop_request: Callable[[], int]  # from `stop_requests`
    writing: CheckpointWriter | None = None
    prunes: bool = True  # once that is written
    best_step: int | None = None  # as that checkpoint knows it

    @property
    def busy(self) -> bool:
        return self.writing is not None and self.writing.busy

    def save(
        self, step: int, trainer_state: dict[str, Any], healthy: bool = True, best_step: int | None = None
    ) -> None:
        """Weights that give no finite gradient are not `healthy`, and their checkpoint displaces no earlier one."""
        self.finish()
        self.prunes, self.best_step = healthy, best_step
        path = self.folder / f"checkpoint-{step}"
        self.writing = start_saving(
            self.model,
            path,
            self.optimizer,
            scheduler=None,
            extra=self.run_info | trainer_state,
            add_files=self._add_files,
            background=True,
        )

    def finish(self) -> None:
        if self.writing is None:
            return
        writing, self.writing = self.writing, None
        writing.finish()
        logger.info(f"Saved {writing.path}.")
        with raise_on_all_ranks():
            if self.held and self.prunes:
                self.held.prune(self.best_step)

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
