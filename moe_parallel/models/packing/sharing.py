"""Deciding which models and batches can share prefixes, and reducing a batch to the tokens that are then computed."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_parallel.data.examples import IGNORE
from moe_parallel.data.prefixes import FOREST, Forest, Sharing
from moe_parallel.errors import logger
from moe_parallel.models.attention.packed import attention_of, can_wrap_attention
from moe_parallel.models.packed_batch import PackedBatch
from moe_parallel.models.packing.adaptive_rope import longest_unscaled_in
from moe_parallel.models.packing.apply import cached_unsupported_reason, findings_of
from moe_parallel.models.patching import attached, override_attrs
from moe_parallel.models.recurrent.by_example import PACKING_KEYWORDS
from moe_parallel.models.vision import images_see_ahead
from moe_parallel.models.wrappers import pretrained_in, unwrap

# The inputs that have an entry for each token, in their last dimension.
_PER_TOKEN = ("input_ids", "position_ids", "mm_token_type_ids", "token_type_ids")
_OF_TEXT = {"input_ids", "labels", "position_ids", "attention_mask", *PACKING_KEYWORDS}

# From the lengths of a batch's examples to a row of integers for each of their tokens.
Marks = Callable[[list[int]], Tensor]


@dataclass(eq=False)
class _State:
    sharing: Sharing | None = None
    marks: Marks | None = None
    has_said_why_not: bool = False


def _state_of(model: nn.Module) -> _State:
    return attached(unwrap(pretrained_in(model)), _State)


def sharing_of(model: PreTrainedModel) -> Sharing:
    state = _state_of(model)
    state.sharing = state.sharing or Sharing(longest_unscaled_in(model))
    return state.sharing


def why_not_shared(model: PreTrainedModel, has_images: bool = False) -> str | None:
    """Return why the model cannot compute a shared prefix once, as the end of the sentence "The model ...", or None."""
    if reason := cached_unsupported_reason(model):
        return reason
    if not can_wrap_attention(model):
        return f"runs {attention_of(model)}, and not sdpa or eager attention"
    if has_images and images_see_ahead(model.config):
        return "lets an image's tokens see later ones"
    return findings_of(model).why_not_shared


def say_why_not_shared(model: nn.Module, reason: str) -> None:
    """Log once that shared prefixes are computed repeatedly. `reason` completes the sentence "The model ..."."""
    if not (state := _state_of(model)).has_said_why_not:
        state.has_said_why_not = True
        logger.info(
            f"The model {reason}, so a prefix that examples share is computed for each of them. The result is the same."
        )


@contextlib.contextmanager
def telling_apart(model: nn.Module, marks: Marks) -> Iterator[None]:
    """Within this context, share only tokens whose `marks` agree too."""
    with override_attrs({(_state_of(model), "marks"): marks}):  # type: ignore[dict-item]
        yield


class Shared(NamedTuple):
    """A batch whose shared prefixes are computed once."""

    forest: Forest
    inputs: dict[str, Any]  # of the model: one sequence of the computed tokens
    computed: Tensor  # for each token of the flattened batch, the computed token that stands for it

    @property
    def counts(self) -> Tensor:
        """How often each computed token occurs in the batch, as [1, tokens]."""
        return torch.from_numpy(self.forest.counts)[None]


def share(
    model: PreTrainedModel, batch: Mapping[str, Any], packed: PackedBatch | None, searches: bool
) -> Shared | None:
    """Return the batch with its prefixes shared, or None if it is to run as it is.

    A loader's batch brings its forest, and only the images that are computed. With `searches`, any other batch is
    searched for shared prefixes.
    """
    is_real = torch.ones(batch["labels"].shape, dtype=torch.bool, device="cpu")
    if (forest := batch.get(FOREST)) is None:
        if not searches or (is_real := _real_tokens(batch, packed)) is None:  # type: ignore[assignment]
            return None
        if batch.get("position_ids") is None:
            batch = {**batch, "position_ids": torch.arange(is_real.shape[1], device="cpu")[None]}
        if (forest := _search(model, batch, packed or PackedBatch.unpacked(is_real.shape), is_real)) is None:
            return None
    places = is_real.flatten().nonzero()[:, 0]
    kept = places[torch.from_numpy(forest.kept)]

    def computed_part(tensor: Tensor) -> Tensor:
        flat = tensor.expand(*tensor.shape[:-2], *is_real.shape).flatten(-2)
        return flat.index_select(-1, kept.to(tensor.device, non_blocking=True)).unsqueeze(-2)

    inputs = {
        name: computed_part(value) if name in _PER_TOKEN and value is not None else value
        for name, value in batch.items()
        if name not in (FOREST, "labels", "attention_mask", *PACKING_KEYWORDS)
    }
    return Shared(
        forest, inputs, places.new_zeros(is_real.numel()).index_copy_(0, places, torch.from_numpy(forest.index))
    )


def _real_tokens(batch: Mapping[str, Any], packed: PackedBatch | None) -> Tensor | None:
    """Return which tokens are no padding, or None unless the batch is packed, or padded on the right, or neither."""
    ids, labels, mask, positions = map(batch.get, ("input_ids", "labels", "attention_mask", "position_ids"))
    assert labels is not None
    if ids is None or ids.ndim != 2 or ids.shape != labels.shape or (positions is not None and positions.ndim != 2):
        return None
    if packed is None and any(batch.get(name) is not None for name in PACKING_KEYWORDS):
        return None
    if not (len(ids) > 1 or (packed and packed.has_several_in_a_sequence)):
        return None
    if mask is None:
        return torch.ones(ids.shape, dtype=torch.bool, device="cpu")
    if not isinstance(mask, Tensor) or mask.shape != ids.shape:
        return None
    if (mask := mask.cpu().bool()).all():
        return mask
    is_on_the_right = mask[:, 0].all() and (mask[:, :-1] >= mask[:, 1:]).all()
    return mask if is_on_the_right and packed is None and (labels.cpu()[~mask] == IGNORE).all() else None


def _search(model: PreTrainedModel, batch: Mapping[str, Any], packed: PackedBatch, is_real: Tensor) -> Forest | None:
    """Return the forest of the batch's examples, if sharing pays and the model can."""
    columns = [batch[name].cpu().expand(is_real.shape)[is_real][:, None] for name in ("input_ids", "position_ids")]
    lengths = torch.bincount(packed.example_numbers[is_real]).tolist()
    if marks := _state_of(model).marks:
        columns.append(marks(lengths))
    forest = sharing_of(model).forest_of(np.split(torch.cat(columns, 1).numpy(), np.cumsum(lengths[:-1], dtype=int)))
    if not forest.pays:
        return None
    others = [name for name, value in batch.items() if name not in _OF_TEXT and isinstance(value, Tensor)]
    if reason := why_not_shared(model) or (others and f"is given {others[0]} in a batch of your own"):
        say_why_not_shared(model, reason)
        return None
    return forest
