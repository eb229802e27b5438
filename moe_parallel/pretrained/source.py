"""The pretrained model from which an export takes its class, config and keys."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

import transformers
from huggingface_hub import try_to_load_from_cache
from torch import Tensor
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    GenerationConfig,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from moe_parallel.errors import UsageError, warn
from moe_parallel.models.classes import TwoClasses, class_name, find_two_classes
from moe_parallel.models.wrappers import is_remote
from moe_parallel.pretrained.files import read_config
from moe_parallel.pretrained.keys import KeyMap, export_keys
from moe_parallel.pretrained.load import trace_origin
from moe_parallel.pretrained.origin import Origin
from moe_parallel.pretrained.repo import HubFailure, Repo
from moe_parallel.pretrained.samples import weight_errors
from moe_parallel.pretrained.spec import provenance_of
from moe_parallel.pretrained.weights import HFWeights


@dataclass(frozen=True)
class Source:
    repo: Repo  # a folder by its absolute path, or a commit on the hub
    config: PretrainedConfig
    is_same_kind: bool  # the model is this one or its text-only class, and has no other head

    @functools.cached_property
    def generation_config(self) -> GenerationConfig:
        if path := self.repo.file(GENERATION_CONFIG_NAME):
            return GenerationConfig.from_pretrained(Path(path).parent)
        return GenerationConfig.from_model_config(self.config)

    @functools.cached_property
    def classes(self) -> TwoClasses | None:
        return find_two_classes(self.config) if self.is_same_kind else None


def source_of(model: PreTrainedModel) -> Repo | None:
    """Return where the model's pretrained weights are from, or None if it was built from a config alone."""
    provenance = provenance_of(model)
    if provenance.origin:
        return provenance.origin.checkpoint.repo
    if provenance.spec.source:
        return provenance.spec.source.absolute()
    name = str(getattr(model, "name_or_path", None) or "")
    if provenance.loaded_from is None or provenance.loaded_from.name != name:
        note_loaded_from(model)
    return provenance.loaded_from and provenance.loaded_from.absolute()


def note_loaded_from(model: PreTrainedModel, revision: str | None = None) -> None:
    """Remember the commit of a model that transformers has loaded, before a later download moves the cache on."""
    name = getattr(model, "name_or_path", None)
    repo = Repo(name, revision).pinned_by_cache() if name else None
    if repo and not repo.is_local and not revision:
        # transformers keeps no record of the revision that it was asked for, so the weights have to tell.
        candidates = sorted(filter(_has_weights_at_hand, repo.cached_commits()), key=lambda each: each != repo)
        if len(candidates) > 1:
            candidates.sort(key=lambda each: sum(weight_errors(model, each) or [math.inf]))
        repo = candidates[0].pinned_by_cache() if candidates else repo
    provenance_of(model).loaded_from = repo


def find_source(model: PreTrainedModel) -> Source | None:
    if not (repo := source_of(model)):
        return None
    try:
        config = read_config(repo, is_remote(model))
    except HubFailure:
        raise
    except UsageError as error:
        warn(
            f"The export cannot take its class, config and tokenizer from {repo}, and has only those of the model in "
            f"memory. {error}"
        )
        return None
    return Source(repo, config, _is_same_kind(model, config))


def find_origin(model: PreTrainedModel, source: Source | None) -> Origin | None:
    """Return the checkpoint and the keys that the model was loaded from, or None if they are not available.

    This also works for a model that transformers loaded. Weights are never downloaded for this purpose.
    """
    if origin := provenance_of(model).origin:
        return origin
    if not (source and source.is_same_kind and _has_weights_at_hand(source.repo)):
        return None
    try:
        return trace_origin(model, HFWeights(source.repo))
    except HubFailure:
        raise
    except UsageError as error:
        warn(
            f"The export cannot use the tensor names of {source.repo}, so its tensors get transformers' default "
            f"names. {error}"
        )
        return None


def release_keys(
    model: PreTrainedModel,
    tensors: dict[str, Tensor],
    source: Source | None,
    origin: Origin | None,
    as_released: bool = False,
) -> KeyMap:
    """Return where each of the model's tensors is stored in a checkpoint of the release's class.

    A tensor whose released keys transformers cannot load gets transformers' own, unless it is wanted `as_released`.
    """
    classes, loaded = source.classes if source else None, origin.keys if origin else KeyMap()
    rename = classes.to_whole if classes and classes.is_text_only(model) else str
    return export_keys(model, tensors, loaded if as_released else loaded.for_transformers(), rename)


def _is_same_kind(model: PreTrainedModel, config: PretrainedConfig) -> bool:
    named = set(config.architectures or ())
    if is_remote(model):
        return class_name(model) in named
    mappings = (MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    generating = {mapping[type(config)].__name__ for mapping in mappings if type(config) in mapping}
    has_other_head = any(name not in generating and hasattr(transformers, name) for name in named)
    return class_name(model) in named or (class_name(model) in generating and not has_other_head)


def _has_weights_at_hand(repo: Repo) -> bool:
    files = (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME)
    if repo.is_local:
        return any(map(repo.file, files))
    return any(isinstance(try_to_load_from_cache(repo.name, file, revision=repo.revision), str) for file in files)
