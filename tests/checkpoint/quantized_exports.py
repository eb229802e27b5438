"""Fine-tunes to export, and reading a quantized export back."""

import torch
from peft import LoraConfig

from moe_parallel import load_model
from moe_parallel.distributed.shards import fill_from
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.weights import HFWeights
from tests.releases import other_files, read_json, stored

TARGETS = {"target_modules": ["q_proj", "o_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}


def adapted(folder, size, layout=None, **options):
    """The model with an adapter whose deltas have entries of about this `size`, the same at every layout."""
    torch.manual_seed(0)
    model = load_model(folder, layout, peft_config=LoraConfig(r=4, lora_alpha=4, **TARGETS), **options)
    for number, (name, factor) in enumerate(sorted((n, p) for n, p in model.named_parameters() if "lora_" in n)):
        values = torch.randn(factor.shape, generator=torch.Generator().manual_seed(number))
        fill_from(factor.detach(), values * (size if "lora_B" in name else 0.5))
    return model


def as_floats(folder):
    files = HFWeights(Repo(str(folder)))
    return {key: files.read(key).float() for key in files.files}


def headers(folder):
    return {key: (tensor.shape, tensor.dtype) for key, tensor in stored(folder).items()}


def side_files(folder):
    """The files beside the weights. A config is read, without the stop tokens that an export adds."""
    files = other_files(folder)
    for name in ("config.json", "generation_config.json"):
        files[name] = read_json(folder, name) | {"eos_token_id": None, "_from_model_config": None}
        files[name].get("text_config", {}).pop("eos_token_id", None)
    return files


def as_bytes(folder):
    return {key: tensor.flatten().view(torch.uint8).numpy().tobytes() for key, tensor in stored(folder).items()}


def kept_and_noise(base, unrounded, rounded):
    """The share of the update that the `rounded` tensors have, and their error over its norm."""
    update, change = (torch.cat([(each[k] - base[k]).flatten() for k in base]) for each in (unrounded, rounded))
    return float(change @ update / (update @ update)), float((change - update).norm() / update.norm())


def decoded_by_library(parts, key, config):
    """Decode the tensor `key` of the stored `parts` as the library of its format does, or return None if none can."""
    if f"{key}_blocks" in parts:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        return convert_moe_packed_tensors(parts[f"{key}_blocks"], parts[f"{key}_scales"]).float()
    if f"{key}.absmax" in parts:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        state = QuantState.from_dict({k: t for k, t in parts.items() if k.startswith(f"{key}.")}, torch.device("cpu"))
        shape, state.shape = state.shape, torch.Size([state.shape.numel() // 64, 64])
        return dequantize_4bit(parts[key], state).view(shape).float()
    if config.get("quant_method") == "compressed-tensors":
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.quantization import QuantizationScheme

        scheme = QuantizationScheme(targets=["Linear"], weights=config["config_groups"]["group_0"]["weights"])
        state = {k.rpartition(".")[2]: tensor for k, tensor in parts.items() if k.startswith(key)}
        return BaseCompressor.get_value_from_registry(config["format"]).decompress(state, scheme)["weight"].float()
    if list(config.get("weight_block_size", ())) == [128, 128]:
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        return Fp8Dequantize(None)._dequantize_one(parts[key], parts[f"{key}_scale_inv"], torch.float32)
    return None
