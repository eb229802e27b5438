"""Parsing a command line and a YAML file into a flat dataclass, and describing that dataclass."""

import contextlib
import difflib
import math
import re
import textwrap
import types
from dataclasses import Field, field, fields
from pathlib import Path
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from moe_parallel.messages import UsageError, either

T = TypeVar("T")

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_BETWEEN_WORDS = "\x1f"
_TRIED = {bool: 1, str: 2}  # of a union's types, a number first and a text last
_BOUNDS = {"least": "at least", "above": "above", "below": "below"}


def flag(default: Any, help: str, group: str | None = None, **bounds: float) -> Any:
    """A field of an options class. `group` starts a new group, and `bounds` may be least, above and below."""
    return field(default=default, metadata={"help": help, "group": group, "bounds": bounds})


def parse(cls: type[T], argv: list[str]) -> T:
    """Flags override the file that --config names. Anything unknown or ill-typed is refused."""
    known = {item.name: item for item in fields(cls)}  # type: ignore[arg-type]
    lists = {name for name, item in known.items() if tuple[str, ...] in get_args(item.type)}
    given = {name: (value, f"--{name}") for name, value in _split(argv, lists).items()}
    if "config" in given:
        path = given.pop("config")[0]
        given = {name: (value, f"{path}: {name}") for name, value in _read_yaml(path).items()} | given
    values = {}
    for name, (value, label) in given.items():
        if name not in known:
            nearest = difflib.get_close_matches(name, [*known, "config"], n=1, cutoff=0.5)
            hint = f"Did you mean --{nearest[0]}?" if nearest else "See --help."
            raise UsageError(f"{label} is not a known option. {hint}")
        values[name] = _convert(value, known[name], label)
    return cls(**values)


def unparse(options: Any, names: list[str]) -> list[str]:
    """The words that give those of `names` that differ from their defaults."""
    words = []
    for item in fields(options):
        if item.name in names and (value := getattr(options, item.name)) != item.default:
            values = [",".join(f"{k}={v}" for k, v in value.items())] if isinstance(value, dict) else [value]
            if isinstance(value, tuple):
                values = list(value) if tuple[str, ...] in get_args(item.type) else [",".join(map(str, value))]
            words += [f"--{item.name}", *([] if value is True else map(str, values))]
    return words


def describe(cls: type) -> list[tuple[str, str, str, str]]:
    """Each option's group, name, default and meaning."""
    rows, group = [], ""
    for item in fields(cls):
        group = item.metadata["group"] or group
        default = ",".join(map(str, item.default)) if isinstance(item.default, tuple) else str(item.default)
        choices = f" One of {either(get_args(item.type))}." if get_origin(item.type) is Literal else ""
        rows.append((group, item.name, "" if item.default is None else default, item.metadata["help"] + choices))
    return rows


