"""Parsing a command line and a YAML file into a flat dataclass, and describing that dataclass."""

import contextlib
import difflib
import itertools
import math
import os
import re
import reprlib
import textwrap
import types
from dataclasses import Field, fields
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from moe_parallel.cli.config_file import read_config_file
from moe_parallel.errors import UsageError, either

T = TypeVar("T")

_BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
_FLAG = re.compile("--|-[a-zA-Z]")
_UNSET = ("None", "null", "Null", "NULL", "~")
_LONGEST_NAME, _LONGEST_PATH = 255, 2**16
_TRIED = {bool: 1, str: 2}  # of a union's types, a number first and a text last
_BOUNDS = {"least": "at least", "above": "above", "below": "below"}


def parse(cls: type[T], argv: list[str]) -> T:
    """Anything unknown or ill-typed is refused.

    Flags override the files that --config names, and a later file an earlier one. A flag that takes a list or pairs
    adds to its own earlier uses.
    """
    known = {item.name: item for item in fields(cls)}  # type: ignore[arg-type]
    given = _split(argv, lists={name for name, item in known.items() if _takes_a_list(item)})

    def field_of(name: str, label: str) -> Field[Any]:
        if name not in known:
            nearest = difflib.get_close_matches(name[:100], [*known, "config"], n=1, cutoff=0.5)
            hint = f"Did you mean --{nearest[0]}?" if nearest else "See --help."
            raise UsageError(f"{label} is not a known option. {hint}")
        return known[name]

    in_files: dict[str, tuple[Any, str]] = {}
    for path in (value for name, value in given if name == "config"):
        for name, value in read_config_file(path).items():
            field_of(name, label := f"{path}: {name}")
            if value != "":  # a key with no value is not set
                in_files[name] = value, label
    values: dict[str, Any] = {}
    for name, value in given:
        if name != "config":
            values[name] = _added(values.get(name), _convert(value, field_of(name, f"--{name}"), f"--{name}"))
    for name, (value, label) in in_files.items():
        if name not in values and value not in ([], {}):
            values[name] = _convert(value, known[name], label)
    return cls(**values)


def config_files(argv: list[str]) -> list[str]:
    """Those that --config names, in a command line that has been parsed."""
    words = [part for word in argv for part in word.split("=", 1)]
    paths = [path for word, path in itertools.pairwise(words) if re.fullmatch("-+config", word)]
    return list(map(os.path.expanduser, paths))


