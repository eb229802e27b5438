"""The grouped matmuls. Rows are sorted by expert, and `ends` says where each expert's rows end.

A program loops over tiles with the grid's stride, so one kernel serves a persistent grid and one program a tile. Where
`index` is given, row i of the input is `source[index[i]]`: the gather is part of the load. Where `thin` is given,
`thin @ factors[e]` joins the same accumulator, which is LoRA's second product, and so does a `bias`. The rows of
`source` are `STRIDE` apart, or it is a descriptor. Where `scales` are given, `stack` is quantized, and each tile is
decoded as it is loaded.
"""

import triton
import triton.language as tl

from moe_kernels.triton_kernels import tiles


@triton.jit
def project(
    out,
    source,
    index,
    stack,
    scales,
    row_scales,
    thin,
    factors,
    bias,
    weight,
    scale,
    ends,
    E: tl.constexpr,
    E_PADDED: tl.constexpr,
    STRIDE: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    R: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    FACTORS_TRANSPOSED: tl.constexpr,
    DESCRIPTOR: tl.constexpr,
    FORMAT: tl.constexpr,
    CONTINUES: tl.constexpr,
    FLATTEN: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """Compute `out = scale * weight * (source @ stack[e] + thin @ factors[e] + bias[e])`."""
    COLUMN_TILES: tl.constexpr = (N + BN - 1) // BN
    start, stop, counts = tiles.count_row_tiles(ends, E, E_PADDED, BM, CONTINUES)
    for tile in tl.range(tl.program_id(0), tl.sum(counts) * COLUMN_TILES, tl.num_programs(0), flatten=FLATTEN):
        expert, first_row, end, column = tiles.locate(tile, start, stop, counts, COLUMN_TILES, E_PADDED, BM)
        rows, mask = tiles.row_numbers(first_row, end, BM)
        n, read = column * BN, tiles.gathered(index, rows, mask)
        total = tl.zeros((BM, BN), tl.float32)
        total = tiles.accumulate(
            total,
            source,
            first_row,
            read,
            mask,
            stack,
            scales,
            row_scales,
            expert,
            n,
            STRIDE,
            K,
            N,
            BK,
            BN,
            TRANSPOSED,
            DESCRIPTOR,
            FORMAT,
            PRECISION,
        )
        total = tiles.add_small_terms(
            total, thin, factors, bias, rows, mask, expert, n, R, N, BN, FACTORS_TRANSPOSED, PRECISION
        )
        rows, mask = tiles.row_numbers(first_row, end, BM)  # anew, so that they take no registers in the loop above
        if scale is not None:
            total *= scale
        if weight is not None:
            total *= tl.load(weight + rows, mask=mask, other=0.0)[:, None]
        if BN > 128:  # a half at a time passes through shared memory, beside the next tile's buffers
            parts = tiles.halves(total)
            for half in tl.static_range(2):
                first = n + half * (BN // 2)
                tiles.store_rows(out, parts[half], rows, tiles.part_mask(mask, first, N), first, N, N, BN // 2)
        else:
            tiles.store_rows(out, total, rows, mask, n, N, N, BN)


@triton.jit
def project_up(
    hidden,
    pre,
    source,
    index,
    stack,
    scales,
    row_scales,
    thin,
    factors,
    bias,
    ends,
    E: tl.constexpr,
    E_PADDED: tl.constexpr,
    STRIDE: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    R: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    FACTORS_TRANSPOSED: tl.constexpr,
    DESCRIPTOR: tl.constexpr,
    FORMAT: tl.constexpr,
    CONTINUES: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """Compute a tile of the gate and the matching tile of up in one pass over the rows, and then their activation."""
    COLUMN_TILES: tl.constexpr = (N + BN - 1) // BN
    start, stop, counts = tiles.count_row_tiles(ends, E, E_PADDED, BM, CONTINUES)
    for tile in range(tl.program_id(0), tl.sum(counts) * COLUMN_TILES, tl.num_programs(0)):
        expert, first_row, end, column = tiles.locate(tile, start, stop, counts, COLUMN_TILES, E_PADDED, BM)
        rows, mask = tiles.row_numbers(first_row, end, BM)
        n, read = column * BN, tiles.gathered(index, rows, mask)
        if INTERLEAVED:
            both = tl.zeros((BM, 2 * BN), tl.float32)
            both = tiles.accumulate(
                both,
                source,
                first_row,
                read,
                mask,
                stack,
                scales,
                row_scales,
                expert,
                2 * n,
                STRIDE,
                K,
                2 * N,
                BK,
                2 * BN,
                TRANSPOSED,
                DESCRIPTOR,
                FORMAT,
                PRECISION,
            )
            both = tiles.add_small_terms(
                both, thin, factors, bias, rows, mask, expert, 2 * n, R, 2 * N, 2 * BN, FACTORS_TRANSPOSED, PRECISION
            )
            gate, up = tl.split(both.reshape(BM, BN, 2))
        else:
            if DESCRIPTOR and TRANSPOSED:  # the stack is described as [2E, N, K], and one wide matmul does both
                both = tl.zeros((BM, 2 * BN), tl.float32)
                for k in range(0, K, BK):
                    left = tiles.load_operand(source, first_row, read, mask, k, STRIDE, K, BK)
                    right = stack.load([2 * expert, n, k]).reshape(2 * BN, BK).T
                    both = tl.dot(left, right, both, input_precision=PRECISION)
                gate, up = tiles.halves(both)
            else:
                gate, up = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
                for k in range(0, K, BK):
                    left = tiles.load_operand(source, first_row, read, mask, k, STRIDE, K, BK)
                    gates = tiles.load_matrix(
                        stack, scales, row_scales, expert, k, n, K, 2 * N, BK, BN, TRANSPOSED, DESCRIPTOR, FORMAT
                    )
                    ups = tiles.load_matrix(
                        stack, scales, row_scales, expert, k, N + n, K, 2 * N, BK, BN, TRANSPOSED, DESCRIPTOR, FORMAT
                    )
                    gate = tl.dot(left, gates.to(left.dtype), gate, input_precision=PRECISION)
                    up = tl.dot(left, ups.to(left.dtype), up, input_precision=PRECISION)
            gate = tiles.add_small_terms(
                gate, thin, factors, bias, rows, mask, expert, n, R, 2 * N, BN, FACTORS_TRANSPOSED, PRECISION
            )
            up = tiles.add_small_terms(
                up, thin, factors, bias, rows, mask, expert, N + n, R, 2 * N, BN, FACTORS_TRANSPOSED, PRECISION
            )
        # Rounded first, so that the backward gets this very activation from what is saved.
        gate, up = gate.to(hidden.dtype.element_ty), up.to(hidden.dtype.element_ty)
        if pre is not None:
            tiles.store_gate_and_up(pre, gate, up, rows, mask, n, N, BN, INTERLEAVED)
        tiles.store_rows(hidden, tiles.activation(gate, up, ACTIVATION), rows, mask, n, N, N, BN)


@triton.jit
def project_down_backward(
    grad_pre,
    hidden,
    grad_weight,
    source,
    index,
    stack,
    scales,
    row_scales,
    thin,
    factors,
    pre,
    weight,
    ends,
    PART: tl.constexpr,
    E: tl.constexpr,
    E_PADDED: tl.constexpr,
    STRIDE: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    R: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    FACTORS_TRANSPOSED: tl.constexpr,
    DESCRIPTOR: tl.constexpr,
    FORMAT: tl.constexpr,
    CONTINUES: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """Compute `grad @ W_down` without storing it: the epilogue turns it into both gradients.

    `grad_weight` gets a column for each PART columns, for the caller to sum.
    """
    COLUMN_TILES: tl.constexpr = (N + BN - 1) // BN
    start, stop, counts = tiles.count_row_tiles(ends, E, E_PADDED, BM, CONTINUES)
    for tile in range(tl.program_id(0), tl.sum(counts) * COLUMN_TILES, tl.num_programs(0)):
        expert, first_row, end, column = tiles.locate(tile, start, stop, counts, COLUMN_TILES, E_PADDED, BM)
        rows, mask = tiles.row_numbers(first_row, end, BM)
        n, read = column * BN, tiles.gathered(index, rows, mask)
        total = tl.zeros((BM, BN), tl.float32)
        total = tiles.accumulate(
            total,
            source,
            first_row,
            read,
            mask,
            stack,
            scales,
            row_scales,
            expert,
            n,
            STRIDE,
            K,
            N,
            BK,
            BN,
            TRANSPOSED,
            DESCRIPTOR,
            FORMAT,
            PRECISION,
        )
        total = tiles.add_small_terms(
            total, thin, factors, None, rows, mask, expert, n, R, N, BN, FACTORS_TRANSPOSED, PRECISION
        )
        tiles.gate_backward_in_parts(
            total, pre, weight, hidden, grad_pre, grad_weight, rows, mask, n, N, BN, PART, ACTIVATION, INTERLEAVED
        )


@triton.jit
def outer(
    out,
    left,
    index,
    right,
    ends,
    chunks,
    LEFT_STRIDE: tl.constexpr,
    RIGHT_STRIDE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ADD: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """Compute a weight's gradient, `out[e] = left.T @ right` over expert e's rows. It is zero if e has no rows.

    `index` gathers the rows of `left`. With TRANSPOSED, `out` is stored as [E, N, M]. `ends` has E entries for each of
    the `chunks`, and an expert has rows in each chunk. `chunks=None` means one chunk, and compiles without the loop
    over chunks.
    """
    COLUMN_TILES: tl.constexpr = (N + BN - 1) // BN
    expert, m, n = tl.program_id(1), tl.program_id(0) // COLUMN_TILES * BM, tl.program_id(0) % COLUMN_TILES * BN
    if ADD and chunks is None:  # noqa: SIM102
        if tl.load(ends + expert - 1, mask=expert > 0, other=0) == tl.load(ends + expert):
            return
    total = tl.zeros((BM, BN), tl.float32)
    for chunk in range(1 if chunks is None else chunks):
        run = chunk * tl.num_programs(1) + expert
        start, stop = tl.load(ends + run - 1, mask=run > 0, other=0), tl.load(ends + run)
        for first in range(start, stop, BK):
            rows, mask = tiles.row_numbers(first, stop, BK)
            lefts = tiles.load_rows(left, tiles.gathered(index, rows, mask), mask, m, LEFT_STRIDE, M, BM)
            # A descriptor also brings the next expert's first rows, which meet the zeros of `lefts`. If those rows are
            # not finite they spoil this expert's gradient too, in a step that is skipped in any case.
            rights = tiles.load_operand(right, first, rows, mask, n, RIGHT_STRIDE, N, BN)
            total = tl.dot(lefts.T, rights, total, input_precision=PRECISION)
    if TRANSPOSED:
        tiles.store_matrix(out, total.T, expert, n, m, N, M, BM, ADD)
    else:
        tiles.store_matrix(out, total, expert, m, n, M, N, BN, ADD)
