"""The metrics that score a generated answer against the data's own."""

import inspect
import json
import math
import numbers
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from moe_parallel.data.rows import BrokenRow
from moe_parallel.errors import UsageError, either, first_line
from moe_parallel.files.functions import load_function

# A minus counts only where it cannot be a hyphen or a subtraction, and a comma only between groups of three digits.
_DIGITS = r"\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d*\.?\d+"
_NUMBER = re.compile(rf"((?<![\w)])[-\u2212])?[$\u20ac\u00a3]?({_DIGITS})(?:/(?=[1-9])({_DIGITS}))?", re.ASCII)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_FENCED = re.compile(r"(?s)```(?:json)?(.*?)```")
_NOTHING = object()


def _last_number(text: str) -> Any:
    if not (found := _NUMBER.findall(_LATEX_FRACTION.sub(r"\1/\2", text))):
        return _NOTHING
    minus, *parts = found[-1]
    numerator, denominator = (Fraction(Decimal(part.replace(",", "") or 1)) for part in parts)
    return (-numerator if minus else numerator) / denominator


def _json(text: str) -> Any:
    """Parse the text, or else the last code block in it. Numbers are tagged, since in Python `true` equals 1."""

    def number(digits: str) -> tuple[Decimal]:
        return (Decimal(digits),)

    for candidate in (text, *_FENCED.findall(text)[-1:]):
        try:
            return json.loads(candidate, parse_int=number, parse_float=number)
        except (ValueError, RecursionError, ArithmeticError):
            continue
    return _NOTHING


# Each built-in metric compares what this function extracts from the two answers. The words say what that is.
_BUILT_IN: dict[str, tuple[Callable[[str], Any], str]] = {
    "exact_match": (str.strip, "text"),
    "last_number": (_last_number, "number"),
    "json": (_json, "JSON value"),
}
_LOGGED_NAMES = ("loss", "mean_token_accuracy", "unfinished", "samples", "generated", "finished")


class Metric(NamedTuple):
    name: str
    function: Callable[..., Any] | None = None  # the user's

    def check(self, expected: str | None) -> None:
        """Refuse a row whose own answer no generated one could match."""
        if self.function:
            return
        extract, what = _BUILT_IN[self.name]
        if expected is None:
            raise BrokenRow(f"the row has no answer for {self.name} to compare with. End it with one, or remove it.")
        if extract(expected) is _NOTHING:
            raise BrokenRow(f"its answer has no {what} for {self.name} to compare with. Choose another metric.")

    def score(self, generated: str, expected: str | None, row: dict[str, Any], place: str) -> float:
        if self.function is None:
            extract = _BUILT_IN[self.name][0]
            return float(extract(generated) == extract(expected or ""))
        try:
            value = self.function(*(generated, expected, row)[: _count_arguments(self.function)])
        except Exception as error:
            raise UsageError(
                f"{place}: the metric {self.name} fails ({type(error).__name__}: {first_line(error)}). Correct the "
                "function."
            ) from error
        value = value.item() if getattr(value, "shape", None) == () else value  # a scalar of numpy or torch
        if not (isinstance(value, numbers.Real) and math.isfinite(value)):
            raise UsageError(f"{place}: the metric {self.name} returns {value!r:.40}. Return a number, True or False.")
        return float(value)


def find_metrics(names: Sequence[str], flag: str) -> list[Metric]:
    """Return the built-in metrics and the user's functions of these names. `flag` is for the messages."""
    metrics = []
    for name in dict.fromkeys(names):
        if name in _BUILT_IN:
            metrics.append(Metric(name))
            continue
        if ":" not in name and "." not in name:
            raise UsageError(f"{flag} {name} is no metric. Use {either([*_BUILT_IN, 'file.py:function'])}.")
        metrics.append(metric := Metric(re.split("[:.]", name)[-1], function := load_function(name, flag)))
        if not _count_arguments(function):
            raise UsageError(f"{flag} {name} has to take (generated, expected) or (generated, expected, row).")
        if metric.name in _LOGGED_NAMES:
            raise UsageError(f"{flag} {name} has the name of a figure that is already reported. Rename the function.")
    if len({metric.name for metric in metrics}) < len(metrics):
        raise UsageError(f"Two metrics of {flag} have the same name. Rename one function.")
    return metrics


def _count_arguments(function: Callable[..., Any]) -> int:
    """Return whether the function takes 3 or 2 positional arguments, or 0 for neither."""
    for count in (3, 2):
        try:
            inspect.signature(function).bind(*range(count))
        except TypeError:
            continue
        return count
    return 0
