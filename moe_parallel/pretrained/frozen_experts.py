"""Moving frozen experts from a checkpoint into their `FrozenWeight`s and back out, one expert at a time.

A rank reads and quantizes the whole of each expert that it holds a shard of, so the result is the same at every layout.
"""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from moe_kernels import QuantizedWeight, WeightFormat
from moe_kernels.quantized import quantize
from moe_parallel.distributed.agreement import Lockstep
from moe_parallel.distributed.gather import Gatherer
from moe_parallel.distributed.process_group import get_rank
from moe_parallel.distributed.shards import Box
from moe_parallel.models.build import materialize
from moe_parallel.models.moe.find import ExpertWeight, expert_weights
from moe_parallel.models.moe.frozen import PLAIN, FrozenWeight, Quantization, quantizes
from moe_parallel.models.wrappers import Model, base_frozen_weights, base_name, unwrap
from moe_parallel.pretrained.files import read_stated_format
from moe_parallel.pretrained.keys import KeyMap
from moe_parallel.pretrained.load import plan_load, read_box
from moe_parallel.pretrained.origin import Origin
from moe_parallel.pretrained.pieces import Piece
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.weights import HFWeights
from moe_parallel.progress import with_progress

ReadExpert = Callable[[int], Tensor]  # one expert of a weight, as a stack of one


def released_formats(model: Model, source: Repo, from_config: bool) -> dict[nn.Parameter, WeightFormat | None]:
    """Return the format of each frozen expert weight that the source stores quantized.

    A value of None means that the weight cannot be kept in its stored format. With `from_config`, trust the config and
    read no weights.
    """
    weights = {
        name: weight for name, weight in _by_base_name(model).items() if weight.is_frozen and weight.parameter.is_meta
    }
    if not weights:
        return {}
    stated = read_stated_format(source)
    if from_config or not (stated or source.is_local):
        return {weight.parameter: stated for weight in weights.values() if stated}
    if not (checkpoint := HFWeights(source)).quantized:
        return {}
    origin = plan_load(model, checkpoint).origin
    quantized = {name: weight for name, weight in weights.items() if is_quantized(origin, name)}
    return {weight.parameter: _released_format(origin, name, weight) for name, weight in quantized.items()}


def fill_frozen_weights(model: Model, origin: Origin | None, device: torch.device) -> None:
    """Fill each `FrozenWeight` from the parameter that it replaced, or from the checkpoint if that has no values."""
    empty = {name: weight for name, weight in base_frozen_weights(model).items() if not weight.is_filled}
    title = "Quantizing the experts" if any(weight.method for weight in empty.values()) else "Loading the experts"
    for name, weight in with_progress(empty.items(), title):
        allocate(weight, device)
        if weight.format and not weight.method:
            assert origin is not None
            pieces = _by_expert(origin.keys.pieces_of(name) or [])
            weight.fill(functools.partial(_read_as_released, origin.checkpoint, pieces, weight))
            continue
        if weight.logical.is_meta:
            assert origin is not None
            read = _expert_reader(model, origin, name, weight.logical, weight.dtype, device)
        else:
            read = functools.partial(_expert_of, weight.logical.detach())
        weight.fill(functools.partial(_encoded, read, weight, device))
    if origin:
        origin.checkpoint.close()


def allocate(weight: FrozenWeight, device: torch.device) -> None:
    weight.allocate_on_host()
    for part in weight.parameters():
        materialize(part, device)


def trained_reader(weight: FrozenWeight, lockstep: Lockstep, onto: torch.device | str = "cpu") -> ReadExpert:
    """Return a function that gathers one expert's dequantized values on rank 0's device `onto`.

    All ranks call `trained_reader`, and make the same calls to its result.
    """
    parts = weight.parts()
    gatherer = Gatherer(parts, lockstep, weight.on_host)

    def read(expert: int) -> Tensor:
        fetched = {name: gatherer.fetch(name, _box_of(expert, part), onto=onto) for name, part in parts.items()}
        return _nothing(weight.logical) if get_rank() else weight.to_floats(fetched)

    return read


def original_reader(model: Model, origin: Origin | None, name: str, like: Tensor) -> ReadExpert:
    """Return a function that reads one expert from the source. Without an `origin`, it returns meta tensors."""
    if origin is None:
        return lambda expert: _nothing(like)
    return _expert_reader(model, origin, name, like, torch.float32, torch.device("cpu"))


def requantizing_readers(model: Model, origin: Origin, quantization: Quantization) -> dict[str, ReadExpert]:
    """Return readers, by weight name, that reproduce the experts as a run with this `quantization` saw them.

    Each reader quantizes and dequantizes the source's values, so the model needs no weights.
    """
    dtype, cpu = getattr(torch, quantization.dtype), torch.device("cpu")

    def read(source: ReadExpert, transposed: bool, expert: int) -> Tensor:
        return quantize(source(expert)[0], quantization.method, transposed).dequantize(dtype)

    readers: dict[str, ReadExpert] = {}
    for name, weight in _by_base_name(model).items():
        released = _released_format(origin, name, weight) if is_quantized(origin, name) else None
        if quantizes(quantization.method, released):
            source = _expert_reader(model, origin, name, weight.parameter, dtype, cpu)
            readers[name] = functools.partial(read, source, weight.spec.transposed)
    return readers


