"""Reading a cell's or a key's value as text, as a list or as an object."""

import ast
import base64
import contextlib
import json
from typing import Any

from moe_parallel.data.rows import BrokenRow, check_size


class TypedNumber(float):
    """A number in JSON, which remembers how it was typed: the answer 3.10 is not the answer 3.1."""

    text: str

    @classmethod
    def parse(cls, text: str) -> float:
        if repr(number := float(text)) == text:
            return number
        typed = cls(number)
        typed.text = text
        return typed


class NotText(bytes):
    """The placeholder for a table's binary value, which is not read."""


class Time(bytes):
    """A table's date or time, in ISO format. It is bytes so that it is never trained as text."""


# Not strict, so that a string may hold a tab or a line break as it is.
JSON = json.JSONDecoder(strict=False, parse_float=TypedNumber.parse)


def text_of(value: Any, name: str) -> str:
    if isinstance(value, TypedNumber):
        return value.text
    if type(value) in (int, float, bool) and value == value:
        return json.dumps(value)
    if not isinstance(value, str):
        raise BrokenRow(f"{name} is a {type(value).__name__} ({str(value)[:20]}), not text. Give it as one string.")
    return value


def structure(value: Any, name: str, kind: type) -> Any:
    """Return the value as a list or a dict, as `kind` says. A table's cell may hold it as JSON or a Python literal."""
    for parse in (JSON.decode, _python_literal):
        if isinstance(value, str):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                value = parse(value)
            check_size(value)
    if kind is list and isinstance(value, dict):
        return [value]
    if not isinstance(value, kind):
        wanted = "list" if kind is list else "object"
        raise BrokenRow(f"{name} is not a JSON {wanted}, but {str(value)[:30]!r}. Write it as a JSON {wanted}.")
    return value


def objects(value: Any, name: str, required: bool = True) -> list[dict[str, Any]]:
    try:
        return [structure(item, f"an entry of {name}", dict) for item in structure(value or [], name, list)]
    except BrokenRow:
        if required:
            raise
        return []


def _python_literal(text: str) -> Any:
    # Python's parser takes a hundred times the memory of its input.
    if len(text) >= 2**20:
        return text
    # numpy prints an array of objects with a line break for each comma.
    return ast.literal_eval(text.replace("}\n {", "}, {"))


def as_plain(value: Any) -> Any:
    """Return a copy of a row's value with only the types that JSON has, for code that is not ours."""

    def as_text(other: Any) -> str | None:
        if isinstance(other, Time | NotText):
            return other.decode() if isinstance(other, Time) else None
        return base64.b64encode(other).decode() if isinstance(other, bytes) else str(other)

    return json.loads(json.dumps(value, default=as_text), parse_constant=lambda name: None)
