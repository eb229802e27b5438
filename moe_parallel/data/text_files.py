"""Streaming the rows of JSON, CSV and plain text, however the file was saved."""

import codecs
import csv
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from moe_parallel.data.rows import MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, BrokenRow, Row, plain_name
from moe_parallel.messages import UsageError, notice

BLOCK = 2**20
MOST_LINES_ABOVE_A_HEADER = 20

_DELIMITERS = ",;\t|"
_JSON = json.JSONDecoder(strict=False)
_GAP = re.compile(r"[\s,\ufeff]*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_UTF8 = "this is not UTF-8 text. Save the file as UTF-8."


def read_text_file(stream: IO[bytes], name: str, suffix: str, is_header: Callable[[list[str]], bool]) -> Iterator[Row]:
    """The content decides the format. Only plain text, which could hold anything, needs its extension."""
    # Universal newlines: they make CRLF vanish, in a cell too, and do not split at the U+2028 that a string may hold.
    text = io.TextIOWrapper(stream, _encoding(stream, name), errors="surrogateescape")
    head = text.read(BLOCK)
    text.seek(0)
    start, prose = head.lstrip(), suffix in (".txt", ".text", ".md")
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r'(\[\s*)?\{\s*["}]|\[\s*\]\s*$', start):
        return _json_values(text, name) if _spans_lines(start) else _json_lines(text, name)
    # A line of prose may well read "text".
    header = _find_header(head, lambda cells: is_header(cells) and (len(cells) > 1 or not prose), prose)
    if header is None and suffix in (".csv", ".tsv"):
        header = _find_header(head, lambda cells: sum(map(bool, cells)) > 1) or _find_header(head, any)
    if header:
        return _table(text, name, *header)
    if prose or not start:
        return _plain_lines(text, name)
    raise UsageError(
        f"{name} is not JSON, Parquet, Arrow or a table with known columns. "
        "Name a table .csv and plain text .txt, and export a spreadsheet as CSV."
    )


def _encoding(stream: IO[bytes], name: str) -> str:
    encoding = json.detect_encoding(stream.read(4))
    stream.seek(0)
    if encoding != "utf-8":
        return encoding
    western = False
    for block in codecs.iterdecode(iter(lambda: stream.read(BLOCK), b""), "utf-8", "surrogateescape"):
        # Windows-1252 has lone accents among ASCII letters. Other code pages have runs, and UTF-8 has valid letters.
        if not block.isascii() and not (western := not re.search("[^\0-\x7f\udc80-\udcff]|[\udc80-\udcff]{4}", block)):
            break
    stream.seek(0)
    if western:
        notice(f"{name} is not UTF-8, so it is read as Windows-1252. If it is in another encoding, save it as UTF-8.")
    return "cp1252" if western else "utf-8"


def _lines(text: IO[str], name: str) -> Iterator[str]:
    for number in itertools.count(1):
        try:
            line = text.readline(MAX_ROW_CHARACTERS + 2)
        except UnicodeError as error:
            raise UsageError(f"{name}, near line {number}: the text is damaged. Save the file as UTF-8.") from error
        if not line:
            return
        yield line
        while line and not line.endswith("\n"):
            line = text.readline(BLOCK)


def _fault(text: str) -> BrokenRow | None:
    if len(text) > MAX_ROW_CHARACTERS + 1:
        return BrokenRow(TOO_LONG)
    return BrokenRow(_NOT_UTF8) if not text.isascii() and _UNDECODED.search(text) else None


def _plain_lines(text: IO[str], name: str) -> Iterator[Row]:
    for number, line in enumerate(_lines(text, name), 1):
        if line.strip():
            yield Row(f"{name}, line {number}", _fault(line) or {"text": line.removesuffix("\n")})


def _spans_lines(start: str) -> bool:
    """Whether this is an array, or indented objects, and not one object a line."""
    first, _, rest = start.partition("\n")
    return first.rstrip() == "{" or (first.startswith("[") and not (first.rstrip()[-1] == "]" and rest.strip()))


