"""Writing a sharded model as an ordinary transformers or PEFT folder. Every entry point's export comes through here."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_parallel.distributed.agreement import Lockstep
from moe_parallel.distributed.process_group import gather_objects, get_rank
from moe_parallel.errors import UsageError, first_line, logger, setting
from moe_parallel.export.adapter_forms import require_format, served_forms
from moe_parallel.export.configs import (
    add_quantization,
    not_compared,
    stop_tokens_of,
    write_generation_config,
    write_own_config,
    write_source_config,
)
from moe_parallel.export.fingerprint import take_fingerprint
from moe_parallel.export.server_forms import AdapterForm, adapter_folders, server_folders, write_folders
from moe_parallel.export.serving.card import write_card
from moe_parallel.export.serving.description import Export, describe_rounding
from moe_parallel.export.side_files import SideFiles, keep_tokenizer_class, limit_image_size, write_side_files
from moe_parallel.export.stream import stream_weights
from moe_parallel.export.weights import DEFAULT_SEED, Weights, WeightsForm, exportable_base, sharded_weights
from moe_parallel.export.writer import publish, spare_users_files, write_shards
from moe_parallel.files.model_folder import ADAPTER_FOLDER, TEMPLATE_FILE
from moe_parallel.files.partial import claimed, partial_path
from moe_parallel.lora.formats import gather_adapter
from moe_parallel.models.adapted import is_adapted
from moe_parallel.models.classes import is_text_part
from moe_parallel.models.layers import count_layers
from moe_parallel.models.vocabulary import vocabulary_size
from moe_parallel.models.wrappers import ADAPTER, Model, is_remote, unwrap
from moe_parallel.pretrained.adapter import Facts
from moe_parallel.pretrained.files import read_quantization
from moe_parallel.pretrained.quantized.config import quantization_method_of
from moe_parallel.pretrained.repo import PathLike, Repo
from moe_parallel.pretrained.source import Source, find_origin, find_source, source_of
from moe_parallel.pretrained.spec import spec_of
from moe_parallel.progress import working_on
from moe_parallel.state import get_state

MAX_SHARD_BYTES = 5 * 10**8


@dataclass(frozen=True, kw_only=True)
class ExportForm:
    """The form in which a model or an adapter is written."""

    adapter: AdapterForm = field(default_factory=AdapterForm)
    max_shard_bytes: int = MAX_SHARD_BYTES


class _Part(NamedTuple):
    """A model or an adapter to export. Rank 0 calls `write`, which consumes the stream that the other ranks feed."""

    write: Callable[[Path], Export]
    stream: Iterator[Any]


def save_pretrained(
    model: nn.Module,
    path: PathLike,
    *,
    merge_lora: bool = False,
    merge_base: str = "trained",
    export_quantization: str = "none",
    seed: int = DEFAULT_SEED,
    adapter_format: str = "peft",
    text_only_adapter: bool = False,
    tokenizer: Any = None,
    dtype: torch.dtype | None = None,
    max_shard_bytes: int = MAX_SHARD_BYTES,
) -> None:
    """Write the source checkpoint anew with the model's weights, or write the model's adapter. All ranks call it.

    The class, config, keys and side files are the source's, changed only where the model has changed. The tokens with
    which the tokenizer's chat template ends a turn become stop tokens.

    Args:
        merge_lora: write the model with its adapter merged in, and not the adapter.
        merge_base: where the run has quantized the experts, "trained" merges into the dequantized weights that it saw,
            and "original" into the source's.
        export_quantization: "source" writes a model in its source's own formats. "fp8", "mxfp4", "nvfp4" and "int4"
            quantize its routed experts. With "none" a quantized source comes out in 16 bits.
        seed: of the rounding that keeps the fine-tune in a merged or quantized model.
        adapter_format: "peft", "per-expert" (as llama.cpp converts it), or the form that "vllm" or "sglang" loads.
        text_only_adapter: for a release with a vision tower, give the adapter the keys of the text-only class.
        tokenizer: a tokenizer or a processor, saved beside the model. By default it is the source's.
        dtype: what to store a model's weights in. By default a trained tensor keeps the model's dtype, and any other
            the source's dtype and bytes. An adapter is never cast.
        max_shard_bytes: the size of a file, and so of what rank 0 holds at a time. A larger tensor gets a file alone.
    """
    require_format(adapter_format, text_only_adapter)
    form = ExportForm(adapter=AdapterForm(adapter_format, text_only_adapter), max_shard_bytes=max_shard_bytes)
    if is_adapted(model) and not merge_lora:
        for name, is_set in (
            ("merge_base", merge_base != "trained"),
            ("export_quantization", export_quantization != "none"),
        ):
            if is_set:
                raise UsageError(f"{setting(name)} is set, but nothing is merged. Add {setting('merge_lora', True)}.")
        export_adapter(model, path, tokenizer, form.adapter)
        return
    if adapter_format != "peft" or text_only_adapter:
        given = setting("text_only_adapter" if text_only_adapter else "adapter_format")
        raise UsageError(f"{given} is set, but the export is a whole model, not an adapter. Leave it out.")
    of_weights = WeightsForm(dtype=dtype, merge_base=merge_base, quantization=export_quantization, seed=seed)
    export = export_model(sharded_weights(model, merge_lora, of_weights), path, tokenizer, form)
    for sentence in describe_rounding(export):
        logger.info(sentence)


def export_adapter(
    model: nn.Module,
    path: PathLike,
    tokenizer: Any,
    form: AdapterForm,
    training: Mapping[str, object] | None = None,
    facts: Facts | None = None,
) -> Export:
    """Write the model's adapter to `path`, and return a description of the export. All ranks call it.

    `training` describes the run for the model card. An adapter that is only being converted keeps its own `facts`.
    """
    lockstep = Lockstep()
    part = _adapter_part(model, path, tokenizer, form, lockstep, facts)
    return _export_from_rank_zero(path, {"": part}, lockstep, training)


def export_model(
    weights: Weights,
    path: PathLike,
    tokenizer: Any,
    form: ExportForm,
    training: Mapping[str, object] | None = None,
    adapted: nn.Module | None = None,
) -> Export:
    """Write a whole model to `path`, and return a description of the export. All ranks call it.

    The adapter of the `adapted` model goes into a subfolder, because transformers would apply it a second time if it
    were next to the merged model.
    """
    model, source, stream = weights.model, weights.source, stream_weights(weights)

    def write(folder: Path) -> Export:
        write_shards(stream, folder, form.max_shard_bytes)
        trusts = is_remote(model) or is_remote(tokenizer)
        side_files = write_side_files(source.repo if source else None, tokenizer, trusts, folder)
        limit_image_size(folder, spec_of(model).max_image_pixels)
        _write_configs(weights, side_files, folder)
        base, commit = (source.repo.name, source.repo.commit) if source else ("", None)
        quantized = weights.quantized
        return Export(
            base=base,
            base_commit=commit,
            runs_own_code=trusts,
            quantized_to=quantized.title if quantized else None,
            quantization_method=quantization_method_of(read_quantization(Repo(str(folder)))),
            transformers_fault=quantized.transformers_fault if quantized else None,
            kept_share=weights.rounder.kept_share,
        )

    parts = {}
    if adapted is not None:
        subfolder = Path(path, ADAPTER_FOLDER)
        parts[ADAPTER_FOLDER] = _adapter_part(adapted, subfolder, tokenizer, form.adapter, weights.lockstep)
    return _export_from_rank_zero(path, parts | {"": _Part(write, stream)}, weights.lockstep, training)


def _adapter_part(
    model: nn.Module, path: PathLike, tokenizer: Any, form: AdapterForm, lockstep: Lockstep, own: Facts | None = None
) -> _Part:
    base = exportable_base(model, merge_lora=False)
    stream = gather_adapter(model, lockstep)

    def write(folder: Path) -> Export:
        if (repo := source_of(base)) and repo.is_local and Path(repo.name) == Path(path).resolve():
            raise UsageError(f"{path} holds the base model, which the adapter would replace. Choose another folder.")
        source, tensors = find_source(base), dict(stream)
        trusts = is_remote(base) or is_remote(tokenizer)
        folders, facts = adapter_folders(model, tensors, source, form), own or _facts_of(model, source, tensors)
        write_folders(folders, folder, facts)
        side_files = write_side_files(source.repo if source else None, tokenizer, trusts, folder)
        limit_image_size(folder, facts.max_image_pixels)
        if side_files.tokenizer is not None:
            keep_tokenizer_class(side_files.tokenizer, trusts, folder)
        config, depth, size = folders[""].config, count_layers(base.config), vocabulary_size(base.config)
        return Export(
            base=config.base_model_name_or_path or "",
            base_commit=config.revision,
            runs_own_code=trusts,
            quantization_method=quantization_method_of(read_quantization(source.repo)) if source else None,
            adapter_format=form.adapter_format,
            config_overrides=facts.config_overrides,
            served_forms=served_forms(model, source, tensors),
            server_folders=server_folders(folders),
            rank=max([config.r, *config.rank_pattern.values()]),
            truncated_to=depth if source and depth < count_layers(source.config) else None,
            grown_to=size if source and size > vocabulary_size(source.config) else None,
            has_new_tokenizer=side_files.has_new_tokenizer,
            has_new_template=side_files.has_new_tokenizer and (folder / TEMPLATE_FILE).exists(),
            new_stop_tokens=write_generation_config(base, source, side_files.tokenizer, folder, only_if_changed=True),
        )

    return _Part(write, stream)


def _facts_of(model: Model, source: Source | None, tensors: dict[str, Tensor]) -> Facts:
    origin = find_origin(unwrap(model), source) if source else None
    return Facts(
        quantized_experts=str(get_state(model).quantization or "") or None,
        lora_dropout=model.peft_config[ADAPTER].lora_dropout or None,
        base=take_fingerprint(model, origin, tensors.__getitem__) if origin else None,
        max_image_pixels=spec_of(model).max_image_pixels,
        config_overrides=dict(spec_of(model).config_overrides) or None,
    )


@working_on("Writing the export")
def _export_from_rank_zero(
    path: PathLike, parts: dict[str, _Part], lockstep: Lockstep, training: Mapping[str, object] | None
) -> Export:
    """Write each part into its subfolder on rank 0, while the other ranks feed the streams.

    The last part is the main one. No file moves into `path` until all files are written. If writing fails on any rank,
    all ranks raise.
    """

    def describe(error: Exception) -> str:
        advice = "Check that rank's memory." if get_rank() else "Check the folder and its disk."
        return f"The model could not be written to {path}: {first_line(error)} (rank {get_rank()}). {advice}"

    export = None
    with lockstep.run(describe):
        if get_rank():
            deque(itertools.chain.from_iterable(part.stream for part in parts.values()), maxlen=0)
        else:
            Path(path).mkdir(parents=True, exist_ok=True)
            with claimed(partial_path(Path(path, "export"))) as staging:
                for subfolder, part in parts.items():
                    folder, destination = staging / subfolder, Path(path, subfolder)
                    folder.mkdir(parents=True, exist_ok=True)
                    export = part.write(folder)
                    spare_users_files(folder, destination)  # before the card lists them
                    write_card(export, training or {}, folder)
                    spare_users_files(folder, destination)
                assert export is not None
                export = dataclasses.replace(export, files=tuple(publish(staging, Path(path))))
    return gather_objects(export)[0]


def _write_configs(weights: Weights, side_files: SideFiles, folder: Path) -> None:
    model, source = weights.model, _config_source(weights)
    stops = write_generation_config(model, source, side_files.tokenizer, folder)
    if stops is None and side_files.has_new_eos_token:  # it was a stop token already, but not config.json's
        stops = stop_tokens_of(getattr(model, "generation_config", None))
    has_ties = len(set(weights.tensors.values())) < len(weights.tensors)
    untied = getattr(model.config, "tie_word_embeddings", False) and not has_ties
    dtype = None if weights.keeps_source_format else weights.main_dtype
    if source:
        ignored = not_compared(model, source, side_files.tokenizer)
        write_source_config(model.config, source, folder, dtype=dtype, untied=untied, stops=stops, ignored=ignored)
    else:
        write_own_config(model, folder, dtype=weights.main_dtype, untied=untied, stops=stops)
    if weights.quantized and weights.quantized.config:
        add_quantization(weights.quantized.config, folder)


def _config_source(weights: Weights) -> Source | None:
    """Return the source whose config the export should use, or None if that config would not describe the export.

    That is the case if the source has another head, or a vision tower whose weights are not available.
    """
    source = weights.source
    if source is None or not source.is_same_kind:
        return None
    return source if weights.origin or not is_text_part(weights.model.config, source.config) else None
