"""Writing a run's metrics to JSON lines, a progress bar, trackers, a table of results and a profile."""

import contextlib
import importlib.util
import json
import math
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from tqdm import tqdm

from moe_parallel.data.batching.loader import Loader
from moe_parallel.errors import UsageError, first_line, logger, warn
from moe_parallel.files.names import LOAD, METRICS, OPTIONS, SAMPLES, TRACE, score_names
from moe_parallel.options.output import LogOptions
from moe_parallel.planner.memory_plan import MemoryPlan
from moe_parallel.progress import ticking
from moe_parallel.terminal import printable
from moe_parallel.train.metrics.expert_load import ExpertLoad
from moe_parallel.train.metrics.meters import Meters
from moe_parallel.train.metrics.results_table import append_result, check_results_table
from moe_parallel.train.output.record import update_record

PROFILED_STEPS = 3
_SECONDS_BETWEEN_LOADS = 30
_ON_A_TERMINAL = (
    ("step", "step", "d"),
    ("loss", "loss", ".4f"),
    ("eval_loss", "eval", ".4f"),
    ("reward", "reward", ".3f"),
    ("eval_reward", "eval reward", ".3f"),
    ("rewards/accuracies", "preferred", ".1%"),
    ("eval_rewards/accuracies", "eval preferred", ".1%"),
    ("mean_token_accuracy", "accuracy", ".1%"),
    ("grad_norm", "norm", ".3g"),
    ("learning_rate", "lr", ".2e"),
    ("tokens_per_second", "tok/s", ",.0f"),
    ("mfu", "MFU", ".0%"),
)


def check_reports(options: LogOptions) -> None:
    """Refuse, at the start, logging options that would fail after the model has loaded or after the training."""
    for name in options.trackers:
        if importlib.util.find_spec(name) is None:
            raise UsageError(f"--report_to {name} needs the {name} package. Run pip install {name}.")
    if options.results_csv and dist.get_rank() == 0:
        check_results_table(Path(options.results_csv).expanduser())


class Reports:
    """Writes a run's metrics to its file, the terminal and the trackers.

    All ranks call every method, and rank 0 writes. `history` is a file with the lines up to the resumed checkpoint.
    """

    def __init__(
        self,
        options: LogOptions,
        folder: Path,
        history: Path | None,
        about: str,
        flags: Mapping[str, Any],
        device: torch.device,
    ) -> None:
        """Start the metrics file and the trackers.

        `about` describes the run in one line. `flags` are its options' values, for its record and its trackers.
        """
        self.options, self.path, self.writes = options, folder / METRICS, dist.get_rank() == 0
        self.label = options.label or folder.absolute().name
        self.bar: Any = None
        self.load_due = 0.0
        self.has_summary = False  # in the history, which is then of a run that has only its export left
        self.unwritten: list[str] = []  # lines for which the disk has had no room
        if self.writes:
            self.path.write_text(earlier := history.read_text() if history else "", encoding="utf-8")
            self.has_summary = '"train_runtime"' in earlier
            update_record(folder, label=self.label, about=about, options=flags)
        self.trackers = _start_trackers(options.trackers, flags, folder, self.label, device) if options.trackers else []

    def write_options(self, as_yaml: str) -> None:
        if self.writes:
            self.path.with_name(OPTIONS).write_text(as_yaml, "utf-8", "replace")

    @contextlib.contextmanager
    def progress_bar(self, done: int, steps: int) -> Iterator[None]:
        total = max(steps, done)
        self.bar = tqdm(initial=done, total=total, disable=not self.writes, unit="step", dynamic_ncols=True)
        with self.bar, ticking(self.bar):
            try:
                yield
            finally:
                with contextlib.redirect_stdout(sys.stderr):
                    for tracker in self.trackers:
                        tracker.finish()

    def log(self, values: dict[str, Any]) -> None:
        if "loss" in values:
            self.bar.set_postfix(loss=f"{values['loss']:.4f}", refresh=False)
        self._print(values)
        for sample in values.get(SAMPLES, ()):
            logger.info(describe_sample(sample))
        for tracker in self.trackers:
            tracker.log(
                {name: value for name, value in values.items() if name not in ("step", SAMPLES)}, step=values["step"]
            )

    def log_load(self, load: ExpertLoad, force: bool) -> None:
        """Write the experts' load for the report's heat map, periodically or when `force` is set."""
        if self.writes and load.layers and (force or time.monotonic() > self.load_due):
            with contextlib.suppress(OSError):  # the metrics report a full disk
                (partial := self.path.with_name(f".{LOAD}")).write_text(json.dumps(load.shares()))
                partial.replace(self.path.with_name(LOAD))
            self.load_due = time.monotonic() + _SECONDS_BETWEEN_LOADS

    def finish(self, meters: Meters, loader: Loader, plan: MemoryPlan | None) -> None:
        if meters.steps or not self.has_summary:
            self._print(meters.summary())
        speed = meters.steady_tokens_per_second
        if not (self.writes and self.options.results_csv and speed and plan):
            return
        figures = {
            "world_size": dist.get_world_size(),
            "per_gpu_batch": loader.batch_size,
            "grad_accum": loader.accumulation,
            "effective_batch": loader.global_batch_size,
            "tokens_per_sec": f"{speed:.1f}",
            "peak_mem_gb": f"{meters.peak_memory / 2**30:.2f}",
            "activation_ckpt": plan.describe(),
        }
        append_result(Path(self.options.results_csv).expanduser(), self.label, figures)

    def _print(self, values: dict[str, Any]) -> None:
        if not self.writes:
            return
        # JSON has no NaN.
        line = json.dumps({k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()})
        self._append(line)
        # A terminal, or the reader of a pipe, may have died of the signal that asks the run to save.
        with contextlib.suppress(OSError), tqdm.external_write_mode():
            print(short_line(values) if sys.stdout.isatty() else line, flush=True)

    def _append(self, line: str) -> None:
        """Append a line to the metrics file, or keep it for later if the write fails.

        A disk that is full for a while, as when a checkpoint does not fit, must not end the run.
        """
        self.unwritten.append(f"{line}\n")
        size = None
        try:
            with self.path.open("a", encoding="utf-8") as file:
                size = file.tell()
                file.writelines(self.unwritten)
            self.unwritten.clear()
        except OSError as error:
            if size is not None:
                with contextlib.suppress(OSError):
                    os.truncate(self.path, size)
            if len(self.unwritten) == 1:
                warn(
                    f"{self.path} cannot be written: {error.strerror}. The metrics are kept in memory until the file "
                    "can be written again."
                )


