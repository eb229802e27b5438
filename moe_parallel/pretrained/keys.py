"""Where each tensor of a checkpoint belongs in the model, by transformers' own conversion mapping.

Most stored tensors are a block of one of the model's tensors: all of it, under another name, or one expert's gate in a
fused `gate_up_proj`. Those are `Piece`s, which are read and written by slice. Any other conversion is run whole.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from moe_parallel.distributed.shards import Box
from moe_parallel.errors import UsageError, first_line, some
from moe_parallel.models.patching import original_class, override_attrs
from moe_parallel.models.wrappers import base_tensors
from moe_parallel.pretrained.other_layouts import expert_specs, match_other_layouts
from moe_parallel.pretrained.pieces import Piece, Shape


@dataclass(frozen=True)
class Conversion:
    """Stored tensors that an operation other than stacking turns into one or more of the model's."""

    converter: Any
    first_target: str
    keys: dict[str, list[str]]  # by the converter's source pattern
    shapes: dict[str, Shape]  # as stored, by key
    target_shapes: dict[str, Shape] = field(default_factory=dict)

    @property
    def targets(self) -> list[str]:
        return list(self.target_shapes)

    def revert(self, model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert the model's `targets` back into the stored tensors, with the checkpoint's keys and orientation."""
        # transformers may spell a key in another way than this checkpoint, but reads both as one name.
        rename = key_renamer(model)
        own_keys = {rename(key): key for key in self.shapes}
        stored = {}
        for key, tensor in _revert(model, tensors).items():
            key = own_keys.get(rename(key), key)
            # It transposes Qwen3-VL's experts only where they do not fit the model, and so never back.
            shape = self.shapes.get(key)
            is_transposed = tensor.ndim > 1 and tensor.shape != shape and tensor.mT.shape == shape
            stored[key] = tensor.mT if is_transposed else tensor
        return stored

    @property
    def only_transposes(self) -> bool:
        return all(type(operation) is Transpose for operation in self.converter.operations)

    def as_pieces(self, target: str) -> list[Piece] | None:
        """Return the conversion as pieces that can be read by slice.

        Return None unless the conversion only concatenates stacks of matrices, or transposes the matrices of one stack.
        """
        (operation, *others), shape = self.converter.operations, self.target_shapes[target]
        keys = [key for pattern in self.converter.source_patterns for key in self.keys.get(pattern, ())]
        if others or len(shape) != 3 or any(len(self.shapes[key]) != 3 for key in keys):
            return None
        if type(operation) is Concatenate and operation.dim % 3:
            dim, pieces = operation.dim % 3, list[Piece]()
            for key in keys:
                start = sum(piece.shape[dim] for piece in pieces)
                pieces.append(Piece(key, target, Box.whole(self.shapes[key]).moved(dim, start), self.shapes[key]))
            return pieces
        if self.only_transposes and len(keys) == 1 and {operation.dim0 % 3, operation.dim1 % 3} == {1, 2}:
            fits_as_it_is = getattr(operation, "check_dims", False) and self.shapes[keys[0]] == shape
            return [Piece(keys[0], target, Box.whole(shape), self.shapes[keys[0]], transposed=not fits_as_it_is)]
        return None

    def run(self, model: PreTrainedModel, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, keys in self.keys.items():
            for key in keys:
                converter.add_tensor(self.first_target, key, pattern, read(key))
        with _as_transformers_built_it(model):
            converted = converter.convert(self.first_target, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


@dataclass
class KeyMap:
    pieces: dict[str, list[Piece]] = field(default_factory=dict)  # by target
    conversions: list[Conversion] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    foreign: set[str] = field(default_factory=set)  # the targets whose pieces transformers has no rule for

    def conversion_to(self, target: str) -> Conversion:
        return next(conversion for conversion in self.conversions if target in conversion.targets)

    def pieces_of(self, target: str) -> list[Piece] | None:
        """Return a tensor's stored pieces, or None if it cannot be read by slice."""
        return self.pieces.get(target) or self.conversion_to(target).as_pieces(target)

    def first_key(self, target: str) -> str:
        return self.pieces[target][0].key if target in self.pieces else min(self.conversion_to(target).shapes)

    def shapes(self) -> dict[str, Shape]:
        """Return the stored shape of each key that belongs to one of the model's tensors."""
        found = {piece.key: piece.shape for pieces in self.pieces.values() for piece in pieces}
        return found | {key: shape for conversion in self.conversions for key, shape in conversion.shapes.items()}

    def for_transformers(self) -> "KeyMap":
        """Return the map without the pieces that transformers could not load."""
        pieces = {target: pieces for target, pieces in self.pieces.items() if target not in self.foreign}
        return dataclasses.replace(self, pieces=pieces)

    def targets(self) -> set[str]:
        return {*self.pieces, *(target for conversion in self.conversions for target in conversion.targets)}


class Matches(NamedTuple):
    """Which of the model's tensors each stored key belongs to, as far as the names alone tell."""

    keys: KeyMap  # without those that need a converter
    converted: dict[str, dict[str, list[str]]]  # the keys for transformers' converters, by target and source pattern


def match_keys(model: PreTrainedModel, shapes: dict[str, Shape], keys: Iterable[str]) -> Matches:
    """Match stored `keys` to the model's tensors, whose `shapes` are given by name. It needs no file of weights."""
    renamings, converters = _transforms(model)
    found, converted = KeyMap(), dict[str, dict[str, list[str]]]()
    for key in sorted(keys, key=dot_natural_key):
        target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, shapes)
        if target not in shapes and key in shapes:
            target, pattern = key, None
        if target not in shapes:
            found.unused.append(key)
        elif pattern is None:
            found.pieces[target] = [Piece(key, target, Box.whole(shapes[target]), shapes[target])]
        else:
            converted.setdefault(target, {}).setdefault(pattern, []).append(key)

    missing = {name: shape for name, shape in shapes.items() if name not in found.pieces and name not in converted}
    if missing and found.unused:
        rename = functools.cache(lambda key: rename_source_key(key, renamings, [], model.base_model_prefix, shapes)[0])
        others = match_other_layouts(expert_specs(model), missing, found.unused, rename)
        taken = {piece.key for pieces in others.values() for piece in pieces}
        found = KeyMap(found.pieces | others, [], [key for key in found.unused if key not in taken], set(others))
    return Matches(found, converted)


