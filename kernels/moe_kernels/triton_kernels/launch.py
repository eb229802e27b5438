"""Launching the grouped matmuls: tile sizes, their tuning, tensor descriptors and the grid."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.errors import TritonError
from triton.testing import do_bench
from triton.tools.tensor_descriptor import TensorDescriptor

from moe_kernels.activations import ACTIVATIONS
from moe_kernels.codecs import TABLE_CODES
from moe_kernels.interface import Weight
from moe_kernels.triton_kernels import matmuls
from moe_kernels.triton_kernels.dequantize import format_arguments


class Config(NamedTuple):
    rows: int
    columns: int
    depth: int  # in 16-bit values
    warps: int
    stages: int


# The first is the default, and fits the 99 KiB of shared memory that the smallest cards since Ampere have.
BACKWARD_COLUMNS = 64
CONFIGS = {
    "project": (Config(128, 128, 32, 8, 4), Config(128, 128, 64, 8, 4), Config(128, 256, 64, 8, 3)),
    "project_up": (Config(128, 64, 32, 8, 4), Config(128, 64, 64, 8, 4), Config(128, 128, 64, 8, 3)),
    "project_down_backward": tuple(
        Config(rows, BACKWARD_COLUMNS, 64, warps, stages)
        for rows, warps, stages in ((64, 8, 4), (128, 8, 4), (64, 4, 4))
    ),
    "outer": (Config(128, 128, 32, 8, 4), Config(128, 128, 64, 8, 4), Config(128, 256, 64, 8, 3)),
}
# Timing fewer rows would measure the launch, and fix a poor choice for the whole run.
FEWEST_ROWS_TO_TUNE = 4096

_BY_EXPERT = ("ends", "factors", "bias")
_tuned: dict[tuple[Any, ...], Config] = {}


class Card(NamedTuple):
    processors: int
    has_descriptors: bool  # and with them gets a persistent grid


@functools.cache
def describe_card(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(3, has_descriptors=True)  # the interpreter
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, torch.version.hip is None and properties.major >= 9)


def activation_constants(name: str) -> dict[str, Any]:
    return {"ACTIVATION": name.removesuffix("_interleaved"), "INTERLEAVED": ACTIVATIONS[name].interleaved}


def row_stride(rows: Tensor) -> int:
    """torch's own is arbitrary where there is one row, and each value compiles a kernel."""
    return rows.stride(0) if len(rows) > 1 else rows.shape[1]


def run_over_rows(name: str, num_rows: int, columns: int, matrices: Weight, **arguments: Any) -> None:
    """Launch a kernel that multiplies rows by their expert's matrix in `matrices` [E, in, out].

    That, and `factors` [E, R, out], are read as they lie in memory, either way round. bitsandbytes dequantizes its
    formats, for a few experts at a time, and each of those runs gets a launch.
    """
    dtype = arguments["source"].dtype
    if isinstance(matrices, Tensor):
        _run_over_rows(name, num_rows, columns, matrices.to(dtype), arguments, continues=False)
    elif matrices.format.code in TABLE_CODES:
        _run_over_rows(name, num_rows, columns, matrices, arguments, continues=False)
    else:
        for experts in matrices.chunks():
            own = {key: arguments[key][experts] for key in _BY_EXPERT if arguments.get(key) is not None}
            weights = matrices.select(experts).dequantize(dtype)
            _run_over_rows(name, num_rows, columns, weights, arguments | own, continues=experts.start > 0)
            del weights


