"""How releases store a quantized tensor: its keys, and from their headers its shape and its format.

release                    codes                       scales
block-FP8                  weight, F8                  weight_scale_inv, weight_scale or scale
GPT-OSS's MXFP4            _blocks, U8                 _scales, U8
DeepSeek-V4's FP4          weight, I8                  scale, E8M0
compressed-tensors' INT4   weight_packed, I32          weight_scale, floats
  its MXFP4                weight_packed, U8           weight_scale, U8
  its NVFP4                weight_packed, U8           weight_scale, E4M3, over weight_global_scale
ModelOpt's NVFP4           weight, U8                  weight_scale, E4M3, times weight_scale_2
  its MXFP4 and MXFP8      weight, U8 or F8            weight_scale, U8
  its FP8                  weight, F8                  weight_scale: one, one a row, or [rows, 1, columns, 1]
  its fused experts        down_proj, [E, in, out]     down_proj_weight_scale, transposed alike
fused and packed           down_proj_packed            down_proj_scale, over down_proj_global_scale
bitsandbytes' 4 bits       weight, in one column       weight.absmax, which may be quantized itself

The number of scales does not tell the block: 192 rows with two scales may be blocks of 96, or of 128 and 64. So the
block is the one that the config states, and a tensor that does not fit it is refused.
"""

import contextlib
import functools
import json
import math
import re
from collections.abc import Collection, Hashable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from moe_kernels.codecs import E8M0, scales_by_row
from moe_kernels.quantized import QuantizedWeight, WeightFormat, as_bytes
from moe_parallel.errors import either
from moe_parallel.pretrained.quantized.config import MXFP4, NVFP4, Block

# Of the activations and the KV cache, which are not quantized here.
OTHER_SCALES = ("activation_scale", "input_scale", "input_global_scale", ".k_scale", ".v_scale")
FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64}
STORED_DTYPES = FLOATS | {"U8": torch.uint8, "I8": torch.int8, "I32": torch.int32, "I64": torch.int64}
STORED_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": E8M0}

_FP8_CODES = {"F8_E4M3": "e4m3", "F8_E5M2": "e5m2"}
_SCALE_DTYPES = FLOATS | {"U8": E8M0, "F8_E8M0": E8M0, "F8_E4M3": torch.float8_e4m3fn}
_ENDINGS = (
    *("_scale_2", "_global_scale", "_shape"),
    *(".quant_map", ".nested_absmax", ".nested_quant_map"),
)
# A tensor's own scales have been taken out of the index, so one of these is a part that we cannot apply.
_UNKNOWN_PART = re.compile(r"(?P<stem>.*(\.weight|_proj))_\w*(scale|zero|idx)\w*|(?P<module>.*\.)pre_quant_scale")
_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")


class Files(Hashable, Protocol):
    def header(self, key: str) -> tuple[tuple[int, ...], str]: ...

    def read_stored(self, key: str, index: Any = ()) -> Tensor: ...


@dataclass(frozen=True)
class QuantizedKeys:
    codes: str
    scales: str
    others: dict[str, str]  # by what each adds to the tensor's own key

    @property
    def all(self) -> list[str]:
        return [self.codes, self.scales, *self.others.values()]


class UnknownLayout(Exception):
    """A quantized tensor is stored in a layout that we cannot read. The message completes "The tensor ..."."""


def find_quantized(keys: Collection[str]) -> dict[str, QuantizedKeys]:
    """Return the stored keys of each quantized tensor, by the key that the tensor would have if stored as floats.

    Only the checkpoint's index is needed.
    """
    found = {}
    for key in keys:
        stem = re.sub(r"_blocks$|_packed$", "", key)
        scales = [stem + "_scales"] if key.endswith("_blocks") else [stem + "_scale_inv", stem + ".absmax"]
        if stem.endswith(".weight"):
            scales += [stem + "_scale", stem.removesuffix("weight") + "scale"]
        elif stem.endswith("_proj"):
            scales += [stem + "_scale", stem + "_weight_scale"]
        if scale := next((scale for scale in scales if scale in keys), None):
            start = stem + "_weight" if scale == stem + "_weight_scale" else stem
            others = {ending: start + ending for ending in (*_ENDINGS, *_STATES) if start + ending in keys}
            found[stem] = QuantizedKeys(key, scale, others)
    return found


