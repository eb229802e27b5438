"""The `moe-parallel` command. It reads its flags before it imports torch, so that --help and typos cost no time."""

import contextlib
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moe_parallel.cli import args
from moe_parallel.distributed.allocator import with_allocator_settings
from moe_parallel.errors import MoeParallelWarning, UsageError, either, explain_os_error, logger, spelled_as
from moe_parallel.train.options import Options, flag


@spelled_as("flags")
def main(argv: list[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    os.environ.update(with_allocator_settings(os.environ))
    _shorten_warnings()
    reports = os.environ.get("LOCAL_RANK", "0") == "0"
    try:
        if not argv or argv[0] in ("-h", "--help"):
            print("usage: moe-parallel COMMAND [--help]\n")
            print("\n".join(f"  {name:8}{cls.__doc__}" for name, (cls, _) in _COMMANDS.items()))
            return
        if argv[0] not in _COMMANDS:
            raise UsageError(f"There is no command {argv[0]!r}. Use {either(_COMMANDS)}.")
        cls, command = _COMMANDS[argv[0]]
        if not {"-h", "--help"} & set(argv):
            command(_parse(cls, argv[1:]), argv)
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
        if has_other_nodes and cls in (Options, VerifyOptions):
            from moe_parallel.train.launch import run_rank
            from moe_parallel.train.same_run import refuse_start

            refusal = error
            run_rank(lambda device: refuse_start(refusal))
        raise


def _parse(cls: type, words: list[str]) -> Any:
    with _refusing_on_all_nodes(cls):
        return args.parse(cls, _runs_as_a_flag(words) if cls is ReportOptions else words)


def _on_ranks(options: Options, argv: list[str], job: Callable[[Any], None]) -> None:
    """Run `job(device)` on this rank, or start the ranks that a lone process needs."""
    from moe_parallel.distributed.layout import ranks_needed
    from moe_parallel.train import launch
    from moe_parallel.train.parallel_config import layout_of

    with _refusing_on_all_nodes(type(options)):
        needed = ranks_needed(layout_of(options))
    if launch.is_lone_process() and needed > 1:
        launch.start_local_ranks(needed, argv)
    launch.run_rank(job)


def _train(options: Options, argv: list[str]) -> None:
    def job(device: Any) -> None:
        from moe_parallel.train.run import run

        run(options, device, args.config_files(argv))

    _on_ranks(options, argv, job)


@dataclass(frozen=True)
class VerifyOptions(Options):
    """Compare real steps on these ranks with plain transformers on one process. It takes the flags of train."""

    shrink: bool = flag(
        False, "Use a narrow model with random weights, so that only the config is read.", group="verify"
    )
    steps: int = flag(3, "How many steps to compare.", least=1)


def _verify(options: VerifyOptions, argv: list[str]) -> None:
    def job(device: Any) -> None:
        from moe_parallel.cli.verify.run import show_verdicts, verify

        show_verdicts(verify(options, device, options.shrink, options.steps))

    _on_ranks(options, argv, job)


@dataclass(frozen=True)
class DataOptions(Options):
    """Show what a model would learn from the data. It takes the flags of train, and loads no weights."""

    json: bool = flag(False, "Print only each example's input_ids and labels, as JSON lines.", group="display")
    num_examples: int = flag(3, "How many examples to show.", least=0)


def _data(options: DataOptions, argv: list[str]) -> None:
    from moe_parallel.cli.data import show_data

    try:
        show_data(options.with_default_data(), options.json, options.num_examples)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@dataclass(frozen=True)
class ExportOptions:
    """Make a model or an adapter from a checkpoint, or merge an adapter into its base, in one process."""

    checkpoint: str | None = flag(None, "A checkpoint's folder.", group="export", path=True)
    adapter: str | None = flag(
        None, "In place of a checkpoint: an adapter to merge, as a folder or a hub name.", path=True
    )
    output_dir: str | None = flag(None, "Folder to write to.", path=True)
    merge_lora: bool = flag(False, "Of a LoRA checkpoint, write the merged model and not the adapter.")
    model_name_or_path: str | None = flag(None, "The base model. By default the one that was trained on.", path=True)
    overwrite_output_dir: bool = flag(False, "Replace the model in a folder that is not empty.")
    trust_remote_code: bool = flag(False, "Run the code that the model or the checkpoint brings.")


def _export(options: ExportOptions, argv: list[str]) -> None:
    if (options.checkpoint is None) == (options.adapter is None) or options.output_dir is None:
        raise UsageError("export needs --output_dir OUT, and either --checkpoint DIR or --adapter DIR.")
    from moe_parallel.cli.export import export_checkpoint, export_merged

    folder = Path(options.output_dir).expanduser()
    target = options.model_name_or_path, folder, options.overwrite_output_dir
    if options.checkpoint:
        export_checkpoint(Path(options.checkpoint).expanduser(), *target, options.merge_lora, options.trust_remote_code)
    elif options.adapter:
        export_merged(options.adapter, *target, options.trust_remote_code)
    logger.info(f"Saved to {folder}.")


@dataclass(frozen=True)
class PlanOptions(Options):
    """List the layouts that fit, from the model's config alone. It takes the flags of train."""

    gpus: int = flag(8, "Total number of GPUs.", group="plan", least=1, below=2**16)
    gpu: str = flag("H100", "GPU model, such as H100, H200, B200, A100, A100-40GB or L40S.")
    gpu_memory_gb: float | None = flag(None, "Memory of each GPU in GiB, in place of that model's.", above=2)
    gpus_per_node: int = flag(8, "Number of GPUs in a node, which share fast links.", least=1)
    top: int = flag(5, "How many layouts to list.", least=1)
    json: bool = flag(False, "Print one JSON object.")


def _plan(options: PlanOptions, argv: list[str]) -> None:
    from moe_parallel.cli.plan import Cluster, show_plan

    cluster = Cluster.of(options.gpus, options.gpus_per_node, options.gpu, options.gpu_memory_gb)
    if not show_plan(options.with_default_data(), cluster, options.top, options.json):
        sys.exit(1)


@dataclass(frozen=True)
class ReportOptions:
    """Write one HTML page that compares runs, as in: moe-parallel report RUN [RUN ...]"""

    runs: tuple[str, ...] | None = flag(None, "The runs' output folders.", group="report", path=True)
    output: str = flag("report.html", "The file to write.", path=True)


def _runs_as_a_flag(words: list[str]) -> list[str]:
    """The folders may come before or after the flags."""
    taken = {n + 1 for n, word in enumerate(words) if word.startswith("-") and "=" not in word and word != "--runs"}
    runs = [n for n, word in enumerate(words) if n not in taken and not word.startswith("-")]
    rest = [word for n, word in enumerate(words) if n not in runs and word != "--runs"]
    return [*rest, *(["--runs", *(words[n] for n in runs)] if runs else [])]


def _report(options: ReportOptions, argv: list[str]) -> None:
    from moe_parallel.cli.report.page import write_report

    if not options.runs:
        raise UsageError("report needs a run's output folder, as in: moe-parallel report runs/first runs/second")
    write_report(options.runs, Path(options.output).expanduser())
    logger.info(f"The report is in {options.output}.")


def _shorten_warnings() -> None:
    format_other = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *where: Any, **line: Any) -> str:
        ours = issubclass(category, MoeParallelWarning)
        return f"warning: {message}\n" if ours else format_other(message, category, *where, **line)

    warnings.formatwarning = format_warning


_COMMANDS: dict[str, tuple[type, Callable[[Any, list[str]], None]]] = {
    "train": (Options, _train),
    "data": (DataOptions, _data),
    "verify": (VerifyOptions, _verify),
    "plan": (PlanOptions, _plan),
    "report": (ReportOptions, _report),
    "export": (ExportOptions, _export),
}
