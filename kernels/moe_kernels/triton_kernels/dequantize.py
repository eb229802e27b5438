"""Decoding a tile of a quantized weight: for the grouped matmuls, and as a kernel of its own for other backends.

`FORMAT` is what `format_arguments` makes. The codes are turned into floats by their bits, since Triton has no e4m3
before sm89, and no e2m1 at all.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_kernels.quantized import QuantizedWeight

_TILE_ROWS, _TILE_COLUMNS = 32, 128


@triton.jit
def _shifted(bits, SIGN: tl.constexpr, SHIFT: tl.constexpr):
    """Decode a narrow float as the fp16 value that has its sign, and its other bits shifted up by SHIFT.

    This is also correct for subnormal values.
    """
    bits = bits.to(tl.int32)
    half = ((bits >> SIGN) << 15) | ((bits & ((1 << SIGN) - 1)) << SHIFT)
    return half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _values(codes, CODE: tl.constexpr):
    """Return the fp32 values of the codes. The constant factors correct for the formats' different exponent biases."""
    if CODE == "e4m3":
        values = _shifted(codes, 7, 7) * 256.0
    elif CODE == "e5m2":
        values = _shifted(codes, 7, 8)
    elif CODE == "e2m1":
        values = _shifted(codes, 3, 9) * 16384.0
    else:
        tl.static_assert(CODE == "int4")
        values = codes.to(tl.float32) - 8.0
    return values


@triton.jit
def load_tile(
    codes,
    scales,
    row_scales,
    expert,
    row,
    column,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BR: tl.constexpr,
    BC: tl.constexpr,
    FORMAT: tl.constexpr,
):
    """Load and decode a [BR, BC] tile of an expert's [ROWS, COLUMNS] weight, in the weight's own dtype.

    `column` is a multiple of BC.
    """
    CODE: tl.constexpr = FORMAT[0]
    BLOCK_ROWS: tl.constexpr = FORMAT[1]
    BLOCK_COLUMNS: tl.constexpr = FORMAT[2]
    PER_BYTE: tl.constexpr = 1 if CODE == "e4m3" or CODE == "e5m2" else 2
    # The widest run of the tile's columns that is sure to have one scale.
    RUN: tl.constexpr = BC if BLOCK_COLUMNS % BC == 0 else BLOCK_COLUMNS & -BLOCK_COLUMNS
    expert, rows = expert.to(tl.int64), (row + tl.arange(0, BR))[:, None]

    places = (column // PER_BYTE + tl.arange(0, BC // PER_BYTE))[None, :]
    inside = (rows < ROWS) & (places < COLUMNS // PER_BYTE)
    stored = tl.load(codes + expert * (ROWS * COLUMNS // PER_BYTE) + (rows * (COLUMNS // PER_BYTE) + places), inside, 0)
    if PER_BYTE == 2:  # noqa: SIM108
        values = tl.join(_values(stored & 15, CODE), _values(stored >> 4, CODE))
    else:
        values = _values(stored, CODE)

    firsts = (column + RUN * tl.arange(0, BC // RUN))[None, :]
    offsets = rows // BLOCK_ROWS * (COLUMNS // BLOCK_COLUMNS) + firsts // BLOCK_COLUMNS
    scales += expert * (ROWS // BLOCK_ROWS * (COLUMNS // BLOCK_COLUMNS))
    factors = tl.load(scales + offsets, (rows < ROWS) & (firsts < COLUMNS), 0)
    if FORMAT[3] == "float8_e8m0fnu":
        factors = (factors.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif FORMAT[3] == "float8_e4m3fn":
        factors = _values(factors, "e4m3")
    factors = factors.to(tl.float32)
    if row_scales is not None:
        factors *= tl.load(row_scales + expert * ROWS + rows, rows < ROWS, 0)

    tile = (values.reshape(BR, BC // RUN, RUN) * factors[:, :, None]).reshape(BR, BC)
    if FORMAT[4] == "bfloat16":
        tile = tile.to(tl.bfloat16)
    elif FORMAT[4] == "float16":
        tile = tile.to(tl.float16)
    return tile


@triton.jit
def _dequantize(
    out,
    stack,
    scales,
    row_scales,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BR: tl.constexpr,
    BC: tl.constexpr,
    FORMAT: tl.constexpr,
):
    row, column, expert = tl.program_id(0) * BR, tl.program_id(1) * BC, tl.program_id(2)
    tile = load_tile(stack, scales, row_scales, expert, row, column, ROWS, COLUMNS, BR, BC, FORMAT)
    rows, columns = (row + tl.arange(0, BR))[:, None], (column + tl.arange(0, BC))[None, :]
    target = out + (expert.to(tl.int64) * ROWS + rows) * COLUMNS + columns
    tl.store(target, tile.to(out.dtype.element_ty), (rows < ROWS) & (columns < COLUMNS))


def format_arguments(weight: QuantizedWeight) -> dict[str, Any]:
    """Return a weight's kernel arguments other than its codes. The kernel itself decodes one-byte scales."""
    form = weight.format
    scales = weight.scales.contiguous().flatten()
    dtypes = (str(dtype).removeprefix("torch.") for dtype in (form.scale_dtype, form.dtype))
    return {
        "scales": scales if form.scale_dtype.itemsize == 1 else scales.view(form.scale_dtype),
        "row_scales": None if weight.row_scales is None else weight.row_scales.contiguous().view(torch.float32),
        "FORMAT": (form.code, *form.block, *dtypes),
    }


def dequantize(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """Return the dequantized weight as [E, out, in], whether or not `weight` is transposed."""
    from moe_kernels.triton_kernels import launch

    experts, rows, columns = (weight.mT if weight.transposed else weight).shape
    out = weight.codes.new_empty(experts, rows, columns, dtype=dtype)
    grid = triton.cdiv(rows, _TILE_ROWS), triton.cdiv(columns, _TILE_COLUMNS), experts
    sizes = {"ROWS": rows, "COLUMNS": columns, "BR": _TILE_ROWS, "BC": _TILE_COLUMNS}
    launch.launch(_dequantize, grid, out=out, stack=weight.codes.contiguous(), **format_arguments(weight), **sizes)
    return out
