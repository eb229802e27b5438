"""The defaults of TRL and Axolotl, for the keys that a config file of theirs omits."""

import contextlib
from typing import Any

from moe_parallel.errors import UsageError
from moe_parallel.options.foreign.named_model import model_config
from moe_parallel.options.foreign.special import uses_lora
from moe_parallel.options.foreign.translation import Translation, has_value
from moe_parallel.options.values import Given


def take_their_defaults(key: Given, found: Translation) -> None:
    """Give the options that are not set the defaults of Axolotl or TRL.

    `key` is the key that shows which tool the config file was written for.
    """
    defaults = _of_axolotl(found) if key.name == "base_model" else _of_trl(found)
    for option, value in defaults.items():
        if found.value_of(option) is None:
            found.drop(option, is_idle=False)  # it may be there as null
            found.imply(key, option, value)
            found.tool_defaults[option] = value
    if found.tool_defaults:
        listed = (f"{name} {' '.join(v) if isinstance(v, list) else v}" for name, v in found.tool_defaults.items())
        tool = "Axolotl" if key.name == "base_model" else "TRL"
        found.notices.append(f"These options are not set, so they get {tool}'s default: {', '.join(listed)}.")


def _of_axolotl(found: Translation) -> dict[str, Any]:
    defaults = {"weight_decay": "0", "lr_scheduler_type": "cosine"}
    if found.value_of("warmup_ratio") is None and found.value_of("lr_scheduler_type") != "constant":
        defaults["num_warmup_steps"] = "auto"
    if found.value_of("max_seq_length"):
        defaults["long_examples"] = "drop"
    return defaults


def _of_trl(found: Translation) -> dict[str, Any]:
    rate = "2e-5" if found.method == "sft" else "1e-6"
    defaults: dict[str, Any] = {"learning_rate": rate, "per_device_train_batch_size": "8", "weight_decay": "0"}
    if found.value_of("max_steps") is None:
        defaults["num_epochs"] = "3"
    if found.value_of("max_seq_length"):
        defaults["long_examples"] = "truncate"
    if makes_adapter := uses_lora(found) and found.value_of("adapter_name_or_path") is None:
        defaults |= {"lora_alpha": "32", "lora_dropout": "0.05"}
    with contextlib.suppress(UsageError):  # the run says what is wrong with the model
        config = model_config(found)
        text = config.get_text_config()
        adds_aux_loss = hasattr(text, "output_router_logits") and found.method != "distill"
        if adds_aux_loss and getattr(text, "router_aux_loss_coef", None):
            defaults["router_aux_loss_coef"] = repr(text.router_aux_loss_coef)
        chooses = has_value(found.given.get("use_peft"), True) and found.value_of("lora_target_parameters") is None
        if makes_adapter and chooses and "use_lora" not in found.given and (targets := _pefts_targets(config)):
            defaults["lora_target_modules"] = targets
    return defaults


def _pefts_targets(config: Any) -> list[str]:
    """Return PEFT's default target modules for the model type.

    PEFT has none for most MoE families, and TRL then refuses the config.
    """
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING  # which imports torch

    targets = TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(config.model_type, [])
    return [targets] if isinstance(targets, str) else list(targets)
