"""PEFT's `trainable_token_indices`: some tokens' rows train, and the rest of the embedding and the head stay frozen.

PEFT's own forward copies the whole weight to put the rows in. Ours corrects the layer's output, which also works where
that weight is split.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_parallel.distributed.shards import fill_from
from moe_parallel.errors import UsageError, either, some
from moe_parallel.lora.targets import is_named
from moe_parallel.models.build import materialize, retype
from moe_parallel.models.patching import override_attrs, wrap_forward
from moe_parallel.models.vocabulary import rows_within, token_layers, vocabulary_size
from moe_parallel.models.wrappers import ADAPTER, Model, base_tensors, unwrap
from moe_parallel.pretrained.load import read_rows
from moe_parallel.pretrained.spec import provenance_of
from moe_parallel.state import ShardedState, get_state

TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # what follows a layer's name in an adapter's key


def indices_for(
    model: PreTrainedModel, tokens: Collection[int], modules_to_save: Sequence[str]
) -> dict[str, list[int]] | None:
    """Return the `trainable_token_indices` that train these tokens' rows in every layer that is not trained whole."""
    if not (ids := sorted(tokens)):
        return None
    layers = token_layers(model)
    names = [name for name in layers if not is_named(name, modules_to_save)]
    if _is_tied(model) and _name_of(model, model.get_input_embeddings()) in names:
        names = [name for name in names if layers[name] is not model.get_output_embeddings()]  # PEFT ties its rows
    return {_leaf(name): ids for name in names} or None


def checked_indices(model: PreTrainedModel, config: LoraConfig, adapted: Sequence[str]) -> dict[str, list[int]] | None:
    """Validate the config's `trainable_token_indices`, and return them by the last component of each layer's name.

    That component is the same in a release's own class and in its text-only class.
    """
    if not (given := config.trainable_token_indices):
        return None
    layers, size = {_leaf(name): name for name in token_layers(model)}, vocabulary_size(model.config)
    embedding, head = (
        _name_of(model, layer) for layer in (model.get_input_embeddings(), model.get_output_embeddings())
    )
    by_layer = {
        _leaf(name): list(ids) for name, ids in (given if isinstance(given, dict) else {embedding: given}).items()
    }
    if unknown := by_layer.keys() - layers.keys():
        raise UsageError(f"trainable_token_indices names {some(sorted(unknown))}. Name {either(layers)}.")
    for ids in by_layer.values():
        if not ids or len(set(ids)) < len(ids) or not all(0 <= token < size for token in ids):
            raise UsageError(
                f"trainable_token_indices has {some(map(str, ids)) or 'no id'}. Give each token id once, from 0 to "
                f"{size - 1}. For a higher id, resize the embedding first."
            )
    wrapped = [layers[leaf] for leaf in by_layer]
    if _is_tied(model) and {embedding, head} & set(wrapped):
        wrapped += [embedding, head]
        if _leaf(embedding) not in by_layer or by_layer.pop(_leaf(head), None) not in (
            None,
            by_layer[_leaf(embedding)],
        ):
            raise UsageError(
                f"{head} is tied to {embedding}, so the same tokens' rows must train in both. Train both whole, as "
                "modules_to_save, or neither."
            )
    if both := [name for name in wrapped if name in adapted or is_named(name, config.modules_to_save or ())]:
        raise UsageError(
            f"Some tokens' rows of {both[0]} are trainable, so that layer cannot also be a LoRA target or a module to "
            f"save. Remove it from target_modules and modules_to_save, or train both {_leaf(embedding)} and "
            f"{_leaf(head)} whole, as modules_to_save."
        )
    return by_layer


def trained_rows(model: Model) -> dict[str, tuple[list[int], Tensor]]:
    """Return the ids and the rows of the trainable tokens, keyed by the name of the weight that the rows belong to."""
    return {
        f"{name}.weight": (layer.token_indices[ADAPTER], layer.trainable_tokens_delta[ADAPTER])
        for name, layer in _token_adapters(unwrap(model)).items()
    }


def apply_token_rows(model: PreTrainedModel, float32: bool) -> None:
    """Replace the forward of PEFT's trainable-token layers with ours. Call this after PEFT has wrapped the layers."""
    for name, layer in _token_adapters(model).items():
        layer.trainable_tokens_original.clear()  # only PEFT's unmerge reads them
        rows = layer.trainable_tokens_delta[ADAPTER]
        retype(rows, torch.promote_types(rows.dtype, torch.float32) if float32 else rows.dtype)
        forward = _embed if isinstance(layer.base_layer, nn.Embedding) else _logits
        wrap_forward(layer, forward, model.get_submodule(name), get_state(model))


@torch.no_grad()
def init_token_rows(model: Model, device: torch.device) -> None:
    """Copy the base weight's rows, which every rank reads from the checkpoint, into token rows on the meta device."""
    origin, weights = provenance_of(model).origin, base_tensors(model)
    for name, (ids, rows) in trained_rows(model).items():
        if origin and rows.is_meta and name in origin.keys.targets():
            values = read_rows(unwrap(model), origin, name, ids, torch.empty(rows.shape, dtype=weights[name].dtype))
            materialize(rows, device)
            fill_from(rows, values)


def _embed(merged: Callable[..., Tensor], wrapper: Any, state: ShardedState, ids: Tensor) -> Tensor:
    table = wrapper.token_adapter.base_layer
    found = table(ids)
    row_ids, rows = rows_within(wrapper, 0, table.num_embeddings)
    if not row_ids:
        return found
    known, order = torch.tensor(row_ids).to(ids.device, non_blocking=True).sort()
    place = torch.searchsorted(known, ids.long().contiguous()).clamp(max=len(row_ids) - 1)
    padding = row_ids.index(table.padding_idx) if table.padding_idx in row_ids else None
    # Through the table's own forward, which may scale what it finds.
    with override_attrs({(table, "weight"): rows.to(found.dtype), (table, "padding_idx"): padding}):
        trained = type(table).forward(table, order[place])
    return trained.where((known[place] == ids)[..., None], found)


def _logits(merged: Callable[..., Tensor], wrapper: Any, state: ShardedState, hidden: Tensor) -> Tensor:
    """Return the logits with the trainable tokens' columns recomputed from their rows.

    Under `loss_parallel`, the result has only this rank's columns of the vocabulary.
    """
    head, start = wrapper.token_adapter.base_layer, state.vocab_shard.start if state.vocab_shard else 0
    logits = head(hidden)
    if wrapper.token_adapter.disable_adapters:
        return logits
    row_ids, rows = rows_within(wrapper, start, logits.shape[-1])
    columns = torch.tensor(row_ids, dtype=torch.long).to(logits.device, non_blocking=True)
    bias = None if head.bias is None else head.bias[columns + start].to(hidden.dtype)
    return logits.index_copy(-1, columns, F.linear(hidden, rows.to(hidden.dtype), bias).to(logits.dtype))


def _token_adapters(model: nn.Module) -> dict[str, Any]:
    return {
        name: each.token_adapter for name, each in model.named_modules() if isinstance(each, TrainableTokensWrapper)
    }


def _is_tied(model: PreTrainedModel) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def _name_of(model: nn.Module, layer: nn.Module | None) -> str:
    return next((name for name, module in model.named_modules() if module is layer), "")


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
