"""What an export takes from its source: the tensors that training has not changed, and those that it never loaded.

Whether a tensor has changed is decided by its values. `requires_grad` is not enough: a learning rate of 0 leaves a
trainable tensor unchanged, and a user's loop may write to a frozen one.
"""

import functools
import math

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_parallel.distributed.finite import require_finite
from moe_parallel.distributed.shards import Box
from moe_parallel.export.rounding import Place, Rounder
from moe_parallel.models.vocabulary import token_layers, vocabulary_size
from moe_parallel.pretrained.keys import KeyMap
from moe_parallel.pretrained.load import is_draft_layer
from moe_parallel.pretrained.origin import Origin
from moe_parallel.pretrained.pieces import Piece
from moe_parallel.pretrained.quantized.tensors import FLOATS
from moe_parallel.pretrained.weights import HFWeights

_ELEMENTS_AT_A_TIME = 2**22


def stored_otherwise(checkpoint: HFWeights, dtypes: dict[str, torch.dtype]) -> dict[str, torch.dtype]:
    """Return the source's dtype for each key that it stores as plain floats of another dtype than in `dtypes`."""
    plain = [key for key in dtypes if key in checkpoint.files and key not in checkpoint.quantized]
    stored = {key: FLOATS.get(checkpoint.header(key)[1], dtypes[key]) for key in plain}
    return {key: dtype for key, dtype in stored.items() if dtype != dtypes[key]}


def source_if_unchanged(checkpoint: HFWeights, key: str, tensor: Tensor) -> Tensor:
    """Return the source's tensor if loading it gives `tensor`, and else `tensor`."""
    if checkpoint.shape(key) != tensor.shape:
        return tensor
    stored = checkpoint.read(key)  # which maps it, so a trained tensor costs only its first part
    parts = zip(*(each.flatten().split(_ELEMENTS_AT_A_TIME) for each in (stored, tensor)), strict=True)
    return stored.clone() if all(torch.equal(old.to(new), new) for old, new in parts) else tensor


def with_change(source: Tensor, current: Tensor, *dtypes: torch.dtype) -> Tensor:
    """Return the `source` plus the change that has led to the `current` weights since loading. Both are in fp32.

    The `dtypes` are those that the weights have been cast to since. Their rounding does not count as part of the
    change.
    """
    return source + (current - functools.reduce(Tensor.to, dtypes, source))


def in_source_dtype(checkpoint: HFWeights, key: str, tensor: Tensor, rounder: Rounder) -> Tensor:
    """Return a tensor in the dtype that the source has for its key, with its change since loading kept."""
    stored = checkpoint.read(key)
    if stored.shape != tensor.shape or not stored.numel():
        return tensor.to(stored.dtype)
    out = stored.clone()
    rows_out, rows_in = (each.reshape(-1, *each.shape[-1:] or [1]) for each in (out, tensor))
    for rows in rounder.strips(*rows_out.shape):
        if not torch.equal(rows_out[rows].to(rows_in), rows_in[rows]):
            base = rows_out[rows].float()
            tuned = with_change(base, rows_in[rows].to(base), tensor.dtype)
            require_finite({key: tuned.to(out.dtype)}, "The model")
            rounder.round_into(rows_out[rows], Place(key, rows.start), base, tuned)
    return out


def with_copies(model: PreTrainedModel, tensors: dict[str, Tensor], keys: KeyMap, origin: Origin) -> KeyMap:
    """Return a key map that writes the source's copies of the embedding and the head from the model's current weights.

    A multi-token-prediction head, for example, may hold such copies.
    """
    checkpoint, pieces, carried = origin.checkpoint, dict(keys.pieces), []
    originals = _token_keys(model, origin)
    for key in keys.unused:
        equal = [name for name, original in originals.items() if _are_equal(checkpoint, key, original)]
        if not equal:
            carried.append(key)
            continue
        # Where the source ties the two, only the key says which of them this is.
        name = next((name for name in equal if ("head" in name) == ("head" in key)), equal[0])
        shape = tuple(tensors[name].shape)
        pieces[name] = [*pieces.get(name, ()), Piece(key, name, Box.whole(shape), shape)]
    return KeyMap(pieces, keys.conversions, carried)


def with_vocabulary_of(model: PreTrainedModel, origin: Origin, key: str, tensor: Tensor) -> Tensor:
    """Resize a multi-token-prediction head's own embedding or output head to the model's vocabulary.

    New rows are the mean of the existing rows. Any other tensor is returned unchanged.
    """
    if tensor.ndim != 2 or not is_draft_layer(key, model):
        return tensor
    for original in _token_keys(model, origin).values():
        if origin.checkpoint.shape(original) == tensor.shape:
            count = vocabulary_size(model.config)
            if count <= len(tensor):
                return tensor[:count]
            mean = tensor.mean(0, dtype=torch.float32).to(tensor.dtype)
            return torch.cat([tensor, mean.expand(count - len(tensor), -1)])
    return tensor


def _token_keys(model: PreTrainedModel, origin: Origin) -> dict[str, str]:
    """Return the source's keys for the weights of the embedding and the head. Tied weights may share one key."""
    names, pieces = [f"{layer}.weight" for layer in token_layers(model)], origin.keys.pieces
    stored = {name: pieces[name][0].key for name in names if name in pieces}
    return {name: stored.get(name) or next(iter(stored.values())) for name in names} if stored else {}


def _are_equal(checkpoint: HFWeights, first: str, second: str) -> bool:
    if (shape := checkpoint.shape(first)) != checkpoint.shape(second):
        return False
    step = max(1, _ELEMENTS_AT_A_TIME // math.prod(shape[1:]))
    boxes = (Box.whole((min(step, shape[0] - row), *shape[1:])).moved(0, row) for row in range(0, shape[0], step))
    return all(torch.equal(*(checkpoint.read(key, box).float() for key in (first, second))) for box in boxes)
