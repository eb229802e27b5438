"""Parsing a command line and its YAML files into a group of options."""

import difflib
import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from moe_parallel.errors import Problems, UsageError, refuse_all
from moe_parallel.options.commands import Command, MethodCommand, TrainCommand, VerifyCommand
from moe_parallel.options.config_file import read_config_file
from moe_parallel.options.data import DataOptions
from moe_parallel.options.flags import Flag, Group, Trait
from moe_parallel.options.foreign.methods import flattened, keys_of_methods, method_of
from moe_parallel.options.foreign.table import RULES, SUGGESTED
from moe_parallel.options.foreign.translate import translate
from moe_parallel.options.foreign.translation import Translation, has_value
from moe_parallel.options.method import BATCH_SIZES, MethodOptions
from moe_parallel.options.model import ModelOptions
from moe_parallel.options.run import Options
from moe_parallel.options.values import Given, convert, takes_a_list
from moe_parallel.redaction import is_secret, remember_secrets_in

T = TypeVar("T", bound=Group)

_FLAG = re.compile("--|-[a-zA-Z]")
_FLAGS_FOR_ANSWERS = {"temperature": "--temperature", "max_completion_length": "--max_new_tokens"}


@dataclass(frozen=True)
class Parsed(Generic[T]):
    options: T
    notices: list[str]  # about other tools' keys
    environment: dict[str, str]  # the variables that those keys set, such as HF_TOKEN
    tool_defaults: list[str]  # the options that have another tool's default
    words: list[str]  # the command line after the command's name


def parse(cls: type[T], argv: list[str]) -> T:
    return read(cls, argv).options


def read(cls: type[T], argv: list[str]) -> Parsed[T]:
    """Parse a command line and its YAML files into options.

    Anything unknown or ill-typed is refused, with all problems in one message. Flags override the files that --config
    names, and a later file overrides an earlier one. A flag that takes a list or pairs adds to its own earlier uses.
    """
    remember_secrets_in("\n".join(argv))
    known = cls.flags()
    of_any_run = {**Options.flags(), **known} if issubclass(cls, Command) else known
    flags = _split(argv, single={name for name, option in of_any_run.items() if not takes_a_list(option)} | {"config"})
    paths = [value for name, value in flags if name == "config"]
    given = [
        Given(name, value, f"{path}: {name}", layer)
        for layer, path in enumerate(paths)
        for name, value in read_config_file(path).items()
    ]
    given += [Given(name, value, f"--{name}", len(paths)) for name, value in flags if name != "config"]
    given = _without_an_earlier_models_revision(given)
    if issubclass(cls, MethodCommand):
        method, method_notices = method_of(given, cls.METHOD), list[str]()
    else:
        method = "sft"
        given, method_notices = _without_a_methods_own(cls, given)
    takes_foreign = known.keys() >= Options.flags().keys()
    if takes_foreign:
        # In SFT, a name such as loss_type is that of TRL's SFT script.
        of_others = MethodOptions.flags().keys() - {"method"} if method == "sft" and "method" in known else ()
        found = translate(given, known.keys() - of_others, method)
    else:
        given, notices = _without_the_runs_own(cls, given) if issubclass(cls, Command) else (given, [])
        found = Translation.untranslated(given, known)
        found.notices += notices

    others = SUGGESTED if takes_foreign else ()
    problems = [f"{each.label} is not a known option. {_hint(each.name, known, others)}" for each in found.unknown]
    problems += found.problems
    values: dict[str, Any] = {} if method == "sft" else {"method": method}
    if method in BATCH_SIZES:
        values["per_device_train_batch_size"] = BATCH_SIZES[method]
    failed = set()
    for each in found.settings():
        try:
            value = convert(each.value, known[each.name], each.label)
            values[each.name] = _added(values.get(each.name), value, known[each.name])
        except UsageError as error:
            problems.append(str(error))
            failed.add(each.name)
    try:
        options = cls.of(**values)
    except UsageError as error:
        conflicts = error.problems if isinstance(error, Problems) else [str(error)]
        # One that names a flag which could not be read may only follow from that.
        problems += [
            found.with_spellings(each) for each in conflicts if failed.isdisjoint(re.findall(r"--(\w+)", each))
        ]
    refuse_all(problems)
    return Parsed(options, method_notices + found.notices, found.environment, list(found.tool_defaults), argv)


