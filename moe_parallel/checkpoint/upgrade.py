"""Opening a checkpoint of an earlier release. Every checkpoint passes through `upgrade` as it is read.

All releases write format 1, and each has added keys to it. The rest of the code knows only the newest keys.
"""

import json
from pathlib import Path
from typing import Any

from moe_parallel.checkpoint.values import decode, encode

# What a checkpoint that lacks a key stands for.
_OF_ANY_CHECKPOINT: dict[str, Any] = {
    "source_commit": None,
    "quantization": None,
    "max_image_pixels": None,
    "config_overrides": {},
    "lora_dropout": None,
    "new_tokens": [],
    "ranks_of_one_seed": 1,
}
_OF_A_RUN: dict[str, Any] = {
    "method": "train",  # the command
    "data_inputs": None,  # release 0.1.0 knew its data only by a digest of the tokens and the labels
    "longest_example": None,
    "automatic_backend": None,
    "merge_up_to": None,
    "dispatch_chunks": ["auto", None, None],  # with the expert degree and the ranks that it was chosen for
    "placement": {},
    "best_evaluation": None,
    "inherited": {},  # the settings that the run began under, and keeps where the user sets none
    "predates_tool_defaults": False,  # another tool's config did not bring that tool's defaults
}


def upgrade(saved: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the `state` of the checkpoint in `folder` as this release would have written it."""
    state = _OF_ANY_CHECKPOINT | saved
    if "has_default_dtype" not in state:
        state["has_default_dtype"] = _stored_dtype(folder) == "bfloat16"
    if is_of_a_run(state["extra"]):
        state["extra"] = encode(_upgraded_run(decode(state["extra"])))
    return state


def is_of_a_run(extra: Any) -> bool:
    """Whether one of our commands has written this `extra`, and not a trainer or a loop of the user's own."""
    return isinstance(extra, dict) and {"identity", "options", "progress", "order"} <= extra.keys()


def _upgraded_run(saved: dict[str, Any]) -> dict[str, Any]:
    run, options = _OF_A_RUN | saved, saved["options"]
    if "split_turns" not in options:  # each conversation was rendered once
        run["identity"]["data"]["--split_turns"] = False
        run["inherited"] = run["inherited"] | {"split_turns": False}
    if "long_examples" in options:
        return run
    # Up to release 0.2.0, long examples were truncated, each line was an example, and no token's row trained unasked.
    rules = {"long_examples": "truncate", "text_unit": "line"}
    inherited = {**run["inherited"], "max_seq_length": options["max_seq_length"], **rules}
    if run["identity"]["LoRA shape"]["--use_lora"]:
        inherited["lora_trainable_tokens"] = ("none",)
    if "use_images" not in options:  # release 0.1.0 left them out
        inherited["use_images"] = False
    run["identity"]["data"] |= {f"--{name}": value for name, value in rules.items()}
    return run | {"inherited": inherited, "predates_tool_defaults": True}


def _stored_dtype(folder: Path) -> str | None:
    path = folder / "run" / "config.json"
    config = json.loads(path.read_bytes()) if path.is_file() else {}
    return config.get("dtype") or (config.get("text_config") or {}).get("dtype")
