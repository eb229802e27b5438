"""The options of what a run writes while it trains: its folder, its checkpoints, its logs and its evaluations."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from moe_parallel.errors import either
from moe_parallel.options.flags import NEVER, Group, Trait, flag

TRACKERS = ("tensorboard", "wandb", "trackio")

METRIC_HELP = "Give one or more of exact_match, last_number, json, or your own function as file.py:function."


@dataclass(frozen=True, kw_only=True)
class OutputOptions(Group):
    TITLE = "output and checkpoints"

    output_dir: str | None = flag(
        None,
        "The folder for the trained model, checkpoints and metrics. The default is a new folder under runs/.",
        Trait.PATH,
        Trait.RANK_ZERO,
    )
    overwrite_output_dir: bool = flag(
        False,
        "Allow an --output_dir that is not empty, and replace the model, checkpoints and metrics in it.",
        Trait.ONE_ATTEMPT,
    )
    save_strategy: Literal["steps", "epoch", "best", "no"] | None = flag(
        None,
        "When to write a checkpoint. steps writes one every --save_steps steps (500 if that is not set), epoch after "
        "each epoch, best at each best evaluation so far, and no only when the run is told to stop. By default the "
        "run follows --save_steps if that is set, or else --save_minutes.",
    )
    save_steps: int | float | None = flag(
        None, "Write a checkpoint every N steps. A value below 1 is a fraction of all steps.", above=0, below=NEVER
    )
    save_minutes: float = flag(
        30,
        "Write a checkpoint every N minutes, if neither --save_strategy nor --save_steps is set. By default only the "
        "newest of these checkpoints is kept. They are deleted once the final model is saved.",
        above=0,
        below=NEVER,
    )
    save_total_limit: int | None = flag(
        None,
        "Keep only this many checkpoints, and delete older ones. The newest and the best are always kept.",
        least=1,
        below=NEVER,
    )
    resume_from_checkpoint: bool | str = flag(
        False,
        "Resume from this checkpoint folder. True resumes from the newest complete checkpoint in --output_dir, and "
        "starts from the beginning if there is none.",
        Trait.PATH,
        Trait.ONE_ATTEMPT,
    )
    resume_despite_changes: bool = flag(
        False,
        "Resume even if the model, the data, the LoRA shape or the global batch size differs from the checkpoint's.",
        Trait.ONE_ATTEMPT,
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
            yield (
                "--resume_from_checkpoint True looks in --output_dir, which is not set. Give --output_dir, or name a "
                "checkpoint's folder."
            )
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
        "Log the metrics every N steps, and at the last step. A value below 1 is a fraction of all steps.",
        above=0,
        below=NEVER,
    )
    report_to: tuple[str, ...] | None = flag(
        None, "Also log the metrics to these trackers: one or more of tensorboard, wandb and trackio."
    )
    profile: bool = flag(
        False, "Profile a few early steps, and write the trace to profile/trace.json in the output folder."
    )
    results_csv: str | None = flag(
        None, "Append a row with the run's throughput and peak memory to this CSV file.", Trait.PATH, Trait.RANK_ZERO
    )
    label: str | None = flag(
        None,
        "The run's name in reports, in --results_csv and in trackers. The default is the name of the output folder.",
        Trait.RANK_ZERO,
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
        "When to evaluate. steps evaluates every --eval_steps steps (--logging_steps if that is not set), epoch "
        "after each epoch, and no never. By default the run follows --eval_steps if that is set. Except with no, a "
        "run with evaluation data also evaluates after its last step.",
    )
    eval_steps: int | float | None = flag(
        None,
        "Evaluate every N steps. A value below 1 is a fraction of all steps.",
        Trait.NEEDS_EVALUATION,
        above=0,
        below=NEVER,
    )
    eval_on_start: bool = flag(False, "Also evaluate before the first step.", Trait.NEEDS_EVALUATION)
    eval_metric: tuple[str, ...] | None = flag(
        None,
        "At each evaluation, generate an answer for every evaluation example and score it with these metrics. "
        f"{METRIC_HELP}",
        Trait.NEEDS_EVALUATION,
    )
    eval_samples: int = flag(
        0,
        "At each evaluation, log the model's answers to this many evaluation examples.",
        Trait.NEEDS_EVALUATION,
        least=0,
    )
    eval_max_new_tokens: int = flag(
        512, "The maximum length in tokens of an answer for --eval_metric or --eval_samples.", least=1
    )
    load_best_model_at_end: bool = flag(
        False,
        "Save the model from the best evaluation as the final model, instead of the one from the last step. Each new "
        "best gets a checkpoint, which --save_total_limit does not delete.",
        Trait.RESULT,
        Trait.NEEDS_EVALUATION,
    )
    early_stopping_patience: int | None = flag(
        None,
        "Stop training after this many evaluations in a row that do not improve on the best one.",
        Trait.RESULT,
        Trait.NEEDS_EVALUATION,
        least=1,
    )
    metric_for_best_model: str | None = flag(
        None,
        "The metric that decides which evaluation is the best, with or without the prefix eval_. The default is the "
        "first --eval_metric, or else eval_loss.",
        Trait.RESULT,
    )
    greater_is_better: bool | None = flag(
        None,
        "Whether a higher value of --metric_for_best_model is better. The default is True, unless the metric is a "
        "loss.",
        Trait.RESULT,
    )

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