def help_text(cls: type, command: str) -> str:
    lines, last = [f"usage: {command} [--config FILE.yaml] [--name value ...]", "", str(cls.__doc__)], ""
    for group, name, default, meaning in describe(cls):
        lines += ["", f"{group}:"] if group != last else []
        lines += [f"  --{name}" + (f" ({default})" if default else "")]
        lines += textwrap.wrap(meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
        last = group
    return "\n".join(lines)


def _split(words: list[str], lists: set[str]) -> dict[str, Any]:
    """Return each flag's text, or True for a flag that stands alone. A flag in `lists` may have several words."""
    import fire

    argv: list[str] = []
    for word in words:
        name, equals, value = word.partition("=")
        if equals and name.startswith("--") and name[2:].replace("-", "_") in lists and not value.startswith("-"):
            argv += [name, value]
            continue
        more = len(argv) > 1 and argv[-2].lstrip("-").replace("-", "_") in lists and argv[-2].startswith("-")
        if more and not word.startswith("-") and not argv[-1].startswith("-"):
            argv[-1] += _BETWEEN_WORDS + word
        else:
            argv.append(word)
    found: dict[str, Any] = {}

    # As text: fire would make a list of the marker "[INST]", and a number of the folder "1e5".
    @fire.decorators.SetParseFn(str)
    def collect(*stray: str, **flags: str) -> None:
        if stray:
            raise UsageError(f"{stray[0]!r} belongs to no flag. Write --name value, and quote a value with spaces.")
        found.update(flags)

    for word in argv:
        if re.fullmatch(r"-+(=.*)?", word):
            raise UsageError(f"{word!r} is not a flag. Write --name value, or --name=value if the value starts with -.")
    fire.Fire(collect, command=argv)
    ends = zip(argv, [*argv[1:], "--"], strict=False)
    alone = {word.lstrip("-").replace("-", "_") for word, after in ends if re.match("--|-[a-zA-Z]", after)}
    return {name: True if name in alone and value == "True" else value for name, value in found.items()}


def _read_yaml(path: Any) -> dict[str, Any]:
    import yaml

    try:
        # Every scalar as text, as on the command line: YAML itself reads `no` as false and `1e-5` as a string.
        content = yaml.load(Path(str(path)).read_bytes(), yaml.BaseLoader)
    except OSError as error:
        raise UsageError(f"--config {path} cannot be read: {error.strerror}. Check the path.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"--config {path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(content, dict | None):
        raise UsageError(f"--config {path} is not a mapping. Write one `name: value` on each line.")
    return {name.replace("-", "_"): value for name, value in (content or {}).items()}


def _convert(given: Any, item: Field[Any], label: str) -> Any:
    kinds = get_args(item.type) if get_origin(item.type) in (Union, types.UnionType) else (item.type,)
    if type(None) in kinds and given in ("None", "null", "~"):
        return None
    for kind in sorted((kind for kind in kinds if kind is not type(None)), key=lambda kind: _TRIED.get(kind, 0)):
        with contextlib.suppress(ValueError, KeyError):
            value = _as(kind, given)
            break
    else:
        wanted = either(_name(kind) for kind in kinds if kind is not type(None))
        raise UsageError(f"{label} takes {wanted}, " + ("and has no value." if given is True else f"not {given!r}."))
    for bound, limit in item.metadata["bounds"].items():
        for number in value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else [value]:
            if not {"least": number >= limit, "above": number > limit, "below": number < limit}[bound]:
                raise UsageError(f"{label} must be {_BOUNDS[bound]} {limit}, not {number}.")
    return value


def _as(kind: Any, given: Any) -> Any:
    if kind == tuple[str, ...]:
        words = given.split(_BETWEEN_WORDS) if isinstance(given, str) else given if isinstance(given, list) else []
        return tuple(_as(str, word) for word in words or [None])
    if get_origin(kind) is tuple:
        parts = given if isinstance(given, list) else re.split(r"[,\s]+", str(given).strip("()[] "))
        return tuple(_as(part_kind, part) for part_kind, part in zip(get_args(kind), parts, strict=True))
    if get_origin(kind) is dict:
        if not isinstance(given, dict):
            entries = [re.fullmatch(r"(.+)[=:]([^=:]+)", entry) for entry in str(given).strip("{} ").split(",")]
            if not all(entries):
                raise ValueError
            given = {entry[1].strip("\"' "): entry[2] for entry in entries if entry}
        return {key: _as(get_args(kind)[1], str(value).strip("\"' ")) for key, value in given.items()}
    if kind is bool:
        return _BOOLEANS[str(given).lower()]
    if get_origin(kind) is Literal:
        return {choice: choice for choice in get_args(kind)}[str(given).lower()]
    if not isinstance(given, str) or not given:
        raise ValueError
    value = kind(given)
    if kind is float and not math.isfinite(value):
        raise ValueError
    return value


def _name(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return either(get_args(kind))
    if kind == tuple[str, ...]:
        return "one or more names"
    if get_origin(kind) is tuple:
        return f"{len(get_args(kind))} numbers with a comma between them"
    if get_origin(kind) is dict:
        return f"{'name=name' if get_args(kind)[1] is str else 'pattern=number'} pairs with commas between them"
    return {bool: "True or False", int: "a whole number", float: "a number", str: "a text"}[kind]
