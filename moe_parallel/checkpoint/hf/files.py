"""A pretrained model's configs and tokenizer, in a local folder or on the hub."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from moe_parallel import _compat
from moe_parallel.checkpoint.hf import dequantize
from moe_parallel.distributed.agreement import require_same
from moe_parallel.errors import UsageError, first_line, settings


def read_config(name: str, trust_remote_code: bool = False) -> PretrainedConfig:
    """The config of the model as it will be once it is loaded, which is not quantized."""
    if (name.startswith((".", "/")) or Path(name).exists()) and not Path(name, "config.json").is_file():
        raise UsageError(f"{name} is not a folder with a config.json. Name a model's folder, or a model on the hub.")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise UsageError(
                f"{name} brings its own code, whose experts cannot be sharded. If you trust that code, "
                f"{settings({'trust_remote_code': True, 'expert_degree': 1})} runs it, and trains the model under "
                "plain FSDP2."
            ) from error
        raise UsageError(
            f"{name} is not a model that this transformers has built in. Upgrade transformers, or pick another model. "
            f"({first_line(error)})"
        ) from error
    except Exception as error:
        raise UsageError(
            f"The model {name} cannot be read. Check its name, its config.json and that you may access it. "
            f"({first_line(error)})"
        ) from error
    if (quantization := drop_quantization(config)) and quantization.get("quant_method") not in dequantize.METHODS:
        raise unsupported_quantization(name, f"its method is {quantization.get('quant_method', 'unknown')}")
    return config


def require_same_config(config: PretrainedConfig) -> None:
    """On all ranks, which call it together."""

    def settings(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
        for key, value in values.items():
            if isinstance(value, dict):
                yield from settings(value, f"{prefix}{key}.")
            elif not key.startswith("_") and key != "transformers_version":
                yield f"the model config's {prefix}{key}", str(value)

    require_same(dict(settings(json.loads(config.to_json_string(use_diff=False)))), "Give every node the same model.")


def stated_dtype(config: PretrainedConfig) -> torch.dtype | None:
    return config.dtype or config.get_text_config().dtype


def drop_quantization(config: PretrainedConfig) -> Any:
    found = [part.__dict__.pop("quantization_config", None) for part in (config, config.get_text_config())]
    return found[0] or found[1]


def read_generation_config(model: PreTrainedModel, name: str) -> None:
    """A model that is built from its config has default settings, and would be exported with them."""
    if path := find_file(name, "generation_config.json"):
        try:
            model.generation_config = GenerationConfig.from_pretrained(name)
        except Exception as error:
            raise UsageError(f"{path} cannot be read ({first_line(error)}). Repair or remove it.") from error


def has_tokenizer(name: str) -> bool:
    return any(find_file(name, file) for file in ("tokenizer.json", "tokenizer_config.json", "tokenizer.model"))


def read_tokenizer(name: str, trust_remote_code: bool = False) -> PreTrainedTokenizerBase | None:
    """Return None if the model comes without one. transformers would make up an empty tokenizer."""
    if not has_tokenizer(name):
        return None
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise UsageError(f"The tokenizer of {name} cannot be read ({first_line(error)}). Fetch it again.") from error


def find_file(name: str, file: str) -> str | None:
    if Path(name).is_dir():
        return str(Path(name, file)) if Path(name, file).is_file() else None
    try:
        return _compat.hub_file(name, file)
    except OSError as error:
        raise UsageError(
            f"{file} of {name} cannot be fetched. Check the name or path. ({first_line(error)})"
        ) from error


def unsupported_quantization(name: str, evidence: str) -> UsageError:
    return UsageError(f"{name} is quantized ({evidence}). Use the model's bf16, block-FP8 or MXFP4 release.")
