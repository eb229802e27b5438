"""Building a transformers model with no weights, and giving its tensors memory once they are sharded."""

import copy
import math
import re
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PretrainedConfig,
    PreTrainedModel,
)

from moe_parallel import _compat
from moe_parallel.errors import UsageError, first_line, setting, some
from moe_parallel.models.wrappers import base_tensors, is_remote, pretrained_in, unwrap

BALANCING_BIAS = r"(score_correction|\bexpert)_bias$"  # matches the name of a router's balancing bias
_MOST_ELEMENTS = 2**26


def auto_class(config: PretrainedConfig, whole: bool = False) -> Any:
    released = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None) if whole else None
    if released and released.__name__ in (config.architectures or ()):
        return AutoModelForImageTextToText
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return AutoModelForCausalLM
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or config.is_encoder_decoder:
        raise UsageError(f"{config.name_or_path} is a {config.model_type} model. Name a causal language model.")
    return AutoModelForImageTextToText


class _ExpertsOnMeta(TorchFunctionMode):
    """A function mode that creates large 3D tensors directly on the meta device.

    Otherwise a parameter is allocated before it moves to the meta device, and Llama 4 would fill 20 GiB of experts with
    zeros.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.zeros, torch.empty):
            shape = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
            if len(shape) == 3 and math.prod(shape) > _MOST_ELEMENTS:
                kwargs = (kwargs or {}) | {"device": "meta"}
        return func(*args, **kwargs or {})


def build_empty(
    config: PretrainedConfig, dtype: torch.dtype, attn_implementation: str | None = None, whole: bool = False
) -> PreTrainedModel:
    """Build the model with its parameters on the meta device.

    The buffers are real, because no checkpoint has the rotary tables.
    """
    builder = auto_class(config, whole)
    options = {"dtype": dtype, "attn_implementation": attn_implementation, "trust_remote_code": is_remote(config)}
    options |= _code_revision(config, builder.__name__)
    try:
        with init_empty_weights(include_buffers=False), _ExpertsOnMeta():
            model = builder.from_config(config, **options)
    except (ValueError, ImportError) as error:
        if attn_implementation is None:
            raise
        raise UsageError(
            f"{setting('attn_implementation', attn_implementation)} cannot be used. Leave it out. ({first_line(error)})"
        ) from error
    model.tie_weights()
    for name in float32_names(model, dtype):
        retype(model.get_parameter_or_buffer(name), torch.float32)
    return model


def _code_revision(config: PretrainedConfig, builder: str) -> dict[str, str]:
    """Return the option that loads a remote model class from the same commit as its config class.

    The commit is read from the name of the config class's module.
    """
    named = getattr(config, "auto_map", {})
    homes = {named[key].rpartition("--")[0] for key in ("AutoConfig", builder) if key in named}
    commit = re.search("[0-9a-f]{40}", type(config).__module__)
    return {"code_revision": commit[0]} if commit and builder in named and len(homes) == 1 else {}


def can_load_truncated(config: PretrainedConfig) -> bool:
    """Whether the first layers can be loaded alone. Gemma 4 may store all its layers' embeddings in one tensor."""
    return not getattr(config.get_text_config(), "hidden_size_per_layer_input", None)


def truncate(config: PretrainedConfig, layers: int) -> None:
    """Keep a config's first layers, in every setting that has an entry for each layer."""
    text = config.get_text_config()
    total = text.num_hidden_layers
    if layers >= total:
        return
    settings = text.to_dict()
    for name, value in settings.items():
        if not isinstance(value, list | tuple):
            continue
        if len(value) == total and re.search("layer|block|pattern|limit|ratios", name):
            setattr(text, name, value[:layers])
        elif re.search("_layers$|_layer_ids$", name) and all(type(layer) is int for layer in value):
            setattr(text, name, [layer for layer in value if layer < layers])
    if own := settings.get("per_layer_config"):
        text.per_layer_config = None
    if shared := settings.get("num_kv_shared_layers"):  # which are the last ones
        text.num_kv_shared_layers = max(shared - (total - layers), 0)
    text.num_hidden_layers = layers
    if own:
        text.per_layer_config = {number: values for number, values in own.items() if int(number) < layers}


def main_dtype(model: nn.Module) -> torch.dtype:
    return max(base_tensors(model).values(), key=torch.numel).dtype


def float32_names(model: nn.Module, dtype: torch.dtype) -> list[str]:
    """Return the names of the tensors that the model keeps in fp32 when the rest is in `dtype`."""
    patterns = [pattern.replace("*", ".*") for pattern in _compat.float32_patterns(unwrap(pretrained_in(model)), dtype)]
    # A router's balancing bias moves in steps that 16 bits would lose, and not every family says so.
    patterns.append(BALANCING_BIAS)
    tensors = base_tensors(model).items()
    return [name for name, tensor in tensors if tensor.is_floating_point() and re.search("|".join(patterns), name)]


def retype(tensor: Tensor, dtype: torch.dtype) -> None:
    """Change a parameter's or buffer's dtype in place, so that tied weights stay tied."""
    if tensor.dtype != dtype:
        _replace(tensor, tensor.detach().to(dtype))


def materialize(tensor: Tensor, device: torch.device) -> None:
    _replace(tensor, torch.empty_like(tensor, device=device))


def rebuild_buffers(model: nn.Module) -> None:
    """Compute the unsaved buffers of a model that was built on the meta device, by building it once more."""
    stored = model.state_dict().keys()
    lost = [name for name, buffer in model.named_buffers(remove_duplicate=False) if buffer.is_meta]
    lost = [name for name in lost if name not in stored]
    if lost and isinstance(model, PreTrainedModel):
        with init_empty_weights(include_buffers=False):
            fresh = dict(type(model)(copy.deepcopy(model.config)).named_buffers(remove_duplicate=False))
        for name in fresh.keys() & lost:
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, fresh[name])
        lost = [name for name in lost if name not in fresh]
    if lost:
        raise UsageError(
            f"The buffers {some(lost)} are on the meta device, and no checkpoint has them. Initialize them before you "
            "shard the model."
        )


def _replace(tensor: Tensor, value: Tensor) -> None:
    if isinstance(tensor, nn.Parameter):
        value = nn.Parameter(value, tensor.requires_grad)
    value.__dict__.update(tensor.__dict__)
    torch.utils.swap_tensors(tensor, value)
