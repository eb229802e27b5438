"""A slice of some rows, written as on the hub: `[:1000]`, `[-50:]` or `[10%:20%]`."""

import re
from collections.abc import Callable
from dataclasses import dataclass

_BOUND = r"\s*(-?[0-9][0-9_]{0,17}%?)?\s*"
_SLICED = re.compile(rf"(.+)\[{_BOUND}:{_BOUND}\]", re.DOTALL)


@dataclass(frozen=True)
class Slice:
    start: str
    stop: str

    def __str__(self) -> str:
        return f"[{self.start}:{self.stop}]"

    def bounds(self, count_rows: Callable[[], int]) -> tuple[int, int | None]:
        """Return the start and stop as row numbers. `count_rows` is called only if a bound depends on the count."""
        if not re.search("[-%]", str(self)):
            return _number(self.start or "0"), _number(self.stop) if self.stop else None
        count = count_rows()

        def place(bound: str) -> int:
            return round(_number(bound) * count / 100) if bound.endswith("%") else _number(bound)

        return slice(place(self.start or "0"), place(self.stop) if self.stop else None).indices(count)[:2]


def split_slice(name: str) -> tuple[str, Slice | None]:
    match = _SLICED.fullmatch(name)
    return (match[1], Slice(match[2] or "", match[3] or "")) if match else (name, None)


def without_slice(name: str) -> str:
    return split_slice(name)[0]


def _number(bound: str) -> int:
    return int(bound.rstrip("%").replace("_", ""))