def map_keys(
    model: PreTrainedModel,
    shapes: dict[str, Shape],
    keys: Iterable[str] | Matches,
    shape_of: Callable[[str], Shape],
    check_shapes: bool = True,
) -> KeyMap:
    """Return where stored `keys` belong in the model's tensors, which have these `shapes`. Refuse a misshapen one.

    Without `check_shapes`, `shape_of` is asked only about the tensors that need a conversion.
    """
    found, grouped = keys if isinstance(keys, Matches) else match_keys(model, shapes, keys)
    by_pattern = {pattern: converter for converter in _transforms(model)[1] for pattern in converter.source_patterns}
    for target, keys_by_pattern in grouped.items():
        converter = by_pattern[next(iter(keys_by_pattern))]
        if _only_stacks(converter):
            stacks = [keys_by_pattern.get(pattern, []) for pattern in converter.source_patterns]
            found.pieces[target] = _stacked_pieces(target, shapes[target], stacks, converter.operations[-1].dim)
            continue
        stored = {key: shape_of(key) for listed in keys_by_pattern.values() for key in listed}
        conversion = Conversion(converter, target, keys_by_pattern, stored)
        try:
            converted = conversion.run(model, lambda key: torch.empty(shape_of(key), device="meta"))
        except (RuntimeError, ValueError) as error:
            raise _mismatch(f"the tensors that make {target} do not fit together ({first_line(error)})") from error
        for name in converted.keys() & shapes.keys():
            if check_shapes:
                _require_shape(name, tuple(converted[name].shape), shapes[name])
        conversion.target_shapes.update({name: shapes[name] for name in converted if name in shapes})
        found.conversions.append(conversion)
    for piece in (piece for pieces in found.pieces.values() for piece in pieces if check_shapes):
        _require_shape(piece.key, shape_of(piece.key), piece.shape)
    return found


