"""An estimate of the memory that a micro-batch takes beside the weights and the optimizer, from the model's shapes."""

from typing import Any

import torch
from torch import nn

from moe_kernels.blocks import CPU_BLOCK_ELEMENTS, GPU_BLOCK_ELEMENTS
from moe_parallel.experts.find import count_experts, find_experts
from moe_parallel.experts.structure import is_attention
from moe_parallel.parallel.layers import find_layers

# The busiest rank's load over the mean. Granite's is 1.5 on 8 ranks, in one layer, and less over all layers.
_SKEW = 1.3
CPU_LOGITS, GPU_LOGITS = 2**26, 2**28


def logits_at_a_time(device: torch.device) -> int:
    """The most that the loss makes."""
    return CPU_LOGITS if device.type == "cpu" else GPU_LOGITS


def activation_bytes(model: Any, mode: str, tokens: int, dtype: torch.dtype, device: torch.device, degree: int) -> int:
    """What all layers keep in a recompute mode, and the most that one layer or the loss needs on top for a moment."""
    config, layers = model.config.get_text_config(), find_layers(model)
    kept = sum(kept_per_token(layer, config, mode, dtype, degree) for layer in layers) * tokens
    widest = max((kept_per_token(layer, config, "none", dtype, degree) for layer in layers), default=0) * tokens
    block = min(CPU_BLOCK_ELEMENTS if device.type == "cpu" else GPU_BLOCK_ELEMENTS, widest / dtype.itemsize)
    logits = min(tokens * config.vocab_size, logits_at_a_time(device))
    # A layer's experts may be cast, and get a gradient from the rank's own tokens and another from the others'.
    weights = [sum(p.numel() for m in find_experts(layer).values() for p in m.parameters()) for layer in layers]
    in_a_layer = 2 * widest + (3 * block + 2 * max(weights, default=0) / degree) * dtype.itemsize
    head = (
        config.vocab_size
        * config.hidden_size
        * any(p.requires_grad for p in model.get_output_embeddings().parameters())
    )
    return int(kept + max(in_a_layer, logits * (4 + 2 * dtype.itemsize) + head * (4 + dtype.itemsize)))


def kept_per_token(layer: nn.Module, config: Any, mode: str, dtype: torch.dtype, degree: int) -> float:
    """The bytes that a layer keeps for its backward."""
    hidden, top_k = config.hidden_size, getattr(config, "num_experts_per_tok", None) or 1
    experts = find_experts(layer)
    # How many ranks own one of a token's experts.
    rows = degree * (1 - (1 - 1 / degree) ** top_k) if experts else 0
    routing = (12 * top_k + rows * (8 + 4 * top_k)) * len(experts)
    if mode == "full":
        return hidden * dtype.itemsize + routing

    def elements(module: nn.Module) -> int:
        return sum(p.numel() for name, p in module.named_parameters() if "adapters" not in name)

    # The pre-activation has two of the three matrices' columns.
    pre = sum(2 * elements(module) / (3 * hidden * count_experts({name: module})) for name, module in experts.items())
    routed = (rows * hidden * (degree > 1) + top_k * pre) * (_SKEW if degree > 1 else 1)
    linear = {name: m for name, m in layer.named_modules() if isinstance(m, nn.Linear) and "lora_" not in name}
    mixers = tuple(f"{name}." for name, child in layer.named_children() if is_attention(child))
    heads = getattr(config, "num_attention_heads", 1)
    attended = heads * (getattr(config, "v_head_dim", None) or getattr(config, "head_dim", None) or hidden // heads)
    if mode == "selective":
        return (hidden + attended + routed) * dtype.itemsize + routing
    outputs = sum(m.out_features * (1 if name.startswith(mixers) else 2) for name, m in linear.items())
    norms = sum("Norm" in type(module).__name__ for module in layer.modules())
    # A norm keeps its input in fp32, and twice more in the compute dtype.
    return (outputs + routed) * dtype.itemsize + norms * hidden * (4 + 2 * dtype.itemsize) + routing
