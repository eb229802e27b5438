"""Writing a run's options as a YAML file for --config, to repeat the run from any folder and in any later release."""

import glob
import os
from typing import Any

import yaml

from moe_parallel.data.chat.tokenizer import BUILT_IN_TEMPLATES
from moe_parallel.data.sources.find import separate
from moe_parallel.data.sources.slices import without_slice
from moe_parallel.options.flags import Trait
from moe_parallel.options.method import MethodOptions
from moe_parallel.options.run import Options

_HEADER = "# To repeat this run: moe-parallel {} --config THIS_FILE --output_dir NEW_FOLDER\n"


def as_yaml(options: Options, model_name: str, commit: str | None = None, loss: MethodOptions | None = None) -> str:
    """Return the options as YAML, including those at their defaults.

    No option holds an access token or an API key: those stay in the environment.
    """
    results_csv, output_dir = options.logs.results_csv, options.output.output_dir
    options = options.changed(
        model_name_or_path=model_name,
        model_revision=commit or options.model.model_revision,
        learning_rate=options.optimizer.peak_learning_rate,
        use_lora=options.lora.use_lora if options.lora.adapter_name_or_path else options.lora.scope,
        results_csv=results_csv and os.path.abspath(results_csv),  # noqa: PTH100
        output_dir=output_dir and os.path.abspath(output_dir),  # noqa: PTH100 - it follows no link
    )
    paths, of_one_attempt = {*options.flat(Trait.PATH), "chat_template"}, options.flat(Trait.ONE_ATTEMPT)
    values: dict[str, Any] = {}
    for name, value in options.flat().items():
        if name in of_one_attempt or value is None:
            continue
        if isinstance(value, tuple):
            values[name] = list(map(_from_anywhere, separate(value)) if name in paths else value)
        else:
            values[name] = _from_anywhere(value) if name in paths else value
    for name, value in loss.given().items() if loss else ():
        if isinstance(value, tuple):
            values[name] = [_from_anywhere(each) if name == "reward_funcs" else each for each in value]
        else:
            values[name] = _from_anywhere(value) if name.endswith("_or_path") else value
    return _HEADER.format(loss.method if loss else "train") + yaml.safe_dump(
        values, sort_keys=False, allow_unicode=True
    )


def _from_anywhere(name: str) -> str:
    """Make a local path absolute. A hub name, a built-in template and a template's text are returned unchanged."""
    if "{{" in name or "{%" in name or name in BUILT_IN_TEMPLATES:
        return name
    whole = without_slice(name)
    has_matches = any(glob.iglob(whole, recursive=True))  # noqa: PTH207
    is_local = has_matches or any(map(os.path.lexists, (name, whole, whole.partition(":")[0])))
    return os.path.join(os.getcwd(), name) if is_local else name  # noqa: PTH109, PTH118
