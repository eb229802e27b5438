"""Filling a sharded model from a checkpoint. Each rank reads only its own slices."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from moe_parallel.distributed.shards import Box, local_pieces
from moe_parallel.errors import UsageError, logger, settings, some
from moe_parallel.models.build import materialize
from moe_parallel.models.classes import find_two_classes
from moe_parallel.models.layers import count_layers
from moe_parallel.models.vocabulary import token_layers, vocabulary_size
from moe_parallel.models.wrappers import Model, base_frozen_weights, base_tensors, is_remote, unwrap
from moe_parallel.pretrained.files import names_unknown_type, read_config
from moe_parallel.pretrained.keys import Matches, map_keys, match_keys
from moe_parallel.pretrained.new_rows import NewRows
from moe_parallel.pretrained.origin import Origin
from moe_parallel.pretrained.other_layouts import expert_specs
from moe_parallel.pretrained.spec import provenance_of, spec_of
from moe_parallel.pretrained.weights import HFWeights
from moe_parallel.progress import working_on


@dataclass(frozen=True)
class LoadPlan:
    origin: Origin
    names: list[str]  # the tensors to fill, each once


def plan_load(model: Model, checkpoint: HFWeights) -> LoadPlan:
    """Return the plan for filling the model from the checkpoint, without loading the weights.

    Refuse a checkpoint that lacks a tensor that is on the meta device.
    """
    model, tensors = unwrap(model), base_tensors(model)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    new_rows = _new_rows(model, checkpoint, shapes)
    shapes |= {name: rows.stored_shape for name, rows in new_rows.items()}
    matches = match_keys(model, shapes, checkpoint.files)
    _require_known_layout(model, checkpoint, matches)
    keys = map_keys(model, shapes, matches, checkpoint.shape)
    for target, pieces in keys.pieces.items():
        if tensors[target].is_floating_point():
            for piece in pieces:
                checkpoint.require_floats(piece.key)

    for key in (key for conversion in keys.conversions for listed in conversion.keys.values() for key in listed):
        checkpoint.require_floats(key)

    # Under accelerate's init_empty_weights, the buffers beside meta weights are real, but hold only their start.
    unread = {name.rpartition(".")[0] for name, tensor in tensors.items() if tensor.is_meta}
    everything = all(t.is_meta for t in tensors.values() if isinstance(t, nn.Parameter))
    aliases: dict[Tensor, list[str]] = {}
    for name, tensor in tensors.items():
        beside = not isinstance(tensor, nn.Parameter) and name.rpartition(".")[0] in unread
        if everything or tensor.is_meta or beside:
            aliases.setdefault(tensor, []).append(name)
    available, names, missing = keys.targets(), [], []
    for tied in aliases.values():
        stored = [name for name in tied if name in available]
        _require_equal(checkpoint, [keys.pieces[name][0].key for name in stored if name in keys.pieces])
        names += stored[:1]
        missing += [] if stored else tied[:1]
    if missing:
        raise UsageError(f"{checkpoint.name} has no weights for {some(missing)}. Use a whole checkpoint of this model.")
    _require_same_architecture(model, checkpoint, keys.unused)
    carried = _carried(model, checkpoint, keys.unused)
    for key in carried:
        checkpoint.shape(key)  # fetches its file now, and not after the training
    return LoadPlan(Origin(checkpoint, keys, carried, new_rows), names)


def trace_origin(model: Model, checkpoint: HFWeights) -> Origin:
    """Match the checkpoint's keys to a model that we did not load, and that may have been resized since.

    This needs few of the weight files, if any.
    """
    model = unwrap(model)
    shapes = {name: tuple(tensor.shape) for name, tensor in base_tensors(model).items()}
    keys = map_keys(model, shapes, checkpoint.files, checkpoint.shape, check_shapes=False)
    return Origin(checkpoint, keys, _carried(model, checkpoint, keys.unused))


def load_weights(model: Model, plan: LoadPlan, device: torch.device) -> None:
    """Load the planned tensors, except for the quantized and offloaded experts, which `fill_frozen_weights` reads."""
    model, tensors, frozen = unwrap(model), base_tensors(model), base_frozen_weights(model)
    if plan.origin.checkpoint.quantized:
        but = (
            ", except the frozen experts, which stay quantized"
            if any(weight.format for weight in frozen.values())
            else ""
        )
        logger.info(f"{plan.origin.checkpoint.name} is quantized. It is dequantized as it loads{but}.")
    names = [name for name in plan.names if name not in frozen]
    with working_on("Loading the weights", sum(tensors[name].numel() for name in names)) as task:
        for name in names:
            if tensors[name].is_meta:
                materialize(tensors[name], device)
            for box, piece in local_pieces(tensors[name]).items():
                read_box(model, plan.origin, name, box, piece)
            task.done += tensors[name].numel()
    plan.origin.checkpoint.close()
    provenance_of(model).origin = plan.origin


def read_box(model: Model, origin: Origin, name: str, box: Box, out: Tensor) -> Tensor:
    """Fill `out` with one block of the model's tensor `name`."""
    read = functools.partial(_read_stored, model, origin, name)
    return origin.new_rows[name].read(read, box, out) if name in origin.new_rows else read(box, out)


