"""Loading a model, an adapter or a checkpoint at any layout, for `generate` and `eval`."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import torch
from peft.utils import CONFIG_NAME
from transformers import PreTrainedModel

from moe_parallel.adapters import add_stored_adapter
from moe_parallel.apply import parallelize_model
from moe_parallel.checkpoint.ownership import MANIFEST
from moe_parallel.checkpoint.state import restore
from moe_parallel.config import ParallelConfig
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.layout import as_flags
from moe_parallel.distributed.process_group import from_rank_zero, get_rank
from moe_parallel.errors import UsageError, logger
from moe_parallel.experts.storage import note_other_base
from moe_parallel.files.names import SHARDED
from moe_parallel.loading import load_pretrained
from moe_parallel.models.build import materialize
from moe_parallel.models.wrappers import Model
from moe_parallel.options.commands import SubjectOptions
from moe_parallel.options.lora import LoraOptions
from moe_parallel.options.model import ModelOptions
from moe_parallel.pretrained.build import build
from moe_parallel.pretrained.own_code import may_shard_experts
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.spec import ModelSpec, provenance_of, spec_of, update_spec
from moe_parallel.progress import working_on
from moe_parallel.resolve import Trained, resolve
from moe_parallel.state import get_state
from moe_parallel.train.data.tokenizer import tokenizer_source
from moe_parallel.train.model.trainable import wanted_spec
from moe_parallel.train.output.record import read_record


@dataclass(frozen=True, kw_only=True)
class Subject:
    """The model, adapter or checkpoint that `eval` or `generate` runs."""

    title: str
    spec: ModelSpec
    tokenizer: Repo  # that has its tokenizer
    trained: Trained | None = None


@working_on("Finding the model's files")
def find_subject(named: SubjectOptions, model: ModelOptions, lora: LoraOptions, expert_degree: int | None) -> Subject:
    """Resolve the model, adapter or checkpoint that the options name. All ranks call it.

    `model_name_or_path` may itself be an adapter or a checkpoint.
    """
    base, adapter, checkpoint = model.model_name_or_path, named.adapter or lora.adapter_name_or_path, named.checkpoint
    if base and not (adapter or checkpoint):
        if Path(base, MANIFEST).is_file() or Path(base, SHARDED, MANIFEST).is_file():
            checkpoint, base = base, None
        elif Path(base, CONFIG_NAME).is_file():
            adapter, base = base, None
    if not (base or adapter or checkpoint):
        raise UsageError("Name what to run, with --model_name_or_path, --adapter or --checkpoint.")
    if checkpoint:
        trained = Trained.open(Path(checkpoint), base, model.model_revision)
        tokenizer = trained.tokenizer_folder or trained.base or trained.configs
        spec = trained.resolve(model.as_spec())
        return Subject(title=f"the checkpoint {checkpoint}", spec=spec, tokenizer=tokenizer, trained=trained)
    wanted = wanted_spec(dataclasses.replace(model, model_name_or_path=base), adapter, lora.allow_other_base)
    spec = resolve(wanted, may_shard_experts(expert_degree))
    with raise_on_all_ranks():
        tokenizer = tokenizer_source(spec)
    title = f"{spec.source} with the adapter {adapter}" if adapter else f"{spec.source}, with no adapter"
    return Subject(title=title, spec=spec, tokenizer=tokenizer)


@working_on("Preparing the model")
def load_subject(subject: Subject, config: ParallelConfig, device: torch.device) -> Model:
    """Return the model sharded, frozen and in evaluation mode."""
    trained = subject.trained
    with raise_on_all_ranks():
        model = build(subject.spec)
        model = _for_checkpoint(model, trained) if trained else add_stored_adapter(model, subject.spec.adapter)
    if trained and trained.has_trained_experts(model):
        if config.quantize_experts in ("nf4", "fp8") or "experts" in config.offload:
            raise UsageError(
                "This checkpoint's experts were trained, and only a model's own can be quantized or offloaded. "
                "Make a model of it with moe-parallel export, or leave that flag out."
            )
        config = dataclasses.replace(config, quantize_experts="none")
    parallelize_model(model.requires_grad_(False), config, device)
    logger.info(f"Running {subject.title}, at {as_flags(get_state(model).layout)}.")
    if spec_of(model).source is None:
        for tensor in model.state_dict(keep_vars=True).values():
            if tensor.is_meta:
                materialize(tensor, device)
    load_pretrained(model, subject.spec.adapter)
    if trained:
        with raise_on_all_ranks():
            if origin := provenance_of(model).origin:
                trained.require_same_base(origin.digest)
        note_other_base(f"The checkpoint {trained.stored.path}", trained.quantization, get_state(model).quantization)
        restore(model, trained.stored, None, hyperparameters=False)
    return model.eval()


def _for_checkpoint(model: PreTrainedModel, trained: Trained) -> Model:
    """Add the checkpoint's adapters. A checkpoint that has every weight needs no source."""
    if not trained.has_adapter and trained.has_all_weights(model):
        update_spec(model, source=None)
        return model
    if not trained.base:
        raise UsageError(f"{trained.stored.path} lacks the frozen weights. Give their model as --model_name_or_path.")
    return trained.add_adapters(model) if trained.has_adapter else model


def base_of(subject: Subject) -> Subject | None:
    """Return the model that the subject was trained from, or None if that is not known. All ranks call it."""
    spec = subject.spec
    if spec.source and (subject.trained or spec.adapter):
        base = dataclasses.replace(spec, adapter=None)
        return Subject(title=f"{spec.source}, with no adapter", spec=base, tokenizer=subject.tokenizer)
    finish = read_record(Path(spec.configs.name)).finish if spec.configs.is_local and get_rank() == 0 else None
    if not ((export := from_rank_zero(finish and finish.export)) and export.base):
        return None
    named = ModelOptions(model_name_or_path=export.base, model_revision=export.base_commit)
    found = find_subject(SubjectOptions(), named, LoraOptions(), None)
    return dataclasses.replace(found, spec=dataclasses.replace(found.spec, dtype=spec.dtype))
