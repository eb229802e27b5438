"""The routers' own losses: transformers' load-balancing loss, over one micro-batch of all ranks, and the z-loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from moe_parallel.loss.causal_lm import normalize_loss
from moe_parallel.models.moe.structure import top_k_of
from moe_parallel.models.packing.apply import findings_of
from moe_parallel.models.wrappers import Model, unwrap


@dataclass(frozen=True, kw_only=True)
class RouterLossWeights:
    """How the routers' losses of one micro-batch on one rank enter that rank's loss."""

    aux_coef: float | None = None  # with None, the auxiliary loss is not computed
    z_coef: float = 0.0
    micro_batches: int = 1  # over which the auxiliary loss is averaged
    num_tokens: Tensor | int = 0  # over which the z-loss is averaged
    ranks_are_averaged: bool = False  # as under a trainer. Otherwise the ranks' losses add up to the whole.

    @classmethod
    def in_config(cls, model: PreTrainedModel, micro_batches: int = 1) -> "RouterLossWeights":
        """Return the weights for a trainer, which takes the coefficient from the model's config."""
        coefficient = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
        return cls(aux_coef=coefficient, micro_batches=micro_batches, ranks_are_averaged=True)


class WithRouterLosses(NamedTuple):
    total: Tensor
    aux_loss: Tensor  # before its coefficient, as is the z-loss
    z_loss: Tensor


def add_router_losses(
    loss: Tensor, model: Model, outputs: Sequence[Tensor] | None, mask: Tensor | None, weights: RouterLossWeights
) -> WithRouterLosses:
    """Add this rank's share of the routers' losses to its `loss`. All ranks call it.

    `outputs` are the model's `router_logits`, and `mask` says how often each of their tokens occurs: 0 for padding,
    and more than 1 for a token that examples share.
    """
    aux_loss = z_loss = torch.zeros_like(loss)
    if not outputs:
        return WithRouterLosses(loss, aux_loss, z_loss)
    mask = torch.ones(outputs[0].shape[:-1]) if mask is None else mask
    if weights.aux_coef is not None:
        aux_loss = _aux_loss_share(unwrap(model), outputs, mask) / weights.micro_batches
        aux_loss = aux_loss * dist.get_world_size() if weights.ranks_are_averaged else aux_loss
        loss = loss + weights.aux_coef * aux_loss
    if weights.z_coef:
        z_loss = normalize_loss(summed_z_loss(outputs, mask), weights.num_tokens)
        loss = loss + weights.z_coef * z_loss
    return WithRouterLosses(loss, aux_loss, z_loss)


def _aux_loss_share(base: PreTrainedModel, outputs: Sequence[Tensor], attention_mask: Tensor) -> Tensor:
    """Return `load_balancing_loss_share` of a model's `router_logits`, which in some families are probabilities."""
    if findings_of(base).router_outputs == "probabilities":
        outputs = [each.clamp(min=torch.finfo(each.dtype).tiny).log() for each in outputs]
    return load_balancing_loss_share(outputs, attention_mask, top_k_of(base.config.get_text_config()))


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
    """Return ST-MoE's z-loss, the squared logsumexp of router logits, averaged over layers and summed over tokens."""
    mask = attention_mask.to(router_logits[0].device, non_blocking=True).flatten()
    squares = [logits.float().logsumexp(-1).flatten().square() for logits in router_logits]
    return (torch.stack(squares).mean(0) * mask).sum()