def _json_lines(text: IO[str], name: str) -> Iterator[Row]:
    for number, line in enumerate(_lines(text, name), 1):
        # Files that were joined have a byte-order mark in the middle.
        content = line.lstrip("\ufeff").rstrip().removesuffix(",")
        if not content:
            continue
        try:
            value = _fault(line) or _JSON.decode(content)
        except (ValueError, RecursionError) as error:
            value = BrokenRow(_not_json(error))
        yield Row(f"{name}, line {number}", value)


def _json_values(text: IO[str], name: str) -> Iterator[Row]:
    """After a fault in an array nothing shows where the next row starts, so it cannot be skipped."""
    buffer, at, line, arrays = "", 0, 1, 0

    def advance(to: int) -> None:
        nonlocal at, line
        line, at = line + buffer.count("\n", at, to), to

    def read_more() -> bool:
        nonlocal buffer, at
        more = text.read(max(BLOCK, len(buffer) - at))
        buffer, at = buffer[at:] + more, 0
        return bool(more)

    while at < len(buffer) or read_more():
        if (gap := _GAP.match(buffer, at)) and gap.end() > at:
            advance(gap.end())
        elif buffer[at] == "[]"[arrays]:
            arrays = 1 - arrays
            advance(at + 1)
        else:
            try:
                value, end = _JSON.raw_decode(buffer, at)
            except (ValueError, RecursionError) as error:
                where = line + buffer.count("\n", at, getattr(error, "pos", at))
                cut_short = getattr(error, "pos", 0) > len(buffer) - 16 or "Unterminated" in str(error)
                if cut_short and len(buffer) - at > MAX_ROW_CHARACTERS:
                    raise UsageError(f"{name}, line {line}: {TOO_LONG}") from error
                if cut_short and read_more():
                    continue
                raise UsageError(f"{name}, line {where}: {_not_json(error)}") from error
            yield Row(f"{name}, line {line}", _fault(buffer[at:end]) or value)
            advance(end)
    if arrays:
        raise UsageError(f"{name}, line {line}: the array has no closing ], so the file may be cut short. Repair it.")


def _not_json(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    problem = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else "too long a number"
    return f"this is not valid JSON ({problem}). Write one JSON object on each line, or one array of them."


def _find_header(
    head: str, accepts: Callable[[list[str]], bool], first_only: bool = False
) -> tuple[int, dict[str, Any]] | None:
    """Return how many lines stand above the header, and the table's dialect."""
    for skipped, line in enumerate(head.split("\n")[: 1 if first_only else MOST_LINES_ABOVE_A_HEADER + 1]):
        # A table of one column has no delimiter, so it gets one that no text has.
        for delimiter in sorted((d for d in _DELIMITERS if d in line), key=line.count, reverse=True) or "\x1f":
            dialect: Any = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
            if accepts([plain_name(cell) for cell in next(csv.reader([line[: 2**16]], **dialect))]):
                return skipped, dialect
    return None


def _table(text: IO[str], name: str, skipped: int, dialect: dict[str, Any]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(itertools.islice(_lines(text, name), skipped, None), strict=True, **dialect)
    header = None
    while True:
        first = reader.line_num + 1
        place = f"{name}, line {first + skipped}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            problem = f"the quoting is broken ({error}). Put a cell that has quotes in quotes, and double its own."
            problem = TOO_LONG if "limit" in str(error) else problem
            # A quote that ran on has swallowed other rows, which skipping would lose uncounted.
            if header is None or reader.line_num > first:
                raise UsageError(f"{place}: {problem}") from error
            yield Row(place, BrokenRow(problem))
            continue
        if cells is None:
            return
        names = [plain_name(cell[:256]) for cell in cells]
        if header is None:
            header = names
            if repeated := [column for column in header if column and header.count(column) > 1]:
                raise UsageError(f"{place}: two columns are named {repeated[0]}. Rename one.")
        elif any(cell.strip() for cell in cells[len(header) :]):
            counts = f"the row has {len(cells)} cells and the header {len(header)}"
            yield Row(place, BrokenRow(f"{counts}. Put a cell that holds {dialect['delimiter']!r} in quotes."))
        elif names != header and any(cell.strip() for cell in cells):
            fields = {column: cell or None for column, cell in itertools.zip_longest(header, cells) if column}
            yield Row(place, _fault("".join(cells)) or fields)