def unparse(options: Any, names: list[str]) -> list[str]:
    """The words that give those of `names` that differ from their defaults."""
    words = []
    for item in fields(options):
        if item.name in names and (value := getattr(options, item.name)) != item.default:
            values = [",".join(f"{k}={v}" for k, v in value.items())] if isinstance(value, dict) else [value]
            if isinstance(value, tuple):
                values = list(value) if _takes_a_list(item) else [",".join(map(str, value))]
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
    own = vars(cls)["__annotations__"]  # a command's own flags, before those that it takes from train
    for group, name, default, meaning in sorted(describe(cls), key=lambda row: row[1] not in own):
        if group != last:
            lines += ["", f"{group}:"]
        lines += [f"  --{name}" + (f" ({default})" if default else "")]
        lines += textwrap.wrap(meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
        last = group
    return "\n".join(lines)


def _takes_a_list(item: Field[Any]) -> bool:
    return tuple[str, ...] in get_args(item.type)


def _added(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | later
    is_list = isinstance(earlier, tuple) and isinstance(later, tuple) and isinstance(later[0], str)
    return earlier + later if is_list else later


def _split(words: list[str], lists: set[str]) -> list[tuple[str, Any]]:
    """Each flag's name in turn, with its text, its words if it is in `lists`, or True if it stands alone."""
    groups: list[list[str]] = []
    for word in words:
        if re.fullmatch(r"-+(=.*)?", word, re.DOTALL):
            raise UsageError(f"{word!r} is not a flag. Write --name value, or --name=value if the value starts with -.")
        if _FLAG.match(word) or not groups:
            groups.append([])
        groups[-1].append(word)

    given: list[tuple[str, Any]] = []
    for first, *rest in groups:
        own = [] if "=" in first else rest[:1]
        name, text = _read_flag([first, *own])
        more = rest[len(own) :]
        if more and name not in lists:
            raise _stray(more[0])
        if not own and "=" not in first and text == "True":
            given.append((name, True))
        else:
            given.append((name, [text, *more] if name in lists else text))
    return given


def _read_flag(words: list[str]) -> tuple[str, str]:
    import fire

    found: list[tuple[str, str]] = []

    # As text: fire would make a list of the marker "[INST]", and a number of the folder "1e5".
    @fire.decorators.SetParseFn(str)
    def collect(**flags: str) -> None:
        found.extend(flags.items())

    if not _FLAG.match(words[0]):
        raise _stray(words[0])
    fire.Fire(collect, command=words)
    return found[0]


def _stray(word: str) -> UsageError:
    return UsageError(f"{word!r} belongs to no flag. Write --name value, and quote a value with spaces.")


def _convert(given: Any, item: Field[Any], label: str) -> Any:
    kinds = get_args(item.type) if get_origin(item.type) in (Union, types.UnionType) else (item.type,)
    if type(None) in kinds and any(given in (word, [word]) for word in _UNSET):
        return None
    for kind in sorted((kind for kind in kinds if kind is not type(None)), key=lambda kind: _TRIED.get(kind, 0)):
        with contextlib.suppress(ValueError, KeyError):
            value = _as(kind, given)
            break
    else:
        wanted = either(_name(kind) for kind in kinds if kind is not type(None))
        raise UsageError(
            f"{label} takes {wanted}, " + ("and has no value." if given is True else f"not {reprlib.repr(given)}.")
        )
    # A larger count overflows somewhere in torch or numpy.
    bounds = ({"below": 2**31} if type(value) is int else {}) | item.metadata["bounds"]
    for bound, limit in bounds.items():
        for number in value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else [value]:
            if not {"least": number >= limit, "above": number > limit, "below": number < limit}[bound]:
                raise UsageError(f"{label} must be {_BOUNDS[bound]} {limit}, not {reprlib.repr(number)}.")
    if item.metadata["path"] and not isinstance(value, bool):
        return tuple(_path(each, label) for each in value) if isinstance(value, tuple) else _path(value, label)
    return value


def _path(given: str, label: str) -> str:
    path = os.path.expanduser(given)  # noqa: PTH111 - Path's would drop the ./ that tells a folder from a hub name
    if path.startswith("~") and not os.path.lexists(path):
        raise UsageError(f"{label} {given[:60]} starts with ~, and there is no such user. Write ~/ for your home.")
    # A comma may stand between several paths.
    if len(path) > _LONGEST_PATH or any(len(os.fsencode(name)) > _LONGEST_NAME for name in re.split("[/,]", path)):
        raise UsageError(f"{label} {given[:60]}... is too long for a path. Choose a shorter one.")
    return f"./{path}" if path.startswith("~") else path


def _as(kind: Any, given: Any) -> Any:
    if kind == tuple[str, ...]:
        words = given if isinstance(given, list) else [given]
        return tuple(_as(str, word) for word in words)
    if get_origin(kind) is tuple:
        parts = given if isinstance(given, list) else re.split(r"[,\s]+", str(given).strip("()[] "))
        return tuple(_as(part_kind, part) for part_kind, part in zip(get_args(kind), parts, strict=True))
    if get_origin(kind) is dict:
        if not isinstance(given, dict):
            entries = [re.fullmatch(r"(.+)[=:]([^=:]+)", entry) for entry in str(given).strip("{} ").split(",")]
            given = {entry[1].strip("\"' "): entry[2] for entry in entries if entry}
            if len(given) < len(entries):  # one is no pair, or a name comes twice
                raise ValueError
        return {key: _as(get_args(kind)[1], str(value).strip("\"' ")) for key, value in given.items()}
    if kind is bool:
        return _BOOLEANS[str(given).lower()]
    if get_origin(kind) is Literal:
        return {choice: choice for choice in get_args(kind)}[str(given).lower()]
    if not isinstance(given, str) or not given or "\0" in given:
        raise ValueError
    os.fsencode(given)  # half of a surrogate pair, from an escape in YAML, is no text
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
        pair = "name=name" if get_args(kind)[1] is str else "pattern=number"
        return f"{pair} pairs, each name once, with commas between them"
    return {bool: "True or False", int: "a whole number", float: "a number", str: "a text"}[kind]