def short_line(values: dict[str, Any]) -> str:
    """Format a step's metrics, or the run's summary, as one line for a terminal."""
    if "step" not in values:
        return f"Trained for {values['train_runtime']:,.0f} s, at {values['train_tokens_per_second']:,.0f} tokens/s."
    parts = [f"{label} {values[key]:{form}}" for key, label, form in _ON_A_TERMINAL if key in values]
    parts += [f"{name} {values[f'eval_{name}']:.3f}" for name in score_names(values)]
    if unfinished := values.get("eval_unfinished"):
        parts.append(f"did not stop {unfinished:.0%}")
    if shared := values.get("shared_token_share"):
        parts.append(f"shared {shared:.0%}")
    if "gpu_mem_used_peak" in values:
        parts.append(f"mem {values['gpu_mem_used_peak'] / 2**30:.1f} GiB")
    return "  ".join([*parts, "skipped"] if values.get("skipped") else parts)


def describe_sample(sample: Mapping[str, Any]) -> str:
    """Format a prompt, the data's answer and the model's answer for a terminal. Each is shortened to one line."""
    lines = []
    for key in (key for key in ("prompt", "expected", "generated") if sample[key] is not None):
        text = " ".join(sample[key].split())
        lines.append(f"  {key + ':':10} {printable(text if len(text) < 300 else f'{text[:140]} ... {text[-140:]}')}")
    return "\n".join(lines) + ("" if sample["finished"] else " (the answer did not stop)")


@contextlib.contextmanager
def profiling(wanted: bool, folder: Path, steps: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each step. Rank 0 records, from the third step on if the run has that many."""
    if not wanted or dist.get_rank() != 0 or steps < 1:
        yield lambda: None
        return

    def write(profiler: Any) -> None:
        (path := folder / TRACE).parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(path))
        logger.info(f"The profile is in {path}. Open it in Perfetto or chrome://tracing.")

    before = min(2, steps - 1)
    schedule = torch.profiler.schedule(wait=before // 2, warmup=min(before, 1), active=PROFILED_STEPS, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write) as profiler:
        yield profiler.step


def _start_trackers(
    names: Collection[str], flags: Mapping[str, Any], folder: Path, label: str, device: torch.device
) -> list[Any]:
    from accelerate import PartialState
    from accelerate.tracking import TensorBoardTracker, TrackioTracker, WandBTracker

    # The trackers need accelerate's state, which joins our process group, and may set the threads.
    threads = torch.get_num_threads()
    PartialState(cpu=device.type == "cpu")
    torch.set_num_threads(threads)
    makers = {
        "tensorboard": lambda: TensorBoardTracker("tensorboard", folder / "logs"),
        "wandb": lambda: WandBTracker(os.environ.get("WANDB_PROJECT", "moe_parallel"), name=label, dir=folder / "logs"),
        "trackio": lambda: TrackioTracker(os.environ.get("TRACKIO_PROJECT", "moe_parallel"), name=label),
    }
    trackers = []
    if dist.get_rank() == 0:
        for name in sorted(names):
            try:
                (folder / "logs").mkdir(exist_ok=True)
                with contextlib.redirect_stdout(sys.stderr):
                    trackers.append(tracker := makers[name]())
                    tracker.start()
                    tracker.store_init_configuration({k: str(v) for k, v in flags.items()})
            except Exception as error:
                raise UsageError(
                    f"--report_to {name} cannot start ({first_line(error)}). Set it up, or leave it out."
                ) from error
    return trackers
