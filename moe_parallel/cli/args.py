"""Parsing a command line and a YAML file into a flat dataclass, and describing that dataclass."""

import difflib
import itertools
import os
import re
import textwrap
from collections.abc import Collection, Iterable
from dataclasses import Field, dataclass, fields
from typing import Any, Generic, Literal, TypeVar, get_args, get_origin

from moe_parallel.errors import Problems, UsageError, either, refuse_all
from moe_parallel.options.config_file import read_config_file
from moe_parallel.options.foreign.table import SUGGESTED
from moe_parallel.options.foreign.translate import translate
from moe_parallel.options.foreign.translation import Translation
from moe_parallel.options.run import Options
from moe_parallel.options.values import Given, convert, takes_a_list
from moe_parallel.redaction import is_secret, remember_secrets_in

T = TypeVar("T")

_FLAG = re.compile("--|-[a-zA-Z]")


@dataclass(frozen=True)
class Parsed(Generic[T]):
    options: T
    notices: list[str]  # on the names of other tools
    environment: dict[str, str]  # what those set there, such as a token
    tool_defaults: list[str]  # the options that have another tool's default


def parse(cls: type[T], argv: list[str]) -> T:
    return read(cls, argv).options


def read(cls: type[T], argv: list[str]) -> Parsed[T]:
    """Anything unknown or ill-typed is refused, with all problems in one message.

    Flags override the files that --config names, and a later file an earlier one. A flag that takes a list or pairs
    adds to its own earlier uses.
    """
    remember_secrets_in("\n".join(argv))
    known = {item.name: item for item in fields(cls)}  # type: ignore[arg-type]
    flags = _split(argv, single={name for name, item in known.items() if not takes_a_list(item)} | {"config"})
    paths = [value for name, value in flags if name == "config"]
    given = [
        Given(name, value, f"{path}: {name}", layer)
        for layer, path in enumerate(paths)
        for name, value in read_config_file(path).items()
    ]
    given += [Given(name, value, f"--{name}", len(paths)) for name, value in flags if name != "config"]
    takes_foreign = issubclass(cls, Options)
    found = translate(given, known) if takes_foreign else Translation.untranslated(given, known)

    others = SUGGESTED if takes_foreign else ()
    problems = [f"{each.label} is not a known option. {_hint(each.name, known, others)}" for each in found.unknown]
    problems += found.problems
    values: dict[str, Any] = {}
    failed = set()
    for each in found.settings():
        try:
            value = convert(each.value, known[each.name], each.label)
            values[each.name] = _added(values.get(each.name), value, known[each.name])
        except UsageError as error:
            problems.append(str(error))
            failed.add(each.name)
    try:
        options = cls(**values)
    except UsageError as error:
        conflicts = error.problems if isinstance(error, Problems) else [str(error)]
        # One that names a flag which could not be read may only follow from that.
        problems += [
            found.with_spellings(each) for each in conflicts if failed.isdisjoint(re.findall(r"--(\w+)", each))
        ]
    refuse_all(problems)
    return Parsed(options, found.notices, found.environment, list(found.tool_defaults))


def config_files(argv: list[str]) -> list[str]:
    """Those that --config names, in a command line that has been parsed."""
    words = [part for word in argv for part in word.split("=", 1)]
    paths = [path for word, path in itertools.pairwise(words) if re.fullmatch("-+config", word)]
    return list(map(os.path.expanduser, paths))


def unparse(options: Any, names: list[str]) -> list[str]:
    """The words that give those of `names` that differ from their defaults."""
    words = []
    for item in fields(options):
        if item.name in names and (value := getattr(options, item.name)) != item.default:
            values = [",".join(f"{k}={v}" for k, v in value.items())] if isinstance(value, dict) else [value]
            if isinstance(value, tuple):
                values = list(value) if takes_a_list(item) else [",".join(map(str, value))]
            words += [f"--{item.name}", *([] if value is True else map(str, values))]
    return words


def describe(cls: type) -> list[tuple[str, str, str, str]]:
    """Each option's group, name, default and meaning."""
    rows, group = [], ""
    for item in fields(cls):
        group = item.metadata["group"] or group
        default = ",".join(map(str, item.default)) if isinstance(item.default, tuple) else str(item.default)
        choices = f" One of {either(get_args(item.type))}." if get_origin(item.type) is Literal else ""
        rows.append((group, item.name, "" if item.default is None else default, item.metadata["help"] + choices))
    return rows


def help_text(cls: type, command: str) -> str:
    lines, last = [f"usage: {command} [--config FILE.yaml] [--name value ...]", "", str(cls.__doc__)], ""
    own = vars(cls)["__annotations__"]  # a command's own flags, before those that it takes from train
    for group, name, default, meaning in sorted(describe(cls), key=lambda row: row[1] not in own):
        if group != last:
            lines += ["", f"{group}:"]
        lines += [f"  --{name}" + (f" ({default})" if default else "")]
        lines += textwrap.wrap(meaning, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
        last = group
    return "\n".join(lines)


def _hint(name: str, ours: Collection[str], others: Iterable[str]) -> str:
    """Only for a typo, or for a part of one name. A name that merely looks alike may mean anything."""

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


def _added(earlier: Any, later: Any, item: Field[Any]) -> Any:
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | later
    is_list = takes_a_list(item) and isinstance(earlier, tuple) and isinstance(later, tuple)
    return earlier + later if is_list else later


def _split(words: list[str], single: set[str]) -> list[tuple[str, Any]]:
    """Each flag's name in turn, with its text, its words if it has several, or True if it stands alone."""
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
    return UsageError(f"{word!r} belongs to no flag. Write --name value, and quote a value with spaces.")
