"""The state that records whether a model has our adapters, their seed, and the keys that they were loaded from."""

from dataclasses import dataclass, field

from torch import nn

from moe_parallel.errors import UsageError
from moe_parallel.models.patching import attached, find_attached
from moe_parallel.models.wrappers import pretrained_in, unwrap


@dataclass
class AdapterState:
    seed: int | None = None  # from which the adapters start. It is None until the model has some.
    keys: dict[str, str] = field(default_factory=dict)  # the model's name for each key of a loaded adapter


def adapter_state(model: nn.Module) -> AdapterState:
    return attached(unwrap(pretrained_in(model)), AdapterState)


def is_adapted(model: nn.Module) -> bool:
    """Whether this is a model with our adapters, with or without PEFT's wrapper."""
    state = find_attached(unwrap(model), AdapterState)
    return state is not None and state.seed is not None


def require_no_stock_peft(model: nn.Module) -> None:
    base = unwrap(pretrained_in(model))
    if getattr(base, "peft_config", None) and not is_adapted(base):
        raise UsageError(
            "This model's adapters come from PEFT's own get_peft_model, which cannot adapt sharded experts. "
            "Call moe_parallel.prepare_peft(model, peft_config) in its place."
        )
