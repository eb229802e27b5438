"""How the library speaks to its user: one error for bad input, and notices from one rank."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterable


class UsageError(ValueError):
    """Bad input. The message names the cause and the fix, so the command line prints it without a traceback."""


class MoeParallelWarning(UserWarning):
    """The call goes on, but not quite as it was asked to."""


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def notice(message: str) -> None:
    if is_main_process():
        with contextlib.suppress(OSError):
            print(message, file=sys.stderr, flush=True)


def warn(message: str, every_rank: bool = False) -> None:
    """`every_rank` is for what may befall any rank alone."""
    if every_rank and not is_main_process():
        message = f"Rank {os.environ['RANK']}: {message}"
    if every_rank or is_main_process():
        warnings.warn(message, MoeParallelWarning, stacklevel=3)


def either(choices: Iterable[object]) -> str:
    """Join as "1, 2 or 4"."""
    *most, last = map(str, choices)
    return f"{', '.join(most)} or {last}" if most else last


def some(names: Iterable[str], shown: int = 3) -> str:
    """Join as "a, b, c and 9 more"."""
    names = list(names)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def explain_os_error(error: OSError) -> str:
    """For one that names a path."""
    path = str(error.filename)
    shown = path if len(path) < 120 else f"{path[:60]}...{path[-40:]}"
    return f"{shown} cannot be used: {error.strerror}. Check the path."
