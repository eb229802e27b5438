"""The two things that Llama 4 does differently from every other family.

Its MoE block gives every token to every expert, scaled by a routing weight that is mostly zero. And its layers without
RoPE scale each query by its position in the tensor, which in a packed or sharded sequence is not its position in its
example.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup


def is_llama4_experts(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts" and type(module).__module__.startswith("transformers.")


def routed_block(forward: Callable[..., Any], block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Run Llama 4's MoE block on experts that take each token's top-k choices."""
    tokens = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = block.router(tokens)
    index = logits.topk(block.top_k, dim=1).indices
    routed = block.experts(tokens, index, scores.gather(1, index))
    return block.shared_expert(tokens) + routed, logits


def tunes_temperature(attention: Any) -> bool:
    return getattr(attention, "attn_temperature_tuning", False) and not attention.use_rope


def with_right_temperature(
    attention: Any, query: Tensor, bounds: tuple[Tensor, Tensor] | None, context_group: ProcessGroup | None
) -> Tensor:
    """Rescale the query so that its temperature depends on each token's position within its example.

    The model has scaled `query` [batch, heads, tokens, size] as if each sequence on this rank were one whole example.
    `bounds` are those of a packed batch's examples, and those of their paths.
    """

    def scale(places: Tensor) -> Tensor:
        return 1 + attention.attn_scale * ((places + 1) // attention.floor_scale).float().log1p()

    batch, _, length, _ = query.shape
    rank, ranks = (0, 1) if context_group is None else (context_group.rank(), context_group.size())
    assumed = torch.arange(length, device=query.device)
    places = (assumed + rank * length).expand(batch, -1)
    if bounds is not None:
        cu_seqlens, path_bounds = bounds
        places = places + ranks * length * torch.arange(batch, device=query.device)[:, None]
        starts = cu_seqlens[1:] - (path_bounds[1:] - path_bounds[:-1])  # as if the ancestors stood right before
        places = places - starts[torch.bucketize(places, cu_seqlens.long(), right=True) - 1]
    return (query * (scale(places) / scale(assumed))[:, None, :, None]).to(query.dtype)
