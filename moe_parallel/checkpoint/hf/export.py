"""Writing a sharded model as an ordinary transformers or PEFT folder."""

import copy
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion

from moe_parallel.checkpoint.finite import require_finite
from moe_parallel.checkpoint.gather import Gatherer
from moe_parallel.checkpoint.hf.files import drop_quantization, find_file, read_tokenizer
from moe_parallel.checkpoint.hf.keys import KeyMap, map_keys
from moe_parallel.checkpoint.hf.writer import publish, write_configs, write_shards
from moe_parallel.checkpoint.output_dir import PARTIAL, PROCESSOR_FILES
from moe_parallel.distributed.agreement import Lockstep
from moe_parallel.distributed.process_group import get_rank
from moe_parallel.distributed.shards import Box
from moe_parallel.errors import UsageError, first_line, some
from moe_parallel.lora.formats import gather_adapter, write_adapter
from moe_parallel.lora.merge import Fetch, merged_tensors, with_deltas
from moe_parallel.models.build import float32_names
from moe_parallel.models.layers import find_towers
from moe_parallel.models.wrappers import Model, base_tensors, is_remote, original_class, unwrap
from moe_parallel.parallel.fsdp import reshard
from moe_parallel.state import get_state, is_adapted, require_no_stock_peft

MAX_SHARD_BYTES = 5 * 10**8


def save_pretrained(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    merge_lora: bool = False,
    tokenizer: PreTrainedTokenizerBase | None = None,
    dtype: torch.dtype | None = None,
    max_shard_bytes: int = MAX_SHARD_BYTES,
) -> None:
    """Write the model in its source checkpoint's key format, or its adapter in PEFT's. All ranks call it.

    Args:
        merge_lora: write the model with its adapter merged in, and not the adapter.
        tokenizer: saved beside the model. By default it is the source's.
        dtype: what to store a model's weights in. By default they stay as they are, and an adapter's always do.
        max_shard_bytes: the size of a file, and so of what rank 0 holds at a time. A larger tensor gets a file alone.
    """
    require_no_stock_peft(model)
    if merge_lora and not is_adapted(model):
        raise UsageError("merge_lora is set, but the model has no adapter. Leave it out.")
    reshard(model)
    if not isinstance(base := unwrap(model), PreTrainedModel):
        raise UsageError(f"{type(base).__name__} is no transformers model. Save the one in it, or use save_checkpoint.")
    lockstep = Lockstep()
    if is_adapted(model) and not merge_lora:
        adapter = gather_adapter(model, lockstep)

        def write(folder: Path) -> None:
            if (source := _source_of(base)) and Path(source).exists() and Path(source).samefile(path):
                raise UsageError(
                    f"{path} holds the base model, which the adapter would replace. Choose another folder."
                )
            write_adapter(model, adapter, folder)
            _write_tokenizer(base, folder, tokenizer)

        _export_from_rank_zero(path, write, adapter, lockstep)
        return

    tensors, originals = merged_tensors(model), base_tensors(model)
    gatherer = Gatherer(tensors, lockstep)
    kept = set(float32_names(base, dtype)) if dtype else set()
    dtypes = {
        n: dtype if dtype and isinstance(t, nn.Parameter) and n not in kept else t.dtype for n, t in originals.items()
    }
    fetch = with_deltas(model, lambda name, box: gatherer.fetch(name, box, dtypes[name]))
    write_model(base, tensors, fetch, dtypes, path, tokenizer, max_shard_bytes, lockstep)


def write_model(
    model: Model,
    tensors: dict[str, Tensor],
    fetch: Fetch,
    dtypes: dict[str, torch.dtype],
    path: str | os.PathLike[str],
    tokenizer: PreTrainedTokenizerBase | None,
    max_shard_bytes: int,
    lockstep: Lockstep,
) -> None:
    """`tensors` gives the names, shapes and ties, and `fetch` the values."""

    def fetch_finite(name: str, box: Box | None) -> Tensor:
        block = fetch(name, box)
        if isinstance(tensors[name], nn.Parameter):  # a buffer may be a bound that is infinite
            require_finite({name: block}, "The model")
        return block

    stream = _stored_tensors(model, tensors, fetch_finite, lockstep)

    def write(folder: Path) -> None:
        write_shards(stream, folder, max_shard_bytes)
        _write_configs(model, tensors, dtypes, folder)
        _write_tokenizer(model, folder, tokenizer)

    _export_from_rank_zero(path, write, stream, lockstep)


