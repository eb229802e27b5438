"""A trainer's loss as the mean over the targets of all ranks and micro-batches, for every class of model.

transformers takes that mean only for a class whose own loss takes `num_items_in_batch`. For the others, such as most
with a vision tower, it averages the means of the micro-batches, so that a short example weighs as much as a long one.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel, Trainer

from moe_parallel import _compat
from moe_parallel.data.examples import IGNORE
from moe_parallel.loss.routers import RouterLossWeights
from moe_parallel.models.wrappers import Model, pretrained_in, unwrap


def predicts_next_token(model: Model) -> bool:
    """Whether the model is itself a causal language model, and not a user's module that wraps one."""
    base = unwrap(model)
    is_own = isinstance(base, PreTrainedModel) and base is unwrap(pretrained_in(model))
    return is_own and base.can_generate() and not base.config.is_encoder_decoder


def ignores_count(trainer: Trainer) -> bool:
    """Whether the trainer would average the micro-batches' means because it does not count a step's targets."""
    has_own_scale = getattr(trainer, "loss_is_scaled_for_ga", None) is not None or trainer.compute_loss_func
    return predicts_next_token(trainer.model) and not (has_own_scale or trainer.model_accepts_loss_kwargs)


def shift_labels(trainer: Trainer) -> None:
    """Tell the trainer that a causal language model shifts its labels.

    transformers knows this only for the classes of AutoModelForCausalLM.
    """
    if predicts_next_token(trainer.model):
        _compat.count_shifted_labels(trainer)
        if trainer.label_smoother:
            trainer.label_smoother = functools.partial(trainer.label_smoother, shift_labels=True)


@contextlib.contextmanager
def taking_count(trainer: Trainer) -> Iterator[None]:
    """Make the trainer use `num_items_in_batch` within this context.

    The trainer ignores that count elsewhere, so that a user's own `compute_loss` keeps its scale.
    """
    trainer.model_accepts_loss_kwargs = True
    try:
        yield
    finally:
        trainer.model_accepts_loss_kwargs = False


@contextlib.contextmanager
def dividing_by_count(model: Model) -> Iterator[None]:
    """Make a model whose loss ignores `num_items_in_batch` divide its summed loss by that count within this context."""
    shares: list[Any] = []

    def take_count(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        count, labels = kwargs.get("num_items_in_batch"), kwargs.get("labels")
        if count is None or labels is None or kwargs.get("fused_lm_head"):
            return None
        shares.append((kwargs.get("shift_labels", labels[..., 1:]) != IGNORE).sum() / count)
        return args, {name: value for name, value in kwargs.items() if name != "num_items_in_batch"}

    def rescale(module: nn.Module, args: Any, output: Any) -> None:
        if shares:
            share, aux_loss = shares.pop(), getattr(output, "aux_loss", None)
            coefficient = RouterLossWeights.in_config(unwrap(model)).aux_coef
            added = 0.0 if aux_loss is None else coefficient * aux_loss
            # With no target the mean is NaN.
            output.loss = (output.loss - added).where(share > 0, 0.0) * share + added

    with model.register_forward_pre_hook(take_count, with_kwargs=True), model.register_forward_hook(rescale):
        yield
