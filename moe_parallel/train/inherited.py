"""The settings that a run of release 0.2.0 or earlier began under, and keeps when it is resumed."""

import dataclasses
from collections.abc import Collection
from typing import Any

from moe_parallel.options.run import Options

INHERITED = "inherited"  # in a checkpoint's `extra`, so that they also hold for the resumes after the first


def inherited_settings(saved: dict[str, Any], tool_defaults: Collection[str]) -> dict[str, Any]:
    """Return them by option, or nothing for a later run. `saved` is a checkpoint's `extra`.

    `tool_defaults` names the options that another tool's config now sets by default, and then did not.
    """
    if not saved or "long_examples" in (before := saved["options"]):
        return saved.get(INHERITED, {})
    settings = {name: before[name] for name in tool_defaults if name in before}
    settings |= {"max_seq_length": before["max_seq_length"], "long_examples": "truncate", "text_unit": "line"}
    has_adapters = saved["identity"]["LoRA shape"]["--use_lora"]
    return settings | ({"lora_trainable_tokens": ("none",)} if has_adapters else {})


def with_inherited(options: Options, inherited: dict[str, Any], tool_defaults: Collection[str]) -> Options:
    """What the user has set holds, and is then a change to the run."""
    unset = {name for name in inherited if getattr(options, name) is None or name in tool_defaults}
    if not options.trains_adapters:
        unset.discard("lora_trainable_tokens")
    return dataclasses.replace(options, **{name: inherited[name] for name in unset})
