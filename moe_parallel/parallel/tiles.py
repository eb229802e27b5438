"""Running token-wise operations in tiles of tokens, so that only one tile's temporaries exist at a time.

The memory plan asks for this where a layer's own backward would not fit. Tiles are for layers that recompute their
experts. A tile of the experts is one dispatch, whose backward repeats its up projection. A tile of a dense MLP or of a
norm is checkpointed, so it runs once more than the rest of its layer. A fused norm has no temporaries, and stays whole.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe_parallel.experts.module import sharded_experts
from moe_parallel.models.fused.norms import is_fused
from moe_parallel.models.layers import find_layers
from moe_parallel.models.moe.find import find_experts
from moe_parallel.models.moe.structure import find_attention, find_routers
from moe_parallel.models.patching import argument_names, wrap_forward

TILE_TOKENS = 8192  # enough to keep a GPU's matmuls at their full speed


def count_tiles(tokens: float) -> int:
    return max(math.ceil(tokens / TILE_TOKENS), 1)


def apply_tiles(model: nn.Module, routed_tokens: float) -> None:
    """Tile each layer's experts, dense MLPs and norms. A rank dispatches at most `routed_tokens` in a micro-batch."""
    for layer in find_layers(model):
        for experts in sharded_experts(layer):
            experts.tiles = count_tiles(routed_tokens)
        for block in find_tokenwise(layer):
            if not is_fused(block):
                wrap_forward(block, _in_tiles)


def find_tokenwise(layer: nn.Module) -> list[nn.Module]:
    """Return the dense MLPs and the norms of a layer that are outside its attention, its routers and its experts."""
    others = {*find_attention(layer), *find_routers(layer).values(), *find_experts(layer).values()}

    def search(module: nn.Module) -> list[nn.Module]:
        if module in others:
            return []
        is_alone = others.isdisjoint(module.modules()) and len(argument_names(module)) == 1
        projections = sum(isinstance(inner, nn.Linear) for name, inner in module.named_modules() if "lora_" not in name)
        name = type(module).__name__
        if is_alone and ("Norm" in name or ("MLP" in name and projections > 1)):
            return [module]
        return [block for child in module.children() for block in search(child)]

    return search(layer)


def _in_tiles(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
    [x] = *args, *kwargs.values()
    dim = 1 if x.ndim > 2 else 0  # which has the tokens
    if (tiles := min(count_tiles(x.shape[: dim + 1].numel()), x.shape[dim])) <= 1:
        return forward(x)
    return torch.cat([checkpoint(forward, tile, use_reentrant=False) for tile in x.chunk(tiles, dim)], dim)
