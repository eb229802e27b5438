"""Tiny releases in the quantized formats that the loader decodes."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file


def release(source, folder, method, block=(4, 8)):
    """Random codes and scales, with the scales in a file of their own."""
    shutil.copytree(source, folder)
    torch.manual_seed(0)
    weights, scales = load_file(folder / "model.safetensors"), {}
    for key, tensor in list(weights.items()):
        if method == "fp8" and tensor.ndim == 2 and ("experts" in key or "_proj" in key):
            weights[key] = torch.randn(tensor.shape).to(torch.float8_e4m3fn)
            scales[f"{key}_scale_inv"] = (
                torch.rand([-(-size // n) for size, n in zip(tensor.shape, block, strict=True)]) / 8
            )
        elif method == "mxfp4" and tensor.ndim == 3:
            experts, inputs, outputs = weights.pop(key).shape
            weights[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales[f"{key}_scales"] = torch.randint(118, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    (folder / "model.safetensors").unlink()
    files = {"values.safetensors": weights, "scales.safetensors": scales}
    for name, tensors in files.items():
        save_file(tensors, folder / name, metadata={"format": "pt"})
    index = {"metadata": {}, "weight_map": {key: name for name, tensors in files.items() for key in tensors}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method} | ({"weight_block_size": block} if method == "fp8" else {})
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
