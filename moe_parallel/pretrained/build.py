"""A pretrained model whose weights are still on the meta device."""

import os
from collections.abc import Sequence

import torch
from torch import nn
from transformers import PreTrainedModel

from moe_parallel.errors import UsageError, setting, some
from moe_parallel.models.build import (
    build_empty,
    can_load_truncated,
    float32_names,
    main_dtype,
    rebuild_buffers,
    retype,
    truncate,
)
from moe_parallel.models.layers import count_layers
from moe_parallel.models.vocabulary import grow_vocabulary, require_growable, vocabulary_size
from moe_parallel.models.wrappers import base_tensors, pretrained_in, unwrap
from moe_parallel.pretrained.files import read_config, read_generation_config, read_stated_format, stated_dtype
from moe_parallel.pretrained.samples import has_weights_of
from moe_parallel.pretrained.weights import HFWeights
from moe_parallel.state import get_state, is_adapted

PathLike = str | os.PathLike[str]


def build_model(
    name: PathLike,
    dtype: torch.dtype | None,
    attn_implementation: str | None = None,
    num_layers: int | None = None,
    trust_remote_code: bool = False,
    whole: bool = False,
    new_tokens: Sequence[int] = (),
) -> PreTrainedModel:
    """With no `dtype`, it has its config's, or else its weights'.

    With `whole`, it has its vision tower even if it can do without.
    """
    config = read_config(str(name), trust_remote_code)
    read_stated_format(str(name))
    if num_layers is not None:
        if num_layers < count_layers(config) and not can_load_truncated(config):
            raise UsageError(
                f"{name} has an embedding for each layer, all in one tensor, so it cannot be loaded with fewer layers. "
                f"Leave {setting('truncate_model_for_debug')} out."
            )
        truncate(config, num_layers)
    grows = vocabulary_size(config, new_tokens) > vocabulary_size(config)
    new_tokens = grow_vocabulary(config, new_tokens)
    model = build_empty(config, dtype or stated_dtype(config) or HFWeights(name).main_dtype, attn_implementation, whole)
    if grows:
        require_growable(model)
    get_state(model).new_tokens = new_tokens
    model.name_or_path = model.config.name_or_path = str(name)  # a text-only class gets a config that lacks it
    read_generation_config(model, str(name))
    return model


def prepare_meta_weights(model: nn.Module, checkpoint: PathLike | None) -> str | None:
    """Make a model that the user built with no weights like one of ours. Return the checkpoint if it is needed."""
    inner = pretrained_in(model)
    inside = set(inner.parameters())
    if outside := [name for name, p in model.named_parameters() if p.is_meta and p not in inside]:
        raise UsageError(f"{some(outside)} are on the meta device, and outside the language model. Fill them in.")
    model, base, tensors = inner, unwrap(inner), base_tensors(inner)
    empty = [name for name, tensor in tensors.items() if tensor.is_meta]
    if empty and checkpoint is None:
        raise UsageError(f"{some(empty)} are on the meta device. Pass checkpoint_name_or_path to fill them in.")
    rebuild_buffers(base)
    if not empty:
        if checkpoint is not None and not has_weights_of(base, str(checkpoint)):
            raise UsageError(
                f"The model's weights are not those of {checkpoint}, and none is on the meta device, so none would be "
                "read from there. Load the model with from_pretrained, or build it on the meta device. To train the "
                "weights that it has, leave checkpoint_name_or_path out."
            )
        return None
    if not is_adapted(model):
        base.tie_weights()  # building under accelerate's init_empty_weights unties them
    for name in float32_names(model, main_dtype(model)):
        retype(tensors[name], torch.float32)
    read_generation_config(base, str(checkpoint))
    return str(checkpoint)
