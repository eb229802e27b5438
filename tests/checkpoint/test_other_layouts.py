"""Releases whose experts a quantizer has taken apart or packed in a stack load, train and export."""

import functools
import importlib.util
import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from moe_parallel import Layout, UsageError, causal_lm_loss, load_model, save_pretrained
from moe_parallel.experts.module import sharded_experts
from tests import tiny_models
from tests.checkpoint.quantized_exports import adapted, as_bytes, as_floats, headers, kept_and_noise, side_files
from tests.checkpoint.rewriting import rewritten
from tests.marks import slow
from tests.modelopt_releases import RECIPES, write_release
from tests.quantized_releases import RELEASES, WIDE, bitsandbytes, compressed_tensors, modelopt
from tests.ranks import on_ranks
from tests.releases import ROW, edit_json, load_release, logits, read_json, stored
from tests.serving.mock_hub import running_hub, talking_to

FUSED = re.compile(r"(.*experts)\.(gate_up_proj|down_proj)")


def apart(encode, is_transposed=False, is_interleaved=False):
    """As llm-compressor and ModelOpt write them: a linear layer for each projection of each expert."""

    def write(owner, projection, stack, bias):
        parts, floats = {}, stack.clone()
        halves = [slice(0, None, 2), slice(1, None, 2)]
        for number, matrix in enumerate(floats.mT if is_transposed else floats):
            halves = halves if is_interleaved else [slice(len(matrix) // 2), slice(len(matrix) // 2, None)]
            named = (
                {projection: slice(None)}
                if projection == "down_proj"
                else {"gate_proj": halves[0], "up_proj": halves[1]}
            )
            for name, rows in named.items():
                written, matrix[rows] = encode(f"{owner}.{number}.{name}.weight", matrix[rows].contiguous())
                parts |= written | ({} if bias is None else {f"{owner}.{number}.{name}.bias": bias[number, rows]})
        return parts, floats

    return write


def as_unsloth(owner, projection, stack, bias):
    parts, floats = {}, stack.clone()
    for number, matrix in enumerate(floats.mT):
        written, matrix[:] = bitsandbytes("nf4", f"{owner}.{projection}s.{number}.weight", matrix.contiguous())
        parts |= written | {f"{owner}.{projection}s.{number}.bias": bias[number]}
    return parts, floats


def packed_stack(ending):
    def write(owner, projection, stack, bias):
        key = f"{owner}.{projection}{ending}"
        each = [compressed_tensors("nvfp4", "m.weight", matrix) for matrix in stack]
        parts = {key + name.removeprefix("m.weight"): torch.stack([e[0][name] for e in each]) for name in each[0][0]}
        return parts, torch.stack([floats for _, floats in each])

    return write


def as_modelopt_stack(owner, projection, stack, bias):
    key, (count, inputs, outputs) = f"{owner}.{projection}", stack.shape
    written, floats = modelopt("m.weight", stack.mT.reshape(-1, inputs))
    parts = {key: written["m.weight"], f"{key}_weight_scale": written["m.weight_scale"]}
    parts = {name: tensor.view(count, outputs, -1).mT.contiguous() for name, tensor in parts.items()}
    parts |= {f"{key}_weight_scale_2": written["m.weight_scale_2"], f"{key}_input_scale": torch.tensor(0.1)}
    return parts | ({} if bias is None else {f"{key}_bias": bias}), floats.view(count, outputs, inputs).mT


INT4 = functools.partial(compressed_tensors, "int4")
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
NARROW = {"hidden_size": 64, "moe_intermediate_size": 32}
# Each one's family and sizes, how its experts are written, and its quantization_config.
LAYOUTS = {
    "gemma 4 apart": ("gemma4", NARROW, apart(modelopt), MODELOPT),
    "llama 4 apart": ("llama4", WIDE, apart(INT4, True), RELEASES["compressed int4"][1]),
    "gpt-oss apart": ("gpt_oss", WIDE, apart(INT4, True, True), RELEASES["compressed int4"][1]),
    "gpt-oss by unsloth": ("gpt_oss", WIDE, as_unsloth, RELEASES["bitsandbytes nf4"][1]),
    "gpt-oss by modelopt": ("gpt_oss", WIDE, as_modelopt_stack, MODELOPT),
    "qwen3.5 packed": ("qwen3_5", NARROW, packed_stack(""), RELEASES["compressed nvfp4"][1]),
    "gemma 4 stacked": ("gemma4", NARROW, packed_stack(".weight"), RELEASES["compressed nvfp4"][1]),
}


def make_release(source, folder, write, quantization):
    """Return the release, and its twin in floats."""
    tensors, floats = stored(source), stored(source)
    for key in filter(FUSED.fullmatch, list(tensors)):
        parts, floats[key] = write(*FUSED.fullmatch(key).groups(), tensors.pop(key), tensors.pop(f"{key}_bias", None))
        tensors |= parts
    if write is as_unsloth:
        tensors = {key.replace("router.", "router.linear."): tensor for key, tensor in tensors.items()}
    release, twin = (
        rewritten(source, folder / name, lambda _, each=each: {k: t.contiguous() for k, t in each.items()}, "float32")[
            0
        ]
        for name, each in (("release", tensors), ("twin", floats))
    )
    edit_json(folder / "release", "config.json", lambda config: config | {"quantization_config": quantization})
    return release, twin


def train_and_export(release, out, layout):
    """Return the logits of the release with its experts dequantized and kept, and whether they were kept."""
    model = adapted(release, 0, layout, dtype=torch.float32)
    results = logits(load_model(release, layout, dtype=torch.float32)), logits(model)
    save_pretrained(model, out / "untrained", merge_lora=True, export_quantization="source")
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-3)
    torch.div(*causal_lm_loss(model.train(), {"input_ids": ROW, "labels": ROW})).backward()
    optimizer.step()
    save_pretrained(model, out / "quantized", merge_lora=True, export_quantization="source")
    save_pretrained(model, out / "floats", merge_lora=True, dtype=torch.float32)
    save_pretrained(load_model(out / "quantized", layout, dtype=torch.float32), out / "decoded", dtype=torch.float32)
    save_pretrained(load_model(release, layout, dtype=torch.float32), out / "base", dtype=torch.float32)
    return *results, logits(model), all(each.down_proj.format for each in sharded_experts(model))


def assert_trains_and_exports(release, out, layout):
    """Return the release's logits."""
    dequantized, kept, trained, stays_quantized = on_ranks(2, train_and_export, release, out, layout)[0]
    assert stays_quantized
    torch.testing.assert_close(kept, dequantized, atol=1e-4, rtol=1e-4)
    assert as_bytes(out / "untrained") == as_bytes(release)
    assert (headers(out / "quantized"), side_files(out / "quantized")) == (headers(release), side_files(release))
    share, _ = kept_and_noise(*(as_floats(out / name) for name in ("base", "floats", "decoded")))
    assert share == pytest.approx(1, abs=0.1)
    # A 16-bit export has keys that transformers reads.
    torch.testing.assert_close(logits(load_release(out / "floats")), trained, atol=1e-3, rtol=1e-3)
    return dequantized


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        slow("gemma 4 apart", Layout(expert=2)),
        ("gpt-oss apart", Layout(expert=2, split_experts=True)),
        slow("gpt-oss by unsloth", Layout(expert=2)),
        slow("gpt-oss by modelopt", Layout(expert=2)),
        ("qwen3.5 packed", Layout(expert=2)),
        slow("llama 4 apart", Layout(expert=2, split_experts=True)),
        slow("gemma 4 stacked", Layout(expert=1)),
    ],
)
def test_a_layout_loads_trains_and_exports(tmp_path, name, layout):
    pytest.importorskip("compressed_tensors")
    pytest.importorskip("bitsandbytes")
    family, sizes, write, quantization = LAYOUTS[name]
    model = tiny_models.build(family, **sizes, initializer_range=0.08)
    release, twin = make_release(
        tiny_models.save(model, tmp_path / "source", save_original_format=False), tmp_path, write, quantization
    )
    actual = assert_trains_and_exports(release, tmp_path, layout)
    torch.testing.assert_close(actual, logits(load_release(twin)), atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_a_vision_models_experts_load_apart_though_transformers_transposes_its_stacks(vision_model, tmp_path):
    source, fp8 = vision_model("qwen3_vl"), functools.partial(compressed_tensors, "fp8")
    release, twin = make_release(source, tmp_path, apart(fp8), RELEASES["compressed fp8"][1])
    actual = assert_trains_and_exports(release, tmp_path, Layout(expert=2))
    torch.testing.assert_close(actual, logits(load_release(twin)), atol=1e-3, rtol=1e-3)
    stacks = {key: tensor.mT.shape for key, tensor in stored(source).items() if FUSED.fullmatch(key)}
    assert {key: stored(tmp_path / "floats")[key].shape for key in stacks} == stacks  # as released, and as vLLM reads


def export_in_fp8(source, out):
    save_pretrained(load_model(source), out, export_quantization="fp8")


@pytest.mark.slow
def test_a_new_format_keeps_the_orientation_of_a_releases_stacks(vision_model, tmp_path):
    config = AutoConfig.from_pretrained(vision_model("qwen3_vl"))
    config.text_config.update({"hidden_size": 128, "moe_intermediate_size": 256})
    plain = tiny_models.save(AutoModelForImageTextToText.from_config(config), tmp_path / "plain")
    source, tensors = rewritten(
        plain,
        tmp_path / "source",
        lambda all: {k: t.mT.contiguous() if FUSED.fullmatch(k) else t for k, t in all.items()},
    )
    on_ranks(1, export_in_fp8, source, tmp_path / "out")
    assert read_json(tmp_path / "out")["quantization_config"]["quant_method"] == "fp8"
    for key in filter(FUSED.fullmatch, tensors):
        assert 0 < (as_floats(tmp_path / "out")[key] - tensors[key]).norm() / tensors[key].norm() < 0.04


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        *(("mixtral", recipe) for recipe in RECIPES),
        *((family, recipe) for family in ("llama4", "gpt_oss", "gemma4") for recipe in ("nvfp4", "fp8")),
        ("llama4", "fp8 by channel"),
    ],
)
def test_what_modelopt_writes_loads_trains_and_exports(tmp_path, family, recipe):
    if not importlib.util.find_spec("modelopt"):
        pytest.skip("nvidia-modelopt is not installed")
    sizes = {"hidden_size": 128, "intermediate_size": 256 if family == "mixtral" else 192, "head_dim": 32}
    sizes |= {
        "llama4": {"intermediate_size_mlp": 64},
        "gemma4": {"moe_intermediate_size": 32, "global_head_dim": 32},
    }.get(family, {})
    source = tiny_models.save(tiny_models.build(family, **sizes, initializer_range=0.05), tmp_path / "source")
    on_ranks(1, write_release, source, str(tmp_path / "release"), recipe)
    assert_trains_and_exports(tmp_path / "release", tmp_path, Layout(expert=2))
    original, decoded = as_floats(source), as_floats(tmp_path / "base")
    errors = [
        float((decoded[key] - tensor).norm() / tensor.norm()) for key, tensor in original.items() if tensor.ndim > 1
    ]
    assert 0.01 < max(errors) < (0.2 if "fp4" in recipe else 0.04)


def load_from_hub(url):
    with talking_to(url), pytest.raises(UsageError) as error:
        load_model("me/model")
    return str(error.value)


@pytest.mark.parametrize(
    ("rename", "words"),
    [
        (lambda key: [key.replace(".w1.", ".wi_0.").replace(".w3.", ".wi_1.")], "cannot read the layout"),
        (lambda key: [key, key.replace("w2.weight", "w2.weight_zero_point")], "w2.weight_zero_point"),
    ],
)
def test_an_unknown_layout_is_refused_before_any_weights_are_fetched(saved, tmp_path, rename, words):
    folder = Path(saved("mixtral"))
    index = {"weight_map": {new: "part.safetensors" for key in stored(folder) for new in rename(key)}}
    files = {file.name: file.read_bytes() for file in folder.glob("*.json")}
    with running_hub() as hub:
        hub.private["me/model"] = False
        hub.files["me/model"] = files | {
            "model.safetensors.index.json": json.dumps(index).encode(),
            "part.safetensors": b"",
        }
        [message] = on_ranks(1, load_from_hub, hub.url)
    assert words in message
    assert "moe_parallel cannot read" in message
    assert not [request for request in hub.requests if "part.safetensors" in str(request)]
