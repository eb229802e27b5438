"""A pretrained model's files, in a local folder or on the hub."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from moe_parallel.messages import UsageError, first_line


def read_config(name: str) -> Any:
    if (name.startswith((".", "/")) or Path(name).exists()) and not Path(name, "config.json").is_file():
        raise UsageError(f"{name} is not a folder with a config.json. Name a model's folder, or a model on the hub.")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except ValueError as error:
        raise UsageError(
            f"{name} is not a model that this transformers has built in, and remote code is not run. "
            f"Upgrade transformers, or pick another model. ({first_line(error)})"
        ) from error
    except Exception as error:
        raise UsageError(
            f"The model {name} cannot be read. Check its name, its config.json and that you may access it. "
            f"({first_line(error)})"
        ) from error
    if quantization := getattr(config, "quantization_config", None):
        method = quantization.get("quant_method", "unknown") if isinstance(quantization, dict) else quantization
        raise _quantised(name, f"its method is {method}")
    return config


def read_generation_config(model: Any, name: str) -> None:
    """A model that is built from its config has default settings, and would be exported with them."""
    if path := find_file(name, "generation_config.json"):
        try:
            model.generation_config = GenerationConfig.from_pretrained(name)
        except Exception as error:
            raise UsageError(f"{path} cannot be read ({first_line(error)}). Repair or remove it.") from error


def read_tokenizer(name: str) -> Any | None:
    """Return None if the model comes without one. transformers would make up an empty tokenizer."""
    if not any(find_file(name, file) for file in ("tokenizer.json", "tokenizer_config.json", "tokenizer.model")):
        return None
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise UsageError(f"The tokenizer of {name} cannot be read ({first_line(error)}). Fetch it again.") from error


def find_file(name: str, file: str) -> str | None:
    if Path(name).is_dir():
        return str(Path(name, file)) if Path(name, file).is_file() else None
    try:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    except OSError as error:
        raise UsageError(
            f"{file} of {name} cannot be fetched. Check the name or path. ({first_line(error)})"
        ) from error


class Checkpoint:
    """The safetensors files of a model. A file on the hub is fetched when one of its tensors is first asked for."""

    def __init__(self, name: str | os.PathLike[str], single_file: str = SAFE_WEIGHTS_NAME) -> None:
        self.name = str(Path(name).resolve()) if Path(name).exists() else str(name)
        self._paths: dict[str, str] = {}
        self._headers: dict[str, tuple[tuple[int, ...], str]] = {}
        self.files: dict[str, str]
        if find_file(self.name, single_file):
            with self.open(single_file) as opened:
                self.files = dict.fromkeys(opened.keys(), single_file)
        elif index := find_file(self.name, SAFE_WEIGHTS_INDEX_NAME):
            try:
                self.files = dict(json.loads(Path(index).read_bytes())["weight_map"])
            except (ValueError, KeyError, TypeError) as error:
                raise UsageError(f"{index} is damaged ({first_line(error)}). Fetch it again.") from error
        else:
            raise UsageError(
                f"{name} has no {single_file} and no index of such files. If its weights have another format, "
                "load them with transformers or PEFT and call save_pretrained."
            )

    @contextmanager
    def open(self, file: str) -> Iterator[Any]:
        """Map a file into memory. What is read counts as this process's memory until the file is closed."""
        if file not in self._paths:
            if not (path := find_file(self.name, file)):
                raise UsageError(f"{self.name} lacks {file}, which its index lists. Fetch it again.")
            self._paths[file] = path
        try:
            with safe_open(self._paths[file], framework="pt") as opened:
                yield opened
        except SafetensorError as error:
            raise UsageError(f"{self._paths[file]} is damaged ({first_line(error)}). Fetch it again.") from error

    def shape(self, key: str) -> tuple[int, ...]:
        return self._header(key)[0]

    def require_unquantised(self, key: str) -> None:
        if (dtype := self._header(key)[1]) not in ("BF16", "F16", "F32", "F64"):
            raise _quantised(self.name, f"{key} is stored as {dtype}")

    def _header(self, key: str) -> tuple[tuple[int, ...], str]:
        if key not in self._headers:
            with self.open(self.files[key]) as opened:
                for name in {key, *opened.keys()}:
                    part = opened.get_slice(name)
                    self._headers[name] = tuple(part.get_shape()), part.get_dtype()
        return self._headers[key]


def _quantised(name: str, evidence: str) -> UsageError:
    return UsageError(f"{name} is quantised ({evidence}), and cannot be trained. Use the model's bf16 release.")
