"""Choosing which parts of a model's vision tower and projectors a run trains."""

import re
from collections.abc import Sequence
from typing import Any

from torch import nn

from moe_parallel.errors import UsageError, warn
from moe_parallel.models.layers import find_towers, tower_parameters
from moe_parallel.models.vision import find_projectors, vision_modules
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.options.data import ImageOptions


def trained_projectors(model: Model, train_vision: str) -> dict[str, nn.Module]:
    if train_vision == "none":
        return {}
    if not (projectors := find_projectors(unwrap(model))) and train_vision == "projector":
        raise UsageError(
            "No module of this model's vision tower is named like a projector. Pass --train_vision none or all."
        )
    return projectors


def with_vision_targets(model: Model, targets: dict[str, Any], train_vision: str) -> dict[str, Any]:
    """Return the `LoraConfig` fields in `targets`, extended for the vision tower.

    The projectors train in full unless `train_vision` is "none". The rest of the tower is adapted only under "all".
    """
    projectors, names = trained_projectors(model, train_vision), {module: n for n, module in model.named_modules()}
    towers = [names[tower] for tower in find_towers(model)]
    targets = targets | {"modules_to_save": [*(targets["modules_to_save"] or ()), *projectors] or None}
    if train_vision != "all":
        return targets | {"exclude_modules": _within(towers)} if towers else targets
    if isinstance(targets["target_modules"], list):
        linear = [name for name, module in vision_modules(model).items() if isinstance(module, nn.Linear)]
        targets["target_modules"] = [*targets["target_modules"], *linear]
    return targets | {"exclude_modules": _within([*projectors, *(name for name in towers if "audio" in name)])}


def freeze_towers(model: Model, train_vision: str, has_adapters: bool) -> None:
    """Freeze the towers' parameters that are not to train. Under LoRA, the `LoraConfig` has chosen those that are."""
    modules = (
        vision_modules(unwrap(model))
        if train_vision == "all" or has_adapters
        else trained_projectors(model, train_vision)
    )
    kept = (
        {parameter for module in modules.values() for parameter in module.parameters()}
        if train_vision != "none"
        else ()
    )
    for parameter in tower_parameters(model):
        if parameter not in kept:
            parameter.requires_grad_(False)


def check_adapters_tower(model: Model, train_vision: str) -> None:
    """Warn, or refuse `--train_vision all`, if a stored adapter trains nothing in the vision tower.

    A stored adapter's own config sets what trains, and an adapter that was trained on text has nothing in the tower.
    """
    if train_vision == "none" or any(parameter.requires_grad for parameter in tower_parameters(model)):
        return
    if train_vision == "all":
        raise UsageError(
            "--train_vision all is set, but the adapter has nothing in the vision tower. Merge the adapter with "
            "moe-parallel export, and train the merged model."
        )
    warn("The adapter has nothing in the vision tower, so the projector stays frozen.")


def rate_of_projectors(options: ImageOptions, model: Model) -> dict[str, float]:
    """Return the entry that comes before those of --learning_rates, if the projectors have a rate of their own."""
    if options.projector_learning_rate is None:
        return {}
    projectors = find_projectors(unwrap(model))
    if not any(parameter.requires_grad for module in projectors.values() for parameter in module.parameters()):
        raise UsageError("--projector_learning_rate is set, but no projector trains in this run. Leave it out.")
    names = "|".join(map(re.escape, projectors))
    return {rf"({names})\.": options.projector_learning_rate}


def _within(names: Sequence[str]) -> str:
    """Return a regular expression that matches these modules and all their submodules."""
    return rf"({'|'.join(map(re.escape, names))})(\..*)?"
