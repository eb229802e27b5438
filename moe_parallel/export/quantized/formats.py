"""The formats in which an export can quantize the routed experts anew, with the keys and configs that servers read.

format   layout                        scales
fp8      DeepSeek's and Qwen's         fp32, for blocks of 128 x 128
         else compressed-tensors'      for each row, where those blocks do not divide the matrices
mxfp4    GPT-OSS's, for its experts    a power of two for 32 weights
         else compressed-tensors'
nvfp4    compressed-tensors'           FP8 for 16 weights, and fp32 for the matrix
int4     compressed-tensors'           the model's dtype, for 32 weights
"""

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_kernels import WeightFormat
from moe_kernels.codecs import E8M0
from moe_parallel.distributed.shards import Box
from moe_parallel.errors import UsageError, setting
from moe_parallel.export.quantized.form import Header, QuantizedForm
from moe_parallel.lora.per_expert import experts_of, module_of
from moe_parallel.models.moe.spec import ExpertsSpec
from moe_parallel.pretrained.keys import KeyMap, map_keys
from moe_parallel.pretrained.other_layouts import MIXTRAL_NAMES, expert_specs
from moe_parallel.pretrained.pieces import Piece, Shape
from moe_parallel.pretrained.quantized.config import FP8, MXFP4, NVFP4
from moe_parallel.pretrained.quantized.tensors import QuantizedTensor, find_quantized

_INT4_GROUP = 32
_WEIGHTS = {
    "fp8": ("float-quantized", {"num_bits": 8, "type": "float", "strategy": "channel"}),
    "int4": ("pack-quantized", {"num_bits": 4, "type": "int", "strategy": "group", "group_size": _INT4_GROUP}),
    "mxfp4": (
        "mxfp4-pack-quantized",
        {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
    ),
    "nvfp4": ("nvfp4-pack-quantized", {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}),
}
_FP8_ACTIVATIONS = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True, "symmetric": True}


class _Experts(NamedTuple):
    """One fused weight of the model, and the key of the experts' module in its checkpoint."""

    name: str
    shape: Shape
    spec: ExpertsSpec
    owner: str

    @property
    def matrix(self) -> tuple[int, int]:
        """The output and input sizes of one projection. For a fused gate/up weight, those of the gate alone."""
        outputs, inputs = self.shape[:0:-1] if self.spec.transposed else self.shape[1:]
        return outputs // (2 if self.name.endswith("gate_up_proj") else 1), inputs


def new_form(
    method: str, model: PreTrainedModel, tensors: dict[str, Tensor], keys: KeyMap, carried: dict[str, Shape]
) -> QuantizedForm:
    """Return the form with the routed experts in the format `method`, and all else as the 16-bit export's `keys` say.

    `carried` has the shapes of the keys that are carried over from the source.
    """
    weights = [
        _Experts(name, tuple(tensors[name].shape), spec, experts_of(keys.first_key(name)))
        for name, spec in expert_specs(model).items()
        if tensors[name].ndim == 3
    ]
    _require_quantizable(method, weights)
    is_gpt_oss = weights[0].spec.has_bias
    in_blocks = method == "fp8" and all(
        not each.spec.transposed and not any(size % FP8.block[0] for size in each.matrix) for each in weights
    )
    pieces, described, headers, fault = dict(keys.pieces), {}, dict[str, Header](), None
    for weight in weights:
        apart, has_rule = _apart(model, weight, keys)
        pieces[weight.name] = _as_stack(weight, keys) if is_gpt_oss or (in_blocks and not has_rule) else apart
        fault = fault or _transformers_fault(method, weight.spec, has_rule, in_blocks)
        for piece in pieces[weight.name]:
            form = FP8 if in_blocks else _format(method, weight.matrix[1], tensors[weight.name].dtype)
            described[piece.key], parts = _describe(piece, form, in_blocks, is_gpt_oss)
            headers |= parts

    names = {weight.name for weight in weights}
    keys = KeyMap(pieces, [each for each in keys.conversions if names.isdisjoint(each.targets)], keys.unused)
    others = {key: shape for key, shape in keys.shapes().items() if key not in described}
    ignored = _modules_of(others | carried)
    if is_gpt_oss or in_blocks:
        config: dict[str, Any] = {"quant_method": method, "modules_to_not_convert": ignored}
        if in_blocks:
            config |= {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(FP8.block)}
    else:
        config = _compressed_tensors(method, list(described), ignored)
    return QuantizedForm(keys=keys, tensors=described, headers=headers, config=config, transformers_fault=fault)


