"""Declaring flags and groups of flags. Groups nest, but the command line and YAML files use only the flat names."""

import dataclasses
import enum
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from moe_parallel.errors import refuse_all

NEVER = 2**53  # the bound of a count that people set very high to switch something off


class Trait(enum.Enum):
    """A property of a flag, for code that handles many flags at once."""

    PATH = "It may name local files. ~ stands for the home folder, and nodes are compared by the files' content."
    PAIRS = "It is a list of KEY=VALUE, which a config file may give as a mapping."
    RANK_ZERO = "Rank 0's value holds for all ranks."
    ONE_ATTEMPT = "It applies to one launch only, so resolved_options.yaml leaves it out."
    DATA_ORDER = "It decides the examples or their order, so a resume refuses a new value."
    FOLLOWED = "A resumed run accepts a new value, and logs the change."
    RESULT = "It changes what a run exports, so a finished run with a different value does not count as the same run."
    NEEDS_LORA = "It has no effect without LoRA."
    NEEDS_EVALUATION = "It has no effect without evaluation data."


@dataclass(frozen=True)
class Flag:
    name: str
    type: Any
    default: Any
    group: type["Group"]
    help: str
    traits: tuple[Trait, ...]
    bounds: Mapping[str, float]


def flag(default: Any, help: str, *traits: Trait, **bounds: float) -> Any:
    """Declare a field of a group as a flag. The `bounds` may be least, most, above and below."""
    return dataclasses.field(default=default, metadata={"help": help, "traits": traits, "bounds": bounds})


@dataclass(frozen=True, kw_only=True)
class Group:
    """A group of options.

    Its fields are flags, nested groups, and values that the enclosing group derives from other flags.
    """

    TITLE: ClassVar[str] = ""  # its heading in --help

    @classmethod
    def flags(cls) -> Mapping[str, Flag]:
        """Return the flags of this group and of its nested groups, by name."""
        return _flags_of(cls)  # type: ignore[arg-type]

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        return {name: each.default for name, each in cls.flags().items()}

    @classmethod
    def like(cls, name: str, help: str | None = None) -> Any:
        """Declare a field for another group as a copy of this group's flag `name`. `help` replaces its help text."""
        own = cls.flags()[name]
        return flag(own.default, help or own.help, *own.traits, **own.bounds)

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Build the group from flat values, and refuse all of their conflicts in one message."""
        if unknown := values.keys() - cls.flags().keys():
            raise TypeError(f"{cls.__name__} has no flag {min(unknown)}.")
        options = _nested(cls, values)
        refuse_all(problem for group in options.groups() for problem in group.problems())
        return options

    def changed(self, **values: Any) -> Self:
        """Return a copy with these flat values, validated in the same way as in `of`."""
        return self.of(**self.flat() | values)

    def problems(self) -> Iterator[str]:
        """Yield a message for each conflict between this group's values. Each value is already valid by itself."""
        return iter(())

    def groups(self) -> Iterator["Group"]:
        """Yield the nested groups, and then this group."""
        for name in _inner_groups(type(self)):
            yield from getattr(self, name).groups()
        yield self

    def flat(self, *traits: Trait) -> dict[str, Any]:
        """Return the flags' values by name. With `traits`, return only those of the flags that have one of them."""
        groups = {type(group): group for group in self.groups()}
        wanted = (each for each in self.flags().values() if not traits or set(traits) & set(each.traits))
        return {each.name: getattr(groups[each.group], each.name) for each in wanted}

    def given(self, *traits: Trait) -> dict[str, Any]:
        """Return those values of `flat` that differ from their defaults."""
        return {name: value for name, value in self.flat(*traits).items() if value != self.flags()[name].default}

    def _set(self, name: str, value: Any) -> None:
        """Normalize or derive a field, from `__post_init__`."""
        object.__setattr__(self, name, value)

    def _set_whole_numbers(self, *names: str) -> None:
        for name in names:
            if isinstance(steps := getattr(self, name), float) and steps.is_integer():
                self._set(name, int(steps))

    def _fractional_counts(self, *names: str) -> Iterator[str]:
        """Check flags that take a number of steps, or a fraction of all steps."""
        for name in names:
            if isinstance(steps := getattr(self, name), float) and steps > 1:
                yield f"--{name} takes a whole number, or a fraction of all steps below 1, not {steps}."


def _inner_groups(cls: type[Group]) -> dict[str, type[Group]]:
    kinds = {item.name: item.type for item in dataclasses.fields(cls)}
    return {name: kind for name, kind in kinds.items() if isinstance(kind, type) and issubclass(kind, Group)}


@functools.cache
def _flags_of(cls: type[Group]) -> dict[str, Flag]:
    own = (item for item in dataclasses.fields(cls) if item.metadata)
    found = {item.name: Flag(item.name, item.type, item.default, cls, **item.metadata) for item in own}
    for inner in _inner_groups(cls).values():
        found |= inner.flags()
    return found


def _nested(cls: Any, values: Mapping[str, Any]) -> Any:
    own = {name: value for name, value in values.items() if name in cls.flags() and cls.flags()[name].group is cls}
    return cls(**own, **{name: _nested(inner, values) for name, inner in _inner_groups(cls).items()})
