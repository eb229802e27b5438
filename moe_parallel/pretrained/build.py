"""Building the model that a `ModelSpec` describes, with its weights still on the meta device."""

import dataclasses

from transformers import PretrainedConfig, PreTrainedModel

from moe_parallel.errors import UsageError, first_line, setting, some
from moe_parallel.models.build import build_empty, can_load_truncated, truncate
from moe_parallel.models.layers import count_layers
from moe_parallel.models.moe.find import count_experts, find_experts
from moe_parallel.models.vocabulary import grow_vocabulary, require_growable, vocabulary_size
from moe_parallel.pretrained.files import read_generation_config, read_stated_format, stated_dtype
from moe_parallel.pretrained.overrides import require_possible_routing
from moe_parallel.pretrained.spec import ModelSpec, provenance_of
from moe_parallel.pretrained.weights import HFWeights


def build_config(spec: ModelSpec) -> PretrainedConfig:
    """Return the stored config with the spec's settings applied. `verify` builds its reference from it too."""
    config = spec.read_config()
    if spec.num_layers is not None:
        if spec.num_layers < count_layers(config) and not can_load_truncated(config):
            raise UsageError(
                f"{spec.configs} has an embedding for each layer, all in one tensor, so it cannot be loaded with fewer "
                f"layers. Leave {setting('truncate_model_for_debug')} out."
            )
        truncate(config, spec.num_layers)
    return config


def build(spec: ModelSpec) -> PreTrainedModel:
    """Return the model without any adapter. Every entry point that is given a name builds its model here."""
    config = build_config(spec)
    read_stated_format(spec.configs)  # which refuses a format that cannot be loaded
    grows = vocabulary_size(config, spec.new_tokens) > vocabulary_size(config)
    new_tokens = grow_vocabulary(config, spec.new_tokens)
    dtype = spec.dtype or stated_dtype(config) or HFWeights(spec.configs).main_dtype
    try:
        model = build_empty(config, dtype, spec.attn_implementation, spec.with_towers)
    except (KeyError, TypeError, ValueError) as error:
        if not spec.config_overrides:
            raise
        raise UsageError(
            f"transformers cannot build the model with the new {some(spec.config_overrides)} "
            f"({type(error).__name__}: {first_line(error)}). Correct the overrides."
        ) from error
    if spec.config_overrides:
        require_possible_routing(spec.config_overrides, model.config, count_experts(find_experts(model)))
    if grows:
        require_growable(model)
    # The adapter's open files are not kept.
    provenance_of(model).spec = dataclasses.replace(spec, new_tokens=new_tokens, adapter=None)
    model.name_or_path = model.config.name_or_path = str(spec.source or "")  # a text-only class's config lacks it
    read_generation_config(model, spec.configs)
    if spec.adapter:
        read_generation_config(model, spec.adapter.weights.repo)
    return model
