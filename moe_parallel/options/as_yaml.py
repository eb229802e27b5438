"""A run's options as a YAML file for --config, which repeats the run from any folder and in any later release."""

import dataclasses
import glob
import os
from typing import Any

import yaml

from moe_parallel.data.chat.tokenizer import BUILT_IN_TEMPLATES
from moe_parallel.data.sources.find import separate
from moe_parallel.data.sources.slices import without_slice
from moe_parallel.options.run import Options

# They say how this attempt began. A repeat must not go on from a checkpoint, or replace anything, unasked.
_OF_ONE_ATTEMPT = ("resume_from_checkpoint", "resume_despite_changes", "overwrite_output_dir")
_HEADER = "# To repeat this run: moe-parallel train --config THIS_FILE --output_dir NEW_FOLDER\n"


def as_yaml(options: Options, model_name: str) -> str:
    """With the defaults too. No option holds a token or a key: those stay in the environment."""
    options = dataclasses.replace(
        options,
        model_name_or_path=model_name,
        learning_rate=options.peak_learning_rate,
        use_lora=options.use_lora if options.adapter_name_or_path else options.lora_scope,  # type: ignore[arg-type]
        results_csv=options.results_csv and os.path.abspath(options.results_csv),  # noqa: PTH100
        output_dir=options.output_dir and os.path.abspath(options.output_dir),  # noqa: PTH100 - it follows no link
    )
    values: dict[str, Any] = {}
    for item in dataclasses.fields(Options):
        if item.name not in _OF_ONE_ATTEMPT and (value := getattr(options, item.name)) is not None:
            is_path = item.metadata["path"] or item.name == "chat_template"
            if isinstance(value, tuple):
                values[item.name] = list(map(_from_anywhere, separate(value)) if is_path else value)
            else:
                values[item.name] = _from_anywhere(value) if is_path else value
    return _HEADER + yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _from_anywhere(name: str) -> str:
    """A name on the hub, a built-in template and a template's text stay as they are."""
    if "{{" in name or "{%" in name or name in BUILT_IN_TEMPLATES:
        return name
    whole = without_slice(name)
    has_matches = any(glob.iglob(whole, recursive=True))  # noqa: PTH207
    is_local = has_matches or any(map(os.path.lexists, (name, whole, whole.partition(":")[0])))
    return os.path.join(os.getcwd(), name) if is_local else name  # noqa: PTH109, PTH118
