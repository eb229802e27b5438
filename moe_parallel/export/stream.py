"""A model's weights as its source checkpoint stores them, one tensor at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import dot_natural_key

from moe_parallel.distributed.agreement import Lockstep, raise_on_all_ranks
from moe_parallel.distributed.finite import require_finite
from moe_parallel.distributed.gather import Gatherer
from moe_parallel.distributed.process_group import gather_objects, get_rank
from moe_parallel.distributed.shards import Box
from moe_parallel.errors import UsageError, either, first_line, setting
from moe_parallel.export.merge import Fetch, merged_tensors, with_deltas
from moe_parallel.export.untrained import source_if_unchanged, stored_otherwise, with_copies, with_vocabulary_of
from moe_parallel.models.adapted import is_adapted, require_no_stock_peft
from moe_parallel.models.build import float32_names
from moe_parallel.models.wrappers import base_frozen_weights, base_tensors, unwrap
from moe_parallel.parallel.fsdp import reshard
from moe_parallel.pretrained.frozen_experts import block_reader, original_reader, trained_reader
from moe_parallel.pretrained.keys import Conversion, KeyMap, Piece, export_keys
from moe_parallel.pretrained.origin import Origin
from moe_parallel.pretrained.source import Source, find_origin, find_source, release_keys
from moe_parallel.pretrained.spec import spec_of
from moe_parallel.state import get_state

Stream = Iterator[tuple[str, Tensor]]
MERGE_BASES = ("trained", "original")


@dataclass(frozen=True, kw_only=True)
class Weights:
    """A model's tensors by name, and how to fetch their values.

    All ranks make the same calls to `fetch`, and rank 0 receives the values.
    """

    model: PreTrainedModel
    tensors: dict[str, Tensor]  # for their shapes and ties
    dtypes: dict[str, torch.dtype]
    fetch: Fetch
    lockstep: Lockstep
    keys: KeyMap  # from `stored_keys`
    source: Source | None  # on rank 0
    origin: Origin | None  # on rank 0
    is_dtype_named: bool = False  # by the user

    @property
    def main_dtype(self) -> torch.dtype:
        return self.dtypes[max(self.tensors, key=lambda name: self.tensors[name].numel())]

    @functools.cached_property
    def changes_dtype(self) -> bool:
        """Whether the user has asked for a dtype other than the source's. The result is valid only on rank 0."""
        if self.origin is None or not self.is_dtype_named:
            return False
        return self.origin.checkpoint.dtype_of_largest(self._dtypes_by_key) != self.main_dtype

    @functools.cached_property
    def source_dtypes(self) -> dict[str, torch.dtype]:
        """The source's dtype for each key where it differs from the model's. An untrained tensor keeps this dtype.

        The result is valid only on rank 0.
        """
        if self.source is None or self.origin is None or self.changes_dtype:
            return {}
        return stored_otherwise(self.origin.checkpoint, self._dtypes_by_key)

    def count_bytes(self, adapted: Collection[str]) -> int:
        """Return the size of the export's tensors, assuming that every trainable or `adapted` tensor changes.

        The result is valid only on rank 0.
        """
        trained = {*adapted, *(name for name, tensor in self.tensors.items() if tensor.requires_grad)}
        shapes = {piece.key: piece.shape for pieces in self.keys.pieces.values() for piece in pieces}
        shapes |= {key: shape for conversion in self.keys.conversions for key, shape in conversion.shapes.items()}
        dtypes = self._dtypes_by_key | {k: t for k, t in self.source_dtypes.items() if self._names[k] not in trained}
        if self.origin:
            shapes |= {key: self.origin.checkpoint.shape(key) for key in self.keys.unused}
        return sum(math.prod(shape) * dtypes.get(key, self.main_dtype).itemsize for key, shape in shapes.items())

    @functools.cached_property
    def _names(self) -> dict[str, str]:
        """The name of the model's tensor for each stored key."""
        found = {piece.key: name for name, pieces in self.keys.pieces.items() for piece in pieces}
        return found | {key: each.targets[0] for each in self.keys.conversions for key in each.shapes}

    @property
    def _dtypes_by_key(self) -> dict[str, torch.dtype]:
        return {key: self.dtypes[name] for key, name in self._names.items()}


def iter_hf_weights(
    model: nn.Module,
    merge_lora: bool = False,
    *,
    dtype: torch.dtype | None = None,
    rank0_only: bool = False,
    merge_base: str = "trained",
) -> Stream:
    """Yield `(key, whole tensor)` for each tensor that `save_pretrained` would write as a model.

    The keys and shapes are the source checkpoint's, and each tensor is a copy that is gathered when it is asked for.
    All ranks iterate, and equally far.

    Args:
        merge_lora: add the adapter to the weights. Without it, a model with an adapter yields its base weights.
        dtype: what to cast the weights to. By default a trained tensor has the model's, and any other the source's.
        rank0_only: rank 0 gets the tensors on the CPU, and the others get meta tensors. By default every rank gets
            them on its device.
        merge_base: as for `save_pretrained`. Quantized experts come dequantized.
    """
    onto = torch.device("cpu") if rank0_only else get_state(model).device
    return whole_weights(sharded_weights(model, merge_lora, dtype, merge_base, onto), onto, rank0_only)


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


