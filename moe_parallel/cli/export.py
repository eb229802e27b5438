"""`moe-parallel export`: make a model or an adapter from a checkpoint, or merge or convert an adapter."""

import functools

from moe_parallel.cli.args import Parsed
from moe_parallel.convert import convert
from moe_parallel.data.sources.find import EVALUATION_SPLITS, find_sources, separate
from moe_parallel.errors import logger
from moe_parallel.inference.evaluate import report_export_losses
from moe_parallel.options.commands import ExportCommand
from moe_parallel.train.launch.ranks import run_rank


def run(parsed: Parsed[ExportCommand]) -> None:
    options = parsed.options.convert
    if paths := options.data.eval_data_path:
        find_sources(separate(paths), EVALUATION_SPLITS)  # so that a wrong name is refused before the export
    elif unused := [f"--{name}" for name in options.data.given() if name != "seed"]:
        logger.info(f"These flags change nothing without --eval_data_path: {', '.join(unused)}.")
    convert(options)
    if paths:
        run_rank(functools.partial(report_export_losses, options))
