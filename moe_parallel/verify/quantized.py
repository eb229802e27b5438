"""The reference's weights, where the release is quantized or the run quantizes its experts."""

import shutil
from pathlib import Path

import torch
from transformers import PretrainedConfig, PreTrainedModel

from moe_kernels.quantized import quantize
from moe_parallel.errors import logger
from moe_parallel.export.save import MAX_SHARD_BYTES
from moe_parallel.export.writer import write_shards
from moe_parallel.models.moe.frozen import FrozenWeight
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.pretrained.files import read_quantization
from moe_parallel.pretrained.load import plan_load
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.side_files import fetch_side_files
from moe_parallel.pretrained.weights import HFWeights

_DEQUANTIZED_BY_TRANSFORMERS = ("fp8", "mxfp4")


def dequantizing(config: PretrainedConfig, repo: Repo) -> PretrainedConfig:
    """Return the config, set so that `from_pretrained` dequantizes the release if transformers can.

    `from_pretrained` only knows from the config that the weights are quantized.
    """
    quantization = read_quantization(repo)
    if quantization.get("quant_method") in _DEQUANTIZED_BY_TRANSFORMERS:
        config.quantization_config = quantization | {"dequantize": True}
    return config


def as_floats(sharded: Model, repo: Repo, folder: Path) -> Repo:
    """Return the release if transformers can load it as floats, or else write and return a dequantized copy.

    The copy leaves out the layers that were truncated.
    """
    checkpoint = HFWeights(repo)
    if not checkpoint.quantized:
        return repo
    origin = plan_load(sharded, checkpoint).origin
    keys = sorted(checkpoint.files.keys() - (set(origin.keys.unused) - set(origin.carried)))
    tensors = [checkpoint.describe(key) for key in keys if key in checkpoint.quantized]
    has_whole_blocks = all(each.format == each.format.dividing(each.rows, each.columns) for each in tensors)
    if has_whole_blocks and read_quantization(repo).get("quant_method") in _DEQUANTIZED_BY_TRANSFORMERS:
        return repo
    logger.info(
        "transformers cannot dequantize this release, so the reference uses weights that moe_parallel has dequantized."
    )
    folder.mkdir()
    write_shards(((key, checkpoint.read(key).clone()) for key in keys), folder, MAX_SHARD_BYTES)
    unwrap(sharded).config.save_pretrained(folder)
    for file, path in fetch_side_files(repo).items():
        if file.endswith(".py"):
            shutil.copyfile(path, folder / file)
    return Repo(str(folder))


@torch.no_grad()
def round_trip(model: PreTrainedModel, frozen: dict[str, FrozenWeight], device: torch.device) -> None:
    """Quantize and dequantize the weights that the run quantizes itself, with no kernel of ours."""
    for name, weight in frozen.items():
        if weight.method:
            for matrix in model.get_parameter(name):
                quantized = quantize(matrix.to(device, weight.dtype), weight.method, weight.transposed)
                matrix.copy_(quantized.dequantize(matrix.dtype, plainly=True)[0])
