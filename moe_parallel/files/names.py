"""The files in which a run describes itself, in its output folder, and the folder that runs share."""

import os
from collections.abc import Collection
from pathlib import Path

from huggingface_hub.constants import HF_HOME

METRICS = "metrics.jsonl"
SAMPLES = "eval_samples"  # the key of an evaluation's answers, in its line of the metrics
LOAD = "expert_load.json"  # for each layer, each expert's tokens over the layer's mean
RUN = "run.json"  # the label, a line about the run, its options, and whether it has finished
OPTIONS = "resolved_options.yaml"  # a --config that repeats the run
TRACE = "profile/trace.json"
SHARDED = "sharded"  # our checkpoint, inside a trainer's


def score_names(keys: Collection[str]) -> list[str]:
    """Return the names of the metrics that have scored generated answers, from the keys of a line of the metrics."""
    others = ("_loss", "_mean_token_accuracy", "eval_unfinished", SAMPLES)
    scores = [key for key in keys if key.startswith("eval_") and not key.endswith(others)]
    return [key.removeprefix("eval_") for key in scores] if "eval_unfinished" in keys else []


def cache_folder() -> Path:
    return Path(os.environ.get("MOE_PARALLEL_CACHE") or Path(HF_HOME, "moe_parallel")).expanduser()
