"""Describing the tensors that a quantized export stores, and deriving that description from a quantized source."""

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_parallel.errors import UsageError, setting, some
from moe_parallel.export.untrained import with_copies
from moe_parallel.models.layers import count_layers
from moe_parallel.pretrained.keys import KeyMap
from moe_parallel.pretrained.load import is_draft_layer
from moe_parallel.pretrained.origin import Origin
from moe_parallel.pretrained.quantized.tensors import STORED_DTYPES, QuantizedTensor
from moe_parallel.pretrained.source import Source, release_keys


class Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def empty(self) -> Tensor:
        """Return the meta tensor that the other ranks get in place of one that rank 0 writes."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


@dataclass(frozen=True, kw_only=True)
class QuantizedForm:
    """The stored form of a quantized export. Rank 0 works it out, and all ranks get it."""

    keys: KeyMap  # in which a quantized tensor has the key that it would have as floats
    tensors: dict[str, QuantizedTensor]  # by that key
    headers: dict[str, Header]  # of the tensors' stored parts, and of the `copied` keys
    copied: list[str] = field(default_factory=list)  # from the source, byte for byte
    config: dict[str, Any] | None = None  # the new quantization_config. None keeps the source's, and its format.
    transformers_fault: str | None = None  # why transformers would load it wrongly, as the end of "transformers ..."

    @property
    def is_of_source(self) -> bool:
        return self.config is None

    @property
    def title(self) -> str | None:
        """The usual name of the format that most weights are in, or None if none is quantized."""
        sizes = Counter[str]()
        for tensor in self.tensors.values():
            sizes[tensor.format.title] += math.prod(tensor.shape)
        return max(sizes, key=sizes.__getitem__, default=None)


def source_form(
    model: PreTrainedModel, tensors: dict[str, Tensor], source: Source | None, origin: Origin | None
) -> QuantizedForm:
    """Return the form with the source's own keys, formats and dtypes."""
    name = setting("export_quantization", "source")
    if source is None or origin is None or not source.is_same_kind:
        raise UsageError(
            f"{name} needs the files of the release that the model came from, in the same class, and those files are "
            "not available. Load the model by its name, or name a specific quantization format."
        )
    checkpoint = origin.checkpoint
    carried = [key for key in origin.carried if key not in checkpoint.quantized]
    keys = dataclasses.replace(release_keys(model, tensors, source, origin, as_released=True), unused=carried)
    keys = with_copies(model, tensors, keys, origin)
    shapes = {key: shape for key, shape in keys.shapes().items() if key in checkpoint.quantized}
    if resized := [key for key, shape in shapes.items() if checkpoint.shape(key) != shape]:
        raise UsageError(
            f"{name} cannot be used, because the vocabulary has grown and {some(resized)} is quantized. Name a "
            "specific quantization format, which leaves that tensor in 16 bits."
        )
    described = {key: checkpoint.describe(key) for key in shapes}
    copied = [part for key in origin.carried if key in checkpoint.quantized for part in checkpoint.quantized[key].all]
    is_truncated = count_layers(model.config) < count_layers(source.config)
    copied += [key for key in checkpoint.activation_scales if not (is_truncated and is_draft_layer(key, model))]
    headers = {key: checkpoint.header(key) for key in (*copied, *(k for t in described.values() for k in t.keys.all))}
    return QuantizedForm(
        keys=keys,
        tensors=described,
        headers={key: Header(shape, STORED_DTYPES[dtype]) for key, (shape, dtype) in headers.items()},
        copied=copied,
    )
