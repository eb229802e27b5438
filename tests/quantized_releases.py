"""Tiny releases in each quantized format, and their twins in floats, as the format's own library decodes them."""

import functools
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from moe_parallel import load_model

WIDE = {"hidden_size": 64, "intermediate_size": 96}
FP8_BLOCK = (40, 16)  # which leaves a short last block


def fp8(key, matrix, scale_key=None):
    """transformers takes no short block, so the twin is worked out here."""
    grid = [-(-size // block) for size, block in zip(matrix.shape, FP8_BLOCK, strict=True)]
    codes, scales = (8 * torch.randn(matrix.shape)).to(torch.float8_e4m3fn), (1 + torch.rand(grid)) / 100
    if scale_key:
        scales = scales.to(torch.float8_e8m0fnu)
    spread = torch.kron(scales.float(), torch.ones(FP8_BLOCK))[: len(matrix), : matrix.shape[1]]
    return {key: codes, scale_key or f"{key}_scale_inv": scales}, codes.float() * spread


def fp8_with_scale_keys(key, matrix):
    return fp8(key, matrix, key.removesuffix("weight") + "scale")


def gpt_oss(key, stack):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = stack.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
    return {f"{key}_blocks": blocks, f"{key}_scales": scales}, convert_moe_packed_tensors(blocks, scales).float()


SCHEMES = {
    "int4": ("pack-quantized", {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}),
    "mxfp4": (
        "mxfp4-pack-quantized",
        {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "uint8"},
    ),
    "nvfp4": ("nvfp4-pack-quantized", {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}),
    "fp8": ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}),
}


