"""An 8-bit moment in a checkpoint.

Its codes are stored like any tensor that is placed like its parameter. Its scales belong to blocks of one rank's part,
so each part's are a tensor of their own, whose key lists the part's boxes. At the same layout both are read as they
are. At another, a rank dequantizes the saved parts that it overlaps, and quantizes its own anew.
"""

import json

import torch
from torch import Tensor

from moe_parallel.checkpoint.folder import CheckpointReader
from moe_parallel.distributed.shards import Box, local, local_pieces, part_shape, split_part
from moe_parallel.optim.adamw_8bit import SCALES, dequantize_moment, quantize_moment


def scales_key(key: str, parameter: Tensor) -> str:
    """Of this rank's scales for the moment that is stored as `key`."""
    boxes = [[box.start, box.stop] for box in local_pieces(parameter)]
    return f"{key}{SCALES}{json.dumps(boxes, separators=(',', ':'))}"


def saved_parts(stored: CheckpointReader) -> dict[str, dict[str, list[Box]]]:
    """For each 8-bit moment's key: the keys of its scales, with their boxes."""
    found: dict[str, dict[str, list[Box]]] = {}
    for key in stored.tensors:
        moment, marker, boxes = key.partition(f"{SCALES}[")
        if marker:
            found.setdefault(moment, {})[key] = [Box(*map(tuple, box)) for box in json.loads(f"[{boxes}")]
    return found


def requantize(stored: CheckpointReader, key: str, parts: dict[str, list[Box]], codes: Tensor, scales: Tensor) -> None:
    """Fill this rank's part of a moment from the saved `parts` of another layout."""
    name, values = key.rpartition(".")[2], torch.empty(local(codes).shape, dtype=torch.float32)
    mine = local_pieces(codes, values)
    for of_scales, boxes in parts.items():
        if not any(box.overlap(own) for box in boxes for own in mine):
            continue
        saved = torch.empty(part_shape(boxes), dtype=torch.uint8)
        for box, piece in split_part(saved, boxes).items():
            piece.copy_(stored.read(key, box))
        for box, piece in split_part(dequantize_moment(name, saved, stored.read(of_scales)), boxes).items():
            for own, target in mine.items():
                if shared := box.overlap(own):
                    target[shared.index(within=own)] = piece[shared.index(within=box)]
    quantize_moment(name, values, local(codes), scales)
