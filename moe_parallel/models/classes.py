"""The two classes of a release that has a vision tower, such as Qwen3.5, and their names for the same module.

Text is trained on the text-only class, which takes no memory for the tower. Servers build the release's own.
"""

import copy
import functools
from dataclasses import dataclass

import torch
from transformers import PretrainedConfig, PreTrainedModel

from moe_parallel.models.build import auto_class, build_empty
from moe_parallel.models.patching import original_class


@dataclass(frozen=True)
class TwoClasses:
    """A release's text-only model and its whole model, both with no weights."""

    text_only: PreTrainedModel
    whole: PreTrainedModel

    def is_text_only(self, model: PreTrainedModel) -> bool:
        return class_name(model) == class_name(self.text_only)

    def to_whole(self, name: str) -> str:
        return _moved(name, self.text_only, self.whole) or name

    def to_text_only(self, name: str) -> str | None:
        """Return the text-only class's name for a module or tensor of the whole model, or None for a tower's."""
        return _moved(name, self.whole, self.text_only)

    def is_in_whole_decoder(self, name: str) -> bool:
        return name.startswith(f"{_decoder_and_head(self.whole)[0]}.")


def find_two_classes(config: PretrainedConfig) -> TwoClasses | None:
    """Build the release's text-only and whole models, or return None if the release has only one class."""
    if config.get_text_config() is config or auto_class(config) is auto_class(config, whole=True):
        return None
    text_only, whole = (build_empty(copy.deepcopy(config), torch.float32, whole=each) for each in (False, True))
    return None if type(text_only) is type(whole) else TwoClasses(text_only, whole)


def is_text_part(own: PretrainedConfig, released: PretrainedConfig) -> bool:
    """Whether a model's config is only the text part of its release's config."""
    return own.get_text_config() is own and released.get_text_config() is not released


def class_name(model: PreTrainedModel) -> str:
    with original_class(model):
        return type(model).__name__


def _moved(name: str, source: PreTrainedModel, target: PreTrainedModel) -> str | None:
    for old, new in zip(_decoder_and_head(source), _decoder_and_head(target), strict=True):
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return None


@functools.lru_cache(maxsize=2)
def _decoder_and_head(model: PreTrainedModel) -> tuple[str, str]:
    names = {module: name for name, module in model.named_modules()}
    return names[model.get_input_embeddings()].rpartition(".")[0], names[model.get_output_embeddings()]
