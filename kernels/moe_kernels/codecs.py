"""Decoding quantized codes and scales to weights, and encoding weights, in plain torch and in bitsandbytes.

NF4 and FP4 are bitsandbytes' own. The other codes are looked up a byte at a time, in one table of 256 entries.
"""

import functools
import math

import torch
from torch import Tensor

BITS = {"e4m3": 8, "e5m2": 8, "e2m1": 4, "int4": 4, "nf4": 4, "fp4": 4}
TABLE_CODES = ("e4m3", "e5m2", "e2m1", "int4")  # which our Triton kernels decode too
E8M0 = torch.float8_e8m0fnu
NF4_BLOCK, FP8_BLOCK = 64, (128, 128)

FLOAT8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_NIBBLES = {"e2m1": (*_E2M1, *(-value for value in _E2M1)), "int4": tuple(range(-8, 8))}
_BITSANDBYTES_BLOCKS = (32, 64, 128, 256, 512, 1024)
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def scale_values(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Decode scales of type `dtype` from their bytes to fp32."""
    if dtype == E8M0:
        return torch.exp2(scales.float() - 127)
    return scales.flatten().view(dtype).float().view(*scales.shape[:-1], -1)


def decode(codes: Tensor, code: str, scales: Tensor, dtype: torch.dtype, is_exact: bool = False) -> Tensor:
    """Dequantize a stack of matrices. Each matrix is divided evenly into one block for each of its fp32 `scales`.

    With `is_exact`, `dtype` represents the scales exactly, and the products are computed in it.
    """
    shape = (*codes.shape[:-1], codes.shape[-1] * 8 // BITS[code])
    if code in TABLE_CODES:
        values = _look_up(codes, code, dtype if is_exact and dtype.itemsize == 2 else torch.float32)
    elif (block := shape[-1] // scales.shape[-1]) in _BITSANDBYTES_BLOCKS:
        return _bitsandbytes_decode(codes, code, scales, block, dtype).view(shape)
    else:  # it takes no such block, so it gives the codes' own values
        ones = scales.new_ones(math.ceil(math.prod(shape) / NF4_BLOCK))
        values = _bitsandbytes_decode(codes, code, ones, NF4_BLOCK, torch.float32)
    experts, rows, columns = scales.shape
    blocks = values.view(experts, rows, shape[1] // rows, columns, -1)
    return blocks.mul_(scales.to(values.dtype)[:, :, None, :, None]).view(shape).to(dtype)


def encode_nf4(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize a matrix to NF4, and return the codes and the scales.

    bitsandbytes' blocks continue from one row into the next, so a scale may be repeated.
    """
    from bitsandbytes.functional import quantize_4bit

    codes, state = quantize_4bit(matrix.contiguous(), blocksize=NF4_BLOCK, quant_type="nf4")
    return codes.view(len(matrix), -1), scales_by_row(state.absmax, NF4_BLOCK, *matrix.shape)


def scales_by_row(absmax: Tensor, block: int, rows: int, columns: int) -> Tensor:
    """Return bitsandbytes' scales by row, repeated for the largest block size that does not cross a row's end."""
    size = math.gcd(block, columns)
    return absmax.repeat_interleave(block // size)[: rows * columns // size].view(rows, -1)


def encode_fp8(matrix: Tensor, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Quantize a matrix to FP8, and return the codes and the scales.

    Each block's largest magnitude maps to e4m3's largest value.
    """
    blocks, limits = (
        matrix.float().reshape(-1, block[0], matrix.shape[1] // block[1], block[1]),
        torch.finfo(FLOAT8["e4m3"]),
    )
    scales = (blocks.abs().amax(dim=(1, 3), keepdim=True) / limits.max).clamp(min=torch.finfo(torch.float32).tiny)
    codes = (blocks / scales).clamp_(limits.min, limits.max).to(FLOAT8["e4m3"])
    return codes.view(torch.uint8).reshape(matrix.shape), scales[:, 0, :, 0]


def decode_values(codes: Tensor, code: str) -> Tensor:
    """Return the fp32 values of a matrix of codes, with no scale."""
    ones = torch.ones(1, len(codes), 1, dtype=torch.float32, device=codes.device)
    return decode(codes.contiguous()[None], code, ones, torch.float32)[0]


def code_values(code: str) -> Tensor:
    """Return the value of each of the 16 codes of a 4-bit format."""
    in_both_halves = torch.arange(16, dtype=torch.uint8, device="cpu") * 17
    return decode_values(in_both_halves[None], code)[0, ::2]


def encode_values(values: Tensor, code: str) -> Tensor:
    """Return the bytes for a matrix of fp32 values, each of which is one of the code's own, up to fp32's rounding."""
    if code in FLOAT8:
        return values.to(FLOAT8[code]).view(torch.uint8)
    nibbles = _nibbles_by_step(code, values.device).index_select(0, _step_of(values, code).flatten())
    first, second = nibbles.view(len(values), -1, 2).unbind(2)
    return first | second << 4 if code in TABLE_CODES else first << 4 | second


def _step_of(values: Tensor, code: str) -> Tensor:
    """Return a number from 0 to 1024 that tells the values of a 4-bit format apart."""
    return (values * (64 if code in TABLE_CODES else 512)).round_().add_(512).int()


@functools.cache
def _nibbles_by_step(code: str, device: torch.device) -> Tensor:
    table = torch.zeros(1025, dtype=torch.uint8, device="cpu")
    for nibble, step in reversed(list(enumerate(_step_of(code_values(code), code)))):  # a zero gets its first code
        table[step] = nibble
    return table.to(device)


def _look_up(codes: Tensor, code: str, dtype: torch.dtype) -> Tensor:
    return _table(code, dtype, codes.device).index_select(0, codes.flatten().int()).view(dtype)


@functools.cache
def _table(code: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a lookup table with each byte's decoded values, packed as one integer.

    If a byte holds two codes, the first is in its lower half.
    """
    every = torch.arange(256, device="cpu")
    if code in FLOAT8:
        values = every.to(torch.uint8).view(FLOAT8[code]).to(dtype)[:, None]
    else:
        nibbles = torch.tensor(_NIBBLES[code], dtype=dtype, device="cpu")
        values = torch.stack([nibbles[every & 15], nibbles[every >> 4]], dim=1)
    return values.view(_INTEGERS[values[0].nbytes]).flatten().to(device)


def _bitsandbytes_decode(codes: Tensor, code: str, scales: Tensor, block: int, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_4bit

    # Its CPU kernel wants rows that are whole blocks, or else one row.
    count = 2 * codes.numel()
    shape = torch.Size((count // block, block) if count % block == 0 else (1, count))
    state = QuantState(scales.flatten().contiguous(), shape, blocksize=block, quant_type=code, dtype=dtype)
    return dequantize_4bit(codes.reshape(-1, 1), state).flatten()
