"""The rows of a JSON file: one object on each line, an array, or indented objects."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import IO

from moe_parallel.data.rows import TOO_DEEP, BrokenRow, Row, plain_name
from moe_parallel.data.sources.lines import fault_of, read_lines
from moe_parallel.data.values import JSON
from moe_parallel.errors import UsageError, some

_ROW_START = re.compile(r"[^\s,\[\]\ufeff]")
_WRAPPERS = ("data", "rows", "instances", "examples")


def looks_like_json(head: str, is_prose: bool) -> bool:
    start = head.lstrip()
    if not re.match(r'(\[\s*)?\{\s*["}]|\[\s*\]\s*$', start):
        return False
    # A line of prose may start with a JSON object, and go on.
    first_line = _parse_line(start.partition("\n")[0])
    return not (is_prose and isinstance(first_line, BrokenRow) and "Extra data" in str(first_line))


def read_json(
    text: IO[str], name: str, head: str, rate_header: Callable[[list[str]], int], remark: Callable[[str], None]
) -> Iterator[Row]:
    rows = _document_rows(text.read(), name) if _spans_lines(head.lstrip()) else _line_rows(text, name)
    first = list(itertools.islice(rows, 2))
    # Some files hold their rows in one object, as {"data": [...]}.
    outer = first[0].value if len(first) == 1 and isinstance(first[0].value, dict) else {}
    key = next((key for key in _WRAPPERS if key in outer), None)
    inner = outer.get(key)
    is_wrapper = isinstance(inner, list) and inner and all(isinstance(item, dict) for item in inner)
    if not (inner and is_wrapper) or rate_header(list(map(plain_name, outer))) == 2:
        return itertools.chain(first, rows)
    if others := [other[:40] for other in outer if other != key]:
        remark(f"is read from its key {key}, without {some(others, 10)}.")
    return (Row(f"{first[0].place}, row {number}", item) for number, item in enumerate(inner, 1))


def _spans_lines(start: str) -> bool:
    """Whether the text is a JSON array or indented objects, rather than one object on each line."""
    first, _, rest = start.partition("\n")
    if first.startswith("["):
        return not (first.rstrip()[-1] == "]" and rest.strip())
    return first.rstrip() == "{" or bool(re.match(r'.*(,\s*\n\s*"|\[\s*\n\s*\{)', start))


def _line_rows(text: IO[str], name: str) -> Iterator[Row]:
    for number, line in enumerate(read_lines(text, name), 1):
        if line.lstrip("\ufeff").strip() not in ("", ","):
            yield Row(f"{name}, line {number}", fault_of(line, is_json=True) or _parse_line(line))


def _parse_line(line: str) -> object:
    try:
        # Files that were joined have a byte-order mark in the middle.
        return JSON.decode(line.lstrip("\ufeff").rstrip().removesuffix(","))
    except (ValueError, RecursionError) as error:
        return BrokenRow(_not_json(error))


def _document_rows(document: str, name: str) -> Iterator[Row]:
    """Yield the objects of a JSON document, parsed one at a time so that each has its line number.

    A syntax error hides where the next object starts, so the broken row cannot be skipped.
    """
    line, start, end = 1, 0, 0
    while found := _ROW_START.search(document, end):
        line, start = line + document.count("\n", start, found.start()), found.start()
        try:
            value, end = JSON.raw_decode(document, start)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{name}, line {getattr(error, 'lineno', line)}: {_not_json(error)}") from error
        yield Row(f"{name}, line {line}", fault_of(document[start:end], is_json=True) or value)
    if re.match(r"\s*\[", document) and "]" not in document[end:]:
        raise UsageError(f"{name}, line {line}: the array has no closing ], so the file may be cut short. Repair it.")


def _not_json(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    problem = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "too long a number"
    return f"this is not valid JSON ({problem}). Write one JSON object on each line, or one array of them."
