"""`moe-parallel report`: write one HTML page that compares runs."""

from pathlib import Path

from moe_parallel.cli.args import Parsed
from moe_parallel.errors import logger
from moe_parallel.options.commands import ReportCommand
from moe_parallel.report.page import write_report


def run(parsed: Parsed[ReportCommand]) -> None:
    write_report(parsed.options.runs or (), Path(parsed.options.output))
    logger.info(f"The report is in {parsed.options.output}.")
