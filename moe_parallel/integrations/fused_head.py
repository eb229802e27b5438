"""Substituting `token_logprobs` where TRL asks a model for each token's log-probability."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import trl.trainer.utils
from transformers import PreTrainedModel

from moe_parallel.data.examples import IGNORE
from moe_parallel.errors import UsageError
from moe_parallel.loss.logprobs import Scores, score_tokens
from moe_parallel.loss.routers import RouterLossWeights, add_router_losses
from moe_parallel.models.patching import wrap_method
from moe_parallel.models.wrappers import unwrap
from moe_parallel.state import get_state

# With any of these, TRL's own head runs. It is exact too, but computes the padding and needs the whole weight.
_ONLY_IN_TRL = ("shift_labels", "support_ids", "score_ids", "router_aux_loss_coef", "num_items_in_batch")


def use_token_logprobs(trainer: Any, temperature: float = 1.0, is_its_own_reference: bool = True) -> None:
    """Replace TRL's fused head with `token_logprobs` in the trainer's model and in any reference model.

    Call this after TRL has added its own fused head. TRL asks a reference for no statistics, so none are computed for
    one. A model that `is_its_own_reference` acts as the reference in the forward passes of training that have no
    gradients.
    """

    def is_measured() -> bool:
        return not is_its_own_reference or torch.is_grad_enabled() or not trainer.model.training

    score = functools.partial(score_tokens, temperature=temperature, share_prefixes=trainer.shares_prefixes)
    _replace_fused_head(unwrap(trainer.model), score, is_measured)
    if (reference := getattr(trainer, "ref_model", None)) is not None:
        _replace_fused_head(unwrap(reference), score, lambda: False)


def _replace_fused_head(base: PreTrainedModel, score: Callable[..., Scores], is_measured: Callable[[], bool]) -> None:
    wrap_method(base, "forward", _forward, base, score, is_measured)


def _forward(
    theirs: Callable[..., Any],
    base: PreTrainedModel,
    score: Callable[..., Scores],
    is_measured: Callable[[], bool],
    *args: Any,
    fused_lm_head: bool = False,
    **kwargs: Any,
) -> Any:
    if not fused_lm_head:
        return theirs(*args, **kwargs)
    batch = {name: value for name, value in kwargs.items() if value is not None}
    if args or not batch.keys().isdisjoint(_ONLY_IN_TRL):
        if get_state(base).layout.loss_parallel:
            raise UsageError("This batch needs TRL's own loss, which gathers the head. Leave loss_parallel out.")
        return theirs(*args, fused_lm_head=True, **kwargs)
    balances = bool(batch.pop("output_router_logits", False))
    scores = score(base, batch, wants_statistics=is_measured(), router_logits=balances, forward=theirs)
    is_target = (batch["labels"][:, 1:] != IGNORE).to(scores.logprobs.device)
    # FSDP2 hooks the root's backward on its outputs, and an in-place change of a view would drop that hook.
    fields: dict[str, Any] = {"log_probs": scores.logprobs.clone(), "label_mask": is_target}
    if statistics := scores.statistics:
        fields |= {"entropy": statistics.entropy, "log_sum_sq_probs": statistics.log_sum_of_squares}
        fields |= {"mean_logits": statistics.mean_logit, "is_top1": statistics.is_likeliest}
    loss = -scores.logprobs.sum() / is_target.sum().clamp(min=1)
    if balances:
        weights = RouterLossWeights.in_config(base)
        loss, fields["aux_loss"], _ = add_router_losses(loss, base, scores.router_logits, scores.router_mask, weights)
    return trl.trainer.utils.FusedCausalLMOutput(loss=loss, **fields)
