"""Making a model or an adapter from a checkpoint, and merging or converting an adapter, for `moe-parallel export`.

It runs in one process. Weights are read as they are written, and never kept.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from moe_parallel.adapters import add_stored_adapter
from moe_parallel.checkpoint.folder import CheckpointReader
from moe_parallel.checkpoint.state import WEIGHTS
from moe_parallel.distributed.agreement import Lockstep
from moe_parallel.distributed.shards import Box
from moe_parallel.errors import UsageError, logger, require_bitsandbytes
from moe_parallel.export.fingerprint import require_same_base
from moe_parallel.export.merge import merged_tensors, merger
from moe_parallel.export.rounding import Rounder
from moe_parallel.export.save import export_adapter, export_model
from moe_parallel.export.serving.deliver import deliver
from moe_parallel.export.serving.description import Export
from moe_parallel.export.serving.upload import open_repository
from moe_parallel.export.weights import Weights, stored_form
from moe_parallel.files.model_folder import check_output_dir, replacing_model, require_no_files_of_the_user
from moe_parallel.lora.formats import load_adapter
from moe_parallel.models.build import materialize, retype
from moe_parallel.models.layers import count_layers
from moe_parallel.models.wrappers import saved_copies
from moe_parallel.options.commands import ConvertOptions
from moe_parallel.pretrained.adapter import Facts, open_adapter
from moe_parallel.pretrained.build import build
from moe_parallel.pretrained.files import read_tokenizer
from moe_parallel.pretrained.frozen_experts import block_reader, requantizing_readers
from moe_parallel.pretrained.load import LoadPlan, plan_load, read_box, trace_origin
from moe_parallel.pretrained.repo import HubFailure
from moe_parallel.pretrained.source import find_origin, find_source
from moe_parallel.pretrained.spec import ModelSpec, provenance_of, spec_of
from moe_parallel.pretrained.weights import HFWeights
from moe_parallel.progress import working_on
from moe_parallel.resolve import Trained, resolve, source_for
from moe_parallel.state import get_state

_CPU = torch.device("cpu")


@working_on("Exporting")
def convert(options: ConvertOptions) -> None:
    folder, name, revision = (
        Path(str(options.output_dir)),
        options.model.model_name_or_path,
        options.model.model_revision,
    )
    wanted = dataclasses.replace(options.model.as_spec(), dtype=None, has_default_dtype=True)  # the stored dtype
    if options.checkpoint:
        trained = Trained.open(Path(options.checkpoint), name, revision)
        sources = [options.checkpoint, *(repo.name for repo in (trained.configs, trained.base) if repo)]
    else:
        adapter = open_adapter(str(options.adapter), options.allow_other_base)
        wanted = dataclasses.replace(wanted, adapter=adapter, source=source_for(name, revision, adapter))
        sources = [str(options.adapter), wanted.configs.name]
    check_output_dir(folder, options.overwrite_output_dir, sources)
    writes_whole_model = not options.writes_adapter and (
        not options.checkpoint or options.merge_lora or not trained.has_adapter
    )
    require_no_files_of_the_user(folder, writes_whole_model)
    repository, upload = None, options.upload
    if upload.push_to_hub:
        repository = open_repository(upload.hub_model_id, folder, upload.hub_private_repo, sources)
    with replacing_model(folder, sources):
        if options.checkpoint:
            export = _from_checkpoint(options, trained, wanted, folder)
        else:
            export = _from_adapter(options, resolve(wanted), folder)
    deliver(export, folder, repository, uploads=upload.push_to_hub)


def _from_adapter(options: ConvertOptions, spec: ModelSpec, folder: Path) -> Export:
    """Merge an adapter into its base model, or convert it to another format.

    A merged model has its base's dtype. An adapter is converted in fp32, so none of its stored values is rounded.
    """
    adapter, model = (
        spec.adapter,
        build(dataclasses.replace(spec, dtype=torch.float32) if options.writes_adapter else spec),
    )
    assert adapter is not None
    tokenizer = read_tokenizer(adapter.weights.repo, spec.trusts_code)

    def adapt() -> PeftModel:
        adapted = add_stored_adapter(model, adapter)
        load_adapter(adapted, adapter, _CPU)
        get_state(model).quantization = adapter.quantization
        if (origin := provenance_of(model).origin) and not options.writes_adapter:
            require_same_base(adapted, adapter, origin)
        return adapted

    if options.writes_adapter:
        facts = dataclasses.replace(adapter.facts, config_overrides=dict(spec.config_overrides) or None)
        return _write_adapter(options, model, adapt, folder, tokenizer, facts=facts)
    plan = plan_load(model, HFWeights(spec.configs))
    return _write_model(model, plan, folder, tokenizer, options, adapt=adapt)


def _from_checkpoint(options: ConvertOptions, trained: Trained, wanted: ModelSpec, folder: Path) -> Export:
    stored, model = trained.stored, build(trained.resolve(wanted))
    if wanted.num_layers and wanted.num_layers < count_layers(model.config):
        raise UsageError(
            "A checkpoint records its own number of layers, and cannot be truncated. Leave --truncate_model_for_debug "
            "out."
        )
    tokenizer = read_tokenizer(repo, wanted.trusts_code) if (repo := trained.tokenizer_folder) else None
    if not trained.has_adapter:
        for name in ("merge_lora", "adapter_format", "text_only_adapter"):
            if name in options.given():
                raise UsageError(f"--{name} is set, but {stored.path} has no adapter. Leave it out.")
        needs_base = options.model.model_name_or_path is not None or options.form.export_quantization == "source"
        plan = _plan_base(model, trained, required=needs_base)
        get_state(model).quantization = trained.quantization
        return _write_model(model, plan, folder, tokenizer, options, stored=stored)

    def adapt() -> PeftModel:
        adapted = trained.add_adapters(model)
        get_state(model).quantization = trained.quantization
        for name, tensor in model.state_dict(keep_vars=True).items():
            if WEIGHTS + name in stored.tensors:
                materialize(tensor, _CPU)
                retype(tensor, stored.dtype(WEIGHTS + name))
                tensor.detach().copy_(stored.read(WEIGHTS + name))
        return adapted

    if not options.merge_lora and (flag := next(options.form.about_a_whole_model(), None)):
        raise UsageError(f"--{flag} is set, but nothing is merged. Add --merge_lora, or leave it out.")
    if options.merge_lora:
        return _write_model(model, _plan_base(model, trained, required=True), folder, tokenizer, options, adapt=adapt)
    return _write_adapter(options, model, adapt, folder, tokenizer, trained)


def _weights_of_the_base(model: PreTrainedModel) -> HFWeights:
    if (source := spec_of(model).source) is None:
        raise UsageError("The checkpoint does not name its base model.")
    return HFWeights(source)


def _plan_base(model: PreTrainedModel, trained: Trained, required: bool) -> LoadPlan | None:
    """Plan loading the base model, which supplies the frozen weights, the tensor keys and the side files.

    Return None if the base cannot be used, is not `required`, and the checkpoint has every weight.
    """
    try:
        plan = plan_load(model, _weights_of_the_base(model))
        trained.require_same_base(plan.origin.digest)
        return plan
    except HubFailure:
        raise
    except UsageError as error:
        if required or not trained.has_all_weights(model):
            raise UsageError(f"The export needs the base model. Give --model_name_or_path. {error}") from error
        logger.info(
            f"The base model {trained.base} cannot be used, so the export has transformers' default tensor names and "
            "config, and only the checkpoint's tensors."
        )
        return None


def _write_adapter(
    options: ConvertOptions,
    model: PreTrainedModel,
    adapt: Callable[[], PeftModel],
    folder: Path,
    tokenizer: PreTrainedTokenizerBase | None,
    trained: Trained | None = None,
    facts: Facts | None = None,
) -> Export:
    adapter_format = options.adapter_format or "peft"
    if adapter_format != "peft":
        try:
            provenance_of(model).origin = trace_origin(model, _weights_of_the_base(model))
        except UsageError as error:
            raise UsageError(
                f"This adapter format needs the base model's tensor names. Give --model_name_or_path. {error}"
            ) from error
    # The adapter gets the fingerprint of these weights, so they have to be those that it was trained on.
    if trained and not options.allow_other_base and (origin := find_origin(model, find_source(model))):
        trained.require_same_base(origin.digest)
    return export_adapter(adapt(), folder, tokenizer, options.form.as_form(adapter_format).adapter, facts=facts)


def _write_model(
    model: PreTrainedModel,
    plan: LoadPlan | None,
    folder: Path,
    tokenizer: PreTrainedTokenizerBase | None,
    options: ConvertOptions,
    stored: CheckpointReader | None = None,
    adapt: Callable[[], PeftModel] | None = None,
) -> Export:
    """Export the whole model, with any adapter's delta added.

    Each tensor comes from the checkpoint `stored` if that has it, and otherwise from the base model.
    """
    aliases = model.state_dict(keep_vars=True)
    in_base = {aliases[name]: name for name in plan.names} if plan else {}
    in_checkpoint = {t: WEIGHTS + name for name, t in aliases.items() if stored and WEIGHTS + name in stored.tensors}
    dtypes = {name: tensor.dtype for name, tensor in aliases.items()}
    provenance_of(model).origin = origin = plan.origin if plan else None
    source = find_source(model) if plan else None
    adapted = adapt() if adapt else None
    tensors, copies = (merged_tensors(adapted), saved_copies(adapted)) if adapted else (aliases, {})
    requantized = {}
    if origin and (quantization := get_state(model).quantization) and options.form.merge_base == "trained":
        if quantization.method == "nf4":
            require_bitsandbytes("Merging into the NF4 base that was trained on (unlike --merge_base original)")
        logger.info(
            f"The experts are quantized to {quantization.method} and dequantized, to match the weights used in "
            "training."
        )
        requantized = requantizing_readers(model, origin, quantization)
    read_requantized = block_reader(requantized)

    def fetch(name: str, box: Box) -> Tensor:
        tensor = tensors[name]
        if stored and aliases[name] in in_checkpoint:
            return stored.read(in_checkpoint[aliases[name]], box).to(dtypes[name])
        if not plan or name in copies or (isinstance(tensor, torch.nn.Parameter) and not tensor.is_meta):
            return tensor.detach()[box.index()].to(dtypes[name], copy=True)
        if name in requantized:
            return read_requantized(name, box, dtypes[name])
        return read_box(model, plan.origin, in_base[aliases[name]], box, torch.empty(box.shape, dtype=dtypes[name]))

    keys, quantized = stored_form(model, tensors, source, origin, options.form.export_quantization)
    rounder = Rounder(options.data.seed, _CPU)
    weights = Weights(
        model=model,
        tensors=tensors,
        dtypes=dtypes,
        fetch=fetch,
        merge=merger(adapted, rounder) if adapted else None,
        rounder=rounder,
        lockstep=Lockstep(),
        keys=keys,
        quantized=quantized,
        source=source,
        origin=origin,
        is_dtype_named=not spec_of(model).has_default_dtype,
    )
    return export_model(weights, folder, tokenizer, options.form.as_form("peft"))
