"""The files in which a run describes itself, in its output folder, and the folder that runs share."""

import os
from pathlib import Path

from huggingface_hub.constants import HF_HOME

METRICS = "metrics.jsonl"
LOAD = "expert_load.json"  # for each layer, each expert's tokens over the layer's mean
RUN = "run.json"  # the label, a line about the run, its options, and whether it has finished
OPTIONS = "resolved_options.yaml"  # a --config that repeats the run
TRACE = "profile/trace.json"
SHARDED = "sharded"  # our checkpoint, inside a trainer's


def cache_folder() -> Path:
    return Path(os.environ.get("MOE_PARALLEL_CACHE") or Path(HF_HOME, "moe_parallel")).expanduser()
