"""The weights that an export writes: their keys, their dtypes, and how to read their values with any adapter merged."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_parallel.distributed.agreement import Lockstep, raise_on_all_ranks
from moe_parallel.distributed.finite import require_finite
from moe_parallel.distributed.gather import Gatherer
from moe_parallel.distributed.process_group import gather_objects, get_rank
from moe_parallel.distributed.shards import Box
from moe_parallel.errors import UsageError, either, setting
from moe_parallel.export.merge import Merge, merged_tensors, merger
from moe_parallel.export.quantized.form import QuantizedForm, source_form
from moe_parallel.export.quantized.formats import new_form
from moe_parallel.export.rounding import Rounder
from moe_parallel.export.untrained import stored_otherwise, with_copies
from moe_parallel.models.adapted import is_adapted, require_no_stock_peft
from moe_parallel.models.build import float32_names
from moe_parallel.models.wrappers import base_frozen_weights, base_tensors, unwrap
from moe_parallel.parallel.fsdp import reshard
from moe_parallel.pretrained.frozen_experts import block_reader, original_reader, trained_reader
from moe_parallel.pretrained.keys import KeyMap, export_keys
from moe_parallel.pretrained.origin import Origin
from moe_parallel.pretrained.source import Source, find_origin, find_source, release_keys
from moe_parallel.pretrained.spec import spec_of
from moe_parallel.state import get_state

Fetch = Callable[[str, Box], Tensor]
DEFAULT_SEED = 42
MERGE_BASES = ("trained", "original")
EXPORT_QUANTIZATIONS = ("none", "source", "fp8", "mxfp4", "nvfp4", "int4")


@dataclass(frozen=True, kw_only=True)
class WeightsForm:
    """The options that decide how an export writes a model's weights."""

    dtype: torch.dtype | None = None
    merge_base: str = "trained"
    quantization: str = "none"
    seed: int = DEFAULT_SEED  # of the rounding

    def __post_init__(self) -> None:
        for name, given, allowed in (
            ("merge_base", self.merge_base, MERGE_BASES),
            ("export_quantization", self.quantization, EXPORT_QUANTIZATIONS),
        ):
            if given not in allowed:
                raise UsageError(f"{setting(name)} takes {either(allowed)}, not {given!r}.")
        if self.dtype and self.quantization == "source":
            raise UsageError(
                f"{setting('export_quantization', 'source')} keeps the source's dtypes. Leave {setting('dtype')} out."
            )


@dataclass(frozen=True, kw_only=True)
class Weights:
    """A model's tensors by name, and how to fetch their values.

    All ranks make the same calls to `read`, and rank 0 receives the values.
    """

    model: PreTrainedModel
    tensors: dict[str, Tensor]  # for their shapes and ties
    dtypes: dict[str, torch.dtype]
    fetch: Fetch  # without the adapter
    merge: Merge | None
    rounder: Rounder
    lockstep: Lockstep
    keys: KeyMap  # from `stored_form`
    quantized: QuantizedForm | None  # from `stored_form` too
    source: Source | None  # on rank 0
    origin: Origin | None  # on rank 0
    is_dtype_named: bool = False  # by the user

    def read(self, name: str, box: Box | None = None, wide: bool = False) -> Tensor:
        """Return a block of a tensor with any adapter merged in. With `wide`, it is in fp32 and not rounded."""
        box = box or Box.whole(self.tensors[name].shape)
        block = self.fetch(name, box).float() if wide else self.fetch(name, box)
        if self.merge:
            self.merge(name, box, block)
        if isinstance(self.tensors[name], nn.Parameter):  # a buffer may be a bound that is infinite
            require_finite({name: block}, "The model")
        return block

    @property
    def keeps_source_format(self) -> bool:
        return self.quantized is not None and self.quantized.is_of_source

    @property
    def main_dtype(self) -> torch.dtype:
        return self.dtypes[max(self.tensors, key=lambda name: self.tensors[name].numel())]

    @functools.cached_property
    def changes_dtype(self) -> bool:
        """Whether the user has asked for a dtype other than the source's. The result is valid only on rank 0."""
        if self.origin is None or not self.is_dtype_named or self.keeps_source_format:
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
        trained = set() if self.keeps_source_format else trained
        dtypes = self._dtypes_by_key | {k: t for k, t in self.source_dtypes.items() if self._names[k] not in trained}
        shapes, size = self.keys.shapes(), 0
        if self.origin:
            shapes |= {key: self.origin.checkpoint.shape(key) for key in self.keys.unused}
        if self.quantized:
            shapes = {key: shape for key, shape in shapes.items() if key not in self.quantized.tensors}
            size = sum(header.num_bytes for header in self.quantized.headers.values())
        return size + sum(math.prod(shape) * dtypes.get(key, self.main_dtype).itemsize for key, shape in shapes.items())

    @functools.cached_property
    def _names(self) -> dict[str, str]:
        """The name of the model's tensor for each stored key."""
        found = {piece.key: name for name, pieces in self.keys.pieces.items() for piece in pieces}
        return found | {key: each.targets[0] for each in self.keys.conversions for key in each.shapes}

    @property
    def _dtypes_by_key(self) -> dict[str, torch.dtype]:
        return {key: self.dtypes[name] for key, name in self._names.items()}


