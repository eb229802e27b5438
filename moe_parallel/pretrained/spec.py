"""The spec that decides which model is built and loaded, and the provenance that a model keeps of it."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn
from transformers import PretrainedConfig

from moe_parallel.pretrained.adapter import Adapter
from moe_parallel.pretrained.files import read_config
from moe_parallel.pretrained.origin import Origin
from moe_parallel.pretrained.overrides import Overrides, RopeScaling, merged_overrides, overridden, resolve_overrides
from moe_parallel.pretrained.repo import Repo
from moe_parallel.state import record_of


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """The model to load. The caller fills it in, `resolve` completes it, and `build` makes the model."""

    source: Repo | None = None  # the pretrained model, whose weights fill those on the meta device
    adapter: Adapter | None = None  # a stored one, to run or to go on training
    dtype: torch.dtype | None = None  # by default the config's, or else the weights'
    has_default_dtype: bool = False  # the user has named none, so an export leaves untrained tensors in the source's
    attn_implementation: str | None = None
    config_overrides: Overrides = field(default_factory=dict)  # once resolved, with the adapter's and the scaling's
    rope_scaling: RopeScaling | None = None  # until it is resolved
    num_layers: int | None = None  # how many of the first layers are kept
    trusts_code: bool = False  # the code that the model or its tokenizer brings may run
    keeps_built_in_code: bool = False  # the model runs on transformers' class all the same, as its run began
    with_towers: bool = False  # the class has its vision tower even if it can do without

    uses_own_code: bool = False  # the class is the one that the release brings
    new_tokens: tuple[int, ...] = ()  # the ids whose rows start as the mean of the source's others
    max_image_pixels: int | None = None  # to which the training scales its images, and so an export's processor
    saved_configs: Repo | None = None  # a checkpoint's, which have their layers and tokens, in place of the source's

    @property
    def configs(self) -> Repo:
        """The folder or the repository that has the model's config.json."""
        repo = self.saved_configs or self.source
        assert repo is not None
        return repo

    @property
    def may_use_own_code(self) -> bool:
        return self.trusts_code and not self.keeps_built_in_code

    def read_config(self) -> PretrainedConfig:
        """Return the config with its overrides, with all of its layers, and with none of the new tokens."""
        return overridden(read_config(self.configs, self.uses_own_code), self.configs, self.config_overrides)

    def with_overrides_resolved(self, earlier: Overrides | None) -> Self:
        """Return the spec with its own overrides merged over the `earlier` ones of an adapter or a checkpoint."""
        if not (self.config_overrides or self.rope_scaling):
            return dataclasses.replace(self, config_overrides=earlier or {})
        config = read_config(self.configs, self.uses_own_code)
        overrides = resolve_overrides(config, self.configs, earlier or {}, self.config_overrides, self.rope_scaling)
        if self.saved_configs:  # which have the earlier ones already, so that those show as no change
            overrides = merged_overrides(earlier or {}, overrides)
        return dataclasses.replace(self, config_overrides=overrides, rope_scaling=None)


@dataclass(eq=False)
class Provenance:
    """Where a model's weights have come from. A model that the user has built starts with an empty spec."""

    spec: ModelSpec = field(default_factory=ModelSpec)
    origin: Origin | None = None  # the source's files and keys, once it has been read
    loaded_from: Repo | None = None  # of a model that transformers has loaded


def provenance_of(model: nn.Module) -> Provenance:
    return record_of(model, Provenance)


def spec_of(model: nn.Module) -> ModelSpec:
    return provenance_of(model).spec


def update_spec(model: nn.Module, **changes: Any) -> None:
    provenance_of(model).spec = dataclasses.replace(spec_of(model), **changes)
