"""The text of --help, and the rows of the docs' table of flags."""

import itertools
import textwrap
from typing import Literal, get_args, get_origin

from moe_parallel.errors import either
from moe_parallel.options.commands import COMMANDS, Command
from moe_parallel.options.flags import Flag, Group
from moe_parallel.options.run import Options


def overview() -> str:
    """Return the top-level help, which lists the commands."""
    return "\n".join(
        [
            "Fine-tune Hugging Face mixture-of-experts models, on one GPU or many.",
            "",
            "usage: moe-parallel COMMAND [--config FILE.yaml] [--name value ...]",
            "",
            "commands:",
            *(f"  {name:10}{_paragraphs(cls)[0]}" for name, (cls, _) in COMMANDS.items()),
            "",
            "moe-parallel COMMAND --help shows an example and the command's flags.",
            "moe-parallel --version prints the versions of moe-parallel, torch, transformers and peft.",
        ]
    )


def _paragraphs(cls: type[Group]) -> list[str]:
    """Return the paragraphs of the class's docstring, each as one line."""
    return [" ".join(paragraph.split()) for paragraph in str(cls.__doc__).split("\n\n")]


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, 100, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)


def help_text(cls: type[Group], invocation: str) -> str:
    """Return a command's help: its description, its own flags, and then the flags of `train` that it uses."""
    lines = [line for paragraph in _paragraphs(cls) for line in (*_wrapped(paragraph), "")]
    used = list(cls.flags().values())
    if issubclass(cls, Command):
        lines += [f"example: {cls.EXAMPLE}"]
        used = [option for option in used if option.group is cls or option.name in cls.USES]
    lines += [f"usage: {invocation} [--config FILE.yaml] [--name value ...]"]
    lines += ["", "A --config file takes the flags' names as keys. Flags on the command line override the file."]
    of_a_run = {option.group for option in Options.flags().values()}
    used.sort(key=lambda option: option.group in of_a_run)
    for title, options in itertools.groupby(used, key=lambda option: option.group.TITLE):
        lines += ["", f"{title}:"]
        for option in options:
            default, meaning = describe(option)
            lines += [f"  --{option.name}" + (f" (default: {default})" if default else "")]
            lines += _wrapped(meaning, " " * 6)
    if issubclass(cls, Command) and Options.flags().keys() - set(cls.USES):
        lines += [
            "",
            "This command also accepts a training run's flags and config. Only those that it uses are listed.",
        ]
    return "\n".join(lines)


def describe(option: Flag) -> tuple[str, str]:
    """Return the option's default and its meaning, as text."""
    default = ",".join(map(str, option.default)) if isinstance(option.default, tuple) else str(option.default)
    choices = f" Choose {either(get_args(option.type))}." if get_origin(option.type) is Literal else ""
    return "" if option.default is None else default, option.help + choices
