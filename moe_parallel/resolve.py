"""Turning the names that a user gives into a `ModelSpec`, for the API, the trainers and every command.

    spec = resolve(dataclasses.replace(wanted, source=source_for(name, revision, wanted.adapter)))
    model = build(spec)

A checkpoint gives a spec too, and so does a model that the user has built. All ranks call every function.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from peft import PeftModel
from peft.utils import CONFIG_NAME
from torch import nn
from transformers import PreTrainedModel

from moe_parallel.adapters import add_adapters
from moe_parallel.checkpoint.folder import CheckpointReader
from moe_parallel.checkpoint.state import WEIGHTS, misfits, stored_quantization
from moe_parallel.checkpoint.upgrade import is_of_a_run
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.errors import UsageError, some, warn
from moe_parallel.files.names import SHARDED
from moe_parallel.lora.fit import fit_adapter
from moe_parallel.models.adapted import adapter_state, is_adapted
from moe_parallel.models.build import float32_names, main_dtype, rebuild_buffers, retype
from moe_parallel.models.moe.find import expert_weights
from moe_parallel.models.moe.frozen import Quantization
from moe_parallel.models.wrappers import base_tensors, pretrained_in, unwrap
from moe_parallel.pretrained.adapter import Adapter, read_adapter_config
from moe_parallel.pretrained.files import has_tokenizer, read_config, read_generation_config
from moe_parallel.pretrained.own_code import uses_own_code
from moe_parallel.pretrained.repo import PathLike, Repo, UnknownRevision, pinned_on_all_ranks
from moe_parallel.pretrained.samples import has_weights_of
from moe_parallel.pretrained.source import note_loaded_from
from moe_parallel.pretrained.spec import ModelSpec, provenance_of, update_spec


def source_for(name: PathLike | None, revision: str | None, adapter: Adapter | None) -> Repo:
    """Return the named model, or else the adapter's base. With no `revision`, that base is at the adapter's commit."""
    with raise_on_all_ranks():
        if not adapter or name not in (None, adapter.config.base_model_name_or_path):
            return Repo(str(name), revision)
        base = adapter.base_model() if name is None else Repo(str(name), adapter.config.revision)
    if revision or base.is_local or not base.revision:
        return Repo(base.name, revision)
    try:
        return pinned_on_all_ranks(base)
    except UnknownRevision:
        warn(
            f"The adapter names the revision {base.revision}, which {base} does not have. The main branch is used "
            "instead."
        )
        return Repo(base.name)


def resolve(wanted: ModelSpec, needs_our_experts: bool = False) -> ModelSpec:
    """Pin the spec's source to one commit, choose its class, and fit its adapter to that class.

    Set `needs_our_experts` if the run shards or adapts the experts, which a release's remote code may not allow.
    """
    spec = dataclasses.replace(wanted, source=pinned_on_all_ranks(wanted.configs))
    with raise_on_all_ranks():
        if spec.adapter:
            return fit_adapter(spec, needs_our_experts).with_overrides_resolved(spec.adapter.facts.config_overrides)
        own_code = uses_own_code(spec.configs, spec.may_use_own_code, needs_our_experts)
        read_config(spec.configs, own_code)  # which says best what is wrong with a name
        return dataclasses.replace(spec, uses_own_code=own_code).with_overrides_resolved(None)


def resolve_built(model: nn.Module, checkpoint: PathLike | None, revision: str | None = None) -> None:
    """Prepare a model that the user has built so that it matches one from `build`.

    `checkpoint` becomes the source of its weights on the meta device.
    """
    inner = pretrained_in(model)
    inside = set(inner.parameters())
    if outside := [name for name, p in model.named_parameters() if p.is_meta and p not in inside]:
        raise UsageError(
            f"{some(outside)} are on the meta device, and outside the language model, so its checkpoint cannot supply "
            "them. Load or initialize them first."
        )
    model, base, tensors = inner, unwrap(inner), base_tensors(inner)
    empty = [name for name, tensor in tensors.items() if tensor.is_meta]
    if empty and checkpoint is None:
        raise UsageError(f"{some(empty)} are on the meta device. Pass checkpoint_name_or_path to fill them in.")
    rebuild_buffers(base)
    if not empty:
        note_loaded_from(base, revision)
    if checkpoint is None:
        return
    source = Repo(str(checkpoint), revision)
    if not empty:
        loaded = provenance_of(base).loaded_from
        if not has_weights_of(base, loaded if loaded and loaded.name == source.name else source.pinned_by_cache()):
            raise UsageError(
                f"The model's weights are not those of {checkpoint}, and none is on the meta device, so none would be "
                "read from there. Load the model with from_pretrained, or build it on the meta device. To train the "
                "weights that the model has now, leave checkpoint_name_or_path out."
            )
        return
    source = pinned_on_all_ranks(source)
    if not is_adapted(model):
        base.tie_weights()  # building under accelerate's init_empty_weights unties them
    for name in float32_names(model, main_dtype(model)):
        retype(tensors[name], torch.float32)
    read_generation_config(base, source)
    update_spec(model, source=source)


@dataclass(frozen=True)
class Trained:
    """A checkpoint, as the description of the model that it was saved from."""

    stored: CheckpointReader
    base: Repo | None  # the pretrained model

    @classmethod
    def open(cls, path: Path, name: str | None, revision: str | None) -> Self:
        """Open a checkpoint. `name`, if given, replaces the base model that the checkpoint records.

        `path` may also be a trainer's checkpoint, which has ours in a subfolder.
        """
        stored = CheckpointReader(path / SHARDED if (path / SHARDED).is_dir() else path)
        if not (stored.path / "run" / "config.json").exists():
            raise UsageError(
                f"{path} is not the checkpoint of a transformers model. Load it in Python, with "
                "moe_parallel.load_checkpoint."
            )
        if not (name := name or stored.state["source"]):
            return cls(stored, None)
        base = at_commit_of(stored, Repo(name, revision))
        try:
            base = pinned_on_all_ranks(base)
        except UsageError:  # a checkpoint that has every weight can do without its base
            if revision:
                raise
        return cls(stored, base)

    @property
    def configs(self) -> Repo:
        return Repo(str(self.stored.path / "run"))

    @property
    def has_adapter(self) -> bool:
        return self.configs.file(CONFIG_NAME) is not None

    @property
    def quantization(self) -> Quantization | None:
        return stored_quantization(self.stored)

    @property
    def tokenizer_folder(self) -> Repo | None:
        """The folder with the checkpoint's tokenizer, if any. A trainer saves the tokenizer beside our checkpoint."""
        beside = [Repo(str(self.stored.path.parent))] if self.stored.path.name == SHARDED else []
        return next(filter(has_tokenizer, [self.configs, *beside]), None)

    def resolve(self, wanted: ModelSpec) -> ModelSpec:
        """Return the spec of the class that was trained. The saved config of a text-only class has no tower."""
        state = self.stored.state
        return dataclasses.replace(
            wanted,
            source=self.base,
            saved_configs=self.configs,
            num_layers=None,
            with_towers=True,
            uses_own_code=wanted.trusts_code,
            has_default_dtype=state["has_default_dtype"],
            new_tokens=tuple(state["new_tokens"]),
            max_image_pixels=state["max_image_pixels"],
        ).with_overrides_resolved(state["config_overrides"])

    def has_all_weights(self, model: PreTrainedModel) -> bool:
        stored = self.stored.tensors
        return all(stored.get(WEIGHTS + name, {}).get("shape") == list(p.shape) for name, p in model.named_parameters())

    def has_trained_experts(self, model: PreTrainedModel) -> bool:
        return any(WEIGHTS + name in self.stored.tensors for name in expert_weights(unwrap(model)))

    def add_adapters(self, model: PreTrainedModel) -> PeftModel:
        config = read_adapter_config(self.configs)
        config.lora_dropout = self.stored.state["lora_dropout"] or config.lora_dropout
        adapted = add_adapters(model, config, as_stock=True)
        adapter_state(adapted).keys = self.stored.state["adapter_keys"]
        if problems := misfits(adapted, self.stored):
            raise UsageError(
                f"{self.stored.path} does not fit its own config: {some(problems.values(), 2)}. Build the model in "
                "Python, and load the checkpoint with moe_parallel.load_checkpoint."
            )
        return adapted

    def require_same_base(self, digest: str) -> None:
        if self.stored.state["source_digest"] not in (None, digest):
            raise UsageError(
                f"{self.base} has other weights than the model that was trained on. Give that model's "
                "folder as --model_name_or_path."
            )


def at_commit_of(stored: CheckpointReader, source: Repo) -> Repo:
    """Return the source at the commit that the checkpoint was trained on, unless it names another revision."""
    state = stored.state
    asked = state["extra"]["options"].get("model_revision") if is_of_a_run(state["extra"]) else None
    is_same = source.name == state["source"] and source.revision in (None, asked) and not source.is_local
    return Repo(source.name, state["source_commit"] or source.revision) if is_same else source
