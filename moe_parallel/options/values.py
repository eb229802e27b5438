"""From the text that a flag or a YAML key was given to a value of its option's type."""

import contextlib
import math
import operator
import os
import re
import types
from dataclasses import Field, dataclass
from typing import Any, Literal, Union, get_args, get_origin

from moe_parallel.errors import UsageError, either
from moe_parallel.redaction import quoted, redact

BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
_UNSET = ("None", "null", "Null", "NULL", "~")
_LONGEST_NAME, _LONGEST_PATH = 255, 2**16
_TRIED = {bool: 1, str: 2}  # of a union's types, a number first and a text last
_BOUNDS = {
    "least": ("at least", operator.ge),
    "most": ("at most", operator.le),
    "above": ("above", operator.gt),
    "below": ("below", operator.lt),
}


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


def takes_a_list(item: Field[Any]) -> bool:
    return not {tuple[str, ...], tuple[float, ...]}.isdisjoint(get_args(item.type))


def convert(given: Any, item: Field[Any], label: str) -> Any:
    kinds = get_args(item.type) if get_origin(item.type) in (Union, types.UnionType) else (item.type,)
    if type(None) in kinds and is_null(given):
        return None
    if bool in kinds and takes_a_list(item):
        given = given[0] if isinstance(given, list) and len(given) == 1 else given
        if str(given).lower() in ("true", "false"):
            return _as(bool, given)
    for kind in sorted((kind for kind in kinds if kind is not type(None)), key=lambda kind: _TRIED.get(kind, 0)):
        with contextlib.suppress(ValueError, KeyError):
            value = _as(kind, given)
            break
    else:
        wanted = either(_name(kind) for kind in kinds if kind is not type(None))
        raise UsageError(
            f"{label} takes {wanted}, " + ("and has no value." if given is True else f"not {quoted(given)}.")
        )
    # A larger count overflows somewhere in torch or numpy.
    bounds = ({"below": 2**31} if type(value) is int else {}) | item.metadata["bounds"]
    for bound, limit in bounds.items():
        words, holds = _BOUNDS[bound]
        for number in value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else [value]:
            if not isinstance(number, str) and not holds(number, limit):
                raise UsageError(f"{label} must be {words} {limit}, not {quoted(number)}.")
    if item.metadata["path"] and not isinstance(value, bool):
        return tuple(_path(each, label) for each in value) if isinstance(value, tuple) else _path(value, label)
    return value


def _path(given: str, label: str) -> str:
    path = os.path.expanduser(given)  # noqa: PTH111 - Path's would drop the ./ that tells a folder from a hub name
    if path.startswith("~") and not os.path.lexists(path):
        raise UsageError(
            f"{label} {redact(given)[:60]} starts with ~, and there is no such user. Write ~/ for your home."
        )
    # A comma may stand between several paths.
    if len(path) > _LONGEST_PATH or any(len(os.fsencode(name)) > _LONGEST_NAME for name in re.split("[/,]", path)):
        raise UsageError(f"{label} {redact(given)[:60]}... is too long for a path. Choose a shorter one.")
    return f"./{path}" if path.startswith("~") else path


def _as(kind: Any, given: Any) -> Any:
    if kind == tuple[str, ...]:
        words = given if isinstance(given, list) else [given]
        return tuple(_as(str, word) for word in words)
    if kind == tuple[float, ...]:
        words = given if isinstance(given, list) else [given]
        return tuple(_as(float, part) for word in words for part in re.split(r"[,\s]+", _as(str, word).strip("()[], ")))
    if get_origin(kind) is tuple:
        parts = given if isinstance(given, list) else re.split(r"[,\s]+", str(given).strip("()[] "))
        return tuple(_as(part_kind, part) for part_kind, part in zip(get_args(kind), parts, strict=True))
    if get_origin(kind) is dict:
        if given == "{}":
            return {}
        if isinstance(given, dict) and not all(isinstance(value, str) for value in given.values()):
            raise ValueError
        if not isinstance(given, dict):
            entries = [re.fullmatch(r"(.+)[=:]([^=:]+)", entry) for entry in str(given).strip("{} ").split(",")]
            given = {entry[1].strip("\"' "): entry[2] for entry in entries if entry}
            if len(given) < len(entries):  # one is no pair, or a name comes twice
                raise ValueError
        return {key: _as(get_args(kind)[1], str(value).strip("\"' ")) for key, value in given.items()}
    if kind is bool:
        return BOOLEANS[str(given).lower()]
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
    if kind == tuple[float, ...]:
        return "one or more numbers"
    if get_origin(kind) is tuple:
        return f"{len(get_args(kind))} numbers with a comma between them"
    if get_origin(kind) is dict:
        pair = "name=name" if get_args(kind)[1] is str else "pattern=number"
        return f"{pair} pairs, each name once, with commas between them"
    return {bool: "True or False", int: "a whole number", float: "a number", str: "a text"}[kind]
