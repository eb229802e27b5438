"""How a checkpoint stores an 8-bit optimizer moment.

The codes are stored like any tensor that is sharded like its parameter. The scales belong to blocks of one rank's
shard, so each shard's scales are a separate tensor, whose key lists the shard's boxes. At the same layout, codes and
scales are read unchanged. At another layout, a rank dequantizes the saved shards that overlap its own, and quantizes
its own shard again.
"""

import json

import torch
from torch import Tensor

from moe_parallel.checkpoint.folder import CheckpointReader
from moe_parallel.distributed.shards import Box, local, local_pieces, part_shape, split_part
from moe_parallel.optim.adamw_8bit import SCALES, dequantize_moment, quantize_moment


def scales_key(key: str, parameter: Tensor) -> str:
    """Return the key of this rank's scales for the moment that is stored as `key`."""
    boxes = [[box.start, box.stop] for box in local_pieces(parameter)]
    return f"{key}{SCALES}{json.dumps(boxes, separators=(',', ':'))}"


def saved_parts(stored: CheckpointReader) -> dict[str, dict[str, list[Box]]]:
    """Map the key of each stored 8-bit moment to the keys of its scales, each with the boxes that it covers."""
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
