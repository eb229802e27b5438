"""A row of a data file, and the limits on a row's size and nesting."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_parallel.errors import UsageError

MAX_ROW_CHARACTERS = 2**24
MAX_NESTING = 64
_BYTES_FOR_A_CHARACTER = 64  # of an image that a row holds

TOO_LONG = f"the row has more than {MAX_ROW_CHARACTERS:,} characters. Split it."
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep. Flatten it."


class BrokenRow(UsageError):
    """An error in one row, which --skip_bad_rows may skip. A caller adds the row's place to the message."""


class UnsupportedRow(BrokenRow):
    """A valid row of a kind of data that needs another trainer. Skipping such rows does not train on that data."""


@dataclass(frozen=True)
class Row:
    place: str  # "train.jsonl, line 212"
    value: Any  # a dict, or the BrokenRow that says why there is none
    folder: Path | None = None  # of its file, beside which its images may lie


def row_error(row: Row, error: BrokenRow) -> UsageError:
    """Return the error that ends a run at a broken row."""
    hint = "" if isinstance(error, UnsupportedRow) else " (--skip_bad_rows skips such rows.)"
    return UsageError(f"{row.place}: {error}{hint}")


def checked(row: Row) -> tuple[Row, int]:
    """Return the row with a dict or a BrokenRow as its value, and its size in characters."""
    try:
        if isinstance(row.value, BrokenRow):
            raise row.value
        if not isinstance(row.value, dict):
            raise BrokenRow('this is not a JSON object. Write each row as {"column": value, ...}.')
        return row, check_size(row.value)
    except BrokenRow as error:
        return Row(row.place, error.with_traceback(None)), 0


def check_size(value: Any) -> int:
    """Return the value's approximate size in characters, and refuse a value that is too long or too deeply nested."""
    level, size = [value], 0
    for _ in range(MAX_NESTING + 1):
        size += len(level) + sum(len(item) for item in level if type(item) is str)
        size += sum(len(item) // _BYTES_FOR_A_CHARACTER for item in level if type(item) is bytes)
        if size > MAX_ROW_CHARACTERS:
            raise BrokenRow(TOO_LONG)
        containers = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not containers:
            return size
        level = [item for container in containers for item in container]
    raise BrokenRow(TOO_DEEP)


def is_empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def is_blank(row: Any) -> bool:
    """Whether no column of the row has content.

    NaN, which pandas writes for an absent value, is not content. Neither is a date, which arrives as bytes.
    """
    return isinstance(row, dict) and all(is_empty(v) or v != v or isinstance(v, bytes) for v in row.values())


def plain_name(name: Any) -> str:
    """Normalize the case and spacing of a column's or a role's name."""
    return "_".join(str(name).replace("\ufeff", "").lower().split())


def printable(name: Any) -> str:
    """Shorten a column's name or a key for a message, and escape any terminal control characters in it."""
    return repr(str(name)[:40])[1:-1]