def find_unknown_part(keys: Collection[str]) -> str | None:
    """Return a key that changes how another is decoded, in a way that we do not know, such as its zero points.

    The `keys` are a checkpoint's without the parts of `find_quantized`.
    """
    matches = filter(None, map(_UNKNOWN_PART.fullmatch, keys))
    return next((each[0] for each in matches if (each["stem"] or f"{each['module']}weight") in keys), None)


@dataclass(frozen=True)
class JointScales:
    """The scales of a matrix that was quantized together with another matrix, which stores some of those scales."""

    keys: tuple[str, ...]  # of the stored scales, whose rows are joined in this order
    rows: tuple[int, ...]  # for each block of the matrix's rows, the row that has its scales


@dataclass(frozen=True)
class QuantizedTensor:
    """A quantized matrix, or a stack of them. The last block of a row or a column may be incomplete."""

    keys: QuantizedKeys
    stack: tuple[int, ...]
    rows: int
    columns: int  # along which the codes are packed
    format: WeightFormat
    transposed: bool = False  # as floats, it has its columns first
    joint_scales: JointScales | None = None  # in place of its own
    columns_first: bool = False  # its codes and scales are stored transposed too
    stack_shares_scale: bool = False  # all of its matrices have one

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stack, self.columns, self.rows) if self.transposed else (*self.stack, self.rows, self.columns)

    @property
    def needs_bitsandbytes(self) -> bool:
        return self.keys.scales.endswith(".absmax")

    @property
    def has_own_scales(self) -> bool:
        """Whether each matrix's scales are stored plainly, so that one can change without moving other weights."""
        return not (self.needs_bitsandbytes or self.joint_scales or self.stack_shares_scale)

    def read(self, files: Files, number: int, rows: slice, block: tuple[int, int] | None = None) -> QuantizedWeight:
        """Read some rows of matrix `number`, as a stack of one. `block` must divide the rows and the format's block."""
        form = self.format.dividing(math.gcd(rows.start, rows.stop), self.columns)
        form = replace(form, block=block or form.block)
        matrix = (slice(number, number + 1),) if self.stack else ()
        if self.needs_bitsandbytes:
            codes = self.codes_in(files.read_stored(self.keys.codes))[number, rows]  # mapped, and not yet read
        elif self.columns_first:
            codes = files.read_stored(self.keys.codes, (*matrix, slice(None), rows)).mT
        else:
            codes = files.read_stored(self.keys.codes, (*matrix, rows))

        of_rows = torch.arange(rows.start, rows.stop, form.block[0]) // self.format.block[0]
        of_columns = torch.arange(0, self.columns, form.block[1]) // self.format.block[1]
        scales = as_bytes(self.read_scales(files, number)[..., None])[of_rows][:, of_columns].flatten(1)
        row_scales = None
        if self.overall_key:
            row_scales = as_bytes(self.row_scales_in(files.read_stored(self.overall_key), number)[None, rows])
        codes = as_bytes(codes).view(1, rows.stop - rows.start, -1)[:, :, : self.columns // form.codes_per_byte]
        return QuantizedWeight(form, codes, scales[None], row_scales)

    def read_scales(self, files: Files, number: int) -> Tensor:
        """Read the scale of each block of matrix `number`."""
        if self.needs_bitsandbytes:
            keys, count = (self.keys.scales, *self.keys.others.values()), math.prod(self.stack) * self.rows
            return _bitsandbytes_scales(files, keys, count, self.columns).unflatten(0, (-1, self.rows))[number]
        if joint := self.joint_scales:
            rows = [row for key in joint.keys for row in files.read_stored(key)]
            return torch.stack([rows[row] for row in joint.rows])
        matrix = (slice(number, number + 1),) if self.stack and not self.stack_shares_scale else ()
        return self.scales_in(files.read_stored(self.keys.scales, matrix))[0]

    @property
    def overall_key(self) -> str | None:
        """The key of NVFP4's scale of a whole matrix."""
        return self.keys.others.get("_scale_2") or self.keys.others.get("_global_scale")

    def codes_in(self, stored: Tensor) -> Tensor:
        """Return a view of all the stored codes as [matrices, rows, bytes]."""
        count, width = math.prod(self.stack), self.columns // self.format.codes_per_byte
        codes = stored.flatten().view(torch.uint8)
        return codes.view(count, width, -1).mT if self.columns_first else codes.view(count, self.rows, -1)[..., :width]

    def scales_in(self, stored: Tensor) -> Tensor:
        """Return a view of the stored scales of one or more matrices as [matrices, blocks down, blocks across]."""
        down, across = math.ceil(self.rows / self.format.block[0]), math.ceil(self.columns / self.format.block[1])
        return stored.view(-1, across, down).mT if self.columns_first else stored.view(-1, down, across)

    def row_scales_in(self, stored: Tensor, number: int) -> Tensor:
        """Return the factor that the tensor at `overall_key` gives each row of matrix `number`, as [rows, 1] in fp32.

        A fused matrix may have one for its gate and another for its up projection.
        """
        values = (
            stored.float().flatten() if stored.numel() == 1 else stored.float().view(*self.stack or [1], -1)[number]
        )
        values = values if "_scale_2" in self.keys.others else 1 / values
        return values.repeat_interleave(self.rows // len(values))[:, None]


@functools.lru_cache(maxsize=1)  # a stack is read a matrix at a time
def _bitsandbytes_scales(files: Files, keys: tuple[str, ...], rows: int, columns: int) -> Tensor:
    from bitsandbytes.functional import QuantState, dequantize_blockwise

    state = QuantState.from_dict({key: files.read_stored(key) for key in keys}, torch.device("cpu"))
    absmax = dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
    return scales_by_row(absmax.float(), state.blocksize, rows, columns)


def describe(files: Files, keys: QuantizedKeys, stated: Collection[Block]) -> QuantizedTensor:
    """Return the shape and the format of a quantized tensor, or raise `UnknownLayout`.

    A format whose values bf16 holds exactly is dequantized to bf16, and any other format to fp32.
    """
    if keys.scales.endswith(".absmax"):
        return _describe_bitsandbytes(files, keys)
    if keys.scales.endswith("_proj_weight_scale"):  # ModelOpt keeps the orientation of the model's own stack
        with contextlib.suppress(UnknownLayout):
            return _describe_scaled(files, keys, stated, columns_first=True)
    return _describe_scaled(files, keys, stated, columns_first=False)


def _describe_scaled(
    files: Files, keys: QuantizedKeys, stated: Collection[Block], columns_first: bool
) -> QuantizedTensor:
    (shape, dtype), (grid, scale_name) = files.header(keys.codes), files.header(keys.scales)
    is_gpt_oss = keys.codes.endswith("_blocks")
    if is_gpt_oss:
        if shape != (*grid, 16) or len(shape) != 4 or {dtype, scale_name} != {"U8"}:
            raise UnknownLayout("is not in MXFP4's layout")
        shape = (*shape[:2], 16 * shape[2])
    unfit = UnknownLayout(f"is stored as {dtype}, with no scales that fit it")
    code = _FP8_CODES.get(dtype) or {"U8": "e2m1", "I8": "e2m1", "I32": "int4"}.get(dtype)
    if code is None or scale_name not in _SCALE_DTYPES or len(shape) not in (2, 3):
        raise unfit

    scale_dtype, stack, (rows, columns) = _SCALE_DTYPES[scale_name], shape[:-2], shape[-2:]
    if columns_first:
        rows, columns = columns, rows
    if code == "int4":
        if "_shape" not in keys.others or columns_first:
            raise unfit
        columns = int(files.read_stored(keys.others["_shape"]).flatten()[-1])
        if math.ceil(columns / 8) != shape[-1] or columns % 2:
            raise UnknownLayout("has integers of another width than 4 bits")
    elif code == "e2m1":
        columns *= 2
        stated = [(MXFP4 if scale_dtype == E8M0 else NVFP4).block]
    block = _block_of(rows, columns, _counts_of(grid, stack, columns_first), stated)
    if block is None and code != "e2m1":
        blocks = f"blocks of {either(f'{n} x {m}' for n, m in sorted(stated))}" if stated else "no block size"
        raise UnknownLayout(
            f"{unfit}: it is {[rows, columns]} with {list(grid)} scales, and the config states {blocks}"
        )
    of_matrix = [key for ending, key in keys.others.items() if ending in ("_scale_2", "_global_scale")]
    is_mxfp4 = code == "e2m1" and scale_dtype == E8M0 and block == (1, 32)
    is_nvfp4 = code == "e2m1" and scale_dtype == torch.float8_e4m3fn and block == (1, 16) and len(of_matrix) == 1
    # Bytes with any other scales are integers of 8 bits, or in an order of their own.
    if block is None or (code == "e2m1" and not (is_mxfp4 or is_nvfp4)):
        raise unfit
    for overall in (files.header(key)[0] for key in of_matrix):
        if math.prod(overall) != 1 and not (stack and overall in (stack, (*stack, 1), (*stack, 2))):
            raise unfit
    form = WeightFormat(code, block, scale_dtype, torch.bfloat16 if is_mxfp4 else torch.float32, bool(of_matrix))
    shares = bool(stack) and math.prod(grid) == 1
    return QuantizedTensor(keys, stack, rows, columns, form, is_gpt_oss or columns_first, None, columns_first, shares)


def _describe_bitsandbytes(files: Files, keys: QuantizedKeys) -> QuantizedTensor:
    if not (key := next((keys.others[ending] for ending in _STATES if ending in keys.others), None)):
        raise UnknownLayout("has an absmax, and no quant_state")
    state = json.loads(files.read_stored(key).numpy().tobytes())
    *stack, rows, columns = state["shape"]
    if columns % 2:
        raise UnknownLayout("has rows that end within a byte")
    form = WeightFormat(state["quant_type"], (1, state["blocksize"]), torch.float32, torch.float32)
    return QuantizedTensor(keys, tuple(stack), rows, columns, form.dividing(rows, columns))


def describe_joint(
    files: Files, of_keys: QuantizedKeys, of_values: QuantizedKeys, sizes: tuple[int, int], block: Block
) -> tuple[QuantizedTensor, QuantizedTensor] | None:
    """Describe k_proj and v_proj if each head's keys and values were quantized as one matrix, as in MiMo-V2.

    `sizes` are a head's rows in each. The block that holds a head's last keys also holds its first values, and its
    scale is stored with k_proj. Return None if the scales are in another layout.
    """
    pair = of_keys, of_values
    (shape, dtype), scale_name = files.header(of_keys.codes), files.header(of_keys.scales)[1]
    if dtype not in _FP8_CODES or scale_name not in _SCALE_DTYPES or len(shape) != 2:
        return None
    heads, columns = shape[0] // sizes[0], shape[1]
    with_keys = math.ceil(sizes[0] / block[0])
    with_values = math.ceil(sum(sizes) / block[0]) - with_keys
    expected = [(heads * size, columns) for size in sizes]
    expected += [(heads * count, math.ceil(columns / block[1])) for count in (with_keys, with_values)]
    stored = [files.header(key)[0] for key in (of_keys.codes, of_values.codes, of_keys.scales, of_values.scales)]
    if stored != expected or heads * with_keys == math.ceil(shape[0] / block[0]):
        return None

    def scale_row(head: int, row: int) -> int:
        number = row // block[0]
        return (
            head * with_keys + number if number < with_keys else (heads - 1) * with_keys + head * with_values + number
        )

    height = math.gcd(block[0], *sizes)
    form = WeightFormat(_FP8_CODES[dtype], (height, block[1]), _SCALE_DTYPES[scale_name], torch.float32)

    def part(keys: QuantizedKeys, start: int, size: int) -> QuantizedTensor:
        rows = tuple(scale_row(head, row) for head in range(heads) for row in range(start, start + size, height))
        scales = JointScales(tuple(each.scales for each in pair), rows)
        return QuantizedTensor(keys, (), heads * size, columns, form, joint_scales=scales)

    return part(of_keys, 0, sizes[0]), part(of_values, *sizes)


def _counts_of(grid: tuple[int, ...], stack: tuple[int, ...], columns_first: bool) -> tuple[int, ...] | None:
    """Return how many blocks a matrix has down and across, from the shape of the stored scales."""
    if math.prod(grid) == 1:
        return 1, 1
    if grid[: len(stack)] != stack:
        return None
    own = grid[len(stack) :]
    own = own[::2] if own[1::2] == (1, 1) else own
    if len(own) < 2:  # one for each matrix, or for each of its outputs
        return (*own, 1, 1)[:2]
    return own[::-1] if columns_first else own


def _block_of(rows: int, columns: int, counts: tuple[int, ...] | None, stated: Collection[Block]) -> Block | None:
    """Return the block that gives these `counts` of scales, if there is exactly one."""
    # One scale for the matrix, or one for each row or column, can be read in only one way.
    for blocks in (stated, [(rows, columns), (1, columns), (rows, 1)]):
        fitting = [(n, m) for n, m in sorted(blocks) if (math.ceil(rows / n), math.ceil(columns / m)) == counts]
        if fitting:
            return fitting[0] if len({(min(n, rows), min(m, columns)) for n, m in fitting}) == 1 else None
    return None
