"""Frozen weights in 4 or 8 bits.

Every format is represented in the same way: a code for each weight, a scale for each block of weights, and maybe one
more for each row. A weight is its code's value times its scales, rounded to the format's dtype.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from moe_kernels import codecs, fused

# The most weights that a GPU holds dequantized at a time, unless one expert has more.
MOST_DEQUANTIZED = 2**27


@dataclass(frozen=True)
class WeightFormat:
    code: str  # one of `codecs.BITS`
    block: tuple[int, int]  # the rows and the columns that share a scale. They divide the matrix's.
    scale_dtype: torch.dtype
    dtype: torch.dtype = torch.bfloat16  # of the dequantized weights
    has_row_scales: bool = False  # in fp32. They hold NVFP4's scale of a whole matrix.
    name: str = dataclasses.field(init=False, repr=False)  # for a custom operation, which takes no objects

    def __post_init__(self) -> None:
        parts = self.code, *self.block, self.scale_dtype, self.dtype, self.has_row_scales
        object.__setattr__(self, "name", " ".join(str(part).removeprefix("torch.") for part in parts))

    @classmethod
    @functools.cache
    def parse(cls, name: str) -> "WeightFormat":
        code, rows, columns, scale_dtype, dtype, has_row_scales = name.split()
        dtypes = getattr(torch, scale_dtype), getattr(torch, dtype)
        return cls(code, (int(rows), int(columns)), *dtypes, has_row_scales == "True")

    @property
    def codes_per_byte(self) -> int:
        return 8 // codecs.BITS[self.code]

    @property
    def title(self) -> str:
        """The format's common name, such as "MXFP4"."""
        if self.code == "e2m1":
            return "NVFP4" if self.has_row_scales else "MXFP4"
        return "FP8" if self.codes_per_byte == 1 else self.code.upper()

    def dividing(self, rows: int, columns: int) -> "WeightFormat":
        """Return the format with the largest block that divides both its own block and these sizes.

        The new format's scales are this format's, repeated.
        """
        return dataclasses.replace(self, block=(math.gcd(self.block[0], rows), math.gcd(self.block[1], columns)))

    def byte_shapes(self, outputs: int, inputs: int) -> dict[str, tuple[int, int]]:
        """Return the shapes, in bytes, of one matrix's codes and scales."""
        shapes = {
            "codes": (outputs, inputs // self.codes_per_byte),
            "scales": (outputs // self.block[0], inputs // self.block[1] * self.scale_dtype.itemsize),
        }
        return shapes | ({"row_scales": (outputs, torch.float32.itemsize)} if self.has_row_scales else {})


@dataclass(frozen=True)
class QuantizedWeight:
    """A quantized weight [E, out, in]. Its parts are stored as bytes, so that no mixed-precision policy casts them."""

    format: WeightFormat
    codes: Tensor  # [E, out, in], or [E, out, in / 2]
    scales: Tensor  # [E, out / rows, in / columns * bytes of a scale]
    row_scales: Tensor | None = None  # [E, out, 4]
    transposed: bool = False  # it stands for [E, in, out]

    @classmethod
    def from_parts(cls, form: WeightFormat, parts: Mapping[str, Tensor], transposed: bool = False) -> "QuantizedWeight":
        return cls(form, parts["codes"], parts["scales"], parts.get("row_scales"), transposed)

    @property
    def shape(self) -> tuple[int, int, int]:
        experts, outputs, inputs = *self.codes.shape[:2], self.codes.shape[2] * self.format.codes_per_byte
        return (experts, inputs, outputs) if self.transposed else (experts, outputs, inputs)

    @property
    def mT(self) -> "QuantizedWeight":
        return dataclasses.replace(self, transposed=not self.transposed)

    def parts(self) -> dict[str, Tensor]:
        found = {"codes": self.codes, "scales": self.scales}
        return found if self.row_scales is None else {**found, "row_scales": self.row_scales}

    def select(self, experts: slice) -> "QuantizedWeight":
        return self._with({name: part[experts] for name, part in self.parts().items()})

    def to(self, device: torch.device) -> "QuantizedWeight":
        return self._with({name: part.to(device) for name, part in self.parts().items()})

    def with_block(self, block: tuple[int, int]) -> "QuantizedWeight":
        """Return the same weights with a scale for each smaller `block`, which must divide the format's block."""
        form = self.format
        scales = self.scales.unflatten(2, (-1, form.scale_dtype.itemsize))
        scales = scales.repeat_interleave(form.block[0] // block[0], 1).repeat_interleave(form.block[1] // block[1], 2)
        return dataclasses.replace(self, format=dataclasses.replace(form, block=block), scales=scales.flatten(2))

    def chunks(self) -> Iterator[slice]:
        """Return slices of the experts, of about equal length, that are small enough to dequantize at once."""
        experts, rows, columns = self.shape
        count = math.ceil(experts / max(MOST_DEQUANTIZED // (rows * columns), 1))
        size = math.ceil(experts / count)
        return (slice(first, min(first + size, experts)) for first in range(0, experts, size))

    def dequantize(self, dtype: torch.dtype, plainly: bool = False) -> Tensor:
        """Return the weights in `dtype`. With `plainly`, use plain torch, as a reference for our Triton kernel must."""
        if not plainly and self.format.code in codecs.TABLE_CODES and fused.fuses(self.codes):
            from moe_kernels.triton_kernels.dequantize import dequantize

            weights = dequantize(self, dtype)
        else:
            weights = self._decode().to(dtype)
        return weights.mT if self.transposed else weights

    def _decode(self) -> Tensor:
        form = self.format
        scales = codecs.scale_values(self.scales, form.scale_dtype)
        if self.row_scales is not None:
            scales = scales * self.row_scales.view(torch.float32)
        # In 16 bits a product has the one rounding that it has in fp32, if both its factors are exact there.
        is_power_of_two = form.scale_dtype == codecs.E8M0 and form.dtype == torch.bfloat16
        is_exact = self.row_scales is None and (is_power_of_two or form.scale_dtype == form.dtype)
        return codecs.decode(self.codes, form.code, scales, form.dtype, is_exact)

    def _with(self, parts: dict[str, Tensor]) -> "QuantizedWeight":
        return self.from_parts(self.format, parts, self.transposed)


def format_of(method: str, outputs: int, inputs: int, dtype: torch.dtype) -> WeightFormat:
    """Return the format that the method "nf4" or "fp8" gives a matrix of this size and dtype.

    An NF4 scale is the magnitude of one of the weights, so the weights' dtype represents it exactly.
    """
    if method == "nf4":
        return WeightFormat("nf4", (1, codecs.NF4_BLOCK), dtype, dtype).dividing(outputs, inputs)
    return WeightFormat("e4m3", codecs.FP8_BLOCK, torch.float32, dtype).dividing(outputs, inputs)


def quantize(matrix: Tensor, method: str, transposed: bool = False) -> QuantizedWeight:
    """Quantize one expert's weight on its device, as a stack of one. `matrix` is [out, in] unless `transposed`."""
    matrix = matrix.T if transposed else matrix
    form = format_of(method, matrix.shape[0], matrix.shape[1], matrix.dtype)
    codes, scales = codecs.encode_nf4(matrix) if method == "nf4" else codecs.encode_fp8(matrix, form.block)
    return QuantizedWeight(form, codes[None], as_bytes(scales.to(form.scale_dtype))[None], None, transposed)


def as_bytes(tensor: Tensor) -> Tensor:
    """Return a copy of the tensor as bytes. It is flattened first, as a dimension of size 1 has an arbitrary stride."""
    flat = tensor.clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(torch.uint8).view(*tensor.shape[:-1], tensor.shape[-1] * tensor.itemsize)
