"""Reading rows from a data file."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_parallel.messages import UsageError

SAMPLE = Path(__file__).with_name("sample.jsonl")


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]
    place: str  # "train.jsonl, line 212"

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.place}: {problem}")


def read_rows(path: Path) -> Iterator[Row]:
    """Read JSON lines, or one JSON array, whatever the file's extension says."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise UsageError(f"The data file {path} cannot be read: {error.strerror}. Check --data_path.") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8 JSON lines.") from error

    if text.lstrip().startswith("["):
        for number, value in enumerate(_parse(text, path, 1), 1):
            yield _row(value, f"{path}, row {number}")
        return
    # Not splitlines, which also splits at the U+2028 that a JSON string may hold.
    for number, line_text in enumerate(text.split("\n" if "\n" in text else "\r"), 1):
        if line_text.strip():
            yield _row(_parse(line_text, path, number), f"{path}, line {number}")


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        problem, line = f"{error.msg.removesuffix(' at')} at column {error.colno}", first_line + error.lineno - 1
    except (RecursionError, ValueError):
        problem, line = "too deep a nesting or too long a number", first_line
    raise UsageError(f"{path}, line {line}: this is not valid JSON ({problem}). Put one JSON object on each line.")


def _row(value: Any, place: str) -> Row:
    if not isinstance(value, dict):
        raise UsageError(f'{place}: this is not a JSON object. Write each row as {{"column": value, ...}}.')
    return Row(value, place)
