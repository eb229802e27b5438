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
from moe_parallel.data.shapes import IGNORE
from moe_parallel.models.wrappers import Model, pretrained_in, unwrap


def predicts_next_token(model: Model) -> bool:
    """Whether it is a causal language model itself, and no module of the user's own around one."""
    base = unwrap(model)
    is_own = isinstance(base, PreTrainedModel) and base is unwrap(pretrained_in(model))
    return is_own and base.can_generate() and not base.config.is_encoder_decoder


def count_all_targets(trainer: Trainer) -> bool:
    """Have the trainer count a step's targets. Return whether the model's own loss ignores that count."""
    if not predicts_next_token(trainer.model) or getattr(trainer, "loss_is_scaled_for_ga", None) is not None:
        return False
    ignores_count = not trainer.model_accepts_loss_kwargs
    trainer.model_accepts_loss_kwargs = True
    _compat.count_shifted_labels(trainer)
    if trainer.label_smoother:  # transformers shifts its labels only for the classes of AutoModelForCausalLM
        trainer.label_smoother = functools.partial(trainer.label_smoother, shift_labels=True)
    return ignores_count


@contextlib.contextmanager
def dividing_by_count(model: Model) -> Iterator[None]:
    """Within this context, a model whose loss ignores `num_items_in_batch` divides its summed loss by that."""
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
            coefficient = getattr(unwrap(model).config.get_text_config(), "router_aux_loss_coef", 0.0)
            added = 0.0 if aux_loss is None else coefficient * aux_loss
            # With no target the mean is NaN.
            output.loss = (output.loss - added).where(share > 0, 0.0) * share + added

    with model.register_forward_pre_hook(take_count, with_kwargs=True), model.register_forward_hook(rescale):
        yield
