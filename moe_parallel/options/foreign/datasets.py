"""Translating TRL's `dataset_name`, and the `datasets` lists of TRL and Axolotl, into `data_path`."""

import os
import re
from pathlib import Path

from moe_parallel.data.chat.conversations import ROLES
from moe_parallel.data.sources.slices import without_slice
from moe_parallel.errors import UsageError
from moe_parallel.options.foreign.rules import (
    UNKNOWN,
    Rule,
    by_name,
    differs,
    noting_problems,
    refused,
    rule,
    unsupported,
)
from moe_parallel.options.foreign.translation import Translation, as_text, as_texts, has_value, parts_of
from moe_parallel.options.values import Given

_FILE = re.compile(r"(?i)\.(jsonl?|ndjson|csv|tsv|parquet|arrow|txt|md)(\.gz)?$|\*")
_BUILDERS = ("json", "csv", "parquet", "arrow", "text")  # which stand for the type of data_files
_KNOWN_ANYWAY = {"messages": ("messages", "conversations"), "role": ("role", "from"), "content": ("content", "value")}


def source_name(key: Given, path: str, subset: str | None, split: str | None, evaluates: bool = False) -> str:
    """Return the `data_path` entry for another tool's path, subset and split. `split` may have a slice."""
    name, bracket, rows = (split or "").partition("[")
    if not _is_local(path):
        return ":".join([path, subset, split or ""] if subset else [path, *filter(None, [split])])
    if subset not in (None, "default") or (_is_file(path) and name not in ("", "train")):
        raise UsageError(f"{key.label} asks for {subset or name} of {path}, which is local. Name that file or folder.")
    # To them, all of a folder that has no splits is its train split.
    is_default = not name or (name == "train" and not (evaluates and any(Path(path).expanduser().rglob("train*"))))
    return path + ("" if is_default else f":{name}") + bracket + rows


def _is_file(path: str) -> bool:
    path = without_slice(path)
    return bool(_FILE.search(path)) or os.path.isfile(os.path.expanduser(path))  # noqa: PTH111, PTH113


def _is_local(path: str) -> bool:
    return _is_file(path) or os.path.isdir(os.path.expanduser(path))  # noqa: PTH111, PTH112


def _is_replaced(key: Given, found: Translation, *by: str) -> bool:
    """Whether a later file or the command line sets one of `by`, which overrides this key and its related keys."""
    return any(name in found.given and found.given[name].layer > key.layer for name in by)


@rule(
    "`data_path`, together with `dataset_config` and `dataset_train_split`. If `eval_strategy` is set, "
    "`dataset_test_split` is the evaluation data."
)
def dataset_name(key: Given, found: Translation) -> None:
    if "datasets" in found.given and found.given["datasets"].layer >= key.layer:
        return found.ignore(key)  # as in TRL
    if _is_replaced(key, found, "data_path"):
        return None
    names = ("dataset_config", "dataset_train_split", "dataset_test_split")
    subset, train, test = (as_text(found.given[name]) if name in found.given else None for name in names)
    found.set(key, "data_path", [source_name(key, as_text(key), subset, train)])
    has_own = any(name in found.given for name in ("eval_data_path", "eval_fraction"))
    if _trl_evaluates(found) and not has_own and (test or not _is_file(key.value)):
        found.imply(key, "eval_data_path", [source_name(key, key.value, subset, test or "test", evaluates=True)])
    return None


def _trl_evaluates(found: Translation) -> bool:
    return any(has_value(found.given.get(name), "steps", "epoch") for name in ("eval_strategy", "evaluation_strategy"))


@rule("See `dataset_name`.")
def of_dataset_name(key: Given, found: Translation) -> None:
    if "dataset_name" in found.given:
        return
    if key.name == "dataset_config" or not has_value(key, "train", "test"):
        raise UsageError(
            f"{key.label} needs dataset_name, which is not set. Set it, or write OWNER/NAME:SUBSET:SPLIT as "
            "--data_path."
        )
    found.ignore(key)


def column(ours: str) -> Rule:
    def apply(key: Given, found: Translation) -> None:
        if as_text(key) in _KNOWN_ANYWAY.get(ours, (ours,)):
            found.ignore(key)
        else:
            found.add(key, "columns", {ours: key.value})

    return Rule(f"`columns {ours}=NAME`", apply)


def _require_one_mapping(key: Given, entries: list[dict[str, Given]]) -> None:
    """Refuse sources that need different column mappings. All share --columns, which determines their format."""

    def mapping(parts: dict[str, Given]) -> object:
        if has_value(parts.get("type"), "completion"):
            return "text", parts["field"].value if "field" in parts else "text"
        messages = parts["field_messages"].value if "field_messages" in parts else "messages"
        return None if messages in _KNOWN_ANYWAY["messages"] else ("messages", messages)

    if any(mapping(parts) != mapping(entries[0]) for parts in entries):
        raise UsageError(
            f"{key.label} has sources that differ in field, field_messages or type: completion, but all share one "
            "--columns mapping. Rename those columns to text or messages, which need no mapping."
        )


@rule(
    "`chat_template` and `sharegpt` data is recognized by its columns. `completion` is read as plain text, with "
    "`long_examples split`. `alpaca` sets `alpaca_prompt`."
)
def _type(key: Given, found: Translation) -> None:
    if has_value(key, "alpaca"):
        found.imply(key, "alpaca_prompt", "true")
    elif has_value(key, "completion"):
        found.imply(key, "columns", {"text": "text"})
        if key.name == "datasets.type" and "long_examples" not in found.given:
            found.imply(key, "long_examples", "split")
            found.tool_defaults["long_examples"] = "split"
    elif not has_value(key, "chat_template", "chat_template.default", "sharegpt"):
        raise unsupported(key, "Use chat_template, alpaca or completion, and map other columns with --columns.")


