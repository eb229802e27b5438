"""A run's result: checking before the training that it can be written and uploaded, and writing it afterwards."""

import dataclasses
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from moe_parallel.checkpoint.hf.export import export_adapter, export_model
from moe_parallel.checkpoint.hf.side_files import fetch_side_files
from moe_parallel.checkpoint.hf.source import find_source
from moe_parallel.checkpoint.hf.stream import sharded_weights
from moe_parallel.checkpoint.output_dir import ADAPTER_FOLDER, replacing_model
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import get_rank
from moe_parallel.lora.convert import check_convertible
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.serving.export import Export
from moe_parallel.serving.hub import Repository, open_repository
from moe_parallel.train.options import Options


def check_export(options: Options, model: Model, name: str, folder: Path) -> Repository | None:
    """All ranks call it. Rank 0 gets the repository to upload to, if there is one."""
    repository = None
    with raise_on_all_ranks():
        if options.save_model and get_rank() == 0:
            fetch_side_files(name)
            check_adapter_format(options, model)
            if options.push_to_hub:
                sources = filter(None, [name, options.adapter_name_or_path])
                repository = open_repository(options.hub_model_id, folder, options.hub_private_repo, sources)
    return repository


def check_adapter_format(options: Options, model: Model) -> None:
    if options.adapter_format != "peft" or options.text_only_adapter:
        check_convertible(model, find_source(unwrap(model)), options.adapter_format, options.text_only_adapter)


def export_run(
    options: Options, model: Model, tokenizer: PreTrainedTokenizerBase | None, folder: Path, training: dict[str, object]
) -> Export:
    """`training` has facts of the run, for the model card."""
    form = options.adapter_format, options.text_only_adapter
    with replacing_model(folder):
        if options.trains_adapters and not options.merge_lora:
            return export_adapter(model, folder, tokenizer, *form, training)
        in_subfolder: tuple[str, ...] = ()
        if options.merge_lora:
            # Not beside the merged model, where transformers would apply the adapter a second time.
            adapter = export_adapter(model, folder / ADAPTER_FOLDER, tokenizer, *form, training)
            in_subfolder = tuple(f"{ADAPTER_FOLDER}/{file}" for file in adapter.files)
        weights = sharded_weights(
            model, options.merge_lora, getattr(torch, options.load_model_dtype), options.merge_base
        )
        export = export_model(weights, folder, tokenizer, training)
        return dataclasses.replace(export, files=export.files + in_subfolder)


def training_facts(options: Options, steps: int, examples: int, global_batch_size: int) -> dict[str, object]:
    """None names a file, since the card may be published."""
    return {
        "examples": f"{examples:,}",
        "steps": f"{steps:,}",
        "global batch size": f"{global_batch_size:,}",
        "peak learning rate": f"{options.peak_learning_rate:g}, with a {options.lr_scheduler_type} schedule",
        "maximum sequence length": f"{options.max_seq_length:,}" + (", packed" if options.packing else ""),
    } | ({"experts in training": f"quantized to {options.quantize_experts}"} if options.quantizes_experts else {})
