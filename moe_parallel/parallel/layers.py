"""Finding a model's layers: the units of FSDP2, of recompute and of compilation."""

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from moe_parallel import private


def find_layers(model: nn.Module) -> list[nn.Module]:
    """The outermost blocks that transformers itself marks as layers, in order."""
    classes = private.layer_class_names(model)

    def search(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in classes:
            return [module]
        return [layer for child in module.children() for layer in search(child)]

    return list(dict.fromkeys(layer for child in model.children() for layer in search(child)))
