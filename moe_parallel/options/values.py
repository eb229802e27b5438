"""Converting the text of a flag or a YAML key to its option's type, with validation by pydantic."""

import json
import os
import re
import types
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from moe_parallel.errors import UsageError, either
from moe_parallel.options.flags import Flag, Trait
from moe_parallel.redaction import quoted, redact

BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
_UNSET = ("None", "null", "Null", "NULL", "~")
_LONGEST_NAME, _LONGEST_PATH = 255, 2**16
_TRIED = {bool: 1, str: 2}  # of a union's types, a number first and a text last
_BOUNDS = {"least": ("ge", "at least"), "most": ("le", "at most"), "above": ("gt", "above"), "below": ("lt", "below")}
_LARGEST_COUNT = {"below": 2**31}  # a larger one overflows somewhere in torch or numpy


@dataclass(frozen=True)
class Given:
    """A flag, or a key of a YAML file."""

    name: str
    value: Any  # a text, a list or a mapping of such values, or True for a flag that stands alone
    label: str  # how a message names it
    layer: int  # the files in their order, and then the command line. A later one overrides an earlier one.

    @property
    def is_flag(self) -> bool:
        return self.label.startswith("--")

    @property
    def is_unset(self) -> bool:
        return self.value in ("", [], {}) or is_null(self.value)


def is_null(value: Any) -> bool:
    return any(value in (word, [word]) for word in _UNSET)


def takes_a_list(option: Flag) -> bool:
    return not {tuple[str, ...], tuple[float, ...]}.isdisjoint([option.type, *get_args(option.type)])


def json_value(given: Any) -> Any:
    """Return the number, boolean, null, list or mapping that a text spells, or else the text."""
    if isinstance(given, list):
        return list(map(json_value, given))
    if isinstance(given, dict):
        return {key: json_value(value) for key, value in given.items() if value != ""}  # a key with no value is not set
    try:
        return None if is_null(given) else json.loads(given.lower() if given in ("True", "False") else given)
    except (ValueError, TypeError, RecursionError):
        return given


def as_pairs(mapping: dict[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(json_value(value))}" for key, value in mapping.items()]


def convert(given: Any, option: Flag, label: str) -> Any:
    """Return the value as the first of the option's types that it fits. `label` names the option in a message."""
    kinds = list(get_args(option.type) if get_origin(option.type) in (Union, types.UnionType) else [option.type])
    if type(None) in kinds and is_null(given):
        return None
    kinds = [kind for kind in kinds if kind is not type(None)]
    if Trait.PAIRS in option.traits and isinstance(given, dict):
        given = as_pairs(given)
    if bool in kinds and takes_a_list(option):
        given = given[0] if isinstance(given, list) and len(given) == 1 else given
        if str(given).lower() in ("true", "false"):
            return BOOLEANS[str(given).lower()]
    for kind in sorted(kinds, key=lambda kind: _TRIED.get(kind, 0)):
        if (value := _validated(given, kind, option.bounds, label)) is None:
            continue
        if Trait.PATH not in option.traits or isinstance(value, bool):
            return value
        return tuple(_path(each, label) for each in value) if isinstance(value, tuple) else _path(value, label)
    found = "and has no value" if given is True else f"not {quoted(given)}"
    raise UsageError(f"{label} takes {either(map(_name, kinds))}, {found}.")


def _validated(given: Any, kind: Any, bounds: Mapping[str, float], label: str) -> Any:
    """Return the value converted to `kind`, or None if it is not of that type. Refuse one that is out of bounds."""
    import pydantic  # which --help does without

    if given is True and kind is not bool:  # a flag that stands alone
        return None
    bounds = {**(_LARGEST_COUNT if kind is int else {}), **bounds}
    try:
        return pydantic.TypeAdapter(_constrained(kind, bounds)).validate_python(_in_parts(given, kind))
    except pydantic.ValidationError as error:
        errors = error.errors()
    if any(each["type"] in ("missing", "too_long") for each in errors):  # the wrong count of numbers
        return None
    first = errors[0]
    for bound, limit in bounds.items():
        if _BOUNDS[bound][0] in first.get("ctx", {}):
            raise UsageError(f"{label} must be {_BOUNDS[bound][1]} {limit}, not {str(first['input'])[:60]}.")
    return None


def _constrained(kind: Any, bounds: Mapping[str, float]) -> Any:
    """Return the type with the bounds on each number in it. No text in it may be empty or hold a NUL."""
    from pydantic import Field, PlainValidator

    if get_origin(kind) in (tuple, dict):
        return get_origin(kind)[tuple(_constrained(part, bounds) for part in get_args(kind))]
    if kind in (int, float):
        limits: dict[str, Any] = {_BOUNDS[bound][0]: limit for bound, limit in bounds.items()}
        return Annotated[kind, Field(**limits, allow_inf_nan=False) if kind is float else Field(**limits)]
    return Annotated[str, PlainValidator(_text)] if kind is str else kind


def _text(value: Any) -> str:
    """Validate a text. pydantic's own check would refuse a file name that is not UTF-8."""
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError
    value.encode(errors="surrogateescape")  # raises a ValueError for half a surrogate pair, which YAML can spell
    return value


def _in_parts(given: Any, kind: Any) -> Any:
    """Split the command-line text of a list or of pairs into its parts. Return None for malformed pairs."""
    words = given if isinstance(given, list) else [given]
    if kind is bool:  # pydantic also takes t, f, y and n, which may be the names of folders
        return BOOLEANS.get(str(given).lower())
    if kind == tuple[str, ...]:
        return words
    if get_origin(kind) is tuple:
        return [part for word in words for part in re.split(r"[,\s]+", str(word).strip("()[], "))]
    if get_origin(kind) is dict and isinstance(given, str):
        entries = given.strip("{} ").split(",") if given != "{}" else []
        matches = filter(None, (re.fullmatch(r"(.+)[=:]([^=:]+)", entry) for entry in entries))
        pairs = {match[1].strip("\"' "): match[2].strip("\"' ") for match in matches}
        return pairs if len(pairs) == len(entries) else None  # or one is no pair, or a name comes twice
    return given.lower() if get_origin(kind) is Literal and isinstance(given, str) else given


def _path(given: str, label: str) -> str:
    """Expand ~, and refuse a path that no file system takes."""
    path = os.path.expanduser(given)  # noqa: PTH111 - Path's would drop the ./ that tells a folder from a hub name
    if path.startswith("~") and not os.path.lexists(path):
        raise UsageError(
            f"{label} {redact(given)[:60]} starts with ~, and there is no such user. Write ~/ for your home."
        )
    # A comma may stand between several paths.
    if len(path) > _LONGEST_PATH or any(len(os.fsencode(name)) > _LONGEST_NAME for name in re.split("[/,]", path)):
        raise UsageError(f"{label} {redact(given)[:60]}... is too long for a path. Choose a shorter one.")
    return f"./{path}" if path.startswith("~") else path


def _name(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return either(get_args(kind))
    if kind == tuple[str, ...]:
        return "one or more names"
    if kind == tuple[float, ...]:
        return "one or more numbers"
    if get_origin(kind) is tuple:
        return f"{len(get_args(kind))} numbers with a comma between them"
    if get_origin(kind) is dict:
        pair = "name=name" if get_args(kind)[1] is str else "pattern=number"
        return f"{pair} pairs, each name once, with commas between them"
    return {bool: "True or False", int: "a whole number", float: "a number", str: "a text"}[kind]
