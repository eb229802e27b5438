"""Reading a file of JSON, a table or plain text, whichever it is."""

import codecs
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

import charset_normalizer

from moe_parallel.data.rows import Row
from moe_parallel.data.sources.json_files import looks_like_json, read_json
from moe_parallel.data.sources.lines import BLOCK, fault_of, read_lines
from moe_parallel.data.sources.prose import read_prose
from moe_parallel.data.sources.tables import find_header, read_table
from moe_parallel.errors import UsageError

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_PROSE_SUFFIXES = (".txt", ".text", ".md")
_LFS_POINTER = "version https://git-lfs.github.com/spec/"
_WORDS_SHOWN = 4
# Finnish comes close to this, and other scripts that are misread as Windows-1252 lie above it.
_MOST_CHAOS = 1.0


@dataclass(frozen=True)
class ReadOptions:
    rate_header: Callable[[list[str]], int]  # 2 for columns that make a shape, 1 if that is a lone text, and else 0
    encoding: str | None = None  # of a table or a text that is not Unicode
    text_unit: str | None = None  # what one example of a plain text is


def read_text_file(
    stream: IO[bytes], name: str, suffix: str, options: ReadOptions, remark: Callable[[str], None]
) -> Iterator[Row]:
    """Return the rows of a JSON, table or plain text file.

    The content decides the format. Only plain text, which could hold anything, needs its extension. `remark` is called
    with each note for the user, worded as the rest of a sentence that starts with the file's name.
    """
    unicode_encoding = json.detect_encoding(stream.read(4))
    stream.seek(0)
    # Universal newlines: they make CRLF vanish, in a cell too, and do not split at the U+2028 that a string may hold.
    text = io.TextIOWrapper(stream, unicode_encoding, errors="surrogateescape")
    head, is_prose = _head(text), suffix in _PROSE_SUFFIXES
    if head.startswith(_LFS_POINTER):
        raise UsageError(f"{name} is a Git LFS pointer, and not the data that it stands for. Run git lfs pull.")
    if suffix in _JSON_SUFFIXES or looks_like_json(head, is_prose):
        return read_json(text, name, head, options.rate_header, remark)

    is_table = suffix in (".csv", ".tsv")
    if head.strip() and not (is_table or is_prose or options.encoding or find_header(head, options.rate_header)):
        raise _unknown_format(name)
    if unicode_encoding == "utf-8":
        _settle_encoding(text, name, options.encoding, remark)
        head = _head(text)
    if header := find_header(head, options.rate_header, is_table, is_prose):
        return read_table(text, name, header, remark)
    if is_prose or not head.strip():
        return read_prose(text, name, head, options.text_unit)
    raise _unknown_format(name)


def _head(text: IO[str]) -> str:
    head = text.read(BLOCK)
    text.seek(0)
    return head


def _settle_encoding(text: io.TextIOWrapper, name: str, given: str | None, remark: Callable[[str], None]) -> None:
    """Switch `text` from UTF-8 to the file's own encoding."""
    lines, size = [], 0
    for line in read_lines(text, name):
        if not line.isascii():
            lines.append(line)
            size += len(line)
        if size > BLOCK:
            break
    text.seek(0)
    undecoded = list(filter(fault_of, lines))
    # A stray byte in UTF-8 is one broken row. Only a 7-bit encoding, such as ISO-2022-JP, passes for ASCII.
    is_utf8 = 2 * len(undecoded) <= len(lines) if lines else not given
    if is_utf8 or (given and codecs.lookup(given).name.startswith("utf")):
        return
    sample, encoding = "".join(undecoded).encode(errors="surrogateescape"), given or "cp1252"
    # Among all code pages it often guesses wrongly.
    match = charset_normalizer.from_bytes(sample, cp_isolation=["cp1252"], threshold=math.inf).best()
    if not given and (match is None or match.chaos > _MOST_CHAOS):
        raise UsageError(
            f"{name} is not in Unicode, and does not look like Windows-1252. Name its encoding, as in "
            "--data_encoding cp1250 or --data_encoding cp1252, or save it as UTF-8."
        )
    text.reconfigure(encoding=encoding, errors="surrogateescape")
    words = [word[:30] for word in re.findall(r"[^\s,;]+", sample.decode(encoding, "replace")) if not word.isascii()]
    examples = (
        f", with words such as {', '.join(map(repr, list(dict.fromkeys(words))[:_WORDS_SHOWN]))}" if words else ""
    )
    remark(f"is read as {given or 'Windows-1252'}{examples}. If that is wrong, name its encoding with --data_encoding.")


def _unknown_format(name: str) -> UsageError:
    return UsageError(
        f"{name} is not JSON, Parquet, Arrow or a table with known columns. "
        "Name a table .csv and plain text .txt, and export a spreadsheet as CSV."
    )
