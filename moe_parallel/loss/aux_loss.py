"""The routers' own losses: transformers' load-balancing loss, over one micro-batch of all ranks, and the z-loss."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from moe_parallel.models.moe.structure import top_k_of
from moe_parallel.models.packing.apply import findings_of
from moe_parallel.models.wrappers import Model, unwrap


def aux_loss_share(model: Model, router_outputs: Sequence[Tensor], attention_mask: Tensor) -> Tensor:
    """Return `load_balancing_loss_share` of a model's `router_logits`, which in some families are probabilities."""
    base = unwrap(model)
    if findings_of(base).router_outputs == "probabilities":
        router_outputs = [each.clamp(min=torch.finfo(each.dtype).tiny).log() for each in router_outputs]
    return load_balancing_loss_share(router_outputs, attention_mask, top_k_of(base.config.get_text_config()))


def load_balancing_loss_share(router_logits: Sequence[Tensor], attention_mask: Tensor, top_k: int) -> Tensor:
    """Return this rank's term of the loss. The terms of all ranks, and their gradients, add up to the whole.

    The loss is `experts * sum(share of choices * mean probability)`, pooled over layers. The choices carry no
    gradient, so one all-reduce of their counts makes the rest local.
    """
    mask = attention_mask.to(router_logits[0].device, non_blocking=True).flatten().float()
    num_experts = router_logits[0].shape[-1]
    counts, probability = mask.new_zeros(num_experts + 1, dtype=torch.int64), mask.new_zeros(num_experts)
    real = mask.long()[:, None].expand(-1, top_k).flatten()
    for logits in router_logits:
        probabilities = logits.reshape(-1, num_experts).softmax(dim=-1, dtype=torch.float32)
        counts.scatter_add_(0, probabilities.topk(top_k).indices.flatten(), real)
        probability = probability + (probabilities * mask[:, None]).sum(0)
    counts[-1] = mask.long().sum() * len(router_logits)
    dist.all_reduce(counts)
    tokens = counts[-1].clamp(min=1)
    return num_experts * (counts[:-1] / tokens * probability / tokens).sum()


def summed_z_loss(router_logits: Sequence[Tensor], attention_mask: Tensor) -> Tensor:
    """ST-MoE's router z-loss, the squared logsumexp of a token's logits: the mean over layers, summed over tokens."""
    mask = attention_mask.to(router_logits[0].device, non_blocking=True).flatten()
    squares = [logits.float().logsumexp(-1).flatten().square() for logits in router_logits]
    return (torch.stack(squares).mean(0) * mask).sum()
