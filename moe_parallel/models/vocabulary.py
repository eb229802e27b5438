"""Finding the layers that have a row for each token, growing the vocabulary, and reading trainable token rows."""

from collections.abc import Sequence
from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from moe_parallel.distributed.local_weights import to_local_weight
from moe_parallel.errors import UsageError, some
from moe_parallel.models.layers import find_towers
from moe_parallel.models.wrappers import ADAPTER, base_name


def vocabulary_size(config: PretrainedConfig, new_tokens: Sequence[int] = ()) -> int:
    return max([getattr(config.get_text_config(), "vocab_size", 0), *(token + 1 for token in new_tokens)])


def grow_vocabulary(config: PretrainedConfig, new_tokens: Sequence[int]) -> tuple[int, ...]:
    """Grow the config's vocabulary if its spare rows do not hold the new ids. Return those ids and all added rows."""
    before, after = vocabulary_size(config), vocabulary_size(config, new_tokens)
    for part in (config, config.get_text_config()):
        for name in ("vocab_size", "vocab_size_per_layer_input"):
            if vars(part).get(name) == before:
                setattr(part, name, after)
    return tuple(sorted({*new_tokens, *range(before, after)}))


def require_growable(model: PreTrainedModel) -> None:
    """Refuse a model that has an integer table with a row for each token, which cannot be extended.

    DeepSeek-V4's first layers look up a token's experts in such a table.
    """
    size, tensors = vocabulary_size(model.config), model.state_dict().items()
    if tables := [name for name, tensor in tensors if tensor.shape[:1] == (size,) and not tensor.is_floating_point()]:
        raise UsageError(
            f"The model's vocabulary cannot grow, since the table {some(tables, 1)} has an entry for each token, and "
            "a new token's entry cannot be derived. Add fewer tokens, or use tokens that the tokenizer has reserved."
        )


def token_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the embedding, any other per-token table, and the head, by their names without adapters."""
    size, head = vocabulary_size(model.config), model.get_output_embeddings()
    in_towers = {module for tower in find_towers(model) for module in tower.modules()}
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        is_table = isinstance(module, nn.Embedding) and module.num_embeddings == size and module not in in_towers
        if is_table or module is head:
            found.setdefault(base_name(name), module)
    return found


def without_token_rows(layer: nn.Module) -> Any:
    """Return the base layer inside PEFT's trainable-tokens wrapper. The wrapper's own `weight` is a merged copy."""
    return layer.token_adapter.base_layer if isinstance(layer, TrainableTokensWrapper) else layer


def rows_within(layer: nn.Module, start: int, count: int) -> tuple[tuple[int, ...], Tensor]:
    """Return the trainable token rows among the `count` rows from `start`: their ids minus `start`, and values."""
    if not isinstance(layer, TrainableTokensWrapper) or layer.token_adapter.disable_adapters:
        return (), torch.empty(0)
    ids = layer.token_adapter.token_indices[ADAPTER]
    numbers = [number for number, token in enumerate(ids) if start <= token < start + count]
    rows = to_local_weight(layer.token_adapter.trainable_tokens_delta[ADAPTER])
    if len(numbers) < len(ids):
        rows = rows.index_select(0, torch.tensor(numbers, dtype=torch.long).to(rows.device, non_blocking=True))
    return tuple(ids[number] - start for number in numbers), rows
