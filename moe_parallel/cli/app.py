"""The `moe-parallel` command. It reads its flags before it imports torch, so that --help and typos cost no time."""

import contextlib
import importlib
import importlib.metadata
import logging
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from moe_parallel.cli import args
from moe_parallel.cli.help import help_text, overview
from moe_parallel.cli.library_logs import logging_warnings_once
from moe_parallel.distributed.allocator import with_allocator_settings
from moe_parallel.errors import UsageError, either, explain_os_error, logger, printing_warnings, spelled_as
from moe_parallel.options.commands import COMMANDS, Command, ReportCommand, RunCommand
from moe_parallel.progress import working_on
from moe_parallel.terminal import ends_with_its_reader

_OPENMP_SPINS = "1000"


@spelled_as("flags")
@printing_warnings()
def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    os.environ.update(with_allocator_settings(os.environ))
    # By default an idle OpenMP thread spins for milliseconds. On a busy machine it then holds the core that the thread
    # it waits for needs, and a CPU run is many times slower. libgomp reads this when torch is imported.
    os.environ.setdefault("GOMP_SPINCOUNT", _OPENMP_SPINS)
    # As it is imported, bitsandbytes reports that it lacks a CPU kernel for inference, which nothing here uses.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    reports = os.environ.get("LOCAL_RANK", "0") == "0"
    try:
        if not argv or argv[0] in ("-h", "--help"):
            print(overview())
        elif argv[0] == "--version":
            print(_versions())
        elif argv[0] not in COMMANDS:
            raise UsageError(f"There is no command {argv[0]!r}. Use {either(COMMANDS)}.")
        elif not {"-h", "--help"} & set(argv):
            _run(*COMMANDS[argv[0]], argv)
        elif reports:
            print(help_text(COMMANDS[argv[0]][0], f"moe-parallel {argv[0]}"))
        sys.stdout.flush()
    except (UsageError, OSError) as error:
        if ends_with_its_reader(error):
            return
        if isinstance(error, OSError) and not error.filename:
            raise
        if reports:
            print(f"error: {explain_os_error(error) if isinstance(error, OSError) else error}", file=sys.stderr)
        else:
            # The launcher ends all ranks when one exits, and the reporting one may not have got here yet.
            time.sleep(5)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _versions() -> str:
    """Return our version, and those of the libraries that a bug report needs."""
    others = (f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "peft"))
    return f"moe-parallel {sys.modules['moe_parallel'].__version__} ({', '.join(others)})"


def _run(cls: type[Command], module: str, argv: list[str]) -> None:
    """Read the flags, and call the module's `run`: in this process, on this rank, or on ranks that are started here."""
    on_ranks = issubclass(cls, RunCommand) and cls.ON_RANKS
    with _refusing_on_all_nodes() if on_ranks else contextlib.nullcontext():
        parsed: args.Parsed[Any] = args.read(cls, _runs_as_a_flag(argv[1:]) if cls is ReportCommand else argv[1:])
        os.environ.update(parsed.environment)
        if on_ranks and (needed := _ranks_to_start(parsed.options)):
            from moe_parallel.train.launch.ranks import start_local_ranks

            start_local_ranks(needed, argv)
    for notice in parsed.notices:
        logger.info(notice)

    def run(*device: Any) -> None:
        with working_on("Importing transformers"):
            command = importlib.import_module(f"moe_parallel.cli.{module}")
        with logging_warnings_once():
            command.run(parsed, *device)

    if on_ranks:
        from moe_parallel.train.launch.ranks import run_rank

        run_rank(run)
    else:
        run()


@contextlib.contextmanager
def _refusing_on_all_nodes() -> Iterator[None]:
    """Share a `UsageError` with the other nodes if it is raised before the rendezvous.

    Otherwise they would wait for a node that has exited.
    """
    try:
        yield
    except UsageError as error:
        if os.environ.get("GROUP_WORLD_SIZE", "1") != "1":
            from moe_parallel.train.launch.ranks import run_rank
            from moe_parallel.train.launch.same_run import refuse_start

            refusal = error
            run_rank(lambda device: refuse_start(refusal))
        raise


def _ranks_to_start(command: RunCommand) -> int:
    """Return how many ranks a lone process has to start, or 0 if it runs the command itself."""
    with working_on("Importing torch"):
        from moe_parallel.distributed.layout import ranks_needed
        from moe_parallel.options.parallel import layout_of
        from moe_parallel.train.launch.ranks import is_lone_process

    needed = ranks_needed(layout_of(command.run.layout))
    return needed if is_lone_process() and needed > 1 else 0


def _runs_as_a_flag(words: list[str]) -> list[str]:
    """Gather the folders of `report` under --runs. They may come before or after the flags."""
    taken = {n + 1 for n, word in enumerate(words) if word.startswith("-") and "=" not in word and word != "--runs"}
    runs = [n for n, word in enumerate(words) if n not in taken and not word.startswith("-")]
    rest = [word for n, word in enumerate(words) if n not in runs and word != "--runs"]
    return [*rest, *(["--runs", *(words[n] for n in runs)] if runs else [])]
