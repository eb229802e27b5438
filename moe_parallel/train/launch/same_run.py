"""Making sure, before anything is loaded, that all ranks were started for one run."""

import os
from typing import Any, TypeVar

from moe_parallel.distributed.agreement import (
    raise_on_all_ranks,
    require_same,
    require_same_content,
    require_same_versions,
)
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.options.data import default_data_path
from moe_parallel.options.flags import Flag, Group, Trait
from moe_parallel.pretrained.adapter import require_same_adapter
from moe_parallel.pretrained.files import require_same_config
from moe_parallel.pretrained.spec import ModelSpec
from moe_parallel.pretrained.weights import HFWeights

AnyOptions = TypeVar("AnyOptions", bound=Group)


def agree_on_options(options: AnyOptions) -> AnyOptions:
    """Refuse ranks that differ in versions or options. Return the options with rank 0's default for the data.

    `options` are a run's options, or those of a command that contains them.
    """
    with raise_on_all_ranks():
        pass  # where `refuse_start` meets the others
    require_same_versions()
    values, of_rank_zero = options.flat(), options.flat(Trait.RANK_ZERO)
    shared = (each for each in options.flags().values() if each.name not in of_rank_zero)
    comparable = {f"--{each.name}": _comparable(each, values[each.name]) for each in shared}
    require_same(comparable, "Start every node with the same flags and config.")
    data_path, output_dir = gather_objects((default_data_path(), values["output_dir"]))[0]
    with raise_on_all_ranks():
        return options.changed(data_path=values["data_path"] or data_path, output_dir=output_dir)


def refuse_start(error: Exception) -> None:
    """Raise `error` on all ranks, from a rank whose flags were refused.

    Otherwise its launcher would end only that node, and leave the other nodes waiting.
    """
    with raise_on_all_ranks():
        raise error


def require_same_source(spec: ModelSpec) -> None:
    """Refuse ranks that differ in the model's config, its local weights or the adapter.

    Weights that are still to be downloaded, or of which only some layers are needed, are compared as they load.
    """
    source = spec.configs
    require_same_config(spec.read_config())
    is_at_hand = source.is_local and spec.num_layers is None
    require_same_content(
        "the model's weights", source.name, lambda: HFWeights(source).fingerprint() if is_at_hand else None
    )
    if spec.adapter:
        require_same_adapter(spec.adapter)


def _comparable(option: Flag, value: Any) -> Any:
    name = option.name
    if Trait.PATH in option.traits and isinstance(value, str | tuple):
        return "a path"  # what it names is compared by its content, when that is read
    if name == "chat_template" and value and os.path.isdir(os.path.expanduser(value)):  # noqa: PTH111, PTH112
        return "a model's folder"
    if name == "chat_template" and value and os.path.isfile(path := os.path.expanduser(value)):  # noqa: PTH111, PTH113
        with open(path, encoding="utf-8-sig", errors="replace") as file:  # noqa: PTH123
            return file.read()
    # Of learning_rates, the first pattern that matches counts.
    return list(value.items()) if name == "learning_rates" and value else value
