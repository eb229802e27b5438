"""Printing text that comes from a data file or from a model, to a terminal or into a pipe that may close."""

import os
import re
import select
import sys


def printable(text: str) -> str:
    """Escape control characters, which the terminal would interpret, and characters that its encoding lacks."""
    text = re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def ends_with_its_reader(error: BaseException) -> bool:
    """Return whether the reader of standard output has closed the pipe, as `head` does. If so, discard later output."""
    if not isinstance(error, BrokenPipeError):
        return False
    (poll := select.poll()).register(sys.stdout)
    if is_closed := any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0)):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return is_closed