def blank_parts(tensor: QuantizedTensor, headers: dict[str, Header], largest: Callable[[], float]) -> dict[str, Tensor]:
    """Return the parts of a new tensor, all zero. Its scales are so small that each block has to take a new one.

    `largest` gives the largest magnitude among the weights that must have the same overall scale.
    """
    parts = {key: torch.zeros(headers[key].shape, dtype=headers[key].dtype) for key in tensor.keys.all}
    scales = parts[tensor.keys.scales]
    if scales.itemsize == 1:
        scales.view(torch.uint8).fill_(1)
    else:
        scales.fill_(torch.finfo(scales.dtype).smallest_normal)
    if key := tensor.keys.others.get("_shape"):
        parts[key].copy_(torch.tensor(tensor.shape))
    if key := tensor.overall_key:
        parts[key].fill_(6 * torch.finfo(scales.dtype).max / (largest() or 1))
    return parts


def _require_quantizable(method: str, weights: list[_Experts]) -> None:
    name = setting("export_quantization", method)
    if not weights:
        raise UsageError(
            f"{name} quantizes only routed experts that run on moe_parallel's kernels, and this model has none."
        )
    for weight in weights:
        is_like_gpt_oss = weight.spec.has_bias and weight.spec.transposed and not weight.spec.halves
        if weight.spec.has_bias and not (is_like_gpt_oss and method == "mxfp4"):
            advice = "mxfp4" if is_like_gpt_oss else "none"
            raise UsageError(
                f"Servers cannot load experts with biases from {name}. Use {setting('export_quantization', advice)}."
            )
        group = 1 if method == "fp8" else _format(method, 1, torch.bfloat16).block[1]
        if (inputs := weight.matrix[1]) % group:
            raise UsageError(
                f"{name} has a scale for every {group} weights of a row, and the rows of {weight.name} have {inputs}. "
                f"Use {setting('export_quantization', 'fp8')}."
            )


def _transformers_fault(method: str, spec: ExpertsSpec, has_rule: bool, in_blocks: bool) -> str | None:
    """Return what transformers 5.27 gets wrong in loading such experts, with no error."""
    if spec.has_bias or spec.scales_input:  # it has code of its own for GPT-OSS and for Llama 4
        return None
    if has_rule:
        return "ignores the overall scales of experts in NVFP4" if method == "nvfp4" else None
    if in_blocks:
        return "ignores the scales of this family's experts, unless it runs on a GPU that computes in FP8"
    return "has no rule for this family's experts in this format, and leaves them random"


def _format(method: str, inputs: int, dtype: torch.dtype) -> WeightFormat:
    """Return the format in compressed-tensors' layout, for a model in this `dtype`."""
    formats = {"fp8": WeightFormat("e4m3", (1, inputs), dtype), "int4": WeightFormat("int4", (1, _INT4_GROUP), dtype)}
    return (formats | {"mxfp4": MXFP4, "nvfp4": NVFP4})[method]


