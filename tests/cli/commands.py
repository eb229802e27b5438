"""Running a command on ranks that exist already."""

import contextlib
import importlib
import io

from moe_parallel.cli import args
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.errors import printing_warnings, spelled_as
from moe_parallel.options.commands import COMMANDS
from tests.train.jobs import EXACT


def command(name, words, exact=True):
    """Return what it prints, and its notices."""
    cls, module = COMMANDS[name]
    with (
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as notices,
        spelled_as("flags"),
        printing_warnings(),
    ):
        parsed = args.read(cls, [*map(str, words), *EXACT.split() * exact])
        importlib.import_module(f"moe_parallel.cli.{module}").run(parsed, join_process_group())
    return out.getvalue(), notices.getvalue()
