"""`moe-parallel export`: make a model or an adapter from a checkpoint, or merge or convert an adapter."""

from moe_parallel.cli.args import Parsed
from moe_parallel.convert import convert
from moe_parallel.options.commands import ExportCommand


def run(parsed: Parsed[ExportCommand]) -> None:
    convert(parsed.options.convert)