def exportable_base(model: nn.Module, merge_lora: bool) -> PreTrainedModel:
    """Return the underlying transformers model with its weights resharded. Refuse a model that cannot be exported."""
    require_no_stock_peft(model)
    if merge_lora and not is_adapted(model):
        raise UsageError(f"{setting('merge_lora')} is set, but the model has no adapter. Leave it out.")
    reshard(model)
    if not isinstance(base := unwrap(model), PreTrainedModel):
        raise UsageError(
            f"{type(base).__name__} is not a transformers model. Save the transformers model inside it, or use "
            "save_checkpoint."
        )
    return base


def sharded_weights(model: nn.Module, merge_lora: bool, form: WeightsForm, onto: torch.device | str = "cpu") -> Weights:
    """Return a sharded model's weights, whose blocks rank 0 gathers, dequantizes and merges on the device `onto`."""
    dtype, merge_base = form.dtype, form.merge_base
    base, lockstep = exportable_base(model, merge_lora), Lockstep()
    originals = base_tensors(model)
    tensors = merged_tensors(model) if merge_lora else originals
    # Another rank's node may no longer have the source, or never had it.
    source, origin, stored = None, None, None
    frozen = base_frozen_weights(model)
    from_source = {name for name, weight in frozen.items() if weight.method and merge_base == "original"}
    with raise_on_all_ranks():
        if get_rank() == 0:
            source = find_source(base)
            origin = find_origin(base, source)
            stored = stored_form(base, tensors, source, origin, form.quantization)
            if from_source and not (origin and from_source <= origin.keys.targets()):
                raise UsageError(
                    f"{setting('merge_base', 'original')} reads the experts from the files that the model came from, "
                    "but the model has no such files. Leave it out."
                )
    keys, quantized = gather_objects(stored)[0]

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

    def fetch(name: str, box: Box) -> Tensor:
        if name in frozen:
            return read_block(name, box, dtypes[name])
        return gatherer.fetch(name, box, dtypes[name], onto)

    rounder = Rounder(form.seed, get_state(model).device)
    return Weights(
        model=base,
        tensors=tensors,
        dtypes=dtypes,
        fetch=fetch,
        merge=merger(model, rounder, onto) if merge_lora else None,
        rounder=rounder,
        lockstep=lockstep,
        keys=keys,
        quantized=quantized,
        source=source,
        origin=origin,
        is_dtype_named=dtype is not None or not spec_of(model).has_default_dtype,
    )


def stored_form(
    model: PreTrainedModel, tensors: dict[str, Tensor], source: Source | None, origin: Origin | None, quantization: str
) -> tuple[KeyMap, QuantizedForm | None]:
    """Return the key map of an export, and how it stores its quantized tensors.

    The `unused` keys are those that the export carries over from the source, such as a vision tower's.
    """
    if quantization == "source":
        quantized = source_form(model, tensors, source, origin)
        return quantized.keys, quantized
    if origin is None:  # with no tower to carry, the model stays of its own class
        keys = export_keys(model, tensors, KeyMap())
    else:
        keys = dataclasses.replace(release_keys(model, tensors, source, origin), unused=origin.carried)
        keys = with_copies(model, tensors, keys, origin)
    if quantization == "none":
        return keys, None
    carried = {key: origin.checkpoint.shape(key) for key in keys.unused} if origin else {}
    quantized = new_form(quantization, model, tensors, keys, carried)
    return quantized.keys, quantized