def block_reader(
    readers: dict[str, ReadExpert], onto: torch.device | str = "cpu"
) -> Callable[[str, Box, torch.dtype], Tensor]:
    """Return a function that reads any block of the weights in `readers`."""

    @functools.lru_cache(maxsize=2)  # a checkpoint's keys alternate between an expert's two projections
    def read_expert(name: str, expert: int) -> Tensor:
        return readers[name](expert)[0]

    def read_block(name: str, box: Box, dtype: torch.dtype) -> Tensor:
        out = torch.empty(box.shape, dtype=dtype, device="meta" if get_rank() else onto)
        for matrix, expert in zip(out, range(box.start[0], box.stop[0]), strict=True):
            matrix.copy_(read_expert(name, expert)[box.index()[1:]])
        return out

    return read_block


def _by_base_name(model: Model) -> dict[str, ExpertWeight]:
    return {base_name(name): weight for name, weight in expert_weights(unwrap(model)).items()}


def is_quantized(origin: Origin, name: str) -> bool:
    keys = origin.keys
    stored = [piece.key for piece in keys.pieces[name]] if name in keys.pieces else keys.conversion_to(name).shapes
    return any(key in origin.checkpoint.quantized for key in stored)


def _released_format(origin: Origin, name: str, weight: ExpertWeight) -> WeightFormat | None:
    """Return one format that fits all of the weight's stored pieces, or None if there is no such format.

    Its block size divides the block size of every piece.
    """
    checkpoint, inputs = origin.checkpoint, weight.spec.shape(weight.parameter)[2]
    if not (pieces := origin.keys.pieces_of(name)):
        return None
    formats = set()
    for piece in pieces:
        if piece.key not in checkpoint.quantized:
            return None
        stored = checkpoint.describe(piece.key)
        form, columns = stored.format.dividing(stored.rows, stored.columns), stored.columns
        if stored.transposed ^ piece.transposed ^ weight.spec.transposed:
            if form.codes_per_byte > 1 or form.has_row_scales:
                return None
            form, columns = dataclasses.replace(form, block=form.block[::-1]), stored.rows
        if columns != inputs:
            return None
        formats.add(form if piece.alternate is None else form.dividing(1, columns))
    block = math.gcd(*(form.block[0] for form in formats)), math.gcd(*(form.block[1] for form in formats))
    shared = {dataclasses.replace(form, block=block) for form in formats}
    return shared.pop() if len(shared) == 1 else None


def _read_as_released(
    checkpoint: HFWeights, pieces: dict[int, list[Piece]], weight: FrozenWeight, expert: int
) -> dict[str, Tensor]:
    form, parts = weight.format, []
    assert form is not None
    for piece in pieces[expert]:
        stored, number = checkpoint.describe(piece.key), expert - piece.box.start[0]
        swaps = stored.transposed ^ piece.transposed ^ weight.transposed
        read = stored.read(checkpoint, number, slice(0, stored.rows), form.block[::-1] if swaps else form.block)
        parts.append(_swapped(read) if swaps else read.parts())
    if pieces[expert][0].alternate is not None:
        return {part: torch.stack([each[part] for each in parts], dim=2).flatten(1, 2) for part in parts[0]}
    return {part: torch.cat([each[part] for each in parts], dim=1) for part in parts[0]}


def _swapped(weight: QuantizedWeight) -> dict[str, Tensor]:
    """Return the codes and the scales of the transpose of an 8-bit weight."""
    scales = weight.scales.unflatten(2, (-1, weight.format.scale_dtype.itemsize)).transpose(1, 2).flatten(2)
    return {"codes": weight.codes.mT, "scales": scales}


def _encoded(read: ReadExpert, weight: FrozenWeight, device: torch.device, expert: int) -> dict[str, Tensor]:
    if not (weight.method and weight.format):
        return {PLAIN: read(expert)}
    matrix = read(expert)[0].to(device)
    return quantize(matrix, weight.method, weight.transposed).with_block(weight.format.block).parts()


def _expert_reader(
    model: Model, origin: Origin, name: str, like: Tensor, dtype: torch.dtype, device: torch.device
) -> ReadExpert:
    """Return a function that reads one expert of the weight `name` from the checkpoint.

    A weight that needs a conversion other than stacking, concatenating or transposing is read whole, on the host.
    """
    found, base = origin.keys.pieces_of(name), unwrap(model)
    pieces = _by_expert(found or [])
    whole: list[Tensor] = []

    def read(expert: int) -> Tensor:
        box = _box_of(expert, like)
        if found is None:
            if not whole:
                whole.append(read_box(base, origin, name, Box.whole(like.shape), torch.empty(like.shape, dtype=dtype)))
            return _expert_of(whole.pop() if expert == len(like) - 1 else whole[0], expert)
        by_slice = dataclasses.replace(origin, keys=KeyMap(pieces={name: pieces[expert]}))
        return read_box(base, by_slice, name, box, torch.empty(box.shape, dtype=dtype, device=device))

    return read


def _by_expert(pieces: list[Piece]) -> dict[int, list[Piece]]:
    found = defaultdict(list)
    for piece in pieces:
        for expert in range(piece.box.start[0], piece.box.stop[0]):
            found[expert].append(piece)
    return found


def _box_of(expert: int, stack: Tensor) -> Box:
    return Box.whole((1, *stack.shape[1:])).moved(0, expert)


def _expert_of(stack: Tensor, expert: int) -> Tensor:
    return stack[expert : expert + 1]


def _nothing(like: Tensor) -> Tensor:
    """Return the meta tensor that other ranks get in place of an expert that goes to rank 0."""
    return torch.empty(1, *like.shape[1:], dtype=like.dtype, device="meta")
