"""Reading a file of JSON, a table or plain text, whichever it is."""

import io
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

import charset_normalizer

from moe_parallel.data.json_files import looks_like_json, read_json
from moe_parallel.data.lines import BLOCK, fault_of, read_lines
from moe_parallel.data.rows import Row
from moe_parallel.data.tables import find_header, read_table
from moe_parallel.messages import UsageError

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_PROSE_SUFFIXES = (".txt", ".text", ".md")
_LFS_POINTER = "version https://git-lfs.github.com/spec/"
_WORDS_SHOWN = 4
# A short Western text full of symbols comes close to this, and other scripts that are misread as one lie above it.
_MOST_CHAOS = 0.6


@dataclass(frozen=True)
class ReadOptions:
    rate_header: Callable[[list[str]], int]  # 2 for columns that make a shape, 1 if that is a lone text, and else 0
    encoding: str | None = None  # of a table or a text that is not Unicode


def read_text_file(
    stream: IO[bytes], name: str, suffix: str, options: ReadOptions, remark: Callable[[str], None]
) -> Iterator[Row]:
    """The content decides the format. Only plain text, which could hold anything, needs its extension.

    `remark` takes what the user should know of the file, as the rest of a sentence that starts with its name.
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
        return _plain_lines(text, name)
    raise _unknown_format(name)


def _head(text: IO[str]) -> str:
    head = text.read(BLOCK)
    text.seek(0)
    return head


def _settle_encoding(text: io.TextIOWrapper, name: str, given: str | None, remark: Callable[[str], None]) -> None:
    """Switch `text` from UTF-8 to the file's own encoding."""
    sample = bytearray()
    for line in read_lines(text, name):
        if not line.isascii():
            sample += line.encode(errors="surrogateescape")
        if len(sample) > BLOCK:
            break
    text.seek(0)
    # Among all code pages it often guesses wrongly. With its own threshold, it would turn down valid UTF-8 too.
    matches = charset_normalizer.from_bytes(sample, cp_isolation=["utf_8", "cp1252"], threshold=math.inf)
    chaos = {match.encoding: match.chaos for match in matches}
    if "utf_8" in chaos and (sample or not given):
        return
    encoding = given or "cp1252"
    if not given and chaos.get(encoding, math.inf) > _MOST_CHAOS:
        raise UsageError(
            f"{name} is not in Unicode or Windows-1252. Name its encoding, as in --data_encoding cp1250, "
            "or save it as UTF-8."
        )
    text.reconfigure(encoding=encoding, errors="surrogateescape")
    words = [word[:30] for word in re.findall(r"[^\s,;]+", sample.decode(encoding, "replace")) if not word.isascii()]
    examples = (
        f", with words such as {', '.join(map(repr, list(dict.fromkeys(words))[:_WORDS_SHOWN]))}" if words else ""
    )
    remark(f"is read as {given or 'Windows-1252'}{examples}. If that is wrong, name its encoding with --data_encoding.")


def _plain_lines(text: IO[str], name: str) -> Iterator[Row]:
    for number, line in enumerate(read_lines(text, name), 1):
        if line.strip():
            yield Row(f"{name}, line {number}", fault_of(line) or {"text": line.removesuffix("\n")})


def _unknown_format(name: str) -> UsageError:
    return UsageError(
        f"{name} is not JSON, Parquet, Arrow or a table with known columns. "
        "Name a table .csv and plain text .txt, and export a spreadsheet as CSV."
    )