def _run_over_rows(
    name: str, num_rows: int, columns: int, matrices: Weight, arguments: dict[str, Any], continues: bool
) -> None:
    source, (experts, depth, _) = arguments["source"], matrices.shape
    card = describe_card(source.device)
    if isinstance(matrices, Tensor):
        stack, transposed = _as_stored(matrices)
        descriptor = card.has_descriptors and stack.shape[2] * stack.itemsize % 16 == 0 and stack.data_ptr() % 16 == 0
        arguments.update(scales=None, row_scales=None, FORMAT=None)
    else:
        stack, transposed, descriptor = matrices.codes.contiguous(), matrices.transposed, False
        arguments.update(format_arguments(matrices))
    if name == "project_up" and not (transposed or arguments["INTERLEAVED"]):  # up's half starts within a row
        descriptor = descriptor and columns * stack.itemsize % 16 == 0
    strides = [stack.shape[1] * stack.shape[2], stack.shape[2], 1]  # torch's are arbitrary for a dimension of size 1
    arguments.update(R=0, FACTORS_TRANSPOSED=False)
    if (factors := arguments["factors"]) is not None:
        arguments["R"] = factors.shape[1]
        arguments["factors"], arguments["FACTORS_TRANSPOSED"] = _as_stored(factors)
    arguments.update(E=experts, E_PADDED=triton.next_power_of_2(experts), K=depth, N=columns)
    arguments.update(STRIDE=row_stride(source), TRANSPOSED=transposed, DESCRIPTOR=descriptor, CONTINUES=continues)

    def run(config: Config) -> None:
        if name == "project_down_backward" and arguments["row_scales"] is not None:
            config = config._replace(depth=config.depth // 2)  # NVFP4's two scales would spill on sm100
        sizes = _sizes(config, source, config.rows, columns, depth)
        width = sizes["BN"] * (2 if name == "project_up" and arguments["INTERLEAVED"] else 1)
        block = [1, width, sizes["BK"]] if transposed else [1, sizes["BK"], width]
        stored = TensorDescriptor(stack, list(stack.shape), strides, block) if descriptor else stack
        # The counts are on the device. Each expert adds at most one partly filled tile, and spare programs do nothing.
        programs = (num_rows // sizes["BM"] + min(experts, num_rows)) * triton.cdiv(columns, sizes["BN"])
        if card.has_descriptors:
            programs = min(programs, 2 * card.processors)
        launch(getattr(matmuls, name), (programs,), stack=stored, **arguments, **sizes)

    run(_choose(name, run, num_rows, source, arguments))


def run_outer(out: Tensor, left: Tensor, right: Tensor, num_rows: int, add: bool, **arguments: Any) -> None:
    experts, height, width = out.shape
    arguments.update(out=out, left=left, right=right, M=height, N=width)
    arguments.update(LEFT_STRIDE=row_stride(left), RIGHT_STRIDE=row_stride(right))

    def run(config: Config, add: bool = False) -> None:
        if min(height, width) <= 32:  # a LoRA factor, whose few tiles would leave most of the card idle
            warps = 8 if width == 1 else 4  # with four, a bias's gradient spills on sm80
            config = config._replace(rows=64, columns=64, depth=2 * config.depth, warps=warps)
        sizes = _sizes(config, left, height, width, config.depth)
        grid = (triton.cdiv(height, sizes["BM"]) * triton.cdiv(width, sizes["BN"]), experts)
        launch(matmuls.outer, grid, ADD=add, **arguments, **sizes)

    # Tuning overwrites the output, so a launch that adds to it does not tune.
    run(_choose("outer", run, 0 if add else num_rows, left, arguments), add)


def launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    """Every launch of ours goes through here."""
    device = next(value.device for value in arguments.values() if isinstance(value, Tensor))
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        kernel[grid](**arguments)


def _as_stored(matrices: Tensor) -> tuple[Tensor, bool]:
    """A contiguous stack, and whether that is the transpose."""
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
        "num_stages": config.stages,
    }


def _choose(name: str, run: Callable[[Config], None], num_rows: int, like: Tensor, arguments: dict[str, Any]) -> Config:
    """Time the configs once for each kernel, dtype and size of the model. The number of rows is no part of the key."""
    key = (name, like.device, *(getattr(value, "dtype", value) for value in arguments.values()))
    if key not in _tuned and num_rows >= FEWEST_ROWS_TO_TUNE and can_time(like.device):
        _tuned[key] = min(CONFIGS[name], key=lambda config: _milliseconds(functools.partial(run, config)))
    return _tuned.get(key, CONFIGS[name][0])


def can_time(device: torch.device) -> bool:
    return device.type == "cuda"


def is_interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


def _milliseconds(run: Callable[[], None]) -> float:
    try:
        return float(do_bench(run, warmup=3, rep=15))
    except (TritonError, torch.OutOfMemoryError):  # too large for this card, or no room to time it
        return float("inf")
