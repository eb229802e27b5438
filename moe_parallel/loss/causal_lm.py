"""A causal language model's loss, computed inside its own forward with no full logits.

The model runs as it is, but its head only notes its input and returns a few probe logits, which show what the model
does to logits. The loss is then computed in a hook on the root module, before FSDP2 lets go of the head's weight.
"""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from moe_parallel.data.shapes import IGNORE
from moe_parallel.distributed.collectives import local_chunk
from moe_parallel.distributed.layout import target_share
from moe_parallel.distributed.meshes import meshes_of
from moe_parallel.errors import UsageError
from moe_parallel.loss.cross_entropy import chunked_cross_entropy
from moe_parallel.loss.logit_transform import LogitTransform, fit_transform, probe_logits
from moe_parallel.models.attention import example_starts, packed_attention
from moe_parallel.models.patching import override_attrs
from moe_parallel.models.wrappers import unwrap

_TRANSFORMS: WeakKeyDictionary[nn.Module, LogitTransform] = WeakKeyDictionary()


def causal_lm_loss(model: nn.Module, batch: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Return the summed cross-entropy of this rank's targets, and their count.

    `batch` holds unshifted `labels`, with -100 where there is no loss, and the model's inputs. It is moved to the
    model's device. Leave it on the CPU, and finding the targets costs no host sync.

    Where `position_ids` start anew within a row, a new example starts, which does not see the one before it.

    Under a tensor or context degree, the ranks that have the same batch each return a part of its loss and its count.
    """
    loss, count, _ = forward_with_loss(model, batch, router_logits=False)
    return loss, count


def model_inputs(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Our own batches are padded on the right, where no real token looks. With no mask, attention is plainly causal."""
    return {name: tensor for name, tensor in batch.items() if name != "attention_mask"}


def forward_with_loss(model: Any, batch: Mapping[str, Any], router_logits: bool) -> tuple[Tensor, Tensor, Any]:
    """`causal_lm_loss`, and each MoE layer's router logits if they are asked for."""
    if "labels" not in batch:
        raise UsageError("The batch has no labels. Give a copy of input_ids, with -100 where there is to be no loss.")
    head = model.get_output_embeddings()
    device, vocab_size = head.weight.device, head.weight.shape[0]
    labels, starts = batch["labels"], example_starts(batch)
    if starts is not None:
        labels = labels.masked_fill(starts.to(labels.device), IGNORE)
    shifted = F.pad(labels[..., 1:], (0, 1), value=IGNORE).flatten()
    positions = (shifted != IGNORE).nonzero()[:, 0]
    positions, own = _own_targets(model, positions)
    count = shifted.new_full((), own, device=device)
    positions, targets = (t.to(device, non_blocking=True) for t in (positions, shifted[positions].long()))

    inputs = {k: v.to(device, non_blocking=True) if isinstance(v, Tensor) else v for k, v in batch.items()}
    inputs.update(labels=None, use_cache=False, return_dict=True)
    if router_logits or getattr(model.config, "output_router_logits", False):
        inputs["output_router_logits"] = router_logits
    head_forward, noted = head.forward, []

    def note_input(hidden: Tensor) -> Tensor:
        noted.append(hidden)
        return hidden.new_zeros(1, 1, vocab_size) if model in _TRANSFORMS else probe_logits(vocab_size, device)

    def add_loss(module: nn.Module, args: Any, output: Any) -> tuple[Tensor, Any]:
        if len(noted) != 1 or noted[0].shape[:-1].numel() != len(shifted):
            raise UsageError("The labels do not line up with the positions that the model predicts. Give one for each.")
        if model not in _TRANSFORMS:
            _TRANSFORMS[model] = fit_transform(output.logits, vocab_size)

        def loss(hidden: Tensor) -> Tensor:
            return chunked_cross_entropy(head, head_forward, hidden, targets, _TRANSFORMS[model], vocab_size)

        # Through the head's own call, in case it is an FSDP2 unit of its own.
        with override_attrs({(head, "forward"): loss}):
            return head(noted.pop().flatten(0, -2).index_select(0, positions)), output.get("router_logits")

    with (
        packed_attention(unwrap(model), starts, device) as packing,
        override_attrs({(head, "forward"): note_input}),
        model.register_forward_hook(add_loss, prepend=True),
    ):
        loss, logits = model(**inputs | packing)
    return loss, count, logits


def _own_targets(model: nn.Module, positions: Tensor) -> tuple[Tensor, int]:
    """The ranks that have the same batch share out its targets. Return this rank's, and how many it is to count."""
    if (meshes := meshes_of(model)) is None:
        return positions, len(positions)
    part, parts = target_share(meshes.layout, dist.get_rank())
    positions = positions.tensor_split(parts)[part]
    if not meshes.layout.loss_parallel:
        return positions, len(positions)
    return positions, len(range(len(positions))[local_chunk(len(positions), meshes.groups["tensor"])])
