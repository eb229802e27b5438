"""`moe-parallel export`: a model or an adapter from a checkpoint, or a merged model, in one process.

Weights are read as they are written, and never kept.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.utils import CONFIG_NAME
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from moe_parallel.checkpoint.hf.export import MAX_SHARD_BYTES, save_pretrained, write_model
from moe_parallel.checkpoint.hf.files import read_tokenizer
from moe_parallel.checkpoint.hf.load import LoadPlan, plan_load, read_box
from moe_parallel.checkpoint.hf.pretrained import build_model
from moe_parallel.checkpoint.hf.weights import HFWeights
from moe_parallel.checkpoint.output_dir import check_output_dir, replacing_model
from moe_parallel.checkpoint.resume.folder import CheckpointReader
from moe_parallel.checkpoint.resume.state import WEIGHTS, misfits
from moe_parallel.distributed.agreement import Lockstep
from moe_parallel.distributed.shards import Box
from moe_parallel.errors import UsageError, logger, some
from moe_parallel.lora.formats import load_adapter, open_adapter, read_adapter_config
from moe_parallel.lora.merge import merged_tensors, with_deltas
from moe_parallel.lora.prepare import add_adapters
from moe_parallel.models.build import materialize, retype
from moe_parallel.models.wrappers import Model, saved_copies
from moe_parallel.state import get_state

_CPU = torch.device("cpu")


def export_merged(adapter_name: str, base: str | None, folder: Path, overwrite: bool, trust: bool = False) -> None:
    """The merged model has its base's dtype."""
    adapter = open_adapter(adapter_name)
    base = base or adapter.base_model()
    check_output_dir(folder, overwrite, [adapter_name, base])
    model = build_model(base, None, trust_remote_code=trust)

    def adapt() -> PeftModel:
        adapted = add_adapters(model, adapter.config, as_stock=True)
        load_adapter(adapted, adapter, _CPU)
        return adapted

    with replacing_model(folder, [adapter_name, base]):
        _write(model, plan_load(model, HFWeights(base)), folder, read_tokenizer(adapter_name, trust), adapt=adapt)


def export_checkpoint(
    path: Path, base: str | None, folder: Path, overwrite: bool, merge_lora: bool, trust: bool = False
) -> None:
    stored = CheckpointReader(path)
    sources = [str(path), str(stored.path / "run"), *filter(None, [base or stored.state["source"]])]
    check_output_dir(folder, overwrite, sources)
    with replacing_model(folder, sources):
        _export_stored(stored, base, folder, merge_lora, trust)


def _export_stored(stored: CheckpointReader, base: str | None, folder: Path, merge_lora: bool, trust: bool) -> None:
    path, run, source = stored.path, str(stored.path / "run"), base or stored.state["source"]
    if not Path(run, "config.json").exists():
        raise UsageError(f"{path} is not of a transformers model. Open it with load_checkpoint.")
    model, tokenizer = build_model(run, None, trust_remote_code=trust), read_tokenizer(run, trust)
    model.name_or_path = model.config.name_or_path = source
    if not Path(run, CONFIG_NAME).exists():
        if merge_lora:
            raise UsageError(f"--merge_lora is set, but {path} has no adapter. Leave it out.")
        _write(model, _plan_base(model, stored, source, named=base is not None), folder, tokenizer, stored=stored)
        return

    def adapt() -> PeftModel:
        adapted = add_adapters(model, read_adapter_config(run), as_stock=True)
        get_state(adapted).adapter_keys = stored.state["adapter_keys"]
        if problems := misfits(adapted, stored):
            raise UsageError(f"{path} does not fit its own config: {some(problems.values(), 2)}. Use load_checkpoint.")
        for name, tensor in model.state_dict(keep_vars=True).items():
            if WEIGHTS + name in stored.tensors:
                materialize(tensor, _CPU)
                retype(tensor, stored.dtype(WEIGHTS + name))
                tensor.detach().copy_(stored.read(WEIGHTS + name))
        return adapted

    if merge_lora:
        _write(model, _plan_base(model, stored, source, named=True), folder, tokenizer, adapt=adapt)
    else:
        save_pretrained(adapt(), folder, tokenizer=tokenizer)


def _plan_base(model: Model, stored: CheckpointReader, source: str | None, named: bool) -> LoadPlan | None:
    """The base gives the frozen weights and the keys' format. A checkpoint with every weight can do without it."""
    whole = all(
        stored.tensors.get(WEIGHTS + name, {}).get("shape") == list(p.shape) for name, p in model.named_parameters()
    )
    try:
        plan = plan_load(model, HFWeights(source or "?"))
        if stored.state["source_digest"] not in (None, plan.origin.digest):
            raise UsageError(f"{source} has other weights than the model that was trained on.")
        return plan
    except UsageError as error:
        if named or not whole:
            raise UsageError(f"The export needs the base model. Give --model_name_or_path. {error}") from error
        logger.info(
            f"The base model {source} cannot be used, so the export has transformers' keys, and only its tensors."
        )
        return None


def _write(
    model: Model,
    plan: LoadPlan | None,
    folder: Path,
    tokenizer: PreTrainedTokenizerBase | None,
    stored: CheckpointReader | None = None,
    adapt: Callable[[], Any] | None = None,
) -> None:
    """Each tensor comes from `stored` if that has it, and else from the base, with the adapter's delta added."""
    aliases = model.state_dict(keep_vars=True)
    in_base = {aliases[name]: name for name in plan.names} if plan else {}
    in_checkpoint = {t: WEIGHTS + name for name, t in aliases.items() if stored and WEIGHTS + name in stored.tensors}
    dtypes = {name: tensor.dtype for name, tensor in aliases.items()}
    if plan:
        get_state(model).origin = plan.origin
    else:
        model.name_or_path = ""
    adapted = adapt() if adapt else None
    tensors, copies = (merged_tensors(adapted), saved_copies(adapted)) if adapted else (aliases, {})

    def fetch(name: str, box: Box | None) -> Tensor:
        tensor = tensors[name]
        box = box or Box.whole(tensor.shape)
        if stored and aliases[name] in in_checkpoint:
            return stored.read(in_checkpoint[aliases[name]], box).to(dtypes[name])
        if not plan or name in copies or (isinstance(tensor, torch.nn.Parameter) and not tensor.is_meta):
            return tensor.detach()[box.index()].to(dtypes[name], copy=True)
        return read_box(model, plan.origin, in_base[aliases[name]], box, torch.empty(box.shape, dtype=dtypes[name]))

    fetch_merged = with_deltas(adapted, fetch) if adapted else fetch
    write_model(model, tensors, fetch_merged, dtypes, folder, tokenizer, MAX_SHARD_BYTES, Lockstep())
