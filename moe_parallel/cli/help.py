"""The text of --help, and the rows of the docs' table of flags."""

import itertools
import textwrap
from typing import Literal, get_args, get_origin

from moe_parallel.errors import either
from moe_parallel.options.commands import COMMANDS, Command
from moe_parallel.options.flags import Flag, Group
from moe_parallel.options.run import Options


def overview() -> str:
    commands = (f"  {name:10}{cls.__doc__}" for name, (cls, _) in COMMANDS.items())
    return "\n".join(["usage: moe-parallel COMMAND [--help]", "", *commands])


def help_text(cls: type[Group], invocation: str) -> str:
    """List a command's own flags, and then those of a run that it uses."""
    lines, used = [str(cls.__doc__), ""], list(cls.flags().values())
    if issubclass(cls, Command):
        lines += [f"example: {cls.EXAMPLE}"]
        used = [option for option in used if option.group is cls or option.name in cls.USES]
    lines += [f"usage: {invocation} [--config FILE.yaml] [--name value ...]"]
    of_a_run = {option.group for option in Options.flags().values()}
    used.sort(key=lambda option: option.group in of_a_run)
    for title, options in itertools.groupby(used, key=lambda option: option.group.TITLE):
        lines += ["", f"{title}:"]
        for option in options:
            default, meaning = describe(option)
            lines += [f"  --{option.name}" + (f" ({default})" if default else "")]
            lines += textwrap.wrap(
                meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6, break_on_hyphens=False
            )
    if issubclass(cls, Command) and Options.flags().keys() - set(cls.USES):
        lines += [
            "",
            "It also takes a run's whole config and all flags of train. Those that it does not use are not listed.",
        ]
    return "\n".join(lines)


def describe(option: Flag) -> tuple[str, str]:
    """Return the option's default and its meaning, as text."""
    default = ",".join(map(str, option.default)) if isinstance(option.default, tuple) else str(option.default)
    choices = f" One of {either(get_args(option.type))}." if get_origin(option.type) is Literal else ""
    return "" if option.default is None else default, option.help + choices