def export_keys(
    model: PreTrainedModel, tensors: dict[str, Tensor], loaded: KeyMap, rename: Callable[[str], str] = str
) -> KeyMap:
    """Return the keys that the model was `loaded` from, as far as they still describe its `tensors`.

    A tensor that the model has gained since, for example by untying, gets transformers' key, passed through `rename`.
    """
    keys = KeyMap(conversions=[each for each in loaded.conversions if tensors.keys() >= set(each.targets)])
    for target, pieces in loaded.pieces.items():
        if target not in tensors:
            continue
        shape = tuple(tensors[target].shape)
        if pieces[-1].box.stop == shape:
            keys.pieces[target] = pieces
        elif len(pieces) == 1 and len(pieces[0].shape) == len(shape):  # resized, as for new tokens
            keys.pieces[target] = [Piece(pieces[0].key, target, Box.whole(shape), shape)]
    covered = {tensors[name] for name in keys.targets()}
    first_names = {tensor: name for name, tensor in reversed(tensors.items()) if tensor not in covered}
    gained = default_keys(model, {name: tuple(tensor.shape) for tensor, name in first_names.items()})
    for target, pieces in gained.pieces.items():
        keys.pieces[target] = [dataclasses.replace(piece, key=rename(piece.key)) for piece in pieces]
    for each in gained.conversions:
        # transformers reads Qwen3-VL's stacks either way round, and writes them as they are. vLLM takes only the other.
        if each.only_transposes and each.targets[0] in loaded.foreign:
            *stack, rows, columns = each.target_shapes[each.targets[0]]
            each = dataclasses.replace(each, shapes=dict.fromkeys(each.shapes, (*stack, columns, rows)))
        keys.conversions.append(each)
    return keys


def default_keys(model: PreTrainedModel, shapes: dict[str, Shape]) -> KeyMap:
    """Return the key map with which transformers itself would save these tensors of the model."""
    empty = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    stored = {key: tuple(tensor.shape) for key, tensor in _revert(model, empty).items()}
    keys = map_keys(model, shapes, stored, stored.__getitem__)
    if lost := shapes.keys() - keys.targets():
        raise UsageError(f"transformers has no stored form for {some(sorted(lost))}, so the model cannot be exported.")
    return keys


def key_renamer(model: PreTrainedModel) -> Callable[[str], str]:
    """Return a function that applies transformers' renamings, and no other conversion, to a stored key."""
    renamings = _transforms(model)[0]
    return lambda key: rename_source_key(key, renamings, [])[0]


def _transforms(model: PreTrainedModel) -> tuple[list[WeightRenaming], list[WeightConverter]]:
    with original_class(model):
        transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    return renamings, [transform for transform in transforms if isinstance(transform, WeightConverter)]


def _revert(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    with _as_transformers_built_it(model):
        return revert_weight_conversion(model, tensors)


@contextlib.contextmanager
def _as_transformers_built_it(model: PreTrainedModel) -> Iterator[None]:
    """Show a conversion the model's own class, and a parameter for each weight, even for a quantized one."""
    with original_class(model), override_attrs({(model, "get_parameter"): lambda name: base_tensors(model)[name]}):
        yield


def _only_stacks(converter: Any) -> bool:
    first, *rest = converter.operations
    joins = [type(operation) is Concatenate and operation.dim > 0 for operation in rest]
    return type(first) is MergeModulelist and first.dim == 0 and joins in ([], [True])


def _stacked_pieces(target: str, shape: Shape, stacks: list[list[str]], dim: int) -> list[Piece]:
    """Return the pieces of a weight that is stacked from per-expert tensors.

    Each of the `stacks` has a key for every expert, and the stacks are concatenated along `dim`.
    """
    size = [1, *shape[1:]]
    size[dim] //= len(stacks)
    pieces = []
    for position, keys in enumerate(stacks):
        if len(keys) != shape[0]:
            raise _mismatch(f"a part of {target} is stored for {len(keys)} experts, and the model has {shape[0]}")
        for expert, key in enumerate(keys):
            start = [expert] + [0] * (len(shape) - 1)
            start[dim] += position * size[dim]
            stop = tuple(begin + length for begin, length in zip(start, size, strict=True))
            pieces.append(Piece(key, target, Box(tuple(start), stop), tuple(size[1:])))
    return sorted(pieces, key=lambda piece: piece.box.start)


def _require_shape(key: str, stored: Shape, expected: Shape) -> None:
    if stored != expected:
        raise _mismatch(f"{key} is stored as {list(stored)}, and the model needs {list(expected)}")


def _mismatch(evidence: str) -> UsageError:
    return UsageError(f"The checkpoint does not fit the model: {evidence}. Use the config that came with the weights.")
