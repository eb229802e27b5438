"""Launching the grouped matmuls: their tile sizes, tensor descriptors and grids."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_kernels.activations import ACTIVATIONS
from moe_kernels.blocks import SHARES_THE_CARD
from moe_kernels.codecs import TABLE_CODES
from moe_kernels.interface import Weight
from moe_kernels.quantized import QuantizedWeight
from moe_kernels.triton_kernels import matmuls, tuning
from moe_kernels.triton_kernels.dequantize import format_arguments
from moe_kernels.triton_kernels.tuning import CONFIGS, Config

# The down projection's backward takes this many columns of a tile at a time through its epilogue. More would spill.
BACKWARD_COLUMNS = 32
DEQUANTIZE_FIRST = "dequantizing first"  # a candidate beside the configs that decode tiles within the matmul
_OUTPUTS = {
    "project": ("out",),
    "project_up": ("hidden", "pre"),
    "project_down_backward": ("grad_pre", "hidden", "grad_weight"),
}
_BY_EXPERT = ("ends", "factors", "bias")


class Card(NamedTuple):
    processors: int
    has_descriptors: bool  # and with them gets a persistent grid
    is_sm100: bool = False


@functools.cache
def describe_card(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(3, has_descriptors=True)  # the interpreter
    properties = torch.cuda.get_device_properties(device)
    # On sm120, Triton 3.6 turns a descriptor into a driver call that holds gigabytes outside torch's allocator.
    major = properties.major if torch.version.hip is None else None
    return Card(properties.multi_processor_count, has_descriptors=major in (9, 10), is_sm100=major == 10)


def activation_constants(name: str) -> dict[str, Any]:
    return {"ACTIVATION": name.removesuffix("_interleaved"), "INTERLEAVED": ACTIVATIONS[name].interleaved}


def row_stride(rows: Tensor) -> int:
    """Return the stride between rows. For one row, torch's stride is arbitrary, and each value compiles a kernel."""
    return rows.stride(0) if len(rows) > 1 else rows.shape[1]


def run_over_rows(name: str, num_rows: int, columns: int, matrices: Weight, **arguments: Any) -> None:
    """Launch a kernel that multiplies rows by their expert's matrix in `matrices` [E, in, out].

    `matrices` and `factors` [E, R, out] are read as they are stored, transposed or not. A quantized weight is decoded
    within the matmul or dequantized first, whichever is faster. bitsandbytes' formats are always dequantized first.
    """
    if isinstance(matrices, Tensor):
        _run_over_rows(name, num_rows, columns, matrices.to(arguments["source"].dtype), arguments)
    elif matrices.format.code in TABLE_CODES:
        _run_over_rows(name, num_rows, columns, matrices, arguments)
    else:
        _dequantize_first(name, num_rows, columns, matrices, arguments)


def _dequantize_first(
    name: str, num_rows: int, columns: int, matrices: QuantizedWeight, arguments: dict[str, Any]
) -> None:
    """Dequantize a few experts at a time, and launch the kernel once for each such group."""
    for experts in matrices.chunks():
        own = {key: arguments[key][experts] for key in _BY_EXPERT if arguments.get(key) is not None}
        weights = matrices.select(experts).dequantize(arguments["source"].dtype)
        _run_over_rows(name, num_rows, columns, weights, arguments | own, continues=experts.start > 0)
        del weights