def _without_a_methods_own(cls: type[Group], given: list[Given]) -> tuple[list[Given], list[str]]:
    """Drop the keys of DPO, KTO, GRPO or distillation from that run's config. Return the rest, and a notice.

    A command that trains by SFT refuses such a config instead, since it would compute another loss than the config's.
    """
    named = [each for each in given if each.name == "method"]
    trains = issubclass(cls, TrainCommand | VerifyCommand)
    method_of(named, "sft" if trains else None)  # which refuses a method that is unknown, or not the command's
    if trains:
        return [each for each in given if each not in named], []
    dropped = keys_of_methods(given, known=cls.flags().keys() | Options.flags().keys() | RULES.keys())
    keys = [each.name for each in flattened(dropped) if each.name not in ("method", "rl") and not each.is_unset]
    notices = [f"These keys of the run's config apply to training alone: {', '.join(keys)}."] if keys else []
    if "max_new_tokens" in cls.flags():
        if flags := [flag for key, flag in _FLAGS_FOR_ANSWERS.items() if key in keys]:
            notices.append(f"To generate as that run did, give {' and '.join(flags)}.")
        if any("chat_template_kwargs" in f"{each.name} {each.value}" for each in dropped):
            notices.append("To get that run's prompts, put its chat_template_kwargs into each row of the data.")
    return [each for each in given if each not in dropped], notices


def _without_the_runs_own(cls: type[Command], given: list[Given]) -> tuple[list[Given], list[str]]:
    """Drop the options that only `train` uses. Return the rest, and notices that name what was dropped.

    A file counts as a training run's config if it has such an option and none that is specific to this command. Only
    its model options are kept. Its output options describe that run's output, so they are dropped too.
    """
    of_a_run = Options.flags()
    own = {name: option for name, option in cls.flags().items() if option.group is cls or name in cls.USES}
    others = [each for each in given if each.name not in own]
    unused = [each for each in others if each.name in of_a_run or (each.name in RULES and not _is_a_token(each))]
    for each in unused:
        if each.is_flag and each.name in of_a_run:  # so that one which stands alone cannot swallow the word after it
            convert(each.value, of_a_run[each.name], each.label)
    of_this_command = {
        each.layer for each in given if each.name in own.keys() - of_a_run.keys() and not _is_a_method(each)
    }
    of_runs = {each.layer for each in unused if not each.is_flag} - of_this_command
    of_outputs = [
        each for each in given if each.layer in of_runs and each.name in own.keys() - ModelOptions.flags().keys()
    ]

    notices = []
    if flags := [each.label for each in unused if each.is_flag]:
        notices.append(f"These flags of train change nothing here: {', '.join(flags)}.")
    chosen = (each for each in of_outputs if each.name in of_a_run and Trait.ONE_ATTEMPT not in own[each.name].traits)
    # How the run read its data decides nothing of an export, but its seed does.
    chosen = (each for each in chosen if each.name == "seed" or each.name not in DataOptions.flags())
    if keys := [each.name for each in chosen if not has_value(each, of_a_run[each.name].default)]:
        notices.append(
            f"These keys of the run's config apply to that run alone: {', '.join(keys)}. "
            "Give them as flags to use them here."
        )
    return [each for each in given if each not in unused and each not in of_outputs], notices


def _is_a_token(given: Given) -> bool:
    """Whether this flag gives a credential, which must not be dropped in favour of the user's stored one."""
    return given.is_flag and is_secret(given.label)


def _is_a_method(given: Given) -> bool:
    """Whether this is Axolotl's `adapter`, which names a method and not a folder."""
    return given.name == "adapter" and (given.is_unset or given.value in ("lora", "qlora"))


def _without_an_earlier_models_revision(given: list[Given]) -> list[Given]:
    """Drop a file's `model_revision` if a later file or a flag names another model."""
    names = [each for each in given if each.name == "model_name_or_path"]
    replaced = {each.layer for each in names if each.value != names[-1].value and each.layer < names[-1].layer}
    return [each for each in given if each.name != "model_revision" or each.layer not in replaced]


