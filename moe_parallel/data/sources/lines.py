"""The lines of a text file, each of bounded length."""

import itertools
import re
from collections.abc import Iterator
from typing import IO

from moe_parallel.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, BrokenRow
from moe_parallel.errors import UsageError

BLOCK = 2**20

_UNDECODED = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of a byte


def read_lines(text: IO[str], name: str) -> Iterator[str]:
    """Yield the text's lines. A line that is too long is cut just past the limit, so that `fault_of` detects it."""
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


def fault_of(text: str, is_json: bool = False) -> BrokenRow | None:
    if len(text) > MAX_ROW_CHARACTERS + 1:
        return BrokenRow(TOO_LONG)
    if text.isascii() or not _UNDECODED.search(text):
        return None
    if is_json:
        return BrokenRow("this is not UTF-8 text, as JSON must be. Save the file as UTF-8.")
    return BrokenRow("this is not in the file's encoding. Save the file as UTF-8, or give --data_encoding.")