def _apart(model: PreTrainedModel, weight: _Experts, keys: KeyMap) -> tuple[list[Piece], bool]:
    """Return a piece for each projection of each expert, and whether transformers has a rule for their keys."""
    if (pieces := keys.pieces.get(weight.name)) and len(pieces[0].shape) == 2:
        return pieces, True
    leaf = weight.name.rpartition(".")[2]
    projections = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
    for names in ([MIXTRAL_NAMES[each] for each in projections], projections):
        stored = [f"{weight.owner}.{number}.{name}.weight" for number in range(weight.shape[0]) for name in names]
        found = map_keys(model, {weight.name: weight.shape}, stored, lambda key: weight.matrix, check_shapes=False)
        if weight.name in found.pieces and not found.foreign:
            break
    return found.pieces[weight.name], not found.foreign


def _as_stack(weight: _Experts, keys: KeyMap) -> list[Piece]:
    """Return one piece for all experts. vLLM expects it transposed where the release's is, as Qwen3-VL's."""
    key = f"{weight.owner}.{weight.name.rpartition('.')[2]}"
    if (pieces := keys.pieces_of(weight.name)) and pieces[0].transposed:
        return [dataclasses.replace(pieces[0], key=key)]
    return [Piece(key, weight.name, Box.whole(weight.shape), weight.shape)]


def _describe(
    piece: Piece, form: WeightFormat, in_blocks: bool, is_gpt_oss: bool
) -> tuple[QuantizedTensor, dict[str, Header]]:
    """Return the quantized tensor for a piece, and the headers of its parts."""
    stack, (rows, columns) = piece.shape[:-2], piece.shape[:-3:-1] if is_gpt_oss else piece.shape[-2:]
    grid = (*stack, math.ceil(rows / form.block[0]), math.ceil(columns / form.block[1]))
    scales = Header(grid, torch.uint8 if form.scale_dtype == E8M0 else form.scale_dtype)
    if is_gpt_oss:
        parts = {"_blocks": Header((*grid, 16), torch.uint8), "_scales": scales}
    elif form.code == "e4m3":
        parts = {"": Header(piece.shape, torch.float8_e4m3fn), "_scale_inv" if in_blocks else "_scale": scales}
    elif form.code == "int4":
        parts = {"_packed": Header((rows, columns // 8), torch.int32), "_shape": Header((2,), torch.int64)}
        parts["_scale"] = scales
    else:
        parts = {"_packed": Header((rows, columns // 2), torch.uint8), "_scale": scales}
        parts |= {"_global_scale": Header((1,), torch.float32)} if form.has_row_scales else {}
    headers = {piece.key + ending: header for ending, header in parts.items()}
    return QuantizedTensor(find_quantized(headers)[piece.key], stack, rows, columns, form, is_gpt_oss), headers


def _modules_of(shapes: dict[str, Shape]) -> list[str]:
    """Return the modules whose matrices these are, which a loader must not treat as quantized."""
    matrices = [key for key, shape in shapes.items() if len(shape) > 1]
    modules = {module_of(key) for key in matrices if key.endswith(".weight")}
    modules |= {experts_of(key) for key in matrices if len(shapes[key]) == 3 and ".experts." in key}
    # vLLM fuses q, k and v, and wants all three listed, also where Gemma 4 has its keys serve as values.
    modules |= {name.removesuffix("k_proj") + "v_proj" for name in modules if name.endswith(".k_proj")}
    return sorted(modules | {"lm_head"})  # a tied head has no key


def _compressed_tensors(method: str, keys: list[str], ignored: list[str]) -> dict[str, Any]:
    form, weights = _WEIGHTS[method]
    projections = sorted({re.escape(module_of(key).rpartition(".")[2]) for key in keys})
    group = {
        "targets": [rf"re:.*experts\.\d+\.({'|'.join(projections)})$"],
        "format": form,
        "weights": weights | {"symmetric": True, "dynamic": False},
        "input_activations": _FP8_ACTIVATIONS if method == "fp8" else None,
        "output_activations": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        # vLLM asks about each expert's projections, even where the checkpoint has a stack.
        "ignore": [*ignored, *(rf"re:.*{re.escape(name)}\..*" for name in ignored if name.endswith(".experts"))],
        "kv_cache_scheme": None,
    }
