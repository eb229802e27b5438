"""Producing the stored parts of an export's quantized tensors from the model's weights, one matrix at a time."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from moe_parallel.distributed.process_group import get_rank
from moe_parallel.distributed.shards import Box
from moe_parallel.export.quantized.encode import write_matrix
from moe_parallel.export.quantized.form import QuantizedForm
from moe_parallel.export.quantized.formats import blank_parts
from moe_parallel.export.untrained import with_change
from moe_parallel.export.weights import Weights
from moe_parallel.pretrained.keys import Conversion
from moe_parallel.pretrained.load import read_box
from moe_parallel.pretrained.pieces import Piece

Stored = dict[str, Tensor]
Pair = tuple[Tensor, Tensor]  # a matrix's base and its fine-tuned weights, in fp32


class QuantizedReads:
    """Produces an export's quantized tensors.

    All ranks make the same calls. Rank 0 gets the stored tensors, and the other ranks get meta tensors.
    """

    def __init__(self, weights: Weights, form: QuantizedForm) -> None:
        self.weights, self.form = weights, form
        self.source = weights.origin.checkpoint if weights.origin else None
        # A checkpoint's keys alternate between an expert's two projections.
        self._matrix = functools.lru_cache(maxsize=2)(self._read_matrix)

    def of_piece(self, piece: Piece) -> Stored:
        def matrices() -> Iterator[Pair]:
            is_stack = len(piece.box.shape) == 3
            for number in range(piece.box.start[0], piece.box.stop[0]) if is_stack else [0]:
                whole = self._box_of(piece.target, number)
                part = piece.box.overlap(whole)
                assert part is not None
                pair = self._matrix(piece.target, number)
                base, tuned = (piece.locate(part, each[part.index(within=whole)])[1] for each in pair)
                yield base.reshape(base.shape[-2:]), tuned.reshape(base.shape[-2:])

        # A server runs an expert's gate and up projection with one overall scale, so both get that of the two together.
        return self._write(piece.key, matrices(), lambda: self._matrix(piece.target, piece.box.start[0])[1])

    def of_conversion(self, conversion: Conversion) -> Stored:
        """Return the stored tensors of a conversion that has quantized ones among them."""
        weights, stored = self.weights, {}
        name = conversion.targets[0]
        if (pieces := conversion.as_pieces(name)) and all(piece.key in self.form.tensors for piece in pieces):
            return {key: part for piece in pieces for key, part in self.of_piece(piece).items()}
        current = conversion.revert(weights.model, {each: weights.read(each, wide=True) for each in conversion.targets})
        for key, values in current.items():
            if key not in self.form.tensors:
                stored[key] = values.to(weights.dtypes[name])
                continue
            base = self.source.read(key).float() if self.source else values
            stacks = (each.reshape(-1, *each.shape[-2:]) for each in self._with_base(name, base, values))
            stored |= self._write(key, zip(*stacks, strict=True), values.detach)
        return stored

    def of_copied(self, key: str) -> Stored:
        return {key: self.source.read_stored(key).clone() if self.source else self.form.headers[key].empty()}

    def _write(self, key: str, matrices: Iterator[Pair], sharing_a_scale: Callable[[], Tensor]) -> Stored:
        tensor, form = self.form.tensors[key], self.form
        stored = {part: form.headers[part].empty() for part in tensor.keys.all}
        for number, (base, tuned) in enumerate(matrices):
            if get_rank():
                continue
            if number == 0 and form.is_of_source:
                stored = {part: self.of_copied(part)[part] for part in stored}
            elif number == 0:
                stored = blank_parts(tensor, form.headers, lambda: float(sharing_a_scale().abs().max()))
            if not (form.is_of_source and torch.equal(base, tuned)):
                write_matrix(tensor, stored, number, base, tuned, self.weights.rounder, self.source)
        return stored

    def _box_of(self, name: str, number: int) -> Box:
        shape = self.weights.tensors[name].shape
        return Box.whole((1, *shape[1:])).moved(0, number) if len(shape) == 3 else Box.whole(shape)

    def _read_matrix(self, name: str, number: int) -> Pair:
        weights, box = self.weights, self._box_of(name, number)
        current = weights.read(name, box, wide=True)
        if weights.origin is None or name not in self._in_source:
            return current, current
        base = read_box(weights.model, weights.origin, name, box, torch.empty_like(current))
        return self._with_base(name, base, current)

    @functools.cached_property
    def _in_source(self) -> set[str]:
        return self.weights.origin.keys.targets() if self.weights.origin else set()

    def _with_base(self, name: str, base: Tensor, current: Tensor) -> Pair:
        base = base.to(current.device)
        return base, with_change(base, current, self.weights.tensors[name].dtype, self.weights.dtypes[name])
