"""Streaming a model's weights as its source checkpoint stores them, one tensor at a time."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.core_model_loading import dot_natural_key

from moe_parallel.distributed.agreement import Lockstep
from moe_parallel.distributed.process_group import gather_objects, get_rank
from moe_parallel.errors import first_line
from moe_parallel.export.quantized_reads import QuantizedReads
from moe_parallel.export.untrained import (
    in_source_dtype,
    source_if_unchanged,
    with_vocabulary_of,
)
from moe_parallel.export.weights import DEFAULT_SEED, Weights, WeightsForm, sharded_weights
from moe_parallel.pretrained.keys import Conversion
from moe_parallel.pretrained.pieces import Piece
from moe_parallel.progress import with_progress
from moe_parallel.state import get_state

Stream = Iterator[tuple[str, Tensor]]


def iter_hf_weights(
    model: nn.Module,
    merge_lora: bool = False,
    *,
    dtype: torch.dtype | None = None,
    rank0_only: bool = False,
    merge_base: str = "trained",
    export_quantization: str = "none",
    seed: int = DEFAULT_SEED,
) -> Stream:
    """Yield `(key, whole tensor)` for each tensor that `save_pretrained` would write as a model.

    The keys and shapes are the source checkpoint's, and each tensor is a copy that is gathered when it is asked for.
    All ranks must iterate over the same number of tensors.

    Args:
        merge_lora: add the adapter to the weights. Without it, a model with an adapter yields its base weights.
        dtype: what to cast the weights to. By default a trained tensor has the model's, and any other the source's.
        rank0_only: rank 0 gets the tensors on the CPU, and the others get meta tensors. By default every rank gets
            them on its device.
        merge_base: which experts an adapter is merged into, as in `save_pretrained`.
        export_quantization: the format of the weights, as in `save_pretrained`. By default, quantized experts are
            dequantized.
        seed: the seed of the rounding, as in `save_pretrained`.
    """
    onto = torch.device("cpu") if rank0_only else get_state(model).device
    form = WeightsForm(dtype=dtype, merge_base=merge_base, quantization=export_quantization, seed=seed)
    return whole_weights(sharded_weights(model, merge_lora, form, onto), onto, rank0_only)


def whole_weights(weights: Weights, device: torch.device, rank0_only: bool) -> Stream:
    """Yield the tensors of `stream_weights` on `device`: on all ranks, or as meta tensors on all but rank 0."""

    def describe(error: Exception) -> str:
        return f"The weights could not be gathered: {first_line(error)} (rank {get_rank()}). Check that rank's memory."

    def stream() -> Stream:
        with weights.lockstep.run(describe):
            for key, tensor in stream_weights(weights):
                tensor = tensor if tensor.is_meta else tensor.to(device)
                yield key, tensor if rank0_only else _on_every_rank(tensor, device, weights.lockstep)

    return stream()


def stream_weights(weights: Weights) -> Stream:
    """Yield `(key, tensor)` in key order, so that an export's files do not depend on the class that was trained."""
    reads = _reads_by_first_key(weights)
    cast_keys = _from_rank_zero(set(weights.source_dtypes), weights.lockstep)
    for first in with_progress(sorted(reads, key=dot_natural_key), "Exporting the weights", "tensors"):
        for key, tensor in reads[first]().items():
            if key in cast_keys:
                tensor = _with_meta_elsewhere(_as_in_source(weights, key, tensor), weights.lockstep)
            yield key, tensor
    if weights.origin:
        weights.origin.checkpoint.close()


def _reads_by_first_key(weights: Weights) -> dict[str, Callable[[], dict[str, Tensor]]]:
    """Return the functions that each produce one or a few of the export's tensors."""

    def read_piece(piece: Piece) -> dict[str, Tensor]:
        return {piece.key: piece.locate(piece.box, weights.read(piece.target, piece.box))[1]}

    def read_converted(conversion: Conversion) -> dict[str, Tensor]:
        return conversion.revert(weights.model, {name: weights.read(name) for name in conversion.targets})

    keys, form = weights.keys, weights.quantized
    pieces = [piece for of_target in keys.pieces.values() for piece in of_target]
    reads: dict[str, Callable[[], dict[str, Tensor]]] = {p.key: functools.partial(read_piece, p) for p in pieces}
    reads |= {min(each.shapes): functools.partial(read_converted, each) for each in keys.conversions}
    reads |= {key: functools.partial(_read_carried, weights, key) for key in keys.unused}
    if form:
        quantized = QuantizedReads(weights, form)
        conversions = [each for each in keys.conversions if form.tensors.keys() & each.shapes]
        reads |= {p.key: functools.partial(quantized.of_piece, p) for p in pieces if p.key in form.tensors}
        reads |= {min(each.shapes): functools.partial(quantized.of_conversion, each) for each in conversions}
        reads |= {key: functools.partial(quantized.of_copied, key) for key in form.copied}
    return reads


def _as_in_source(weights: Weights, key: str, tensor: Tensor) -> Tensor | None:
    """Return, on rank 0, what to write for a tensor that the source has in another dtype than the model."""
    if weights.origin is None:
        return None
    if weights.keeps_source_format:
        return in_source_dtype(weights.origin.checkpoint, key, tensor, weights.rounder)
    return source_if_unchanged(weights.origin.checkpoint, key, tensor)


def _read_carried(weights: Weights, key: str) -> dict[str, Tensor]:
    """Read a tensor of the source that the model does not load. It is cast only to a dtype that the user names."""
    tensor = None
    if weights.origin:
        checkpoint = weights.origin.checkpoint
        tensor = checkpoint.read_whole(key, get_state(weights.model).device)
        tensor = with_vocabulary_of(weights.model, weights.origin, key, tensor)
        follows = key in checkpoint.quantized or (weights.changes_dtype and tensor.dtype == checkpoint.main_dtype)
        tensor = tensor.to(weights.main_dtype if follows else tensor.dtype, copy=True)
    return {key: _with_meta_elsewhere(tensor, weights.lockstep)}


def _with_meta_elsewhere(tensor: Tensor | None, lockstep: Lockstep) -> Tensor:
    """Return the tensor on rank 0, and a meta tensor of the same shape and dtype on the other ranks."""
    shape, dtype = _from_rank_zero(None if tensor is None else (tensor.shape, tensor.dtype), lockstep)
    return torch.empty(shape, dtype=dtype, device="meta") if tensor is None else tensor


def _from_rank_zero(value: Any, lockstep: Lockstep) -> Any:
    with lockstep.step():
        return gather_objects(value)[0]


def _on_every_rank(tensor: Tensor, device: torch.device, lockstep: Lockstep) -> Tensor:
    whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=device) if get_rank() else tensor.contiguous()
    if dist.is_initialized():
        with lockstep.step():
            dist.broadcast(whole.flatten().view(torch.uint8), src=0)
    return whole
