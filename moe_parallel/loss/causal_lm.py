"""A causal language model's loss, computed from the hidden states at its output head."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from moe_parallel.loss.cross_entropy import summed_cross_entropy
from moe_parallel.loss.head import reduce_at_head


def causal_lm_loss(model: nn.Module, batch: Mapping[str, Any], *, share_prefixes: bool = True) -> tuple[Tensor, Tensor]:
    """Run the model on a batch, and return the summed cross-entropy of this rank's targets and their count.

    The loss is computed in chunks, so the full logits are never stored. Under tensor or context parallelism, each of
    the ranks that share a batch returns a part of that batch's loss and a part of its count.

    Args:
        model: A causal language model.
        batch: The model's inputs, and `labels` that are not shifted and hold -100 where there is to be no loss. The
            batch is moved to the model's device. If you leave it on the CPU, finding the targets needs no host sync. To
            pack several examples into one sequence, restart `position_ids` at each example. An example then does not
            attend to the examples before it.
        share_prefixes: If several examples start with the same tokens, compute that prefix only once. The result is the
            same.

    Returns:
        The sum of the targets' losses, and the number of targets.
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
