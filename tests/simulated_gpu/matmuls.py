"""Matmuls as a GPU has them: 16-bit inputs with fp32 sums, and `grouped_mm` with its contract."""

import functools
import itertools

import torch

from tests.simulated_gpu.native import require, stand_in, state

aten = torch.ops.aten
_ALIGNMENT = 16  # bytes, for the copy engine that feeds the kernel
_MOST_GROUPS = 1023
# On sm90, torch takes the first of these where a group's rows or columns are no more than this, and else the second.
_SMALL_SIDE = 128
launched_tiles = set()


def install():
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        packet = getattr(aten, name)
        stand_in(packet.default, functools.partial(_matmul, packet.default))
        stand_in(packet.out, functools.partial(_matmul, packet.default))
    stand_in(aten.addmm_.default, lambda total, *args, **kwargs: _matmul(aten.addmm, total, *args, **kwargs, out=total))
    stand_in(aten.addmm.dtype_out, _matmul_into_fp32)
    stand_in(aten._grouped_mm.default, _grouped_mm)


def _widened(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _matmul(operator, *tensors, out=None, **scalars):
    """It is faster too, on a CPU with no 16-bit instructions."""
    dtypes = {tensor.dtype for tensor in (*tensors, *([] if out is None else [out]))}
    require(len(dtypes) == 1, f"Expected the matrices to have the same dtype, but got {dtypes}")
    require(tensors[0].is_floating_point(), f"CUDA has no matmul for {tensors[0].dtype}")
    product = operator(*map(_widened, tensors), **scalars).to(tensors[0].dtype)
    return product if out is None else out.resize_(product.shape).copy_(product)


def _matmul_into_fp32(total, left, right, out_dtype, *, out, **scalars):
    require(left.dtype == right.dtype, "addmm: the matrices must have the same dtype")
    require(total.dtype == out.dtype == out_dtype == torch.float32, "addmm: only an fp32 result is simulated")
    return out.copy_(aten.addmm(total, left.float(), right.float(), **scalars))


def _is_row_major(matrix):
    """Refuse a layout that the kernel cannot read."""
    *_, rows, columns = matrix.shape
    *_, row_stride, column_stride = matrix.stride()
    require(matrix.data_ptr() % _ALIGNMENT == 0, "grouped_mm: expected data_ptr to be aligned to 16 bytes")
    column_major = row_stride == 1 and column_stride >= max(1, rows)
    row_major = not column_major and column_stride == 1 and row_stride >= max(1, columns)
    require(row_major or column_major, f"grouped_mm: invalid strides {matrix.stride()} for sizes {matrix.shape}")
    stride = row_stride if row_major else column_stride
    require(stride * matrix.itemsize % _ALIGNMENT == 0, "grouped_mm: strides should be multiple of 16 bytes")
    return row_major


def _grouped_mm(left, right, offs=None, bias=None, out_dtype=None):
    """[P, K] x [E, K, N] gives [P, N], and [M, P] x [P, N] gives [E, M, N]. `offs` ends each group's share of P."""
    require(left.ndim == 2 and offs is not None and bias is None, "grouped_mm: only an MoE's two forms are simulated")
    require(left.dtype == right.dtype == (out_dtype or left.dtype), "grouped_mm: the dtypes must match")
    require(offs.ndim == 1 and offs.dtype == torch.int32, "grouped_mm: offsets have to be int32")
    require(right.ndim == 2 or len(right) == len(offs), "grouped_mm: matrix batch sizes have to match")
    left_row_major, right_row_major = _is_row_major(left), _is_row_major(right)
    spans = list(itertools.pairwise([0, *offs.tolist()]))
    require(all(start <= stop for start, stop in spans), "grouped_mm: offsets must not fall")
    require(spans[-1][1] <= left.shape[right.ndim == 2], "grouped_mm: an offset is past the end")

    major, columns = torch.cuda.get_device_capability()[0], right.shape[-1]
    native = major in (9, 10) and left.dtype == torch.bfloat16
    alignment = _ALIGNMENT // left.itemsize
    if native:
        require(len(spans) <= _MOST_GROUPS and offs.is_contiguous(), "grouped_mm: too many groups, or strided offsets")
        ragged_is_contiguous = (left_row_major or not right_row_major) if right.ndim == 2 else not left_row_major
        aligned = all(start % alignment == 0 for start, _ in spans)
        require(aligned or not ragged_is_contiguous, "grouped_mm: a group must start at a multiple of 16 bytes")
        rows = len(left) if right.ndim == 2 else len(left) // len(spans)
        launched_tiles.add((right.ndim, "small" if min(rows, columns) <= _SMALL_SIDE else "large"))
    else:
        state.host_syncs += 1  # torch reads the offsets, and loops over the groups

    shape = (len(spans), len(left)) if right.ndim == 2 else (len(left),)
    # Rows past the last offset stay unwritten, and on sm100 so does the product of an empty group.
    out = left.new_full((*shape, columns + -columns % alignment), torch.nan)[..., :columns]
    for group, (start, stop) in enumerate(spans):
        if right.ndim == 3:
            out[start:stop] = left[start:stop].float() @ right[group].float()
        elif stop > start or not (native and major == 10):
            out[group] = left[:, start:stop].float() @ right[start:stop].float()
    return out.detach()
