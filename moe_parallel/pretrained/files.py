"""A pretrained model's configs and tokenizer, in a local folder or on the hub."""

import functools
import json
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RepositoryNotFoundError
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.dynamic_module_utils import custom_object_save

from moe_kernels import WeightFormat
from moe_parallel.distributed.agreement import require_same
from moe_parallel.errors import UsageError, first_line, setting, settings, warn
from moe_parallel.files.model_folder import TEMPLATE_FOLDER, TOKENIZER_FILES
from moe_parallel.models.patching import original_class
from moe_parallel.models.wrappers import is_remote
from moe_parallel.pretrained.quantized.config import stated_format


class HubFailure(UsageError):
    """The hub has given no answer about a file, which may well exist. So no caller goes on without that file."""


def read_config(name: str, trust_remote_code: bool = False) -> PretrainedConfig:
    """The config of the model as it will be once it is loaded, which is not quantized."""
    if (name.startswith((".", "/")) or Path(name).exists()) and not Path(name, "config.json").is_file():
        raise UsageError(f"{name} is not a folder with a config.json. Name a model's folder, or a model on the hub.")
    try:
        find_file(name, "config.json")
        config = _read_config(name, trust_remote_code)
    except HubFailure:
        raise
    except UsageError as error:
        raise _unreadable(name, error) from error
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
        raise _unreadable(name, error) from error
    if quantization := drop_quantization(config):
        stated_format(name, quantization, getattr(config, "expert_dtype", None))
    return config


def _unreadable(name: str, error: Exception) -> UsageError:
    return UsageError(
        f"The model {name} cannot be read. Check its name, its config.json and that you may access it. "
        f"({first_line(error)})"
    )


def _read_config(name: str, trust_remote_code: bool) -> PretrainedConfig:
    """A model type that transformers does not know may still name one of its classes as the architecture."""
    settings = PretrainedConfig.get_config_dict(name)[0]
    has_own_code = trust_remote_code and "AutoConfig" in settings.get("auto_map", {})
    built_in = next((each for each in settings.get("architectures") or () if hasattr(transformers, each)), None)
    if built_in and not has_own_code and names_unknown_type(name):
        warn(f"{name} is a {settings.pop('model_type')} model, which runs as its architecture, {built_in}.")
        config = getattr(transformers, built_in).config_class.from_dict(settings)
        config.name_or_path = name
    else:
        config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    if not trust_remote_code:  # or a checkpoint's config would name code that the model did not run on
        vars(config).pop("auto_map", None)
    return config


def names_unknown_type(name: str) -> bool:
    model_type = PretrainedConfig.get_config_dict(name)[0].get("model_type")
    return model_type is not None and model_type not in CONFIG_MAPPING


def read_quantization(name: str) -> dict[str, Any]:
    """The release's `quantization_config`, or nothing. NVIDIA's releases may have it only in a file of their own."""
    config = read_json(name, "config.json")
    stated = (part.get("quantization_config") for part in (config, config.get("text_config") or {}))
    return next(filter(None, stated), None) or read_json(name, "hf_quant_config.json").get("quantization") or {}


def read_stated_format(name: str) -> WeightFormat | None:
    """That of the experts, if the release says that it is quantized. One that we cannot read is refused."""
    quantization = read_quantization(name)
    return (
        stated_format(name, quantization, read_json(name, "config.json").get("expert_dtype")) if quantization else None
    )


def read_json(name: str, file: str) -> dict[str, Any]:
    path = find_file(name, file)
    try:
        return dict(json.loads(Path(path).read_bytes())) if path else {}
    except (ValueError, TypeError) as error:
        raise UsageError(f"{file} of {name} is damaged ({first_line(error)}). Fetch it again.") from error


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


def has_local_weights(name: str) -> bool:
    return Path(name).is_dir() and any(Path(name).glob("*.safetensors"))


def has_tokenizer(name: str) -> bool:
    return any(find_file(name, file) for file in ("tokenizer.json", "tokenizer_config.json", "tokenizer.model"))


def has_own_tokenizer_code(name: str) -> bool:
    path = find_file(name, "tokenizer_config.json")
    return path is not None and b'"AutoTokenizer"' in Path(path).read_bytes()


def read_tokenizer(name: str, trust_remote_code: bool = False) -> PreTrainedTokenizerBase | None:
    """Return None if the model comes without one. transformers would make up an empty tokenizer."""
    if not has_tokenizer(name):
        return None
    # transformers takes a file that it fails to fetch, such as the chat template, for one that the model lacks.
    for file in TOKENIZER_FILES:
        if file != TEMPLATE_FOLDER:
            find_file(name, file)
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:
        if not trust_remote_code and has_own_tokenizer_code(name):
            flag = setting("trust_remote_code", True)
            raise UsageError(f"The tokenizer of {name} is code of its own. If you trust that, add {flag}.") from error
        raise UsageError(f"The tokenizer of {name} cannot be read ({first_line(error)}). Fetch it again.") from error


def find_file(name: str, file: str) -> str | None:
    """Return the path of a model's file, which is fetched if need be, or None if the model has no such file."""
    if Path(name).is_dir():
        return str(Path(name, file)) if Path(name, file).is_file() else None
    return _hub_file(name, file)


@functools.cache
def _hub_file(name: str, file: str) -> str | None:
    """A file is absent only if the hub answers 404 or has done so before, or if the user has set HF_HUB_OFFLINE."""
    try:
        return hf_hub_download(name, file)
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise UsageError(f"{file} of {name} cannot be fetched. Check the name or path. ({first_line(error)})") from None
    except Exception as error:  # the HTTP library's own are no OSError
        # A mirror's 404 lacks the hub's own error code, and then comes as the cause of another error.
        answers = (each.response for each in (error, error.__cause__) if isinstance(each, HfHubHTTPError))
        is_not_found = any(answer.status_code == HTTPStatus.NOT_FOUND for answer in answers)
        cached = try_to_load_from_cache(name, file)  # a path, or a marker that the file is absent, or None
        if is_not_found or is_offline_mode() or (cached is not None and not isinstance(cached, str)):
            return None
        raise HubFailure(
            f"{file} of {name} cannot be fetched ({first_line(error.__cause__ or error)}). Try again. If the cache has "
            "the whole model, HF_HUB_OFFLINE=1 runs without the hub."
        ) from None


def write_configs(model: PreTrainedModel, config: PretrainedConfig, folder: Path) -> None:
    """With the model's own code, if it came with any."""
    if is_remote(model):
        with original_class(model):
            custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
