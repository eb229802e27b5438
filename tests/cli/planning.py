"""The search for layouts that `moe-parallel plan` makes."""

from moe_parallel.cli import args
from moe_parallel.errors import spelled_as
from moe_parallel.options.run import Options
from moe_parallel.train.layout_search import Planner


@spelled_as("flags")
def planner(folder, flags=""):
    return Planner(args.parse(Options, [*flags.split(), "--model_name_or_path", str(folder)]))