def _export_from_rank_zero(
    path: str | os.PathLike[str], write: Callable[[Path], None], stream: Iterator[Any], lockstep: Lockstep
) -> None:
    """Rank 0 writes and consumes the stream, while the others feed it. If that fails on any rank, all raise."""

    def work() -> None:
        if get_rank():
            deque(stream, maxlen=0)
            return
        Path(path).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path, prefix=PARTIAL) as staging:
            write(Path(staging))
            publish(Path(staging), Path(path))

    def describe(error: Exception) -> str:
        advice = "Check that rank's memory." if get_rank() else "Check the folder and its disk."
        return f"The model could not be written to {path}: {first_line(error)} (rank {get_rank()}). {advice}"

    lockstep.run(work, describe)


def _stored_tensors(
    model: Model, tensors: dict[str, Tensor], fetch: Fetch, lockstep: Lockstep
) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor of the export under its key, fetching it only when it is asked for."""
    origin = get_state(model).origin
    keys = origin.keys if origin and _describes(origin.keys, tensors) else _default_keys(model, tensors)
    for target, pieces in keys.pieces.items():
        for piece in pieces:
            yield piece.key, fetch(target, piece.box).view(piece.shape)
    for conversion in keys.conversions:
        yield from _revert(model, {name: fetch(name, None) for name in conversion.targets}).items()
    if origin is None:
        return
    device = next((tensor.device for tensor in tensors.values() if not tensor.is_meta), torch.device("cpu"))
    for key in origin.carried:
        with lockstep.step():
            pass  # so that no rank waits for more than one of these
        if get_rank() == 0:
            tensor = origin.checkpoint.read_whole(key, device)
            yield key, tensor.bfloat16() if key in origin.checkpoint.scales else tensor
    origin.checkpoint.close()


def _write_configs(model: Model, tensors: dict[str, Tensor], dtypes: dict[str, torch.dtype], folder: Path) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = dtypes[max(tensors, key=lambda name: tensors[name].numel())]
    with original_class(model):
        config.architectures = [type(model).__name__]
    if len(set(tensors.values())) == len(tensors) and getattr(config, "tie_word_embeddings", False):
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    drop_quantization(config)
    write_configs(model, config, folder)


def _source_of(model: Model) -> str:
    return origin.checkpoint.name if (origin := get_state(model).origin) else model.name_or_path or ""


def _write_tokenizer(model: Model, folder: Path, tokenizer: PreTrainedTokenizerBase | None) -> None:
    source = _source_of(model)
    if tokenizer is None and source and (Path(source).exists() or not Path(source).is_absolute()):
        if find_towers(model):
            for name in PROCESSOR_FILES:
                if file := find_file(source, name):
                    shutil.copyfile(file, folder / name)
        tokenizer = read_tokenizer(source, is_remote(model))
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _revert(model: Model, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    with original_class(model):
        return revert_weight_conversion(model, tensors)


def _describes(keys: KeyMap, tensors: dict[str, Tensor]) -> bool:
    """False if the model has gained, lost or resized a tensor since it was loaded."""
    targets = keys.targets()
    if not targets <= tensors.keys() or {tensors[name] for name in targets} != set(tensors.values()):
        return False
    return all(pieces[-1].box.stop == tensors[name].shape for name, pieces in keys.pieces.items())


def _default_keys(model: Model, tensors: dict[str, Tensor]) -> KeyMap:
    """The format in which transformers itself would save the model."""
    untied = {tensor: name for name, tensor in reversed(tensors.items())}
    empty = {name: torch.empty(tensor.shape, device="meta") for tensor, name in untied.items()}
    shapes = {key: tuple(tensor.shape) for key, tensor in _revert(model, empty).items()}
    keys = map_keys(model, {name: tuple(tensor.shape) for name, tensor in empty.items()}, shapes, shapes.__getitem__)
    if lost := empty.keys() - keys.targets():
        raise UsageError(f"transformers has no stored form for {some(sorted(lost))}, so the model cannot be exported.")
    return keys
