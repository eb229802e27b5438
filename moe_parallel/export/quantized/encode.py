"""Writing a fine-tuned matrix into the codes and the scales of a quantized tensor."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_kernels import WeightFormat, codecs
from moe_kernels.codecs import E8M0
from moe_parallel.export.rounding import Place, Rounder, grid_of, in_units
from moe_parallel.pretrained.quantized.config import Block
from moe_parallel.pretrained.quantized.tensors import Files, QuantizedTensor


def write_matrix(
    tensor: QuantizedTensor,
    stored: dict[str, Tensor],
    number: int,
    base: Tensor,
    tuned: Tensor,
    rounder: Rounder,
    source: Files | None,
) -> None:
    """Overwrite matrix `number` of the `stored` parts of `tensor` with the `tuned` weights.

    `base` and `tuned` are in fp32, with the orientation that the tensor has as floats. The `source` has the scales that
    are not the tensor's own.
    """
    form, device = tensor.format, rounder.device
    base, tuned = (base.T, tuned.T) if tensor.transposed else (base, tuned)
    codes = tensor.codes_in(stored[tensor.keys.codes])[number]
    if tensor.has_own_scales:
        scales = tensor.scales_in(stored[tensor.keys.scales])[number]
    else:
        assert source is not None
        scales = tensor.read_scales(source, number)
    overall = tensor.row_scales_in(stored[key], number) if (key := tensor.overall_key) else torch.ones(tensor.rows, 1)

    for rows in rounder.strips(tensor.rows, tensor.columns, form.block[0]):
        old, new, factor = (each[rows].to(device).contiguous() for each in (base, tuned, overall))
        of_strip = scales[rows.start // form.block[0] : -(-rows.stop // form.block[0])]
        values = (of_strip.view(E8M0) if form.scale_dtype == E8M0 else of_strip).float().to(device)
        if tensor.has_own_scales:
            values = fit_scales(new / factor, values, form)
            of_strip.copy_(values.cpu().to(form.scale_dtype).view(of_strip.dtype))
        each_scale = _spread(values, form.block, new) * factor
        rounded = rounder.round(
            Place(f"{tensor.keys.codes} {number}", rows.start), old, new, grid_of(form.code), each_scale
        )
        codes[rows] = _changed_codes(codes[rows].to(device), rounded, form.code)


def fit_scales(weights: Tensor, scales: Tensor, form: WeightFormat) -> Tensor:
    """Return the blocks' `scales`, with a new scale wherever that causes less error than clipping the weights.

    A new scale moves every weight of its block off its value, so a small excess is cheaper to clip.
    """
    grid, block = grid_of(form.code), form.block

    def squared_error(candidates: Tensor) -> Tensor:
        each = _spread(candidates, block, weights)
        rounded = grid.nearest(in_units(weights, each, grid)).values
        return _by_block(rounded.mul_(each).sub_(weights).square_(), block, torch.sum)

    highest, lowest = _by_block(weights, block, torch.amax), _by_block(weights, block, torch.amin)
    clips = (highest > scales * grid.highest) | (lowest < scales * grid.lowest)
    if not clips.any():
        return scales
    fitting = torch.maximum(highest, -lowest) / ((grid.highest - grid.lowest) / 2)
    if form.scale_dtype == E8M0:  # the power of two below clips a little, and is twice as fine
        above = fitting.log2().ceil().clamp(-126, 127).exp2()
        candidates = [above, above / 2]
    else:
        candidates = [fitting.clamp(max=torch.finfo(form.scale_dtype).max).to(form.scale_dtype).float()]
    least = squared_error(scales)
    for candidate in candidates:
        error = squared_error(candidate)
        is_better = clips & (error < least)
        scales, least = candidate.where(is_better, scales), error.where(is_better, least)
    return scales


def _changed_codes(before: Tensor, values: Tensor, code: str) -> Tensor:
    """Return the bytes for these `values`. A zero that stays a zero keeps its code, and so its sign."""
    codes = codecs.encode_values(values, code)
    if code == "int4":
        return codes
    stays = codecs.decode_values(before, code) == values
    return before.where(stays.view(len(values), before.shape[1], -1).all(2), codes)


def _by_block(values: Tensor, block: Block, reduce: Callable[..., Tensor]) -> Tensor:
    """Reduce each block of a matrix to one value. An incomplete block is padded with zeros."""
    height, width = (min(size, most) for size, most in zip(block, values.shape, strict=True))
    if any(padding := (0, -values.shape[1] % width, 0, -len(values) % height)):
        values = F.pad(values, padding)
    return reduce(values.view(len(values) // height, height, -1, width), dim=(1, 3))


def _spread(by_block: Tensor, block: Block, like: Tensor) -> Tensor:
    """Broadcast each block's value to all of the block's weights."""
    down, across = by_block.shape
    height, width = (min(size, most) for size, most in zip(block, like.shape, strict=True))
    spread = by_block[:, None, :, None].expand(down, height, across, width).reshape(down * height, across * width)
    return spread[: len(like), : like.shape[1]]
