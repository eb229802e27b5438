"""Choosing the existing tokens whose embedding and output head rows train together with a run's adapters."""

import dataclasses
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import gather_objects, get_rank
from moe_parallel.errors import UsageError, logger, some
from moe_parallel.lora.targets import is_named
from moe_parallel.lora.token_rows import TOKEN_ROWS
from moe_parallel.lora.untrained_tokens import untrained_tokens
from moe_parallel.options.lora import LoraOptions
from moe_parallel.pretrained.build import build
from moe_parallel.pretrained.spec import ModelSpec
from moe_parallel.train.data.reader import Data
from moe_parallel.train.model.adapters import split_names

# A row has to move by about its own size, and an adapter's weights by a small share of theirs.
_RATE_FACTOR = 30


def trainable_tokens(options: LoraOptions, spec: ModelSpec, data: Data) -> list[int]:
    """Return the ids of the tokens whose rows train beside the adapters. All ranks call it.

    They are the tokens that the options name, or else the untrained tokens among the targets.
    """
    adapter = spec.adapter
    tokenizer, named = data.tokenizer, options.lora_trainable_tokens
    if not options.trains_adapters or named == ("none",):
        return []
    with raise_on_all_ranks():
        if named and adapter:
            raise UsageError(
                "--lora_trainable_tokens is set, but the adapter's own config sets which parameters train. Merge the "
                "adapter with moe-parallel export, and train the merged model."
            )
        found = sorted({_token_id(token, tokenizer) for token in named or ()})
        if not named and get_rank() == 0:
            found = _find_untrained(options, spec, data)
        if adapter and found:
            raise UsageError(
                f"The data trains {_listed(found, tokenizer)}, which the model has never learned to write, and the "
                "adapter has no embedding rows for such tokens. Merge the adapter with moe-parallel export, and train "
                "the merged model. To continue without those rows, pass --lora_trainable_tokens none."
            )
    if found:
        why = "" if named else ", because the base model has never learned to write them"
        logger.info(
            f"The embedding and output head rows of {_listed(found, tokenizer)} train too{why}. vLLM and SGLang cannot "
            "load an adapter with such rows, so serve the merged model (--merge_lora). --lora_trainable_tokens none "
            "turns this off."
        )
    return gather_objects(found)[0]


def rate_of_rows(options: LoraOptions, peak_learning_rate: float) -> dict[str, float]:
    """Return the entry of --learning_rates that the tokens' rows get by default."""
    return {} if options.lora_trainable_tokens == ("none",) else {TOKEN_ROWS: _RATE_FACTOR * peak_learning_rate}


def _find_untrained(options: LoraOptions, spec: ModelSpec, data: Data) -> list[int]:
    if not data.added_targets or data.tokenizer is None:
        return []
    model, adapter = build(dataclasses.replace(spec, new_tokens=())), spec.adapter
    head = next(key for key, module in model.named_modules() if module is model.get_output_embeddings())
    named = split_names([*(options.lora_target_modules or ()), *(options.lora_modules_to_save or ())])
    stored = [key for key in adapter.tensors if TOKEN_ROWS not in key] if adapter else []
    if is_named(head, named) or any(f".{head}." in key for key in stored):
        return []  # the whole head trains, or has an adapter
    has_rows = adapter.trained_tokens if adapter else set()
    return untrained_tokens(model, spec.configs, {*data.added_targets} - has_rows, data.tokenizer.added_tokens_decoder)


def _token_id(token: str, tokenizer: PreTrainedTokenizerBase | None) -> int:
    ids = tokenizer.encode(token, add_special_tokens=False) if tokenizer is not None else []
    if token.isascii() and token.isdigit():
        return int(token)
    if len(ids) != 1:
        raise UsageError(
            f"--lora_trainable_tokens has {token!r}, which is not one token of the model. Give a token or its id, or "
            "add a new one with --add_special_tokens."
        )
    return ids[0]


def _listed(tokens: Sequence[int], tokenizer: PreTrainedTokenizerBase | None) -> str:
    return some(
        ((tokenizer is not None and tokenizer.convert_ids_to_tokens(token)) or f"token {token}" for token in tokens), 8
    )
