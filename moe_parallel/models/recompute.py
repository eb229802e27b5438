"""A way for a block to keep a costly result that has no gradient, so that its layer's recompute skips the work."""

from collections.abc import Callable
from contextvars import ContextVar

from torch import Tensor

Work = Callable[[], list[Tensor]]

# Set by activation checkpointing while a layer runs, or is recomputed.
KEEPER: ContextVar[Callable[[Work], list[Tensor]] | None] = ContextVar("keeper", default=None)


def compute_once(work: Work) -> list[Tensor]:
    """Return the results of `work`. In a recompute, they are the forward's, if the checkpointing mode keeps them."""
    return keeper(work) if (keeper := KEEPER.get()) else work()
