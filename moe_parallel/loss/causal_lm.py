"""A causal language model's loss: the cross-entropy of the hidden states at its head."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from moe_parallel.loss.cross_entropy import summed_cross_entropy
from moe_parallel.loss.head import reduce_at_head


def causal_lm_loss(model: nn.Module, batch: Mapping[str, Any], *, share_prefixes: bool = True) -> tuple[Tensor, Tensor]:
    """Return the summed cross-entropy of this rank's targets, and their count.

    `batch` holds unshifted `labels`, with -100 where there is no loss, and the model's inputs. It is moved to the
    model's device. Leave it on the CPU, and finding the targets costs no host sync.

    Where `position_ids` start anew within a sequence, a new example starts, which does not see the one before it.

    Under a tensor or context degree, the ranks that have the same batch each return a part of its loss and its count.

    Args:
        share_prefixes: compute a start that several examples have in common once, with the same result.
    """
    reduced = reduce_at_head(model, batch, summed_cross_entropy, share_prefixes=share_prefixes)
    return reduced.value, reduced.num_targets


def normalize_loss(summed: Tensor, num_targets: Tensor | int) -> Tensor:
    """Return this rank's share of the mean loss. `num_targets` counts the targets of all ranks, and may be 0."""
    return summed / (num_targets.clamp(min=1) if isinstance(num_targets, Tensor) else max(num_targets, 1))


def model_inputs(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the batch without its attention mask, so that attention is plainly causal.

    Our own batches are padded on the right, so no real token attends to the padding.
    """
    return {name: tensor for name, tensor in batch.items() if name != "attention_mask"}
