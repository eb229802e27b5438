"""FP8 is decoded by the block that its config states, at sizes that the block does not divide."""

import json
import math

import pytest
import torch
from safetensors.torch import save_file

from moe_parallel import UsageError
from moe_parallel.distributed.shards import Box
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.weights import HFWeights
from tests.checkpoint.fp8_blocks import in_blocks

KEY = "model.layers.0.self_attn.{}_proj.weight"
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def release(folder, tensors, **config):
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return HFWeights(Repo(folder))


def matrix(rows, columns):
    """Its rows differ in size, so that a scale of another block shows."""
    torch.manual_seed(rows)
    return torch.randn(rows, columns) * (1 + torch.arange(rows) // 64 % 5)[:, None]


@pytest.mark.parametrize("shape", [(192, 256), (448, 192), (576, 128), (704, 320), (1856, 128)], ids=str)
@pytest.mark.parametrize("block", [[128, 128], "128x128"], ids=str)
def test_compressed_tensors_blocks_are_those_of_its_own_decoder(tmp_path, shape, block):
    library = pytest.importorskip("compressed_tensors")
    weights = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": block}
    scheme = library.quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    compressor = library.compressors.BaseCompressor.get_value_from_registry("float-quantized")
    values = matrix(*shape)
    stored = compressor.compress({"weight": values, "weight_scale": in_blocks(values)[1]}, scheme)
    config = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}
    tensors = {KEY.format("q").removesuffix("weight") + name: tensor for name, tensor in stored.items()}
    read = release(tmp_path, tensors, quantization_config=config).read(KEY.format("q"))
    assert torch.equal(read, compressor.decompress(stored, scheme)["weight"].float())
    assert (read - values).norm() / values.norm() < 0.03


def mimo(folder, heads, heads_together, model_type="mimo_v2_flash"):
    """Each group of heads has its keys and then its values in one matrix, which is quantized and then taken apart."""
    keys, values = matrix(192 * heads, 256), 3 * matrix(128 * heads, 256)
    groups = heads // heads_together
    joined = [in_blocks(torch.cat(pair)) for pair in zip(keys.chunk(groups), values.chunk(groups), strict=True)]
    rows = 192 * heads_together
    tensors, expected = {}, {}
    for name, part, scales in [
        ("k", slice(rows), slice(math.ceil(rows / 128))),
        ("v", slice(rows, None), slice(math.ceil(rows / 128), None)),
    ]:
        tensors[KEY.format(name)] = torch.cat([each[0][part].view(torch.uint8) for each in joined]).view(
            torch.float8_e4m3fn
        )
        tensors[KEY.format(name) + "_scale_inv"] = torch.cat([each[1][scales] for each in joined])
        expected[KEY.format(name)] = torch.cat([each[2][part] for each in joined])
    sizes = {"head_dim": 192, "v_head_dim": 128}
    return release(folder, tensors, model_type=model_type, quantization_config=BLOCK_FP8, **sizes), expected


@pytest.mark.parametrize(("heads", "heads_together"), [(4, 1), (8, 2)], ids=["full attention", "sliding window"])
def test_mimos_keys_and_values_are_decoded_as_they_were_quantized(tmp_path, heads, heads_together):
    checkpoint, expected = mimo(tmp_path, heads, heads_together)
    for key, whole in expected.items():
        assert torch.equal(checkpoint.read(key), whole)
        assert torch.equal(checkpoint.read(key, Box((70, 3), (391, 200))), whole[70:391, 3:200])


def test_that_layout_is_refused_in_a_family_that_is_not_known_to_have_it(tmp_path):
    with pytest.raises(UsageError, match=r"k_proj.*\[768, 256\] with \[8, 2\] scales.*blocks of 128 x 128"):
        mimo(tmp_path, 4, 1, "other")[0].read(KEY.format("k"))


@pytest.mark.parametrize(
    ("block", "config", "is_read"),
    [
        ((128, 128), BLOCK_FP8, True),
        ((192, 256), {"quant_method": "fp8"}, True),
        ((1, 256), BLOCK_FP8, True),
        ((128, 128), {"quant_method": "fp8"}, False),
        ((64, 64), BLOCK_FP8, False),
        ((128, 128), BLOCK_FP8 | {"config_groups": {"a": {"weights": {"block_structure": [96, 128]}}}}, False),
    ],
    ids=["stated", "one scale", "by row", "not stated", "another", "two that fit"],
)
def test_a_block_is_never_guessed(tmp_path, block, config, is_read):
    codes, scales, expected = in_blocks(matrix(192, 256), block)
    key = KEY.format("q")
    checkpoint = release(tmp_path, {key: codes, f"{key}_scale_inv": scales}, quantization_config=config)
    if is_read:
        assert torch.equal(checkpoint.read(key), expected)
    else:
        with pytest.raises(UsageError, match="no scales that fit it"):
            checkpoint.read(key)
