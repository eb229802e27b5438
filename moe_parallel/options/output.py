"""The options of what a run writes while it trains: its folder, its checkpoints, its logs and its evaluations."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from moe_parallel.errors import either
from moe_parallel.options.flags import NEVER, Group, Trait, flag

TRACKERS = ("tensorboard", "wandb", "trackio")

METRIC_HELP = "A metric is exact_match, last_number, json or your own file.py:function. You may give several."


@dataclass(frozen=True, kw_only=True)
class OutputOptions(Group):
    TITLE = "output and checkpoints"

    output_dir: str | None = flag(
        None,
        "Folder for the model, checkpoints and metrics. By default a new one under runs/.",
        Trait.PATH,
        Trait.RANK_ZERO,
    )
    overwrite_output_dir: bool = flag(
        False, "Replace the model, checkpoints and metrics in a folder that is not empty.", Trait.ONE_ATTEMPT
    )
    save_strategy: Literal["steps", "epoch", "best", "no"] | None = flag(
        None,
        "When to write a checkpoint: by save_steps (500 if it is not set), after each epoch, at each best evaluation, "
        "or only when told to stop. By default by save_steps if it is set, and else by save_minutes.",
    )
    save_steps: int | float | None = flag(
        None, "Write a checkpoint every this many steps. Below 1, a share of all steps.", above=0, below=NEVER
    )
    save_minutes: float = flag(
        30,
        "With no save_strategy and no save_steps, write a checkpoint this often. Only the newest is kept, and it is "
        "removed once the export is complete.",
        above=0,
        below=NEVER,
    )
    save_total_limit: int | None = flag(
        None, "Keep only this many checkpoints: the newest, and the best.", least=1, below=NEVER
    )
    resume_from_checkpoint: bool | str = flag(
        False,
        "A checkpoint's folder, or True for the newest whole one in output_dir, if there is any.",
        Trait.PATH,
        Trait.ONE_ATTEMPT,
    )
    resume_despite_changes: bool = flag(
        False, "Resume although the model, data, LoRA shape or global batch has changed.", Trait.ONE_ATTEMPT
    )

    def __post_init__(self) -> None:
        self._set_whole_numbers("save_steps")

    @property
    def named_checkpoint(self) -> Path | None:
        return Path(self.resume_from_checkpoint).expanduser() if isinstance(self.resume_from_checkpoint, str) else None

    @property
    def saves_by_the_clock(self) -> bool:
        return not (self.save_strategy or self.save_steps)

    def problems(self) -> Iterator[str]:
        yield from self._fractional_counts("save_steps")
        if self.resume_from_checkpoint is True and not self.output_dir:
            yield "--resume_from_checkpoint True looks in --output_dir. Give that, or a checkpoint's folder."
        if self.save_steps and self.save_strategy not in (None, "steps"):
            yield f"--save_steps conflicts with --save_strategy {self.save_strategy}. Leave one out."
        if "save_minutes" in self.given() and not self.saves_by_the_clock:
            other = f"--save_strategy {self.save_strategy}" if self.save_strategy else "--save_steps"
            yield f"--save_minutes conflicts with {other}. Leave one out."


@dataclass(frozen=True, kw_only=True)
class LogOptions(Group):
    TITLE = "logs"

    logging_steps: int | float = flag(
        1,
        "Log the metrics every this many steps, and for the last. Below 1, a share of all steps.",
        above=0,
        below=NEVER,
    )
    report_to: tuple[str, ...] | None = flag(None, "Also log to any of tensorboard, wandb and trackio.")
    profile: bool = flag(False, "Write a profiler trace of a few warm steps to the output folder.")
    results_csv: str | None = flag(
        None, "Append the run's speed and memory to this table.", Trait.PATH, Trait.RANK_ZERO
    )
    label: str | None = flag(
        None, "The run's name in reports, results_csv and trackers. By default the output folder's.", Trait.RANK_ZERO
    )

    def __post_init__(self) -> None:
        self._set_whole_numbers("logging_steps")

    @property
    def trackers(self) -> set[str]:
        return {name.strip().lower() for word in self.report_to or () for name in word.split(",")} - {"none"}

    def problems(self) -> Iterator[str]:
        yield from self._fractional_counts("logging_steps")
        if unknown := self.trackers - set(TRACKERS):
            yield f"--report_to takes {either(TRACKERS)}, not {min(unknown)!r}."


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions(Group):
    TITLE = "evaluation"

    eval_strategy: Literal["steps", "epoch", "no"] | None = flag(
        None,
        "When to evaluate, as well as after the last step: by eval_steps (logging_steps if it is not set), after each "
        "epoch, or not at all. By default by eval_steps, if it is set.",
    )
    eval_steps: int | float | None = flag(
        None,
        "Evaluate every this many steps. Below 1, a share of all steps.",
        Trait.NEEDS_EVALUATION,
        above=0,
        below=NEVER,
    )
    eval_on_start: bool = flag(False, "Also evaluate before the first step.", Trait.NEEDS_EVALUATION)
    eval_metric: tuple[str, ...] | None = flag(
        None,
        f"At each evaluation, answer every evaluation example and score the answers. {METRIC_HELP}",
        Trait.NEEDS_EVALUATION,
    )
    eval_samples: int = flag(
        0,
        "At each evaluation, log the model's answers to this many evaluation examples.",
        Trait.NEEDS_EVALUATION,
        least=0,
    )
    eval_max_new_tokens: int = flag(512, "The most tokens in an answer for --eval_metric or --eval_samples.", least=1)
    load_best_model_at_end: bool = flag(
        False,
        "Export the model of the best evaluation. Each best one so far gets a checkpoint, which pruning keeps.",
        Trait.RESULT,
        Trait.NEEDS_EVALUATION,
    )
    early_stopping_patience: int | None = flag(
        None,
        "Stop after this many evaluations in a row that are no better than the best.",
        Trait.RESULT,
        Trait.NEEDS_EVALUATION,
        least=1,
    )
    metric_for_best_model: str | None = flag(
        None,
        "The metric that decides which evaluation is the best, with or without the prefix eval_. "
        "By default the first --eval_metric, or else eval_loss.",
        Trait.RESULT,
    )
    greater_is_better: bool | None = flag(None, "Of that metric. By default True, unless it is a loss.", Trait.RESULT)

    saves_best: bool = False  # the run has --save_strategy best

    def __post_init__(self) -> None:
        self._set_whole_numbers("eval_steps")

    @property
    def keeps_best(self) -> bool:
        """Whether each best evaluation so far gets a checkpoint."""
        return self.load_best_model_at_end or self.saves_best

    @property
    def tracks_best(self) -> bool:
        return self.keeps_best or self.early_stopping_patience is not None

    def problems(self) -> Iterator[str]:
        yield from self._fractional_counts("eval_steps")
        if self.eval_steps and self.eval_strategy == "epoch":
            yield "--eval_steps conflicts with --eval_strategy epoch. Leave one out."
        for name in ("metric_for_best_model", "greater_is_better"):
            if name in self.given() and not self.tracks_best:
                yield f"--{name} has no effect by itself. Add --load_best_model_at_end, or leave it out."