def _run_over_rows(
    name: str, num_rows: int, columns: int, matrices: Weight, given: dict[str, Any], continues: bool = False
) -> None:
    source, (experts, depth, _), arguments = given["source"], matrices.shape, dict(given)
    card = describe_card(source.device)
    if isinstance(matrices, Tensor):
        stack, transposed = _as_stored(matrices)
        descriptor = _takes_descriptor(stack, stack.shape[2])
        arguments.update(scales=None, row_scales=None, FORMAT=None)
    else:
        stack, transposed, descriptor = matrices.codes.contiguous(), matrices.transposed, False
        arguments.update(format_arguments(matrices))
    has_halves = name == "project_up" and not arguments["INTERLEAVED"]
    if has_halves and not transposed:  # up's half starts within a row
        descriptor = descriptor and columns * stack.itemsize % 16 == 0
    arguments.update(R=0, FACTORS_TRANSPOSED=False)
    if (factors := arguments["factors"]) is not None:
        arguments["R"] = factors.shape[1]
        arguments["factors"], arguments["FACTORS_TRANSPOSED"] = _as_stored(factors)
    arguments.update(K=depth, N=columns)
    arguments.update(STRIDE=row_stride(source), TRANSPOSED=transposed, DESCRIPTOR=descriptor)
    describes_source = descriptor and arguments["index"] is None and _takes_descriptor(source, row_stride(source))
    if name == "project":
        # One pipeline over all of a program's tiles hides each one's first loads. A gather is slower that way.
        arguments["FLATTEN"] = describes_source and factors is None

    def run(config: Config) -> None:
        if name == "project_down_backward" and card.is_sm100 and config.warps == 4:
            config = config._replace(depth=config.depth // 2)  # ptxas gives it 168 registers there, and it would spill
        sizes, operands = _sizes(config, source, config.rows, columns, depth), {"stack": stack}
        if descriptor and has_halves and transposed:  # one load brings a tile of the gate and the same tile of up
            operands["stack"] = _describe(stack.view(2 * experts, columns, depth), [2, sizes["BN"], sizes["BK"]])
        elif descriptor:
            width = sizes["BN"] * (2 if name == "project_up" and not has_halves else 1)
            operands["stack"] = _describe(stack, [1, width, sizes["BK"]] if transposed else [1, sizes["BK"], width])
        if describes_source:
            operands["source"] = _describe(source, [sizes["BM"], sizes["BK"]])
        # The counts are on the device. Each expert adds at most one partly filled tile, and spare programs do nothing.
        programs = (num_rows // sizes["BM"] + min(experts, num_rows)) * triton.cdiv(columns, sizes["BN"])
        if card.has_descriptors and config.resident and not SHARES_THE_CARD.get():
            programs = min(programs, config.resident * card.processors)
        sizes.update(E=experts, E_PADDED=triton.next_power_of_2(experts), CONTINUES=continues)
        launch(getattr(matmuls, name), (programs,), **arguments | operands, **sizes)

    candidates = _with_each_config(name, run)
    if not isinstance(matrices, Tensor):
        candidates[DEQUANTIZE_FIRST] = functools.partial(_dequantize_first, name, num_rows, columns, matrices, given)
    # Tuning overwrites all rows of the outputs, so a launch that follows other experts' does not tune.
    outputs = [] if continues else [arguments[key] for key in _OUTPUTS[name] if arguments[key] is not None]
    of_lora = [] if factors is None else [arguments["thin"], factors]
    tuning.run_fastest(_key(name, source, arguments), candidates, num_rows, outputs, of_lora)


def run_outer(out: Tensor, left: Tensor, index: Tensor | None, right: Tensor, ends: Tensor, add: bool) -> None:
    """Write `left[index].T @ right` over each expert's rows to `out` [E, M, N], or add it.

    `out` may be stored transposed. `ends` has E entries for each chunk of the rows.
    """
    experts, height, width = out.shape
    arguments: dict[str, Any] = {"out": out, "left": left, "index": index, "right": right, "ends": ends}
    chunks = len(ends) // experts
    arguments.update(M=height, N=width, TRANSPOSED=not out.is_contiguous(), chunks=chunks if chunks > 1 else None)
    arguments.update(LEFT_STRIDE=row_stride(left), RIGHT_STRIDE=row_stride(right))
    descriptor = _takes_descriptor(right, row_stride(right))

    def run(config: Config) -> None:
        if min(height, width) <= 32:  # a LoRA factor, whose few tiles would leave most of the card idle
            warps = 4 if descriptor else 8  # with four, loads by pointer spill on sm80 and sm89
            config = config._replace(rows=64, columns=64, depth=2 * config.depth, warps=warps)
        if index is not None:  # Triton shares the stages between the index's load and the loads that depend on it
            config = config._replace(buffers=2 * config.buffers - 1)
        sizes = _sizes(config, left, height, width, config.depth)
        operands = {"right": _describe(right, [sizes["BK"], sizes["BN"]])} if descriptor else {}
        grid = (triton.cdiv(height, sizes["BM"]) * triton.cdiv(width, sizes["BN"]), experts)
        launch(matmuls.outer, grid, ADD=add, **arguments | operands, **sizes)

    # Tuning overwrites the output, so a launch that adds to it does not tune.
    outputs = [] if add else [out]
    tuning.run_fastest(_key("outer", left, arguments), _with_each_config("outer", run), len(right), outputs)


def launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    """Launch a kernel on its tensors' device. All of our kernels are launched through this function."""
    device = next(value.device for value in arguments.values() if isinstance(value, Tensor))
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        kernel[grid](**arguments)


def _as_stored(matrices: Tensor) -> tuple[Tensor, bool]:
    """Return the matrices as a contiguous stack, and whether that stack is their transpose."""
    return (matrices.mT, True) if matrices.mT.is_contiguous() else (matrices.contiguous(), False)


def _sizes(config: Config, like: Tensor, rows: int, columns: int, depth: int) -> dict[str, Any]:
    def fitted(block: int, size: int) -> int:
        return max(16, min(block, triton.next_power_of_2(size)))

    allows_tf32 = like.dtype != torch.float32 or torch.get_float32_matmul_precision() != "highest"
    if not allows_tf32:  # no tensor cores, and larger tiles spill registers
        config = config._replace(rows=min(config.rows, 64), columns=min(config.columns, 64))
    return {
        "BM": fitted(config.rows, rows),
        "BN": fitted(config.columns, columns),
        "BK": fitted(config.depth * 2 // like.itemsize, depth),
        "PRECISION": None if allows_tf32 else "ieee",
        "num_warps": config.warps,
        "num_stages": config.buffers,
    }


def _takes_descriptor(tensor: Tensor, row_stride: int) -> bool:
    is_aligned = row_stride * tensor.itemsize % 16 == 0 and tensor.data_ptr() % 16 == 0
    return describe_card(tensor.device).has_descriptors and is_aligned


def _describe(tensor: Tensor, block: list[int]) -> TensorDescriptor:
    """Return a tensor descriptor for a matrix of rows, or for a contiguous stack.

    The strides are computed here, because torch's are arbitrary for a dimension of size 1.
    """
    shape = list(tensor.shape)
    strides = [row_stride(tensor), 1] if tensor.ndim == 2 else [shape[1] * shape[2], shape[2], 1]
    return TensorDescriptor(tensor, shape, strides, block)


def _with_each_config(name: str, run: Callable[[Config], None]) -> dict[Hashable, Callable[[], None]]:
    return {config: functools.partial(run, config) for config in CONFIGS[name]}


def _key(name: str, like: Tensor, arguments: dict[str, Any]) -> tuple[Hashable, ...]:
    """Return the key of a tuned config: the kernel, the dtypes and the model's sizes, but not the number of rows."""
    constants = ((key, getattr(value, "dtype", value)) for key, value in arguments.items())
    return name, like.device, *constants


def is_interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)
