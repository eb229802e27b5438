"""A run's result: checking before the training that it can be written and uploaded, and writing it afterwards."""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from moe_parallel.data.batching.loader import Loader
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import get_rank
from moe_parallel.export.adapter_forms import empty_adapter
from moe_parallel.export.merge import find_deltas
from moe_parallel.export.save import ExportForm, export_adapter, export_model
from moe_parallel.export.server_forms import adapter_folders, count_bytes
from moe_parallel.export.serving.description import Export
from moe_parallel.export.serving.upload import Repository, open_repository
from moe_parallel.export.weights import DEFAULT_SEED, Weights, WeightsForm, sharded_weights
from moe_parallel.files.model_folder import replacing_model
from moe_parallel.models.adapted import is_adapted
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.options.export import ExportOptions, UploadOptions
from moe_parallel.options.optim import OptimOptions
from moe_parallel.pretrained.side_files import fetch_side_files
from moe_parallel.pretrained.source import find_source
from moe_parallel.pretrained.spec import ModelSpec, spec_of
from moe_parallel.progress import working_on
from moe_parallel.state import get_state
from moe_parallel.train.data.reader import Data


@working_on("Checking the export")
def check_export(options: ExportOptions, model: Model) -> int:
    """Raise, before training, any error that the export would raise.

    All ranks call it, and rank 0 gets the size of the adapter.
    """
    size = 0
    with raise_on_all_ranks():
        if options.save_model and get_rank() == 0:
            fetch_side_files(spec_of(model).configs)
            size = adapter_bytes(options, model)
    return size


def open_upload(options: UploadOptions, spec: ModelSpec, folder: Path, uploaded_to: str | None) -> Repository | None:
    """Return, on rank 0, the repository to upload to, if there is one. All ranks call it."""
    with raise_on_all_ranks():
        if options.push_to_hub and get_rank() == 0:
            sources = [spec.configs.name, *([spec.adapter.weights.name] if spec.adapter else [])]
            return open_repository(options.hub_model_id, folder, options.hub_private_repo, sources, uploaded_to)
    return None


def adapter_bytes(options: ExportOptions, model: Model) -> int:
    """Return the size of the adapter in all its forms, or raise what its export would raise. It reads no weights."""
    if not is_adapted(model):
        return 0
    folders = adapter_folders(model, empty_adapter(model), find_source(unwrap(model)), _form(options).adapter)
    return count_bytes(folders)


@working_on("Measuring the export")
def model_bytes(options: ExportOptions, model: Model) -> int:
    """Return, on rank 0, the size of the export without its adapter. All ranks call it, once the weights are loaded."""
    if not options.save_model:
        return 0
    weights, size = _weights(options, model), 0
    with raise_on_all_ranks():
        if get_rank() == 0:
            side_files = sum(path.stat().st_size for path in fetch_side_files(spec_of(model).configs).values())
            size = side_files * (2 if options.merge_lora else 1) + (
                weights.count_bytes(find_deltas(model)) if weights else 0
            )
    return size


def export_run(
    options: ExportOptions,
    model: Model,
    tokenizer: PreTrainedTokenizerBase | None,
    folder: Path,
    training: dict[str, object],
    seed: int,
) -> Export:
    """Export the run's model or adapter to `folder`. `training` has facts about the run, for the model card."""
    form = _form(options)
    with replacing_model(folder):
        if weights := _weights(options, model, seed):
            return export_model(weights, folder, tokenizer, form, training, model if options.merge_lora else None)
        return export_adapter(model, folder, tokenizer, form.adapter, training)


def _form(options: ExportOptions) -> ExportForm:
    """Return the form to write in. With --merge_lora the adapter gets no server forms: the merged model is served."""
    return options.form.as_form(options.adapter_format, with_server_forms=not options.merge_lora)


def _weights(options: ExportOptions, model: Model, seed: int = DEFAULT_SEED) -> Weights | None:
    """Return the weights to export, or None if only an adapter is exported."""
    if is_adapted(model) and not options.merge_lora:
        return None
    quantization = options.form.export_quantization
    dtype = None if spec_of(model).has_default_dtype or quantization == "source" else spec_of(model).dtype
    form = WeightsForm(dtype=dtype, merge_base=options.form.merge_base, quantization=quantization, seed=seed)
    return sharded_weights(model, options.merge_lora, form)


def training_facts(data: Data, optimizer: OptimOptions, loader: Loader, model: Model) -> dict[str, object]:
    """Describe the run for its model card. No entry names a file, since the card may be published."""
    quantized, options = get_state(model).config.quantize_experts, data.options
    return {
        "examples": f"{len(data.training):,}",
        "global batch size": f"{loader.global_batch_size:,}",
        "peak learning rate": f"{optimizer.peak_learning_rate:g}, with a {optimizer.lr_scheduler_type} schedule",
        "maximum sequence length": f"{options.sequence_length:,}" + (", packed" if options.packing else ""),
    } | ({"experts in training": f"quantized to {quantized}"} if quantized in ("nf4", "fp8") else {})