@rule("`columns role=NAME,content=NAME`")
def _message_keys(key: Given, found: Translation) -> None:
    for part in parts_of(key):
        if (name := part.name.rpartition(".")[2]) not in ("role", "content"):
            raise unsupported(part, "Only role and content can be mapped.")
        column(name).apply(part, found)


@rule("Accepted only for a role's usual aliases, such as `human` for `user`.")
def _roles(key: Given, found: Translation) -> None:
    for part in parts_of(key):
        if not set(as_texts(part)) <= set(ROLES.get(part.name.rpartition(".")[2], ())):
            raise unsupported(part, "Rename those roles in the data.")


@rule("Accepted only if it names just the assistant.")
def _roles_to_train(key: Given, found: Translation) -> None:
    if not set(as_texts(key)) <= {"assistant", "gpt", "model"}:
        raise unsupported(key, "Train the assistant's turns, or all tokens with --train_on_prompt.")


_READ_TOGETHER = Rule("Together they name one source of `data_path`.", lambda key, found: None)
ENTRY = by_name(
    {
        "path name split data_files": _READ_TOGETHER,
        "fraction": Rule("`data_weights`, with `data_stopping_strategy first_exhausted`", lambda key, found: None),
        "type": _type,
        "field": column("text"),
        "field_messages": column("messages"),
        "field_tools": column("tools"),
        "field_chosen": column("chosen"),
        "field_rejected": column("rejected"),
        "roles": _roles,
        "message_field_role": column("role"),
        "message_field_content": column("content"),
        "message_property_mappings": _message_keys,
        "roles_to_train": _roles_to_train,
        "ds_type": differs("a file's content decides its format", "json", "csv", "parquet", "arrow"),
        "chat_template": refused("Give one chat_template for all sources.", "tokenizer_default"),
        "field_thinking template_thinking_key": refused(
            "Rename that key in the messages to reasoning_content.", "thinking", "reasoning", "reasoning_content"
        ),
        "train_on_eos train_on_eot": refused("The end-of-turn token of every trained turn is always trained.", "turn"),
        "drop_system_message split_thinking": refused("Make this change in the data before training."),
        "columns": refused("Choose the columns with --columns."),
        "shards": refused("Take a slice, as in split: train[:10%].", 1),
        "data_dir revision trust_remote_code": refused(
            "Download the files, and give their local paths.", False, "main"
        ),
    }
)


def dataset_list(option: str) -> Rule:
    def apply(key: Given, found: Translation) -> None:
        if not isinstance(key.value, list) or not all(isinstance(entry, dict) for entry in key.value):
            raise UsageError(f"{key.label} takes a list in a YAML file, with a path in each entry.")
        if _is_replaced(key, found, option, *(["dataset_name"] if option == "data_path" else [])):
            return
        sources: list[str] = []
        fractions: list[str] = []
        entries = []
        for number, value in enumerate(key.value):
            entry = Given(key.name, value, f"{key.label}[{number}]", key.layer)
            entries.append(parts := {part.name.removeprefix(f"{key.name}."): part for part in parts_of(entry)})
            for name, part in parts.items():
                with noting_problems(found):
                    ENTRY.get(name, refused(UNKNOWN)).apply(part, found)
            with noting_problems(found):
                sources += _sources_of(entry, parts, evaluates=option == "eval_data_path")
                fractions += [as_text(parts["fraction"])] if "fraction" in parts else []
        with noting_problems(found):
            _require_one_mapping(key, entries)
        found.set(key, option, sources)
        if fractions and (option != "data_path" or not len(fractions) == len(key.value) == len(sources)):
            raise UsageError(
                f"{key.label} has a fraction that cannot be used. Give a fraction and exactly one source in every "
                "entry of the training data, or give no fraction at all."
            )
        if fractions:
            found.set(key, "data_weights", fractions)
            found.imply(key, "data_stopping_strategy", "first_exhausted")
        return

    return Rule(f"`{option}`", apply, parts=ENTRY if option == "data_path" else None)


def _sources_of(entry: Given, parts: dict[str, Given], evaluates: bool) -> list[str]:
    if "path" not in parts:
        raise UsageError(f"{entry.label} has no path. Name a file, a folder or a dataset on the Hub.")
    path = as_text(parts["path"])
    subset, split = (as_text(parts[name]) if name in parts else None for name in ("name", "split"))
    if "data_files" not in parts:
        split = split or ("test" if evaluates and not _is_local(path) else None)
        return [source_name(entry, path, subset, split, evaluates)]
    if path not in _BUILDERS and not os.path.isdir(os.path.expanduser(path)):  # noqa: PTH111, PTH112
        raise unsupported(parts["data_files"], "Download those files of the dataset, and give their local paths.")
    files = as_texts(parts["data_files"])
    if len(files) > 1 and "[" in (split or ""):
        raise UsageError(f"{entry.label} slices several files as one. Match them with one glob, or slice each file.")
    inside = [Path(path, file) for file in files]
    paths = [
        str(below) if path not in _BUILDERS and below.exists() else file
        for file, below in zip(files, inside, strict=True)
    ]
    return [source_name(entry, each, subset, split) for each in paths]
