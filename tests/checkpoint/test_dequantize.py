"""Quantized releases are read as their own libraries dequantize them, and are exported as floats."""

import json
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config, Mxfp4Config

from moe_kernels import QuantizedWeight
from moe_parallel import Layout, UsageError, load_model, save_pretrained
from moe_parallel.distributed.shards import Box
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.weights import HFWeights
from tests.checkpoint.quantized_sources import release
from tests.quantized_releases import RELEASES, WIDE
from tests.ranks import on_ranks
from tests.reference import load_plain, whole


def load_and_export(folder, out, layout):
    model = load_model(folder, layout)
    save_pretrained(model, out)
    return {name: whole(tensor) for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(
    ("family", "method", "layout"),
    [("mixtral", "fp8", Layout(expert=2, tensor=2)), ("gpt_oss", "mxfp4", Layout(split_experts=True))],
)
def test_each_ranks_slices_are_those_of_transformers(saved, tmp_path, family, method, layout):
    folder = release(saved(family, **WIDE), tmp_path / "release", method)
    config = FineGrainedFP8Config(dequantize=True) if method == "fp8" else Mxfp4Config(dequantize=True)
    expected = load_plain(folder, dtype=torch.bfloat16, quantization_config=config).state_dict()
    expected = {name: tensor.bfloat16() for name, tensor in expected.items()}  # older releases leave some in fp32
    actual = on_ranks(4, load_and_export, folder, tmp_path / "out", layout)[0]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert ("quantization_config" in config, config["dtype"]) == (False, "bfloat16")
    assert not [key for key in HFWeights(Repo(tmp_path / "out")).files if key.endswith(("_inv", "_scales", "_blocks"))]
    torch.testing.assert_close(load_plain(tmp_path / "out", dtype="auto").state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", RELEASES)
def test_any_block_is_that_of_the_formats_own_library(quantized_release, kind):
    job, draw = quantized_release(kind), random.Random(0)
    checkpoint, twin = HFWeights(Repo(job.release)), HFWeights(Repo(job.twin))
    assert checkpoint.files.keys() == twin.files.keys()
    for key in draw.choices(sorted(checkpoint.quantized), k=40):
        box = Box(*zip(*(sorted(draw.sample(range(size + 1), 2)) for size in checkpoint.shape(key)), strict=True))
        assert torch.equal(checkpoint.read(key, box).float(), twin.read(key, box))


KEY = "model.layers.0.self_attn.q_proj.weight"


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"_zero_point": torch.zeros(8, 2, dtype=torch.int32)}, "has .*weight_zero_point"),
        ({"_g_idx": torch.zeros(64, dtype=torch.int32)}, "has .*weight_g_idx"),
        ({"_packed": torch.zeros(64, 16, dtype=torch.int32)}, "another width than 4 bits"),
        ({"_packed": torch.zeros(64, 64, dtype=torch.int8)}, "stored as I8, with no scales that fit"),
        ({"_scale": torch.ones(64, 5)}, "no scales that fit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_we_would_decode_wrongly_is_refused(quantized_release, tmp_path, changed, message):
    folder = Path(shutil.copytree(quantized_release("compressed int4").release, tmp_path / "release"))
    tensors = load_file(folder / "model.safetensors") | {KEY + ending: tensor for ending, tensor in changed.items()}
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    with pytest.raises(UsageError, match=f"is quantized .*{message}"):
        HFWeights(Repo(folder)).read(KEY)


def test_the_last_fp8_block_may_be_short_as_in_deepseek(saved, tmp_path):
    folder, key = (
        Path(release(saved("mixtral"), tmp_path / "release", "fp8", (16, 16))),
        "model.layers.0.self_attn.q_proj.weight",
    )
    values, scales = load_file(folder / "values.safetensors")[key], load_file(folder / "scales.safetensors")
    expected = values.float() * torch.kron(scales[f"{key}_scale_inv"], torch.ones(16, 16))[:24, :24]
    assert torch.equal(HFWeights(Repo(folder)).read(key), expected)
    for grid in [(3, 2), (5, 5)]:  # the first would fit blocks of 8 x 12
        save_file(scales | {f"{key}_scale_inv": torch.ones(grid)}, folder / "scales.safetensors")
        with pytest.raises(UsageError, match=r"no scales that fit it.*the config states blocks of 16 x 16"):
            HFWeights(Repo(folder)).read(key)


def test_a_stack_that_is_read_whole_is_dequantized_expert_by_expert(saved, tmp_path):
    checkpoint = HFWeights(Repo(release(saved("gpt_oss", **WIDE), tmp_path / "release", "mxfp4")))
    key = min(checkpoint.quantized)
    with mock.patch.object(QuantizedWeight, "dequantize", autospec=True, side_effect=QuantizedWeight.dequantize) as spy:
        stack = checkpoint.read_whole(key, torch.device("cpu"))
    assert [call.args[0].shape[0] for call in spy.call_args_list] == [1] * 4
    assert torch.equal(stack, checkpoint.read(key))


def test_scales_that_are_named_as_deepseek_v4s_are_found_too(saved, tmp_path):
    usual, renamed = (Path(release(saved("mixtral"), tmp_path / name, "fp8")) for name in ("usual", "renamed"))
    scales = load_file(renamed / "scales.safetensors")
    save_file(
        {key.replace("weight_scale_inv", "scale"): t for key, t in scales.items()}, renamed / "scales.safetensors"
    )
    index = renamed / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("weight_scale_inv", "scale"))
    ours, expected = (
        {key: each.read(key) for key in each.files} for each in map(HFWeights, map(Repo, (renamed, usual)))
    )
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)
