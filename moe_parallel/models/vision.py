"""What training on images needs to know of a model with a vision tower."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PretrainedConfig

from moe_parallel.models.layers import find_towers
from moe_parallel.models.wrappers import base_name

_PROJECTOR = re.compile("merger|projector|connector|aligner|resampler|embed_vision|vision_adapter")


def image_token_of(config: PretrainedConfig) -> int | None:
    """Return the id of the image token, or None for a model that reads no images."""
    if getattr(config, "vision_config", None) is None or type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return None
    return getattr(config, "image_token_id", None)


def images_see_ahead(config: PretrainedConfig) -> bool:
    """Whether an image's tokens attend to later tokens of the same image, as in Gemma 4's sliding layers."""
    return getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision"


def vision_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the towers, except an audio tower, and all their submodules, by their names without adapters."""
    names = {module: base_name(name) for name, module in model.named_modules()}
    towers = [tower for tower in find_towers(model) if "audio" not in names[tower]]
    return {names[module]: module for tower in towers for module in reversed(list(tower.modules()))}


def find_projectors(model: nn.Module) -> dict[str, nn.Module]:
    """Return the outermost modules that project a tower's features to the language model's hidden size.

    A projector can be recognized only by its name.
    """
    found: dict[str, nn.Module] = {}
    for name, module in sorted(vision_modules(model).items()):
        is_inside = any(name.startswith(f"{outer}.") for outer in found)
        if _PROJECTOR.search(name) and not is_inside and not isinstance(module, nn.ModuleList):
            found[name] = module
    return found


def packed_position_ids(
    model: Any, batch: dict[str, Tensor], lengths: Sequence[int], images: Sequence[list[int]]
) -> Tensor:
    """Return the position ids of one packed sequence, whose examples have these `lengths` and these of its `images`.

    Under M-RoPE an image's tokens also have a time, a row and a column, which are stacked after the plain positions.
    """
    if not hasattr(backbone := model.base_model, "get_rope_index"):
        return batch["position_ids"]
    tokens = (batch[name].split(list(lengths), dim=1) for name in ("input_ids", "mm_token_type_ids"))
    positions = [
        backbone.get_rope_index(ids, mm_token_type_ids=types, image_grid_thw=batch["image_grid_thw"][own])[0]
        for ids, types, own in zip(*tokens, images, strict=True)
    ]
    return torch.cat([batch["position_ids"][None], torch.cat(positions, dim=-1)])
