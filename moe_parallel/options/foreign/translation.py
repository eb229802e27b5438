"""The result of translating the given keys: our options, with any notices and problems."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from moe_parallel.errors import UsageError
from moe_parallel.options.values import BOOLEANS, Given
from moe_parallel.redaction import quoted


@dataclass
class Translation:
    given: dict[str, Given] = field(default_factory=dict)  # by name, the last of each that has a value
    method: str = "sft"
    unknown: list[Given] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    differences: list[str] = field(default_factory=list)  # from the other tool, that a key brings
    idle: list[str] = field(default_factory=list)  # the names of the keys that change nothing here
    tool_defaults: dict[str, Any] = field(default_factory=dict)  # by option, what the other tool's default has set
    otherwise: list[str] = field(default_factory=list)  # each says what a key does there, and does not do here
    router_switch: Given | None = None  # the last `output_router_logits`
    _spelled: dict[str, list[tuple[str, Given]]] = field(default_factory=dict)  # by option, with the key's own name
    _implied: dict[str, Given] = field(default_factory=dict)
    _added: list[Given] = field(default_factory=list)

    @classmethod
    def untranslated(cls, given: Sequence[Given], known: Collection[str]) -> Self:
        found = cls(unknown=[each for each in given if each.name not in known])
        for each in given:
            if each.name in known:
                found.keep(each)
        return found

    @property
    def is_axolotl(self) -> bool:
        return "base_model" in self.given

    def keep(self, key: Given) -> None:
        """Keep a key that is already one of our options."""
        self.set(key, key.name, key.value)

    def set(self, key: Given, option: str, value: Any) -> None:
        """Set `option` from a key that is another spelling of it."""
        setting = Given(option, value, key.label, key.layer)
        if setting.value in ("", [], {}) and not key.is_flag:  # a key with no value is not set
            return
        listed = self._spelled.setdefault(option, [])
        if listed and listed[-1][1].layer > key.layer:
            return
        listed[:] = [(name, each) for name, each in listed if each.layer == key.layer]
        for name, earlier in listed:
            if name != key.name and (option in (name, key.name) or earlier.value != value):
                raise UsageError(f"{earlier.label} and {key.label} both set --{option}. Give one of them.")
        if all(name == key.name for name, _ in listed):
            listed.append((key.name, setting))

    def imply(self, key: Given, option: str, value: Any) -> None:
        """Give `option` this value, unless another key sets it."""
        self._implied.setdefault(option, Given(option, value, key.label, key.layer))

    def add(self, key: Given, option: str, value: Any) -> None:
        """Add a value to an option that takes a list or pairs, unless a later layer sets that option."""
        if not any(each.name == option and each.value == value for each in self._added):
            self._added.append(Given(option, value, key.label, key.layer))

    def ignore(self, key: Given) -> None:
        self.idle.append(key.name)

    def drop(self, option: str, is_idle: bool = True) -> None:
        """Unset the option. With `is_idle`, the keys that set it are reported as having no effect."""
        self.idle += [name for name, each in self._spelled.pop(option, []) if is_idle and not each.is_unset]
        self._implied.pop(option, None)

    def layer_of(self, option: str) -> int:
        return max((each.layer for _, each in self._spelled.get(option, ())), default=-1)

    def value_of(self, option: str) -> Any:
        """Return the option's last value as it was given, without conversion, or None if it is not set."""
        values = [each.value for each in self.settings() if each.name == option and not each.is_unset]
        return values[-1] if values else None

    def settings(self) -> Iterator[Given]:
        """Yield the settings under our option names. Several settings of one option accumulate in this order."""
        yield from (each for option, each in self._implied.items() if option not in self._spelled)
        for listed in self._spelled.values():
            # None is also how some of our choices may be written.
            yield from (each for _, each in listed if each.is_flag or each.value == "None" or not each.is_unset)
        for each in self._added:
            if all(other.layer <= each.layer for _, other in self._spelled.get(each.name, ())):
                yield each

    def with_spellings(self, problem: str) -> str:
        """Return a message about our options, followed by the names under which the user gave them."""
        named = dict.fromkeys(re.findall(r"--(\w+)", problem))
        pairs = [
            f"--{option} is {name}" for option in named for name, _ in self._spelled.get(option, ()) if name != option
        ]
        return f"{problem} ({', '.join(pairs)}.)" if pairs else problem


def as_text(key: Given) -> str:
    if not isinstance(key.value, str):
        raise UsageError(f"{key.label} takes one value, not {quoted(key.value, key.name)}.")
    return key.value


def as_texts(key: Given) -> list[str]:
    values = key.value if isinstance(key.value, list) else [key.value]
    if not all(isinstance(value, str) for value in values):
        raise UsageError(f"{key.label} takes one or more names, not {quoted(key.value, key.name)}.")
    return values


def as_bool(key: Given) -> bool:
    if (value := BOOLEANS.get(str(key.value).lower())) is None:
        raise UsageError(f"{key.label} takes True or False, not {quoted(key.value, key.name)}.")
    return value


def as_number(key: Given) -> float:
    try:
        return float(as_text(key))
    except ValueError as error:
        raise UsageError(f"{key.label} takes a number, not {quoted(key.value, key.name)}.") from error


def has_value(key: Given | None, *values: object) -> bool:
    """Whether the key is given and has one of `values`, however that value is spelled."""
    return key is not None and any(_plain(key.value) == _plain(value) for value in values)


def _plain(value: object) -> object:
    text = str(value).lower()
    try:
        return float(BOOLEANS.get(text, text))
    except ValueError:
        return text


def parts_of(key: Given) -> list[Given]:
    """Return the entries of a mapping that have a value, as keys named like `fsdp_config.offload_params`."""
    if not isinstance(key.value, dict):
        raise UsageError(f"{key.label} takes `name: value` pairs, not {quoted(key.value, key.name)}.")
    parts = (Given(f"{key.name}.{name}", value, f"{key.label}.{name}", key.layer) for name, value in key.value.items())
    return [part for part in parts if not part.is_unset]
