"""Rules that translate another tool's keys. Each rule also carries its description for the docs."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import yaml

from moe_parallel.errors import UsageError, either
from moe_parallel.options.config_file import read_config_file, read_yaml
from moe_parallel.options.foreign.translation import Translation, as_bool, as_text, has_value, parts_of
from moe_parallel.options.values import Given
from moe_parallel.redaction import quoted

Apply = Callable[[Given, Translation], None]

NO_EQUIVALENT = "It would change the result, and moe-parallel has no equivalent."
UNKNOWN = "Check its spelling. An unknown key could change the result, so it is not ignored."


@dataclass(frozen=True)
class Rule:
    meaning: str
    apply: Apply
    kind: Literal["read", "idle", "differs", "refused"] = "read"
    parts: Mapping[str, "Rule"] | None = None  # of a key that holds a mapping


def rule(meaning: str) -> Callable[[Apply], Rule]:
    return lambda apply: Rule(meaning, apply)


def by_name(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """Expand a table whose keys may list several names, separated by spaces, into one entry for each name."""
    return {name: each for names, each in rules.items() for name in names.split()}


@contextlib.contextmanager
def noting_problems(found: Translation) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        found.problems.append(str(error))


def unsupported(key: Given, advice: str) -> UsageError:
    value = "" if key.value is True or not isinstance(key.value, str) else f" {quoted(key.value, key.name)[1:-1]}"
    return UsageError(f"{key.label}{value} is not supported. {advice}")


IDLE = Rule("", lambda key, found: found.ignore(key), "idle")


def same_as(option: str) -> Rule:
    return Rule(f"`{option}`", lambda key, found: found.set(key, option, key.value))


def switch(option: str, on: str, off: str | None = None) -> Rule:
    """Return a rule for a boolean key that sets `option` to `on` or `off`. With no `off`, false changes nothing."""

    def apply(key: Given, found: Translation) -> None:
        if value := on if as_bool(key) else off:
            found.set(key, option, value)
        else:
            found.ignore(key)

    return Rule(f"`{option} {on}`" + (f", or `{option} {off}` if false" if off else ""), apply)


def adds(option: str, word: str) -> Rule:
    return Rule(
        f"`{option} {word}`", lambda key, found: found.add(key, option, [word]) if as_bool(key) else found.ignore(key)
    )


def in_environment(variable: str) -> Rule:
    def apply(key: Given, found: Translation) -> None:
        if not isinstance(key.value, str) or "\0" in key.value:  # the value may be a secret, so no message has it
            raise UsageError(f"{key.label} takes a text.")
        found.environment[variable] = key.value

    return Rule(f"the environment variable `{variable}`", apply)


def refused(advice: str, *harmless: object) -> Rule:
    """Return a rule that refuses a key that would change the training.

    The `harmless` values, by default False or 0, change nothing and are accepted.
    """

    def apply(key: Given, found: Translation) -> None:
        if not has_value(key, *(harmless or [False])):
            raise unsupported(key, advice)
        found.ignore(key)

    allowed = f" The key is accepted with the value {either(f'`{value}`' for value in harmless)}." if harmless else ""
    return Rule(advice + allowed, apply, "refused")


def differs(effect: str, *harmless: object) -> Rule:
    """Return a rule for a key that the run does not honour, and reports in a notice.

    The `harmless` values, by default False or 0, change nothing and are not reported as a difference.
    """

    def apply(key: Given, found: Translation) -> None:
        if has_value(key, *(harmless or [False])):
            found.ignore(key)
        else:
            found.otherwise.append(f"{key.name}, since {effect}")

    return Rule(f"{effect[0].upper()}{effect[1:]}.", apply, "differs")


def nested(rules: Mapping[str, Rule], prefix: str = "", others: Rule | None = None) -> Rule:
    """Return a rule for a key that holds a mapping, given directly, as JSON or as a file's path.

    Each name in the mapping may start with `prefix`. A name with no rule is refused, unless there is one for `others`.
    """
    parts = by_name(rules)

    def apply(key: Given, found: Translation) -> None:
        for part in parts_of(replace(key, value=as_mapping(key))):
            with noting_problems(found):
                name = part.name.removeprefix(f"{key.name}.")
                if not (known := parts.get(name) or parts.get(name.removeprefix(prefix)) or others):
                    raise unsupported(part, UNKNOWN)
                known.apply(part, found)

    return Rule(
        f"Any nested key that is not listed here goes into {others.meaning}." if others else "", apply, parts=parts
    )


def as_mapping(key: Given) -> Any:
    if isinstance(key.value, dict):
        return key.value
    if not re.match(r"\s*\{", text := as_text(key)):
        return read_config_file(text, key.label)
    try:
        return read_yaml(text)
    except (yaml.YAMLError, ValueError, RecursionError):
        raise UsageError(f"{key.label} is not valid JSON. Check its quotes and braces.") from None
