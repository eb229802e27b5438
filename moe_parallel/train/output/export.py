"""A run's result: checking before the training that it can be written and uploaded, and writing it afterwards."""

from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import get_rank
from moe_parallel.export.adapter_forms import empty_adapter
from moe_parallel.export.merge import find_deltas
from moe_parallel.export.save import export_adapter, export_model
from moe_parallel.export.server_forms import AdapterForm, adapter_folders, count_bytes
from moe_parallel.export.serving.description import Export
from moe_parallel.export.serving.upload import Repository, open_repository
from moe_parallel.export.stream import Weights, sharded_weights
from moe_parallel.files.model_folder import replacing_model
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.options.run import Options
from moe_parallel.pretrained.side_files import fetch_side_files
from moe_parallel.pretrained.source import find_source, source_name
from moe_parallel.state import get_state


def check_export(
    options: Options, model: Model, name: str, folder: Path, uploaded_to: str | None
) -> tuple[Repository | None, int]:
    """All ranks call it. Rank 0 gets the repository to upload to, if there is one, and the size of the adapter."""
    repository, size = None, 0
    with raise_on_all_ranks():
        if options.save_model and get_rank() == 0:
            fetch_side_files(name)
            size = adapter_bytes(options, model)
            if options.push_to_hub:
                sources = filter(None, [name, options.adapter_name_or_path])
                repository = open_repository(
                    options.hub_model_id, folder, options.hub_private_repo, sources, uploaded_to
                )
    return repository, size


def adapter_bytes(options: Options, model: Model) -> int:
    """Return the size of the adapter in all its forms, or raise what its export would raise. It reads no weights."""
    if not options.trains_adapters:
        return 0
    folders = adapter_folders(model, empty_adapter(model), find_source(unwrap(model)), _adapter_form(options))
    return count_bytes(folders)


def model_bytes(options: Options, model: Model) -> int:
    """Return, on rank 0, the size of the export without its adapter. All ranks call it, once the weights are loaded."""
    if not options.save_model:
        return 0
    weights, size = _weights(options, model), 0
    with raise_on_all_ranks():
        if get_rank() == 0:
            side_files = sum(path.stat().st_size for path in fetch_side_files(source_name(unwrap(model))).values())
            size = side_files * (2 if options.merge_lora else 1) + (
                weights.count_bytes(find_deltas(model)) if weights else 0
            )
    return size


def export_run(
    options: Options, model: Model, tokenizer: PreTrainedTokenizerBase | None, folder: Path, training: dict[str, object]
) -> Export:
    """`training` has facts of the run, for the model card."""
    form = _adapter_form(options)
    with replacing_model(folder):
        if weights := _weights(options, model):
            return export_model(
                weights, folder, tokenizer, training, adapter=(model, form) if options.merge_lora else None
            )
        return export_adapter(model, folder, tokenizer, form, training)


def _adapter_form(options: Options) -> AdapterForm:
    """Where the adapter is merged, a server takes the merged model."""
    return AdapterForm(options.adapter_format, options.text_only_adapter, with_server_forms=not options.merge_lora)


def _weights(options: Options, model: Model) -> Weights | None:
    """None if only an adapter is exported."""
    if options.trains_adapters and not options.merge_lora:
        return None
    dtype = None if get_state(model).has_default_dtype else getattr(torch, options.load_model_dtype)
    return sharded_weights(model, options.merge_lora, dtype, options.merge_base)


def training_facts(options: Options, steps: int, examples: int, global_batch_size: int) -> dict[str, object]:
    """None names a file, since the card may be published."""
    return {
        "examples": f"{examples:,}",
        "steps": f"{steps:,}",
        "global batch size": f"{global_batch_size:,}",
        "peak learning rate": f"{options.peak_learning_rate:g}, with a {options.lr_scheduler_type} schedule",
        "maximum sequence length": f"{options.sequence_length:,}" + (", packed" if options.packing else ""),
    } | ({"experts in training": f"quantized to {options.quantize_experts}"} if options.quantizes_experts else {})
