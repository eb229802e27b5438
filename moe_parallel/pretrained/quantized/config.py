"""Reading a release's quantization config, to refuse an unsupported format early and to plan without the weights."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from moe_kernels.codecs import E8M0, FP8_BLOCK, NF4_BLOCK
from moe_kernels.quantized import WeightFormat
from moe_parallel.errors import UsageError

Block = tuple[int, int]  # the rows and the columns that share a scale

MXFP4 = WeightFormat("e2m1", (1, 32), E8M0)
NVFP4 = WeightFormat("e2m1", (1, 16), torch.float8_e4m3fn, has_row_scales=True)
FP8 = WeightFormat("e4m3", FP8_BLOCK, torch.float32)
MXFP8 = WeightFormat("e4m3", (1, 32), E8M0)

_MODELOPT = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), NVFP4),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), MXFP4),
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"), FP8),
    "MXFP8": MXFP8,
    "MIXED_PRECISION": FP8,  # a mix counts as its widest part
}
# ModelOpt's configs imply these blocks by the format's name.
_NAMED_BLOCKS = {"FP8_PB_WO": FP8.block, "MXFP8": MXFP8.block}


def quantization_method_of(quantization: Mapping[str, Any]) -> str | None:
    """Return the name of the method that a `quantization_config` describes, or None if it is empty."""
    unnamed = "modelopt" if "quant_algo" in quantization else "unknown"
    return quantization.get("quant_method") or (unnamed if quantization else None)


def stated_format(name: str, quantization: Mapping[str, Any], expert_dtype: str | None = None) -> WeightFormat:
    """Return the experts' format according to the `quantization_config` of the release `name`.

    If the release's tensors disagree with the config, the tensors take precedence when they are loaded.
    """
    method = quantization_method_of(quantization)
    if expert_dtype not in (None, "fp8", "fp4"):
        raise unsupported_quantization(name, f"its experts are {expert_dtype}")
    if method == "mxfp4" or (method == "fp8" and expert_dtype == "fp4"):
        return MXFP4
    if method == "fp8":
        return FP8
    if method == "bitsandbytes" and quantization.get("load_in_4bit"):
        return WeightFormat(quantization.get("bnb_4bit_quant_type", "fp4"), (1, NF4_BLOCK), torch.float32)
    if method == "modelopt":
        if (algorithm := str(quantization.get("quant_algo")).upper()) not in _MODELOPT:
            raise unsupported_quantization(name, f"by ModelOpt's {algorithm}")
        return _MODELOPT[algorithm]
    if method == "compressed-tensors":
        return _compressed_tensors(name, quantization)
    raise unsupported_quantization(name, f"its method is {method}{', in 8 bits' if method == 'bitsandbytes' else ''}")


def _compressed_tensors(name: str, quantization: Mapping[str, Any]) -> WeightFormat:
    if quantization.get("transform_config"):
        raise unsupported_quantization(name, "its weights are rotated by a transform_config")
    formats = []
    for group in (quantization.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        kind, size = f"{weights.get('type')}{weights.get('num_bits')}", weights.get("group_size") or -1
        if not weights.get("symmetric", True) or weights.get("actorder") in ("group", "dynamic", True):
            raise unsupported_quantization(name, "its weights have zero points, or their groups are reordered")
        if kind == "int4":
            formats.append(WeightFormat("int4", (1, size if size > 0 else 128), torch.bfloat16))
        elif kind == "float4":
            formats.append(NVFP4 if size == 16 else MXFP4)
        elif kind == "float8":
            formats.append(FP8)
        else:
            raise unsupported_quantization(name, f"by compressed-tensors, to {kind}")
    if not formats:
        raise unsupported_quantization(name, "by compressed-tensors, with no config_groups")
    return min(formats, key=lambda form: form.codes_per_byte)


def stated_blocks(quantization: Mapping[str, Any]) -> set[Block]:
    """Return the shapes of the blocks of weights that share a scale, according to the `quantization_config`."""
    schemes = [group.get("weights") or {} for group in (quantization.get("config_groups") or {}).values()]
    blocks = [quantization.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes)]
    blocks += [(1, size) for scheme in schemes if (size := scheme.get("group_size") or -1) > 0]
    blocks += [block for name, block in _NAMED_BLOCKS.items() if name in str(quantization).upper()]
    # compressed-tensors used to write a block as "128x128".
    sizes = ([int(size) for size in re.findall(r"\d+", str(block))] for block in blocks if block)
    return {(size[0], size[1]) for size in sizes if len(size) == 2 and all(size)}


def joint_head_sizes(config: Mapping[str, Any]) -> set[tuple[int, int]]:
    """Return a head's rows in k_proj and in v_proj, for a family whose releases may have quantized the two together."""
    if not str(config.get("model_type")).startswith("mimo_v2"):
        return set()
    sizes = {(config.get(f"{kind}head_dim"), config.get(f"{kind}v_head_dim")) for kind in ("", "swa_")}
    return {(keys, values) for keys, values in sizes if keys and values}


def unsupported_quantization(name: str, evidence: str) -> UsageError:
    return UsageError(
        f"{name} is quantized ({evidence}), and moe_parallel cannot read that. Use a release of the model in 16 bits, "
        "FP8, MXFP4, NVFP4, compressed-tensors' symmetric INT4 or bitsandbytes' 4 bits."
    )
