"""Printing text that comes from a data file or from a model."""

import re
import sys


def printable(text: str) -> str:
    """Escape control characters, which the terminal would interpret, and characters that its encoding lacks."""
    text = re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
