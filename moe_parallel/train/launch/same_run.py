"""Making sure, before anything is loaded, that all ranks were started for one run."""

import dataclasses
import os
from pathlib import Path
from typing import Any, TypeVar

from moe_parallel.distributed.agreement import (
    raise_on_all_ranks,
    require_same,
    require_same_content,
    require_same_versions,
)
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.options.run import DEFAULT_DATA, Options
from moe_parallel.pretrained.adapter import Adapter, require_same_adapter
from moe_parallel.pretrained.files import read_config, require_same_config
from moe_parallel.pretrained.own_code import uses_own_code
from moe_parallel.pretrained.weights import HFWeights

AnyOptions = TypeVar("AnyOptions", bound=Options)

# Rank 0's hold for all.
_OF_RANK_ZERO = ("output_dir", "results_csv", "label", "hub_model_id")
# What these name is compared by its content, when it is read.
_PATHS = (
    *("model_name_or_path", "adapter_name_or_path", "adapter", "checkpoint", "resume_from_checkpoint"),
    *("data_path", "eval_data_path", "image_folder"),
)


def agree_on_options(options: AnyOptions) -> AnyOptions:
    """Refuse ranks that differ in versions or options. Return the options with rank 0's default for the data."""
    with raise_on_all_ranks():
        pass  # where `refuse_start` meets the others
    require_same_versions()
    values = {
        f"--{name}": _comparable(name, value) for name, value in vars(options).items() if name not in _OF_RANK_ZERO
    }
    require_same(values, "Start every node with the same flags and config.")
    has_default_data = gather_objects(Path(DEFAULT_DATA).exists())[0]
    with raise_on_all_ranks():
        options = options.with_default_data(has_default_data)
    return dataclasses.replace(options, output_dir=gather_objects(options.output_dir)[0])


def refuse_start(error: Exception) -> None:
    """For a rank whose flags are refused. Its launcher would end that node, and leave the other nodes waiting."""
    with raise_on_all_ranks():
        raise error


def require_same_source(options: Options, name: str, adapter: Adapter | None) -> None:
    """Weights that are still to be downloaded, or of which only some layers are needed, are compared as they load."""
    with raise_on_all_ranks():
        config = read_config(name, uses_own_code(name, options.trust_remote_code))
    require_same_config(config)
    is_at_hand = Path(name).is_dir() and options.num_layers is None
    require_same_content("the model's weights", name, lambda: HFWeights(name).fingerprint() if is_at_hand else None)
    if adapter:
        require_same_adapter(adapter)


def _comparable(name: str, value: Any) -> Any:
    if name in _PATHS and isinstance(value, str | tuple):
        return "a path"
    if name == "chat_template" and value and os.path.isdir(os.path.expanduser(value)):  # noqa: PTH111, PTH112
        return "a model's folder"
    if name == "chat_template" and value and os.path.isfile(path := os.path.expanduser(value)):  # noqa: PTH111, PTH113
        with open(path, encoding="utf-8-sig", errors="replace") as file:  # noqa: PTH123
            return file.read()
    # Of learning_rates, the first pattern that matches counts.
    return list(value.items()) if name == "learning_rates" and value else value
