"""Keeping the first step of a batched generation fast on a CPU."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_parallel.models.patching import wrap_method


def apply_contiguous_head_input(model: PreTrainedModel) -> None:
    """Make the head's input contiguous while the model generates.

    After the prompts, transformers gives the head a strided view of each prompt's last position. For such a view and
    a frozen weight, torch multiplies prompt by prompt, and in 16 bits a CPU first copies the weight for each prompt.
    """
    if hasattr(model, "generate") and model.get_output_embeddings() is not None:
        wrap_method(model, "generate", _generate, model)


def _generate(generate: Any, model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
    with model.get_output_embeddings().register_forward_pre_hook(_contiguous):
        return generate(*args, **kwargs)


def _contiguous(head: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(each.contiguous() for each in args)
