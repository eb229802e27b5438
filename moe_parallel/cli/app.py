"""The `moe-parallel` command. It reads its flags before it imports torch, so that --help and typos cost no time."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from moe_parallel.cli import args
from moe_parallel.distributed.allocator import with_allocator_settings
from moe_parallel.errors import (
    UsageError,
    either,
    explain_os_error,
    logger,
    printing_warnings,
    spelled_as,
)
from moe_parallel.options.commands import (
    DataOptions,
    EvalOptions,
    ExportOptions,
    GenerateOptions,
    PlanOptions,
    ReportOptions,
    VerifyOptions,
)
from moe_parallel.options.run import Options

_ON_RANKS = (Options, VerifyOptions, EvalOptions, GenerateOptions)


@spelled_as("flags")
@printing_warnings()
def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    os.environ.update(with_allocator_settings(os.environ))
    # As it is imported, it reports that it lacks a CPU kernel for inference, which nothing here uses.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    reports = os.environ.get("LOCAL_RANK", "0") == "0"
    try:
        if not argv or argv[0] in ("-h", "--help"):
            print("usage: moe-parallel COMMAND [--help]\n")
            print("\n".join(f"  {name:10}{cls.__doc__}" for name, (cls, _) in _COMMANDS.items()))
            return
        if argv[0] not in _COMMANDS:
            raise UsageError(f"There is no command {argv[0]!r}. Use {either(_COMMANDS)}.")
        cls, command = _COMMANDS[argv[0]]
        if not {"-h", "--help"} & set(argv):
            command(_read_flags(cls, argv[1:]), argv)
        elif reports:
            print(args.help_text(cls, f"moe-parallel {argv[0]}"))
    except (UsageError, OSError) as error:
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


@contextlib.contextmanager
def _refusing_on_all_nodes(cls: type) -> Iterator[None]:
    """Around a check that comes before the ranks have met. The other nodes would wait for one that left."""
    try:
        yield
    except UsageError as error:
        has_other_nodes = os.environ.get("GROUP_WORLD_SIZE", "1") != "1"
        if has_other_nodes and cls in _ON_RANKS:
            from moe_parallel.train.launch.ranks import run_rank
            from moe_parallel.train.launch.same_run import refuse_start

            refusal = error
            run_rank(lambda device: refuse_start(refusal))
        raise


def _read_flags(cls: type, words: list[str]) -> args.Parsed[Any]:
    """Also set what they put into the environment, and say what there is to say of other tools' names."""
    with _refusing_on_all_nodes(cls):
        parsed: args.Parsed[Any] = args.read(cls, _runs_as_a_flag(words) if cls is ReportOptions else words)
    os.environ.update(parsed.environment)
    if parsed.notices and not (cls in _ON_RANKS and _ranks_to_start(parsed.options)):  # whose rank 0 will
        for notice in parsed.notices:
            logger.info(notice)
    return parsed


def _ranks_to_start(options: Options) -> int:
    """Those that a lone process needs, or 0."""
    from moe_parallel.distributed.layout import ranks_needed
    from moe_parallel.options.parallel import layout_of
    from moe_parallel.train.launch.ranks import is_lone_process

    with _refusing_on_all_nodes(type(options)):
        needed = ranks_needed(layout_of(options))
    return needed if is_lone_process() and needed > 1 else 0


def _on_ranks(options: Options, argv: list[str], job: Callable[[Any], None]) -> None:
    """Run `job(device)` on this rank, or start the ranks that a lone process needs."""
    from moe_parallel.train.launch import ranks as launch

    if needed := _ranks_to_start(options):
        launch.start_local_ranks(needed, argv)
    launch.run_rank(job)


def _train(parsed: args.Parsed[Options], argv: list[str]) -> None:
    def job(device: Any) -> None:
        from moe_parallel.train.run import run

        run(parsed.options, device, args.config_files(argv), argv[1:], parsed.tool_defaults)

    _on_ranks(parsed.options, argv, job)


def _verify(parsed: args.Parsed[VerifyOptions], argv: list[str]) -> None:
    def job(device: Any) -> None:
        from moe_parallel.verify.run import show_verdicts, verify

        options = parsed.options
        show_verdicts(verify(options, device, options.shrink, options.steps))

    _on_ranks(parsed.options, argv, job)


def _data(parsed: args.Parsed[DataOptions], argv: list[str]) -> None:
    from moe_parallel.cli.data import show_data

    options = parsed.options
    try:
        show_data(options.with_default_data(), options.json, options.num_examples)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _export(parsed: args.Parsed[ExportOptions], argv: list[str]) -> None:
    from moe_parallel.convert import run_export

    run_export(parsed.options)


def _eval(parsed: args.Parsed[EvalOptions], argv: list[str]) -> None:
    def job(device: Any) -> None:
        from moe_parallel.inference.evaluate import show_loss

        show_loss(parsed.options, device)

    _on_ranks(parsed.options, argv, job)


def _generate(parsed: args.Parsed[GenerateOptions], argv: list[str]) -> None:
    def job(device: Any) -> None:
        from moe_parallel.inference.generate import show_answers

        show_answers(parsed.options, device)

    _on_ranks(parsed.options, argv, job)


def _plan(parsed: args.Parsed[PlanOptions], argv: list[str]) -> None:
    from moe_parallel.cli.plan import show_plan
    from moe_parallel.train.layout_search import Cluster

    options = parsed.options
    cluster = Cluster.of(options.gpus, options.gpus_per_node, options.gpu, options.gpu_memory_gb)
    if not show_plan(options.with_default_data(), cluster, options.top, options.json, options.total_tokens):
        sys.exit(1)


def _runs_as_a_flag(words: list[str]) -> list[str]:
    """The folders may come before or after the flags."""
    taken = {n + 1 for n, word in enumerate(words) if word.startswith("-") and "=" not in word and word != "--runs"}
    runs = [n for n, word in enumerate(words) if n not in taken and not word.startswith("-")]
    rest = [word for n, word in enumerate(words) if n not in runs and word != "--runs"]
    return [*rest, *(["--runs", *(words[n] for n in runs)] if runs else [])]


def _report(parsed: args.Parsed[ReportOptions], argv: list[str]) -> None:
    from moe_parallel.report.page import write_report

    options = parsed.options
    if not options.runs:
        raise UsageError("report needs a run's output folder, as in: moe-parallel report runs/first runs/second")
    write_report(options.runs, Path(options.output).expanduser())
    logger.info(f"The report is in {options.output}.")


_COMMANDS: dict[str, tuple[type, Callable[[args.Parsed[Any], list[str]], None]]] = {
    "train": (Options, _train),
    "data": (DataOptions, _data),
    "verify": (VerifyOptions, _verify),
    "plan": (PlanOptions, _plan),
    "report": (ReportOptions, _report),
    "export": (ExportOptions, _export),
    "generate": (GenerateOptions, _generate),
    "eval": (EvalOptions, _eval),
}
