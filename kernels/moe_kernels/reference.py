"""The expert MLP as a plain loop under autograd: the definition that every backend is tested against."""

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_kernels.activations import ACTIVATIONS
from moe_kernels.interface import Experts, Projection


def reference_mlp(x: Tensor, expert_index: Tensor, routing_weight: Tensor, experts: Experts) -> Tensor:
    """Compute what `expert_mlp` computes, slowly."""
    out = torch.zeros_like(x)
    for expert in range(experts.up.weight.shape[0]):
        token, choice = torch.where(expert_index == expert)
        hidden = ACTIVATIONS[experts.activation](_project(x[token], experts.up, expert))
        rows = _project(hidden, experts.down, expert) * routing_weight[token, choice, None]
        out = out.index_add(0, token, rows.to(x.dtype))
    return out


def _project(x: Tensor, projection: Projection, expert: int) -> Tensor:
    if isinstance(projection.weight, Tensor):
        out = x @ projection.weight[expert].to(x.dtype).T
    else:
        out = x @ projection.weight.select(slice(expert, expert + 1)).dequantize(x.dtype, plainly=True)[0].T
    if projection.bias is not None:
        out = out + projection.bias[expert].to(x.dtype)
    if lora := projection.lora:
        delta = lora.scale * lora.b[expert] @ lora.a[expert]
        out = out + F.dropout(x, lora.dropout) @ delta.to(x.dtype).T
    return out