def exportable_base(model: nn.Module, merge_lora: bool) -> PreTrainedModel:
    """Return the underlying transformers model with its weights resharded. Refuse a model that cannot be exported."""
    require_no_stock_peft(model)
    if merge_lora and not is_adapted(model):
        raise UsageError(f"{setting('merge_lora')} is set, but the model has no adapter. Leave it out.")
    reshard(model)
    if not isinstance(base := unwrap(model), PreTrainedModel):
        raise UsageError(f"{type(base).__name__} is no transformers model. Save the one in it, or use save_checkpoint.")
    return base


def sharded_weights(
    model: nn.Module,
    merge_lora: bool,
    dtype: torch.dtype | None,
    merge_base: str = "trained",
    onto: torch.device | str = "cpu",
) -> Weights:
    """Return a sharded model's weights, whose blocks rank 0 gathers, dequantizes and merges on the device `onto`."""
    if merge_base not in MERGE_BASES:
        raise UsageError(f"{setting('merge_base')} takes {either(MERGE_BASES)}, not {merge_base!r}.")
    base, lockstep = exportable_base(model, merge_lora), Lockstep()
    originals = base_tensors(model)
    tensors = merged_tensors(model) if merge_lora else originals
    # Another rank's node may no longer have the source, or never had it.
    source, origin, keys = None, None, KeyMap()
    frozen = base_frozen_weights(model)
    from_source = {name for name, weight in frozen.items() if weight.method and merge_base == "original"}
    with raise_on_all_ranks():
        if get_rank() == 0:
            source = find_source(base)
            origin = find_origin(base, source)
            keys = stored_keys(base, tensors, source, origin)
            if from_source and not (origin and from_source <= origin.keys.targets()):
                raise UsageError(
                    f"{setting('merge_base', 'original')} reads the experts from the files that the model came from, "
                    "and there are none. Leave it out."
                )
    keys = gather_objects(keys)[0]

    kept = set(float32_names(base, dtype)) if dtype else set()
    dtypes = {
        name: dtype if dtype and isinstance(tensor, nn.Parameter) and name not in kept else tensor.dtype
        for name, tensor in originals.items()
    }
    gatherer = Gatherer({name: tensor for name, tensor in tensors.items() if name not in frozen}, lockstep)
    readers = {name: original_reader(base, origin, name, tensors[name]) for name in from_source}
    readers |= {
        name: trained_reader(weight, lockstep, onto) for name, weight in frozen.items() if name not in from_source
    }
    read_block = block_reader(readers, onto)

    def fetch(name: str, box: Box | None) -> Tensor:
        if name in frozen:
            return read_block(name, box or Box.whole(tensors[name].shape), dtypes[name])
        return gatherer.fetch(name, box, dtypes[name], onto)

    return Weights(
        model=base,
        tensors=tensors,
        dtypes=dtypes,
        fetch=with_deltas(model, fetch, onto) if merge_lora else fetch,
        lockstep=lockstep,
        keys=keys,
        source=source,
        origin=origin,
        is_dtype_named=dtype is not None or not spec_of(model).has_default_dtype,
    )


def stored_keys(
    model: PreTrainedModel, tensors: dict[str, Tensor], source: Source | None, origin: Origin | None
) -> KeyMap:
    """Return the key map of an export.

    Its `unused` keys are those that the export carries over from the source, such as a vision tower's.
    """
    if origin is None:  # with no tower to carry, the model stays of its own class
        return export_keys(model, tensors, KeyMap())
    keys = dataclasses.replace(release_keys(model, tensors, source, origin), unused=origin.carried)
    return with_copies(model, tensors, keys, origin)


def stream_weights(weights: Weights) -> Stream:
    """Yield `(key, tensor)` in key order, so that an export's files do not depend on the class that was trained."""
    model, keys = weights.model, weights.keys

    def fetch(name: str, box: Box | None) -> Tensor:
        block = weights.fetch(name, box)
        if isinstance(weights.tensors[name], nn.Parameter):  # a buffer may be a bound that is infinite
            require_finite({name: block}, "The model")
        return block

    def read_piece(piece: Piece) -> dict[str, Tensor]:
        return {piece.key: fetch(piece.target, piece.box).view(piece.shape)}

    def read_converted(conversion: Conversion) -> dict[str, Tensor]:
        return conversion.revert(model, {name: fetch(name, None) for name in conversion.targets})

    reads: dict[str, Callable[[], dict[str, Tensor]]] = {}
    for pieces in keys.pieces.values():
        reads |= {piece.key: functools.partial(read_piece, piece) for piece in pieces}
    reads |= {min(each.shapes): functools.partial(read_converted, each) for each in keys.conversions}
    reads |= {key: functools.partial(_read_carried, weights, key) for key in keys.unused}
    cast_keys = _from_rank_zero(set(weights.source_dtypes), weights.lockstep)
    for first in sorted(reads, key=dot_natural_key):
        for key, tensor in reads[first]().items():
            if key in cast_keys:
                uncast = source_if_unchanged(weights.origin.checkpoint, key, tensor) if weights.origin else None
                tensor = _with_meta_elsewhere(uncast, weights.lockstep)
            yield key, tensor
    if weights.origin:
        weights.origin.checkpoint.close()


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
