"""The auxiliary loss under a trainer: over one micro-batch of all ranks, as on one process."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_parallel.loss.aux_loss import aux_loss_share
from moe_parallel.models.wrappers import Model, pretrained_in, unwrap


def pooled_aux_loss(base: PreTrainedModel, router_logits: Any, mask: Tensor | None) -> Tensor:
    """Its mean over the ranks is the loss of one process that has the micro-batches of all."""
    mask = torch.ones(router_logits[0].shape[:-1]) if mask is None else mask
    return aux_loss_share(base, router_logits, mask) * dist.get_world_size()


@contextlib.contextmanager
def pooling_aux_loss(model: Model, scale: int) -> Iterator[None]:
    """The trainer multiplies the model's loss by `scale`, which is meant for the cross-entropy alone."""
    base = unwrap(pretrained_in(model))
    noted: list[tuple[Any, Tensor | None]] = []

    def note(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        mask = kwargs.get("attention_mask")
        if router_logits := getattr(output, "router_logits", None):
            noted.append((router_logits, mask if isinstance(mask, Tensor) and mask.ndim == 2 else None))

    def pool(module: nn.Module, args: Any, output: Any) -> None:
        if noted and getattr(output, "aux_loss", None) is not None:
            pooled = pooled_aux_loss(base, *noted[-1])
            if getattr(output, "loss", None) is not None:
                coefficient = getattr(base.config.get_text_config(), "router_aux_loss_coef", 0.0)
                output.loss = output.loss + coefficient * (pooled / scale - output.aux_loss)
            output.aux_loss = pooled
        noted.clear()

    with (
        getattr(base, "base_model", base).register_forward_hook(note, with_kwargs=True),
        model.register_forward_hook(pool),
    ):
        yield