def config_files(argv: list[str]) -> list[str]:
    """Return the paths that --config names, in a command line that has already been parsed."""
    words = [part for word in argv for part in word.split("=", 1)]
    paths = [path for word, path in itertools.pairwise(words) if re.fullmatch("-+config", word)]
    return list(map(os.path.expanduser, paths))


def unparse(values: Mapping[str, Any]) -> list[str]:
    """Return the command-line arguments that set a run's flags to these values."""
    words = []
    for name, value in values.items():
        parts = [",".join(f"{k}={v}" for k, v in value.items())] if isinstance(value, dict) else [value]
        if isinstance(value, tuple):
            parts = (
                list(value)
                if takes_a_list({**Options.flags(), **MethodOptions.flags()}[name])
                else [",".join(map(str, value))]
            )
        words += [f"--{name}", *([] if value is True else map(str, parts))]
    return words


def _hint(name: str, ours: Collection[str], others: Iterable[str]) -> str:
    """Return a hint for an unknown option's name.

    A known name is suggested only for a typo, or for a part of exactly one name. A name that merely looks similar may
    mean something else.
    """

    if name in ours:  # which only a method's flag can be, while the method is SFT
        return "Name its method, as in --method grpo."

    def changed_letters(other: str) -> int:
        blocks = difflib.SequenceMatcher(None, name[:100], other).get_matching_blocks()
        return max(len(name), len(other)) - sum(block.size for block in blocks)

    nearest = min([*ours, "config", *others], key=changed_letters)
    if len(name) > 3 and changed_letters(nearest) <= (1 if len(name) < 12 else 2):
        return f"Did you mean --{nearest}?"
    words = set(name.split("_"))
    longer = [other for other in ours if words < set(other.split("_"))]
    if len(longer) == 1 and 2 * len(words) > longer[0].count("_"):
        return f"Did you mean --{longer[0]}?"
    return "See --help."


def _added(earlier: Any, later: Any, option: Flag) -> Any:
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | later
    is_list = takes_a_list(option) and isinstance(earlier, tuple) and isinstance(later, tuple)
    return earlier + later if is_list else later


def _split(words: list[str], single: set[str]) -> list[tuple[str, Any]]:
    """Split a command line into (name, value) pairs, in order.

    A value is the flag's text, a list if it has several words, or True if the flag stands alone.
    """
    groups: list[list[str]] = []
    for before, word in itertools.pairwise(["", *words]):
        if before.startswith("--") and is_secret(before) and _FLAG.match(word) and not word.startswith("--"):
            raise UsageError(f"The value of {before} starts with -. Write {before}=VALUE.")
        if re.fullmatch(r"-+(=.*)?", word, re.DOTALL):
            raise UsageError(
                f"{word[:3]!r} is not a flag. Write --name value, or --name=value if the value starts with -."
            )
        if _FLAG.match(word) or not groups:
            groups.append([])
        groups[-1].append(word)

    given: list[tuple[str, Any]] = []
    for first, *rest in groups:
        own = [] if "=" in first else rest[:1]
        name, text = _read_flag([first, *own])
        more = rest[len(own) :]
        if more and name in single:
            raise _stray(more[0])
        if not own and "=" not in first:
            given.append((name.removeprefix("_"), True if text == "True" else text))  # of --no_packing, as in TRL
        else:
            given.append((name, [text, *more] if more else text))
    return given


def _read_flag(words: list[str]) -> tuple[str, str]:
    import fire

    found: list[tuple[str, str]] = []

    # As text: fire would make a list of the marker "[INST]", and a number of the folder "1e5".
    @fire.decorators.SetParseFn(str)
    def collect(**flags: str) -> None:
        found.extend(flags.items())

    if not _FLAG.match(words[0]):
        raise _stray(words[0])
    fire.Fire(collect, command=words)
    return found[0]


def _stray(word: str) -> UsageError:
    return UsageError(
        f"{word!r} belongs to no flag. Write --name value, and put quotes around a value that has spaces."
    )
