"""An optimizer's parameter groups: by weight decay, learning rate and mesh."""

import contextlib
import fnmatch
import re
from collections import defaultdict
from typing import Any

from torch import nn

from moe_parallel.errors import UsageError, some


def parameter_groups(
    model: nn.Module,
    weight_decay: float,
    learning_rates: dict[str, float] | None = None,
    default_rates: dict[str, float] | None = None,
) -> list[dict[str, Any]]:
    """Group the trainable parameters by learning rate and weight decay.

    Norms and biases get no weight decay. The groups that use the optimizer's own learning rate come first.
    `default_rates` are for the parameters that no pattern of `learning_rates` matches.
    """
    given, groups = learning_rates or {}, defaultdict(list)
    rates = given | {pattern: rate for pattern, rate in (default_rates or {}).items() if pattern not in given}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            owner, _, leaf = name.rpartition(".")
            plain = (
                parameter.ndim > 1 and "bias" not in leaf and "Norm" not in type(model.get_submodule(owner)).__name__
            )
            pattern = next((pattern for pattern in rates if matches(pattern, name)), "")
            groups[pattern, weight_decay if plain else 0.0].append((name, parameter))
    if idle := given.keys() - {pattern for pattern, _ in groups}:
        examples = some(name for named in groups.values() for name, _ in named[:2])
        raise UsageError(
            f"No trained parameter takes its rate from {some(idle)} in --learning_rates. Names are like {examples}."
        )
    return [
        {"params": groups[pattern, decay], "weight_decay": decay} | ({"lr": rates[pattern]} if pattern else {})
        for pattern, decay in sorted(groups)
    ]


def by_mesh(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Split a stock optimizer's groups by mesh, since its `foreach` and `fused` updates take tensors of one mesh."""
    parts: dict[Any, dict[str, Any]] = {}
    for number, group in enumerate(groups):
        for parameter in group["params"]:
            mesh = getattr(parameter, "device_mesh", None)
            parts.setdefault((number, mesh), {**group, "params": []})["params"].append(parameter)
    return list(parts.values())


def matches(pattern: str, name: str) -> bool:
    """Whether the pattern, as a regular expression or as a glob, is found in a parameter's name."""
    with contextlib.suppress(re.error):
        if re.search(pattern, name):
            return True
    return fnmatch.fnmatchcase(name, f"*{pattern}*")