def compressed_tensors(scheme, key, matrix):
    """Its compressor writes the tensors and reads them back. It multiplies FP4 in bf16, where these are exact."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    form, weights = SCHEMES[scheme]
    arguments = QuantizationArgs(**weights | ({"scale_dtype": torch.uint8} if scheme == "mxfp4" else {}))
    grid = len(matrix), matrix.shape[1] // weights.get("group_size", matrix.shape[1])
    state = {"weight": matrix, "weight_scale": (1 + torch.rand(grid)) / (1000 if scheme == "fp8" else 30)}
    if scheme == "mxfp4":
        state["weight_scale"] = 2.0 ** torch.randint(-5, -2, grid)
    elif scheme == "nvfp4":  # each matrix has a scale of its own, so a gate's differs from its up projection's
        overall = 2.0 ** torch.randint(4, 9, (1,))
        state |= {"weight_global_scale": overall, "weight_scale": overall * torch.randint(8, 16, grid) / 256}
    compressor = BaseCompressor.get_value_from_registry(form)
    applied = QuantizationScheme(targets=["Linear"], weights=arguments)
    stored = compressor.compress(state, applied)
    floats = compressor.decompress(stored, applied)["weight"].float()
    return {key.removesuffix("weight") + name: tensor.contiguous() for name, tensor in stored.items()}, floats


def modelopt(key, matrix):
    """The same codes and scales as compressed-tensors' NVFP4, but for the matrix's scale, which multiplies."""
    stored, floats = compressed_tensors("nvfp4", key, matrix)
    renamed = {key: stored[f"{key}_packed"], f"{key}_scale": stored[f"{key}_scale"]}
    renamed[f"{key}_scale_2"] = 1 / stored[f"{key}_global_scale"][0]
    return renamed | {key.removesuffix("weight") + "input_scale": torch.tensor(0.1)}, floats


def deepseek_fp4(key, matrix):
    stored, floats = compressed_tensors("mxfp4", key, matrix)
    scales = stored[f"{key}_scale"].view(torch.float8_e8m0fnu)
    return {key: stored[f"{key}_packed"].view(torch.int8), key.removesuffix("weight") + "scale": scales}, floats


def bitsandbytes(code, key, matrix):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(matrix, quant_type=code, compress_statistics=code == "nf4")
    stored = {key: codes} | {f"{key}.{name}": tensor.clone() for name, tensor in state.as_dict(packed=True).items()}
    state.shape = torch.Size([matrix.numel() // 64, 64])  # its CPU kernel wants rows of whole blocks
    return stored, dequantize_4bit(codes, state).view(matrix.shape)


def _of_compressed_tensors(scheme):
    form, weights = SCHEMES[scheme]
    config = {"quant_method": "compressed-tensors", "format": form, "config_groups": {"group_0": {"weights": weights}}}
    return functools.partial(compressed_tensors, scheme), config, "compressed_tensors"


_FP8 = {"quant_method": "fp8", "weight_block_size": FP8_BLOCK}
# Each one's encoder, its quantization_config, and the library that the encoder needs.
RELEASES = {
    "fp8": (fp8, _FP8, "torch"),
    "fp8 with scale keys": (fp8_with_scale_keys, _FP8, "torch"),
    "gpt-oss": (gpt_oss, {"quant_method": "mxfp4"}, "torch"),
    **{f"compressed {scheme}": _of_compressed_tensors(scheme) for scheme in SCHEMES},
    "modelopt": (modelopt, None, "compressed_tensors"),
    "deepseek fp4": (deepseek_fp4, _FP8, "compressed_tensors"),
    **{
        f"bitsandbytes {code}": (
            functools.partial(bitsandbytes, code),
            {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": code},
            "bitsandbytes",
        )
        for code in ("nf4", "fp4")
    },
}
KINDS = (*RELEASES, "to nf4", "to fp8")


class QuantizedJob(NamedTuple):
    release: str
    twin: str
    adapter: str | None
    method: str

    def load(self, layout=None, **options):
        options = {"dtype": torch.float32, "quantize_experts": self.method} | options
        config = None if self.adapter else LoraConfig(target_modules=["q_proj"])
        return load_model(self.release, layout, adapter_name_or_path=self.adapter, peft_config=config, **options)


def make_release(source, folder, kind):
    """Return the release and its twin. But for GPT-OSS's, the attention is quantized too."""
    encode, quantization, library = RELEASES[kind]
    pytest.importorskip(library)
    torch.manual_seed(0)
    stored, floats = _read(source), {}
    for key, tensor in list(stored.items()):
        is_chosen = tensor.ndim == 3 if kind == "gpt-oss" else tensor.ndim == 2 and ("experts" in key or "_proj" in key)
        floats[key] = tensor
        if is_chosen:
            parts, floats[key] = encode(key, stored.pop(key))
            stored |= parts
    release = _write(source, Path(folder, "release"), stored)
    if quantization:
        config = json.loads(Path(release, "config.json").read_text()) | {"quantization_config": quantization}
        config |= {"expert_dtype": "fp4"} if kind == "deepseek fp4" else {}
        Path(release, "config.json").write_text(json.dumps(config))
    else:
        Path(release, "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    return release, _write(source, Path(folder, "twin"), floats)


def round_trip(matrix, method):
    """Of a matrix [out, in]: by bitsandbytes, or block by block."""
    if method == "nf4":
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        codes, state = quantize_4bit(matrix.contiguous(), quant_type="nf4")
        state.shape = torch.Size([1, matrix.numel()])
        return dequantize_4bit(codes, state).view(matrix.shape)
    rows, columns = (torch.gcd(torch.tensor(size), torch.tensor(128)).item() for size in matrix.shape)
    result = matrix.clone()
    for strip in result.split(rows):
        for block in strip.split(columns, dim=1):
            scale = block.float().abs().max() / 448
            block.copy_((block / scale).to(torch.float8_e4m3fn).float() * scale)
    return result


def make_twin(source, folder, method):
    """The model that a run with `quantize_experts=method` trains over."""
    from tests.reference import load_plain

    pytest.importorskip("bitsandbytes" if method == "nf4" else "torch")
    model = load_plain(source)
    for name, stack in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.up_proj", "experts.down_proj")):
            owner = model.get_submodule(name.rpartition(".")[0])
            for matrix in stack.mT if getattr(owner, "is_transposed", True) else stack:
                matrix.copy_(round_trip(matrix, method))
    model.save_pretrained(folder)
    return str(folder)


def _read(folder):
    return {key: tensor for file in Path(folder).glob("*.safetensors") for key, tensor in load_file(file).items()}


def _write(source, folder, tensors):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    save_file(
        {key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    return str(folder)
