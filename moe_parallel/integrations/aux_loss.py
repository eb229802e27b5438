"""Computing the auxiliary loss under a trainer over all ranks' micro-batches together, as one process would."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from moe_parallel.loss.routers import RouterLossWeights, add_router_losses
from moe_parallel.models.wrappers import Model, pretrained_in, unwrap


@contextlib.contextmanager
def pooling_aux_loss(model: Model, scale: int) -> Iterator[None]:
    """Compute the model's auxiliary loss over the tokens of all ranks within this context.

    The trainer multiplies the model's loss by `scale`, which is meant for the cross-entropy alone.
    """
    base = unwrap(pretrained_in(model))
    noted: list[tuple[Any, Tensor | None]] = []

    def note(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        mask = kwargs.get("attention_mask")
        if router_logits := getattr(output, "router_logits", None):
            noted.append((router_logits, mask if isinstance(mask, Tensor) and mask.ndim == 2 else None))

    def pool(module: nn.Module, args: Any, output: Any) -> None:
        if noted and getattr(output, "aux_loss", None) is not None:
            weights = RouterLossWeights.in_config(base, micro_batches=scale)
            has_loss = getattr(output, "loss", None) is not None
            # The model has added the auxiliary loss of this rank's tokens alone.
            loss = output.loss - weights.aux_coef * output.aux_loss if has_loss else torch.zeros_like(output.aux_loss)
            pooled = add_router_losses(loss, base, *noted[-1], weights)
            output.aux_loss = pooled.aux_loss * scale
            if has_loss:
                output.loss = pooled.total
        noted.clear()

    with (
        getattr(base, "base_model", base).register_forward_hook(note, with_kwargs=True),
        model.register_forward_hook(pool),
    ):
        yield
