"""What a layer's blocks learn about the current call: where its examples start, and how its sequence is sharded.

The examples' boundaries come to a layer as a keyword argument, so that a recompute has them too. Not every layer passes
its keyword arguments on, so the layer stores the boundaries in a record that its blocks read.
"""

import functools
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.distributed import ProcessGroup

from moe_parallel.errors import UsageError
from moe_parallel.models.packed_batch import KEYWORD, Boundaries
from moe_parallel.models.patching import extend_class


@dataclass(eq=False)
class LayerCall:
    boundaries: Boundaries | None = None
    sharding: Any = None  # the `SequenceSharding`, under context parallelism

    @property
    def context(self) -> ProcessGroup | None:
        """The ranks that each have a part of the sequence in this call, if it is sharded."""
        return self.sharding.context if self.sharding is not None and self.sharding.is_sharded else None


def layer_call_of(layer: nn.Module) -> LayerCall:
    """Return the layer's record of its current call. The first use makes the layer accept the examples' boundaries."""
    if "layer_call" not in vars(layer):
        if "forward" in vars(layer):
            raise UsageError(
                f"The forward of a {type(layer).__name__} has been replaced, as by a device_map or torch.compile, so "
                "its blocks cannot be told where examples start. Load the model with no device_map, and compile it "
                "afterwards."
            )
        layer.__dict__["layer_call"] = LayerCall()
        layer_class: Any = type(layer)
        extend_class(layer, _taking_boundaries(layer_class))
    return layer.__dict__["layer_call"]


@functools.cache
def _taking_boundaries(layer_class: type[nn.Module]) -> type:
    """Return a mixin whose forward takes the examples' boundaries and stores them for the layer's blocks.

    transformers checkpoints the class's forward, so `wrap_forward` would miss the recompute.
    """
    own = layer_class.forward

    @functools.wraps(own)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.layer_call.boundaries = kwargs.pop(KEYWORD, None)
        out = own(self, *args, **kwargs)
        self.layer_call.boundaries = None
        return out

    return type("TakingBoundaries", (layer_class,), {"forward": forward})
