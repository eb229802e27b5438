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


def read_text_file(stream: IO[bytes], name: str, suffix: str, rate_header: Callable[[list[str]], int]) -> Iterator[Row]:
    """The content decides the format. Only plain text, which could hold anything, needs its extension.

    `rate_header` gives 2 for columns that make a shape, 1 if that is a lone text, and else 0.
    """
    # Universal newlines: they make CRLF vanish, in a cell too, and do not split at the U+2028 that a string may hold.
    text = io.TextIOWrapper(stream, _encoding(stream, name), errors="surrogateescape")
    head = text.read(BLOCK)
    text.seek(0)
    start, prose = head.lstrip(), suffix in (".txt", ".text", ".md")
    like_json = re.match(r'(\[\s*)?\{\s*["}]|\[\s*\]\s*$', start)
    if prose and like_json and "Extra data" in _problem(start.partition("\n")[0]):
        like_json = None
    if like_json or suffix in (".json", ".jsonl", ".ndjson"):
        return _unwrapped(_json_values(text, name) if _spans_lines(start) else _json_lines(text, name))
    # A title or a line of prose may well read "text".
    header = _find_header(head, lambda cells: rate_header(cells) == 2, prose)
    if header is None and (not prose or "\t" in head.partition("\n")[0]):
        header = _find_header(head, lambda cells: rate_header(cells) == 1, prose)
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
    start = stream.read(256)
    stream.seek(0)
    if (encoding := json.detect_encoding(start)) != "utf-8" or start.lstrip().startswith((b"{", b"[")):
        return encoding
    # Windows-1252 has lone accents among ASCII letters. Other code pages have runs, and UTF-8 has valid letters.
    lone = other = 0
    for block in codecs.iterdecode(iter(lambda: stream.read(BLOCK), b""), "utf-8", "surrogateescape"):
        runs = [] if block.isascii() else re.findall("[^\0-\x7f]+", block)
        count = sum(len(run) < 4 and bool(_UNDECODED.match(run)) for run in runs)
        lone, other = lone + count, other + len(runs) - count
        if other > lone + 10:
            break
    western = lone > other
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
    if first.startswith("["):
        return not (first.rstrip()[-1] == "]" and rest.strip())
    return first.rstrip() == "{" or bool(re.match(r'.*(,\s*\n\s*"|\[\s*\n\s*\{)', start))


def _problem(text: str) -> str:
    try:
        _JSON.decode(text.rstrip().removesuffix(","))
    except (ValueError, RecursionError) as error:
        return str(error)
    return ""


def _unwrapped(rows: Iterator[Row]) -> Iterator[Row]:
    """Some files hold their rows in one object, as {"data": [...]}."""
    first = list(itertools.islice(rows, 2))
    value = first[0].value if len(first) == 1 and isinstance(first[0].value, dict) else {}
    inner = next((value[key] for key in ("data", "rows", "instances", "examples") if key in value), None)
    if isinstance(inner, list) and inner and all(isinstance(item, dict) for item in inner):
        return (Row(f"{first[0].place}, row {number}", item) for number, item in enumerate(inner, 1))
    return itertools.chain(first, rows)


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
                unquoted = delimiter == "\t" and _has_no_quoting(head.split("\n")[skipped:-1])
                return skipped, dialect | ({"quoting": csv.QUOTE_NONE} if unquoted else {})
    return None


def _has_no_quoting(lines: list[str]) -> bool:
    """In many TSV files a quote is a character like any other. Then every line is a row, and some quote stays open."""
    rows = [line.split("\t") for line in lines if line.strip()]
    opened = (cell for row in rows for cell in row if cell.startswith('"'))
    return len(set(map(len, rows))) == 1 and any(not re.fullmatch('"[^"]*(""[^"]*)*"', cell) for cell in opened)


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
        elif (names != header or len(header) == 1) and any(cell.strip() for cell in cells):
            fields = {column: cell or None for column, cell in itertools.zip_longest(header, cells) if column}
            yield Row(place, _fault("".join(cells)) or fields)
