"""`token_logprobs` in the place where TRL asks a model for each token's log-probability."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import trl.trainer.utils

from moe_parallel.data.examples import IGNORE
from moe_parallel.errors import UsageError
from moe_parallel.integrations.aux_loss import pooled_aux_loss
from moe_parallel.loss.logprobs import score_tokens
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.state import get_state

# With any of these, TRL's own head runs. It is exact too, but computes the padding and needs the whole weight.
_ONLY_IN_TRL = ("shift_labels", "support_ids", "score_ids", "router_aux_loss_coef", "num_items_in_batch")


def use_token_logprobs(trainer: Any, temperature: float = 1.0, is_its_own_reference: bool = True) -> None:
    """After TRL has added its own fused head to the trainer's model and to any reference.

    TRL asks a reference for no statistics. A model that is its own serves as one in a training's forwards with no
    gradients.
    """

    def is_measured() -> bool:
        return not is_its_own_reference or torch.is_grad_enabled() or not trainer.model.training

    _replace_fused_head(trainer.model, temperature, is_measured)
    if (reference := getattr(trainer, "ref_model", None)) is not None:
        _replace_fused_head(reference, temperature, lambda: False)


def _replace_fused_head(model: Model, temperature: float, is_measured: Callable[[], bool]) -> None:
    base = unwrap(model)
    theirs: Callable[..., Any] = base.forward

    @functools.wraps(type(base).forward)  # `generate` checks its arguments against the signature
    def forward(self: Any, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        if not fused_lm_head:
            return theirs(*args, **kwargs)
        batch = {name: value for name, value in kwargs.items() if value is not None}
        if args or not batch.keys().isdisjoint(_ONLY_IN_TRL):
            if get_state(base).layout.loss_parallel:
                raise UsageError("This batch needs TRL's own loss, which gathers the head. Leave loss_parallel out.")
            return theirs(*args, fused_lm_head=True, **kwargs)
        balances = bool(batch.pop("output_router_logits", False))
        scores = score_tokens(
            base, batch, temperature, wants_statistics=is_measured(), router_logits=balances, forward=theirs
        )
        is_target = (batch["labels"][:, 1:] != IGNORE).to(scores.logprobs.device)
        fields: dict[str, Any] = {"log_probs": scores.logprobs, "label_mask": is_target}
        if statistics := scores.statistics:
            fields |= {"entropy": statistics.entropy, "log_sum_sq_probs": statistics.log_sum_of_squares}
            fields |= {"mean_logits": statistics.mean_logit, "is_top1": statistics.is_likeliest}
        loss = -scores.logprobs.sum() / is_target.sum().clamp(min=1)
        if balances:
            logits, mask = scores.router_logits, scores.router_mask
            fields["aux_loss"] = pooled_aux_loss(base, logits, mask) if logits else loss.new_zeros(())
            loss = loss + getattr(base.config.get_text_config(), "router_aux_loss_coef", 0.0) * fields["aux_loss"]
        return trl.trainer.utils.FusedCausalLMOutput(loss=loss, **fields)

    base.forward = types.MethodType(forward, base)
