"""Adding the adapters that a run's LoRA options describe."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from peft import LoraConfig

from moe_parallel.adapters import add_adapters
from moe_parallel.errors import UsageError, either, logger, some, warn
from moe_parallel.lora.kinds import targets_of
from moe_parallel.lora.servers import SERVERS, unservable
from moe_parallel.lora.targets import is_named
from moe_parallel.lora.token_rows import indices_for
from moe_parallel.models.vocabulary import token_layers
from moe_parallel.models.wrappers import Model
from moe_parallel.options.lora import LoraOptions
from moe_parallel.pretrained.adapter import Adapter
from moe_parallel.pretrained.spec import spec_of
from moe_parallel.train.model.towers import with_vision_targets

_NAMING_FIELDS = ("target_modules", "target_parameters", "modules_to_save")


def add_new_adapters(
    model: Model, options: LoraOptions, adapter_format: str, train_vision: str, tokens: Sequence[int]
) -> Model:
    """Add new LoRA adapters as the options describe them.

    The embedding and head rows of `tokens` train beside the adapters, as do those of the model's new tokens.
    """
    targets: dict[str, Any]
    if options.names_targets:
        targets = _named_targets(options)
    else:
        targets = _servable(model, targets_of(model, options.scope), adapter_format)
    to_save = _modules_to_save(model, options)
    targets |= {
        "modules_to_save": to_save or None,
        "trainable_token_indices": indices_for(model, {*spec_of(model).new_tokens, *tokens}, to_save),
    }
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_r,
        lora_alpha=int(options.lora_alpha) if options.lora_alpha % 1 == 0 else options.lora_alpha,
        use_rslora=options.use_rslora,
        lora_dropout=options.lora_dropout or 0,
        **with_vision_targets(model, targets, train_vision),
    )
    return add_adapters(model, config)


def continue_adapter(model: Model, options: LoraOptions, adapter: Adapter) -> Model:
    """Add the adapters that continue a stored adapter, whose own config sets their targets and ranks."""
    stored = adapter.config
    for flag, theirs in {"lora_r": stored.r, "lora_alpha": stored.lora_alpha, "use_rslora": stored.use_rslora}.items():
        if (value := options.given().get(flag, theirs)) != theirs:
            shown = f"{value:g}" if isinstance(value, float) else value
            raise UsageError(f"--{flag} is {shown}, but the adapter was made with {theirs}. Leave the flag out.")
    given = [f"--use_lora {options.use_lora}"] if options.use_lora else []
    given += [f"--lora_{name}" for name in _NAMING_FIELDS if getattr(options, f"lora_{name}")]
    ignored = f", not {either(given)}," if given else ""
    logger.info(
        f"The adapter's own config{ignored} sets which modules are adapted. The adapter's rank is {adapter.config.r}."
    )
    dropout = adapter.config.lora_dropout if options.lora_dropout is None else options.lora_dropout
    config = dataclasses.replace(adapter.config, lora_dropout=dropout)
    return add_adapters(model, config, as_stock=True)


def _named_targets(options: LoraOptions) -> dict[str, Any]:
    """Return the `LoraConfig` fields for the targets that the options name.

    PEFT takes a list as module names, and a string as a regular expression or as all-linear.
    """
    words = options.lora_target_modules or ()
    modules: str | list[str] = split_names(words)
    if len(words) == 1 and (words[0] == "all-linear" or re.search(r"[*+?|()\[\]{}^$\\]", words[0])):
        try:
            re.compile(modules := words[0])
        except re.error as error:
            raise UsageError(f"--lora_target_modules {words[0]} is not a valid regular expression: {error}.") from error
    elif "all-linear" in modules:
        raise UsageError(
            "--lora_target_modules has all-linear together with module names. Give either all-linear alone, or only "
            "module names."
        )
    return {"target_modules": modules, "target_parameters": split_names(options.lora_target_parameters or ()) or None}


def _modules_to_save(model: Model, options: LoraOptions) -> list[str]:
    """Return the names in --lora_modules_to_save. Refuse one that the model lacks, which PEFT would ignore."""
    names, modules = split_names(options.lora_modules_to_save or ()), [name for name, _ in model.named_modules()]
    if unknown := [name for name in names if not any(is_named(module, [name]) for module in modules)]:
        raise UsageError(
            f"--lora_modules_to_save names {some(unknown)}, which the model lacks. Name some of its modules, such as "
            f"{either(token_layers(model))}."
        )
    return names


def split_names(words: Sequence[str]) -> list[str]:
    return [name for word in words for name in word.replace(",", " ").split()]


def _servable(model: Model, targets: dict[str, list[str]], adapter_format: str) -> dict[str, list[str]]:
    """Return the targets without the dense layers whose adapters the inference server would not apply."""
    if adapter_format not in SERVERS:
        return targets
    refused = unservable(model, adapter_format, [f"{name}.weight" for name in targets["target_modules"]])
    kept = [name for name in targets["target_modules"] if f"{name}.weight" not in refused]
    if refused:
        kinds = some(dict.fromkeys(".".join(weight.split(".")[-3:-1]) for weight in refused), 10)
        warn(f"{SERVERS[adapter_format]} would not apply an adapter of {kinds}, so those layers get no adapter.")
    return targets | {"target_modules": kept}
