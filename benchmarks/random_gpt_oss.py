"""Write a checkpoint with the sizes and the layout of GPT-OSS-20B's MXFP4 release, and random weights: 13 GB.

python benchmarks/random_gpt_oss.py FOLDER
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from harness.shapes import MXFP4, released_config
from torch import Tensor, nn

from moe_parallel.export.save import MAX_SHARD_BYTES
from moe_parallel.export.writer import write_shards
from moe_parallel.models.build import build_empty

_EXPONENT = 127 - 9  # of every scale, which gives the weights a deviation near that of the others


def tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for key, like in model.state_dict().items():
        if like.ndim == 3:
            experts, inputs, outputs = like.shape
            yield f"{key}_blocks", torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            yield f"{key}_scales", torch.full((experts, outputs, inputs // 32), _EXPONENT, dtype=torch.uint8)
        elif "norm" in key:
            yield key, torch.ones(like.shape, dtype=torch.bfloat16)
        else:
            yield key, torch.empty(like.shape, dtype=torch.bfloat16).normal_(std=1.0 if "embed" in key else 0.005)


def main(folder: Path) -> None:
    torch.manual_seed(0)
    model = build_empty(released_config("gpt-oss"), torch.bfloat16)
    folder.mkdir(parents=True)
    write_shards(tensors(model), folder, MAX_SHARD_BYTES)
    model.config.quantization_config, model.config.architectures = MXFP4, [type(model).__name__]
    model.config.save_pretrained(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
