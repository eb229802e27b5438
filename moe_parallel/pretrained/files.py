"""A pretrained model's configs and tokenizer, in a local folder or on the hub."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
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
from transformers.utils import CONFIG_NAME

from moe_kernels import WeightFormat
from moe_parallel.distributed.agreement import require_same
from moe_parallel.errors import UsageError, first_line, setting, settings, warn
from moe_parallel.files.model_folder import MODELOPT_CONFIG, TEMPLATE_FOLDER, TOKENIZER_FILES
from moe_parallel.models.patching import original_class
from moe_parallel.models.wrappers import is_remote
from moe_parallel.pretrained.quantized.config import stated_format
from moe_parallel.pretrained.repo import Repo

TOKENIZER_PATTERNS = (
    *(*TOKENIZER_FILES, f"{TEMPLATE_FOLDER}/*.jinja", "*.tiktoken", "tokenizer.model.v*"),
    *("tiktoken.model", "spiece.model", "sentencepiece*.model"),
)


def read_config(repo: Repo, trust_remote_code: bool = False) -> PretrainedConfig:
    """Return the config of the model as it will be once it is loaded, which is not quantized."""
    if not repo.file(CONFIG_NAME):
        if repo.is_local and repo.file("adapter_config.json"):
            raise UsageError(f"{repo} holds an adapter, and no model. Give it as {setting('adapter_name_or_path')}.")
        if repo.is_local:
            raise UsageError(
                f"{repo} is not a folder with a config.json. Name a model's folder, or a model on the hub."
            )
        raise _unreadable(repo, f"no config.json is found at revision {repo.revision or 'main'}")
    try:
        config = _read_config(repo, trust_remote_code)
    except UsageError:
        raise
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise UsageError(
                f"{repo} brings its own code, whose experts cannot be sharded. If you trust that code, "
                f"{settings({'trust_remote_code': True, 'expert_degree': 1})} runs it, and trains the model under "
                "plain FSDP2."
            ) from error
        raise UsageError(
            f"{repo} is not a model that the installed transformers has built in. Upgrade transformers, or pick "
            f"another model. ({first_line(error)})"
        ) from error
    except Exception as error:
        raise _unreadable(repo, first_line(error)) from error
    if quantization := drop_quantization(config):
        stated_format(repo.name, quantization, getattr(config, "expert_dtype", None))
    return config


def _unreadable(repo: Repo, cause: str) -> UsageError:
    return UsageError(
        f"The model {repo} cannot be read. Check its name, its config.json and that you have access to it. ({cause})"
    )


def _read_config(repo: Repo, trust_remote_code: bool) -> PretrainedConfig:
    """Read the model's config.

    If transformers does not know the model type but has the class that is named as the architecture, use that class's
    config.
    """
    settings = PretrainedConfig.get_config_dict(repo.name, **repo.loading_options())[0]
    has_own_code = trust_remote_code and "AutoConfig" in settings.get("auto_map", {})
    built_in = next((each for each in settings.get("architectures") or () if hasattr(transformers, each)), None)
    if built_in and not has_own_code and names_unknown_type(repo):
        warn(f"{repo} is a {settings.pop('model_type')} model, which runs as its architecture, {built_in}.")
        config = getattr(transformers, built_in).config_class.from_dict(settings)
        config.name_or_path = repo.name
    else:
        options = repo.loading_options(has_own_code)
        config = AutoConfig.from_pretrained(repo.name, trust_remote_code=trust_remote_code, **options)
    if not trust_remote_code:  # or a checkpoint's config would name code that the model did not run on
        vars(config).pop("auto_map", None)
    return config


def names_unknown_type(repo: Repo) -> bool:
    model_type = read_json(repo, CONFIG_NAME).get("model_type")
    return model_type is not None and model_type not in CONFIG_MAPPING


def read_quantization(repo: Repo) -> dict[str, Any]:
    """Return the release's `quantization_config`, or an empty dict if it has none.

    NVIDIA's releases may have it only in a separate file, hf_quant_config.json.
    """
    config = read_json(repo, "config.json")
    stated = (part.get("quantization_config") for part in (config, config.get("text_config") or {}))
    return next(filter(None, stated), None) or read_json(repo, MODELOPT_CONFIG).get("quantization") or {}


def read_stated_format(repo: Repo) -> WeightFormat | None:
    """Return the experts' quantized format as the release's config states it, or None if it is not quantized.

    Refuse a format that we cannot read.
    """
    quantization = read_quantization(repo)
    return (
        stated_format(repo.name, quantization, read_json(repo, "config.json").get("expert_dtype"))
        if quantization
        else None
    )


def read_json(repo: Repo, file: str) -> dict[str, Any]:
    path = repo.file(file)
    try:
        return dict(json.loads(Path(path).read_bytes())) if path else {}
    except (ValueError, TypeError) as error:
        raise UsageError(f"{file} of {repo} is damaged ({first_line(error)}). Fetch it again.") from error


def require_same_config(config: PretrainedConfig) -> None:
    """Refuse a model config that differs between ranks. All ranks call it."""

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


def read_generation_config(model: PreTrainedModel, repo: Repo) -> None:
    """Load the repository's generation_config.json into the model, if there is one.

    A model that is built from its config has default generation settings, and would be exported with them.
    """
    if path := repo.file("generation_config.json"):
        try:
            model.generation_config = GenerationConfig.from_pretrained(Path(path).parent)
        except Exception as error:
            raise UsageError(f"{path} cannot be read ({first_line(error)}). Repair or remove it.") from error


def has_local_weights(repo: Repo) -> bool:
    return repo.is_local and any(Path(repo.name).glob("*.safetensors"))


def has_tokenizer(repo: Repo) -> bool:
    return any(repo.file(file) for file in ("tokenizer.json", "tokenizer_config.json", "tokenizer.model"))


def has_own_tokenizer_code(repo: Repo) -> bool:
    path = repo.file("tokenizer_config.json")
    return path is not None and b'"AutoTokenizer"' in Path(path).read_bytes()


def read_tokenizer(repo: Repo, trust_remote_code: bool = False) -> PreTrainedTokenizerBase | None:
    """Return the model's tokenizer, or None if it has none. transformers would create an empty one in that case."""
    if not has_tokenizer(repo):
        return None
    # transformers takes a file that it fails to fetch, such as the chat template, for one that the model lacks.
    for file in TOKENIZER_FILES:
        if file != TEMPLATE_FOLDER:
            repo.file(file)
    repo.fetch(TOKENIZER_PATTERNS)
    options = repo.loading_options(trust_remote_code)
    try:
        return AutoTokenizer.from_pretrained(repo.name, trust_remote_code=trust_remote_code, **options)
    except Exception as error:
        if not trust_remote_code and has_own_tokenizer_code(repo):
            flag = setting("trust_remote_code", True)
            raise UsageError(
                f"The tokenizer of {repo} is custom code from its repository. If you trust that code, add {flag}."
            ) from error
        raise UsageError(f"The tokenizer of {repo} cannot be read ({first_line(error)}). Fetch it again.") from error


def write_configs(model: PreTrainedModel, config: PretrainedConfig, folder: Path) -> None:
    """Write `config` to `folder`, together with the model's remote code if it has any."""
    if is_remote(model):
        with original_class(model):
            custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
