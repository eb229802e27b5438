"""How the library reports to its user: one error for bad input, a logger, and each interface's name for a setting."""

import contextlib
import errno
import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Self, SupportsInt

from tqdm import tqdm

from moe_parallel.redaction import redact

Spelling = Literal["flags", "keywords", "shard_moe"]

_LAYOUT_FIELDS = {
    **{f"{name}_degree": name for name in ("expert", "replicate", "tensor", "context")},
    **{name: name for name in ("sequence_parallel", "loss_parallel")},
    "use_tp_sharding": "split_experts",
}
_KEYWORDS = {**_LAYOUT_FIELDS, "truncate_model_for_debug": "num_layers", "model_revision": "revision"}
_SHARD_MOE_ARGUMENTS = {"expert_degree": "ep_size", "use_tp_sharding": "parallize_tensor", "model_revision": "revision"}
_spelling: Spelling = "keywords"  # of the process, since a backward runs in threads of its own


class UsageError(ValueError):
    """The error for an invalid setting or input. It is a subclass of `ValueError`.

    Its message names the cause and the fix, so the command line prints the message without a traceback.
    """

    cause = ""  # of an error that `of` has made

    def __init__(self, *messages: str) -> None:
        super().__init__(*map(redact, messages))

    @classmethod
    def of(cls, cause: str, fix: str) -> Self:
        """Return an error that also stores its `cause` separately, so that a caller can suggest a different fix."""
        error = cls(f"{cause} {fix}")
        error.cause = redact(cause)
        return error


class Problems(UsageError):
    """Several errors in one command line or config, reported together so that one attempt finds them all."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems: tuple[str, ...] = self.args

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  - ".join([f"The options have {len(self.problems)} problems:", *self.problems])


def refuse_all(problems: Iterable[str]) -> None:
    if found := list(dict.fromkeys(problems)):
        raise Problems(*found)


class MoeParallelWarning(UserWarning):
    """The category of this library's warnings: the call continues, but not exactly as it was asked to."""


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def print_line(line: str) -> None:
    """Print to the current `sys.stderr`, and ignore write errors.

    The terminal may have been closed by the same signal that stops the run.
    """
    with contextlib.suppress(OSError), tqdm.external_write_mode(sys.stderr):  # on a line apart from a progress bar
        print(line, file=sys.stderr, flush=True)


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_line(record.getMessage())


def _redacted_on_main_process(record: logging.LogRecord) -> bool:
    record.msg, record.args = redact(record.getMessage()), None
    return is_main_process()


logger = logging.getLogger("moe_parallel")
logger.addFilter(_redacted_on_main_process)
logger.addHandler(_StandardError())
logger.setLevel(logger.level or logging.INFO)
logger.propagate = False


@contextlib.contextmanager
def spelled_as(spelling: Spelling) -> Iterator[None]:
    """Make the messages in this context name settings as this kind of caller spells them."""
    global _spelling
    before, _spelling = _spelling, spelling
    try:
        yield
    finally:
        _spelling = before


def setting(flag: str, value: object = None) -> str:
    """Format a setting and any value as the caller does: `--expert_degree 2`, `Layout(expert=2)` or `ep_size=2`."""
    return settings({flag: value})


def settings(values: Mapping[str, object]) -> str:
    """Format several related settings as `setting` does. The keys of `values` are the flags' names."""
    if _spelling == "flags":
        return " ".join(
            f"--{flag}" if value is None or value is True else f"--{flag} {value}" for flag, value in values.items()
        )
    names = _SHARD_MOE_ARGUMENTS if _spelling == "shard_moe" else _KEYWORDS
    keywords: list[str] = []
    fields: list[str] = []
    for flag, value in values.items():
        word = names.get(flag, flag) if value is None else f"{names.get(flag, flag)}={value!r}"
        (fields if _spelling == "keywords" and flag in _LAYOUT_FIELDS else keywords).append(word)
    if fields:
        keywords.append(f"Layout({', '.join(fields)})" if "=" in fields[0] else f"Layout.{fields[0]}")
    return ", ".join(keywords)


def how_to_freeze() -> str:
    """Return advice on how to freeze the experts, in the terms of the caller's interface."""
    return {
        "flags": "Add --use_lora all or --freeze experts",
        "keywords": "Pass a peft_config, or freeze the experts before they are sharded",
        "shard_moe": "Call prepare_peft before shard_moe",
    }[_spelling]


def warn(message: str, every_rank: bool = False) -> None:
    """Issue a `MoeParallelWarning` on rank 0, or on `every_rank` for what may happen to one rank alone."""
    if every_rank and not is_main_process():
        message = f"Rank {os.environ['RANK']}: {message}"
    if every_rank or is_main_process():
        warnings.warn(redact(message), MoeParallelWarning, stacklevel=3)


@contextlib.contextmanager
def printing_warnings() -> Iterator[None]:
    """Print each of our warnings in this context once, as one line, regardless of Python's warning filters.

    Another library's warning is printed once too, and only by rank 0.
    """
    show_other = warnings.showwarning
    shown: set[str] = set()

    def show(message: Warning | str, category: type[Warning], *where: Any, **line: Any) -> None:
        if str(message) in shown:
            return
        shown.add(str(message))
        if issubclass(category, MoeParallelWarning):
            print_line(f"warning: {message}")
        elif is_main_process():
            with tqdm.external_write_mode(sys.stderr):
                show_other(message, category, *where, **line)

    with warnings.catch_warnings(action="always", category=MoeParallelWarning):
        warnings.showwarning = show
        yield


def require_bitsandbytes(what: str) -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise UsageError(f"{what} needs the bitsandbytes package. Install it with: pip install bitsandbytes")


def either(choices: Iterable[object]) -> str:
    """Join the choices as in "1, 2 or 4"."""
    *most, last = map(str, choices)
    return f"{', '.join(most)} or {last}" if most else last


def counted(count: SupportsInt, one: str, many: str | None = None) -> str:
    """Put a count before the words for one thing or for many, as in "1 row is" and "1,200 rows are"."""
    return f"{int(count):,} {one if count == 1 else many or one + 's'}"


def some(names: Iterable[str], shown: int = 3) -> str:
    """Join the first `shown` names and count the rest, as in "a, b, c and 9 more"."""
    names = list(names)
    return ", ".join(names[:shown]) + (f" and {len(names) - shown} more" if len(names) > shown else "")


def first_line(error: BaseException) -> str:
    return redact(str(error).strip().partition("\n")[0]) or type(error).__name__


def explain_os_error(error: OSError) -> str:
    """Return a message with the cause and the fix of an `OSError` that names a path."""
    path = redact(str(error.filename))
    shown = path if len(path) < 120 else f"{path[:60]}...{path[-40:]}"
    fix = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check the path"
    return f"{shown} cannot be used: {error.strerror}. {fix}."


@contextlib.contextmanager
def writing_to(folder: os.PathLike[str]) -> Iterator[None]:
    """Turn an `OSError` into a `UsageError` that names the folder, since a write to a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise UsageError(f"{folder} cannot be written: {error.strerror}. Check the disk, and resume.") from error
