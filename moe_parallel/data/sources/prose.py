"""The examples of a plain text file: its lines, its paragraphs or all of it."""

import itertools
import re
from collections.abc import Iterator
from typing import IO

from moe_parallel.data.rows import MAX_ROW_CHARACTERS, Row
from moe_parallel.data.sources.lines import fault_of, read_lines
from moe_parallel.errors import UsageError

_ENDS_A_SENTENCE = re.compile(r"[.!?\u2026\u3002\uff01\uff1f\u0964][\"'\u201d\u2019\u00bb)\]\u300d]*")
_SENTENCE_WITHIN = re.compile(r"\w\w[.!?\u0964][\"'\u201d\u2019\u00bb)]* +\S|[\u3002\uff01\uff1f]\w")
_LEAST_SHARE_WITH_A_STOP = 0.05
_WRAPPING_WIDTHS = range(20, 201)
# Of wrapped prose, over half of the lines are full and stop in mid-sentence.
_LEAST_SHARE_OF_WRAPPED_LINES = 0.25
_FEWEST_WRAPPED_LINES = 3


def read_prose(text: IO[str], name: str, head: str, unit: str | None) -> Iterator[Row]:
    """Yield a row for each `unit` of a plain text: each line, each paragraph or the whole file.

    With no `unit` each line is a row, and a text with wrapped lines is refused. `head` is the start of the text.
    """
    if unit is None and (number := _first_wrapped_line(head)):
        raise UsageError(
            f"{name} has wrapped lines, such as line {number}, and an example for each line would teach the model to "
            "stop in mid-sentence. Say what one example is, with --text_unit file, paragraph or line."
        )
    lines = enumerate(read_lines(text, name), 1)

    def unit_of(numbered: tuple[int, str]) -> int:
        return numbered[0] if unit in (None, "line") else unit == "paragraph" and not numbered[1].strip()

    for _, group in itertools.groupby(lines, unit_of):
        number, first = next(group)
        parts, size = [first], len(first)
        for _, line in group:  # noqa: B031
            parts.append(line)
            if (size := size + len(line)) > MAX_ROW_CHARACTERS + 1:
                break
        if (whole := "".join(parts)).strip():
            yield Row(f"{name}, line {number}", fault_of(whole) or {"text": whole.removesuffix("\n")})


def _first_wrapped_line(head: str) -> int | None:
    """Return the number of the first wrapped line, or None if the text does not look wrapped.

    In wrapped text many lines end in mid-sentence, just where the next word would exceed a common width.
    """
    lines = [line.rstrip() for line in head.split("\n")]
    lengths = sorted(len(line) for line in lines if line)
    if not lengths or (width := lengths[len(lengths) * 19 // 20]) not in _WRAPPING_WIDTHS:
        return None

    def is_wrapped(line: str, following: str) -> bool:
        is_full = len(line) + 1 + len(following.split()[0][:20]) >= 0.9 * width
        return is_full and not following.lstrip()[0].isupper() and not re.search(f"{_ENDS_A_SENTENCE.pattern}$", line)

    pairs = enumerate(itertools.pairwise(lines), 1)
    wrapped = [number for number, pair in pairs if all(pair) and is_wrapped(*pair)]
    # Captions, queries and a log's records may have one length too, but no sentence ends within them.
    is_prose = sum(bool(_SENTENCE_WITHIN.search(line)) for line in lines) >= _LEAST_SHARE_WITH_A_STOP * len(lengths)
    has_many = len(wrapped) >= max(_FEWEST_WRAPPED_LINES, _LEAST_SHARE_OF_WRAPPED_LINES * len(lengths))
    return wrapped[0] if is_prose and has_many else None
