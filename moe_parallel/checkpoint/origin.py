"""What a model remembers of the checkpoint that it was loaded from, for its export."""

from dataclasses import dataclass

from torch import nn

from moe_parallel.checkpoint.keys import KeyMap
from moe_parallel.checkpoint.source import Checkpoint

_ATTRIBUTE = "_moe_parallel_origin"


@dataclass(frozen=True)
class Origin:
    checkpoint: Checkpoint
    keys: KeyMap
    carried: list[str]  # stored tensors that the model does not load, and that an export keeps


def remember(model: nn.Module, origin: Origin) -> None:
    model.__dict__[_ATTRIBUTE] = origin


def origin_of(model: nn.Module) -> Origin | None:
    return model.__dict__.get(_ATTRIBUTE)