def read_rows(model: Model, origin: Origin, name: str, ids: Sequence[int], out: Tensor) -> Tensor:
    """Fill `out` with these rows of the model's matrix `name`, and close the checkpoint's files."""
    for index, row in zip(ids, out.split(1), strict=True):
        read_box(model, origin, name, Box.whole(row.shape).moved(0, index), row)
    origin.checkpoint.close()
    return out


def _read_stored(model: Model, origin: Origin, name: str, box: Box, out: Tensor) -> Tensor:
    checkpoint, keys = origin.checkpoint, origin.keys
    pieces = keys.pieces_of(name)
    if pieces is None:
        converted = keys.conversion_to(name).run(model, lambda key: checkpoint.read_whole(key, out.device))
        return out.copy_(converted[name][box.index()])
    for piece in pieces:
        if shared := piece.box.overlap(box):
            stored, room = piece.locate(shared, out[shared.index(within=box)])
            if room.numel():
                room.copy_(checkpoint.read(piece.key, stored, out.device))
    return out


def is_draft_layer(key: str, model: Model) -> bool:
    """Whether `key` belongs to a multi-token-prediction head, which none of the classes that we train has."""
    layer = re.search(r"layers\.(\d+)\.", key)
    return bool(re.search(r"^mtp|\bmtp\b", key) or (layer and int(layer[1]) >= count_layers(model.config)))


def _new_rows(model: Model, checkpoint: HFWeights, shapes: dict[str, tuple[int, ...]]) -> dict[str, NewRows]:
    if not (ids := spec_of(model).new_tokens):
        return {}
    stored, found = vocabulary_size(read_config(checkpoint.repo, is_remote(model))), {}
    for layer in token_layers(model):
        found[f"{layer}.weight"] = NewRows((stored, *shapes[f"{layer}.weight"][1:]), ids)
        # A spare row keeps its bias, for which an adapter has no place.
        if f"{layer}.bias" in shapes and ids[-1] >= stored:
            found[f"{layer}.bias"] = NewRows((stored,), tuple(token for token in ids if token >= stored))
    return found


def _require_known_layout(model: Model, checkpoint: HFWeights, matches: Matches) -> None:
    """Refuse a checkpoint whose index shows a layout that we cannot read. No file of weights has been fetched yet."""
    checkpoint.require_known_parts()
    unused, matched = matches.keys.unused, matches.keys.pieces.keys() | matches.converted.keys()
    for name in sorted(expert_specs(model).keys() - matched):
        layer = "".join(re.findall(r"layers\.\d+\.", name)[-1:])
        if unknown := [key for key in unused if layer in key and "experts" in key and not is_draft_layer(key, model)]:
            raise UsageError(
                f"moe_parallel cannot read the layout in which {checkpoint.name} stores {name}: it has keys like "
                f"{some(unknown, 2)}. Use another release of the model, such as the original one."
            )


def _require_same_architecture(model: Model, checkpoint: HFWeights, unused: list[str]) -> None:
    """Refuse a release of an unknown model type if the architecture that it names does not use all of its weights.

    Such a release runs as that architecture.
    """
    if is_remote(model) or not unused or not names_unknown_type(checkpoint.repo):
        return
    if extra := [key for key in unused if not (is_draft_layer(key, model) or key.endswith("inv_freq"))]:
        flags = settings({"trust_remote_code": True, "expert_degree": 1})
        raise UsageError(
            f"{checkpoint.name} has weights that transformers' {model.config.model_type} lacks: {some(extra)}. So it "
            f"is another architecture. If you trust the custom code in its repository, run that code with {flags}."
        )


def _carried(model: Model, checkpoint: HFWeights, unused: list[str]) -> list[str]:
    """Return the `unused` keys that an export carries over from the source.

    For a truncated model, these include any vision tower but not the removed layers, which must not come back.
    """
    config = read_config(checkpoint.repo, is_remote(model))
    if count_layers(model.config) >= count_layers(config):
        return unused
    if not (classes := find_two_classes(config)):
        return []
    tensors = classes.whole.state_dict().items()
    towers = {name: tuple(tensor.shape) for name, tensor in tensors if classes.to_text_only(name) is None}
    others = set(map_keys(classes.whole, towers, unused, checkpoint.shape, check_shapes=False).unused)
    return [key for key in unused if key not in others]


def _require_equal(checkpoint: HFWeights, keys: list[str]) -> None:
    """Refuse a checkpoint that stores different values under the names of a tied weight, as tying would discard one."""
    if len(keys) < 2:
        return
    samples = [checkpoint.first_rows(key, 64).float() for key in keys]
    if not all(torch.equal(samples[0], sample) for sample in samples):
        raise UsageError(
            f"The config ties {some(keys)}, but {checkpoint.name} stores different values for them. "
            "Set tie_word_embeddings to false in its config.json."
        )
