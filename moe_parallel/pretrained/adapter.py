"""Opening an adapter that is stored in PEFT's files, in a folder or on the hub."""

import copy
import dataclasses
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from peft import LoraConfig
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from torch import Tensor

from moe_parallel.distributed.agreement import raise_on_all_ranks, require_same, require_same_content
from moe_parallel.errors import UsageError, first_line, logger
from moe_parallel.models.moe.frozen import Quantization
from moe_parallel.pretrained.repo import PathLike, Repo, pinned_on_all_ranks
from moe_parallel.pretrained.weights import HFWeights

PREFIX = "base_model.model."
NOT_FOR = "NOT FOR "  # starts a name that is in a config only to make a server refuse it. See server_forms.py.
# Keys of the weights' metadata, since PEFT warns of an unknown key in its config. Release 0.2.0 wrote the second.
FACTS_KEY, _QUANTIZATION = "moe_parallel", "moe_parallel_quantized_experts"


class View(NamedTuple):
    """A tensor in PEFT's layout, which is made from the stored ones when it is read."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]


@dataclass(frozen=True)
class Facts:
    """What an adapter records of its training beside PEFT's config. These names are part of its format."""

    quantized_experts: str | None = None  # a `Quantization`
    lora_dropout: float | None = None
    base: dict[str, Any] | None = None  # from `take_fingerprint`
    max_image_pixels: int | None = None
    config_overrides: dict[str, Any] | None = None  # of its base's config.json


@dataclass(frozen=True)
class Adapter:
    config: LoraConfig
    weights: HFWeights
    tensors: dict[str, View]  # by key
    facts: Facts = Facts()
    allows_other_base: bool = False
    is_converted: bool = False  # its files have another form, or another class's keys, than `config` and `tensors`

    @property
    def quantization(self) -> Quantization | None:
        """The quantization that was applied to the experts when the adapter was trained."""
        return Quantization.parse(self.facts.quantized_experts)

    @property
    def trained_tokens(self) -> set[int]:
        """The ids of the tokens for which the adapter has a trained row in any layer."""
        given = self.config.trainable_token_indices or []
        return {token for ids in (given.values() if isinstance(given, dict) else [given]) for token in ids}

    def base_model(self) -> Repo:
        """Return the adapter's base model, at the commit that it was trained on if the adapter records one."""
        if not (name := self.config.base_model_name_or_path):
            raise UsageError(
                f"The adapter {self.weights.name} does not name its base model. Give that model's folder as "
                "--model_name_or_path."
            )
        if Path(name, "config.json").is_file():
            return Repo(name)
        # A relative path was one from the folder where the run started, in which the adapter usually lies.
        folders = Path(self.weights.name).parents if Path(self.weights.name).is_dir() else ()
        if found := next((folder / name for folder in folders if (folder / name / "config.json").is_file()), None):
            logger.info(f"The adapter's base model {name} is taken to be {found}.")
            return Repo(str(found))
        if name.startswith((".", "/")) or name.count("/") > 1:
            raise UsageError(
                f"The adapter {self.weights.name} was trained on {name}, which is not there. Give that model's folder "
                "as --model_name_or_path."
            )
        return Repo(name, self.config.revision)


def open_adapter(name: PathLike, allow_other_base: bool = False) -> Adapter:
    """Open an adapter as it is stored. All ranks call it. `resolve` gives it the form and the names of our model."""
    repo = pinned_on_all_ranks(Repo(str(name)), CONFIG_NAME)
    with raise_on_all_ranks():
        config, weights = read_adapter_config(repo), HFWeights(repo, SAFETENSORS_WEIGHTS_NAME)
        facts = _read_facts(weights)
        tensors = {key: View(weights.shape(key), functools.partial(weights.read, key)) for key in weights.files}
    config.lora_dropout = config.lora_dropout or facts.lora_dropout or 0.0
    return Adapter(config, weights, tensors, facts, allow_other_base)


def _read_facts(weights: HFWeights) -> Facts:
    try:
        stored = {"quantized_experts": weights.metadata.get(_QUANTIZATION)} | json.loads(
            weights.metadata.get(FACTS_KEY, "{}")
        )
    except (ValueError, TypeError) as error:
        raise UsageError(
            f"The metadata of the adapter {weights.name} is damaged. Download or copy the adapter again."
        ) from error
    return Facts(**{field.name: stored.get(field.name) for field in dataclasses.fields(Facts)})


def misfit(adapter: Adapter, problem: str) -> UsageError:
    return UsageError(
        f"The adapter {adapter.weights.name} does not fit: {problem}. Use the model that it was trained on."
    )


def read_adapter_config(repo: Repo) -> LoraConfig:
    if not (path := repo.file(CONFIG_NAME)):
        raise UsageError(f"{repo} has no {CONFIG_NAME}. Name an adapter's folder, or an adapter on the hub.")
    try:
        settings = json.loads(Path(path).read_bytes())
        known = {field.name for field in dataclasses.fields(LoraConfig)}
        # A newer PEFT writes each feature that it has, and leaves those that are off empty.
        config = LoraConfig(**{key: value for key, value in settings.items() if key in known or value})
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{path} is not a LoRA config that the installed PEFT can read ({first_line(error)})."
        ) from error
    if settings.get("peft_type") != "LORA":
        raise UsageError(f"{repo} is an adapter of type {settings.get('peft_type')}. Use a LoRA adapter.")
    config.inference_mode = False
    return without_server_guards(config)


def without_server_guards(config: LoraConfig) -> LoraConfig:
    """Return a copy without the names that an earlier export has added to make a server refuse its folder."""
    config = copy.copy(config)
    if isinstance(config.target_modules, set | list):
        config.target_modules = {name for name in config.target_modules if not name.startswith(NOT_FOR)}
    config.modules_to_save = [name for name in config.modules_to_save or () if not name.startswith(NOT_FOR)] or None
    return config


def require_same_adapter(adapter: Adapter) -> None:
    """Refuse an adapter whose config or weights differ between ranks. All ranks call it."""
    settings = {
        f"the adapter's {name}": sorted(value) if isinstance(value, set) else value
        for name, value in adapter.config.to_dict().items()
        if name not in ("base_model_name_or_path", "peft_version", "auto_mapping", "revision")
    }
    require_same(settings, "Give every node the same adapter.")
    require_same_content("the adapter's weights", adapter.weights.name, adapter.weights.fingerprint)
