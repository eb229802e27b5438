"""Freezing the parameters that --freeze and --train_only name."""

from collections.abc import Sequence

from torch import nn

from moe_parallel.errors import UsageError, some
from moe_parallel.optim.groups import matches
from moe_parallel.options.optim import FreezeOptions


def apply_freezing(model: nn.Module, options: FreezeOptions) -> None:
    """Freeze parameters by their names. A tied weight matches by either of its names."""
    named = dict(model.named_parameters(remove_duplicate=False))

    def matching(flag: str, patterns: Sequence[str]) -> set[nn.Parameter]:
        if idle := [pattern for pattern in patterns if not any(matches(pattern, name) for name in named)]:
            examples = [name for name in named if ".layers.0." in name or ".layers." not in name]
            raise UsageError(
                f"--{flag} {some(idle)} matches no parameter. This model's parameters have names such as "
                f"{some(examples, 14)}."
            )
        return {parameter for name, parameter in named.items() if any(matches(each, name) for each in patterns)}

    frozen = matching("freeze", options.freeze or ())
    if options.train_only:
        frozen |= set(named.values()) - matching("train_only", options.train_only)
    for parameter in frozen:
        parameter.requires_grad_(False)
    if frozen and not any(parameter.requires_grad for parameter in named.values()):
        raise UsageError("--freeze and --train_only leave nothing to train. Change their patterns.")
