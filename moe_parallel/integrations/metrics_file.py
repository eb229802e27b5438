"""The metrics.jsonl of a trainer's folder, which `moe-parallel report` draws."""

import json
import math
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from moe_parallel.files.names import METRICS


class MetricsFile(TrainerCallback):
    """Writes what a trainer logs, as one JSON object on each line."""

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **others: Any) -> None:
        self._write(args, "w", state.log_history)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: Any, **others: Any) -> None:
        if state.max_steps:  # an evaluation before the training belongs to no run
            self._write(args, "a", state.log_history[-1:])

    @staticmethod
    def _write(args: TrainingArguments, mode: str, lines: list[dict[str, Any]]) -> None:
        if args.should_save:
            with Path(args.output_dir, METRICS).open(mode, encoding="utf-8") as file:
                for line in lines:
                    finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in line.items()}
                    file.write(json.dumps(finite, default=str) + "\n")
