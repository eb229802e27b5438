"""`moe-parallel export`: merging an adapter folder into its base model, in one process and shard by shard."""

from pathlib import Path

import torch
from torch import Tensor

from moe_parallel.adapters.prepare import add_adapters
from moe_parallel.checkpoint.adapter import load_adapter, open_adapter
from moe_parallel.checkpoint.build import build_empty
from moe_parallel.checkpoint.export import MAX_SHARD_BYTES, write_model
from moe_parallel.checkpoint.load import plan_load, read_box
from moe_parallel.checkpoint.merge import merged_tensors, with_deltas
from moe_parallel.checkpoint.origin import remember
from moe_parallel.checkpoint.source import Checkpoint, read_config, read_generation_config, read_tokenizer
from moe_parallel.checkpoint.wrapped import saved_copies
from moe_parallel.checkpoint.writer import check_output_dir
from moe_parallel.shards import Box


def export_merged(adapter_name: str, base: str | None, folder: Path, overwrite: bool) -> None:
    """The merged model has its base's dtype. The base's weights are read as they are written, and never kept."""
    adapter = open_adapter(adapter_name)
    base = base or adapter.base_model()
    check_output_dir(folder, overwrite, [adapter_name, base])
    config = read_config(base)
    model = build_empty(config, config.dtype or torch.float32)
    read_generation_config(model, base)
    plan = plan_load(model, Checkpoint(base))
    remember(model, plan.origin)
    aliases = model.state_dict(keep_vars=True)
    stored = {aliases[name]: name for name in plan.names}

    adapted = add_adapters(model, adapter.config, as_stock=True)
    load_adapter(adapted, adapter, torch.device("cpu"))
    tensors, copies = merged_tensors(adapted), saved_copies(adapted)

    def fetch(name: str, box: Box | None) -> Tensor:
        tensor = tensors[name]
        box = box or Box.whole(tensor.shape)
        if name in copies or (isinstance(tensor, torch.nn.Parameter) and not tensor.is_meta):  # the adapter holds it
            return tensor.detach()[box.index()].clone()
        return read_box(model, plan.origin, stored[aliases[name]], box, torch.empty(box.shape, dtype=tensor.dtype))

    dtypes = {name: tensor.dtype for name, tensor in aliases.items()}
    tokenizer = read_tokenizer(adapter_name)
    write_model(model, tensors, with_deltas(adapted, fetch), dtypes, folder, tokenizer, MAX_SHARD_BYTES)
