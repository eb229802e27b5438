"""The rows of a CSV or TSV file, which may have a title above its header."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from moe_parallel.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, BrokenRow, Row, plain_name
from moe_parallel.data.sources.lines import fault_of, read_lines
from moe_parallel.errors import UsageError

MOST_LINES_ABOVE_A_HEADER = 20

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a table of one column. No text has it.


class Header(NamedTuple):
    lines_above: int
    dialect: dict[str, Any]
    rival: int | None = None  # the number of a later line that could be the header too


def find_header(
    head: str, rate_header: Callable[[list[str]], int], is_table: bool = False, is_prose: bool = False
) -> Header | None:
    """Find a table's header and CSV dialect in `head`, the start of a file, or return None.

    `is_table` and `is_prose` say what the file's extension suggests.
    """
    lines = head.split("\n")
    most_above = 0 if is_prose else MOST_LINES_ABOVE_A_HEADER
    of_a_shape = _first_accepted(lines, most_above, lambda cells: rate_header(cells) == 2)
    if is_prose and "\t" not in lines[0]:  # a line of prose may well read "text"
        return of_a_shape
    of_a_text = _first_accepted(lines, most_above, lambda cells: rate_header(cells) == 1)
    if of_a_shape and of_a_text:
        # "Text" right above a header is a title. With rows under it, it is the header, whatever a later row reads.
        between = lines[of_a_text.lines_above + 1 : of_a_shape.lines_above]
        has_rows = any(_has_cells(line) for line in between)
        if has_rows and not any(map(_has_cells, lines[: of_a_text.lines_above])):
            return of_a_text._replace(rival=of_a_shape.lines_above + 1)
        return of_a_shape
    if of_a_shape or of_a_text or not is_table:
        return of_a_shape or of_a_text
    of_several = _first_accepted(lines, most_above, lambda cells: sum(map(bool, cells)) > 1)
    return of_several or _first_accepted(lines, most_above, any)


def read_table(text: IO[str], name: str, header: Header, remark: Callable[[str], None]) -> Iterator[Row]:
    lines = read_lines(text, name)
    if above := [line.strip() for line in itertools.islice(lines, header.lines_above) if _has_cells(line)]:
        remark(
            f"has its header in line {header.lines_above + 1}. What is above it, from {above[0][:30]!r}, is left out."
        )
    if header.rival:
        remark(
            f"is read with line {header.lines_above + 1} as its header, though line {header.rival} looks like one too. "
            "If that is the header, remove the lines above it."
        )
    columns: list[str] | None = None
    has_short_rows = False
    for line, cells in _records(lines, name, header):
        place = f"{name}, line {line}"
        if isinstance(cells, BrokenRow):
            yield Row(place, cells)
            continue
        names = [plain_name(cell[:256]) for cell in cells]
        if columns is None:
            columns = names
            if repeated := [column for column in columns if column and columns.count(column) > 1]:
                raise UsageError(f"{place}: two columns are named {repeated[0]}. Rename one.")
            continue
        if (names == columns and len(columns) > 1) or not any(cell.strip() for cell in cells):
            continue
        counts = f"{len(cells)} cells and the header {len(columns)}"
        is_short = any(columns[len(cells) :])
        if any(cell.strip() for cell in cells[len(columns) :]):
            fix = f"Put a cell that holds {header.dialect['delimiter']!r} in quotes."
            yield Row(place, BrokenRow(f"the row has {counts}. {fix}"))
        elif is_short and header.dialect["delimiter"] != "\t" and any(cell.startswith(" ") for cell in cells[1:]):
            fix = "Put a cell that holds a line break in quotes."
            yield Row(place, BrokenRow(f"the row has {counts}, and reads like the rest of a cell above it. {fix}"))
        else:
            if is_short and not has_short_rows:
                has_short_rows = True
                remark(
                    f"has short rows: line {line} has {counts}. The missing cells count as empty. "
                    "If a cell with a line break has come apart there, put it in quotes."
                )
            fields = {column: cell or None for column, cell in itertools.zip_longest(columns, cells) if column}
            yield Row(place, fault_of("".join(cells)) or fields)


def _records(lines: Iterator[str], name: str, header: Header) -> Iterator[tuple[int, list[str] | BrokenRow]]:
    """Yield each record's first line number, with its cells or with the `BrokenRow` that parsing it gave."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    reader = csv.reader(lines, strict=True, **header.dialect)
    while True:
        first = reader.line_num + 1
        try:
            yield first + header.lines_above, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            problem = (
                f"the quoting is broken ({error}). If a cell contains quotes, put the cell in quotes and double each "
                "quote inside it."
            )
            problem = TOO_LONG if "limit" in str(error) else problem
            # A quote that ran on has swallowed other rows, which skipping would lose uncounted.
            if first == 1 or reader.line_num > first:
                raise UsageError(f"{name}, line {first + header.lines_above}: {problem}") from error
            yield first + header.lines_above, BrokenRow(problem)


def _first_accepted(lines: list[str], most_above: int, accepts: Callable[[list[str]], bool]) -> Header | None:
    for above, line in enumerate(lines[: most_above + 1]):
        for delimiter in sorted((d for d in _DELIMITERS if d in line), key=line.count, reverse=True) or _NO_DELIMITER:
            dialect: Any = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
            if accepts([plain_name(cell) for cell in next(csv.reader([line[: 2**16]], **dialect))]):
                if delimiter == "\t" and _has_no_quoting(lines[above:-1]):
                    dialect["quoting"] = csv.QUOTE_NONE
                return Header(above, dialect)
    return None


def _has_cells(line: str) -> bool:
    return bool(line.strip(f'{_DELIMITERS}" \n'))


def _has_no_quoting(lines: list[str]) -> bool:
    """Whether a TSV file treats quotes as ordinary characters, as many do.

    The evidence is that every line has the same number of cells, and that some quote is never closed.
    """
    rows = [line.split("\t") for line in lines if line.strip()]
    opened = (cell for row in rows for cell in row if cell.startswith('"'))
    return len(set(map(len, rows))) == 1 and any(not re.fullmatch('"[^"]*(""[^"]*)*"', cell) for cell in opened)
