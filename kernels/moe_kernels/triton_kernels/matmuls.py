"""The grouped matmuls. Rows are sorted by expert, and `ends` says where each expert's stop.

A program loops over tiles with the grid's stride, so one kernel serves a persistent grid and one program a tile. Where
`index` is given, row i of the input is `source[index[i]]`: the gather is part of the load. Where `thin` is given,
`thin @ factors[e]` joins the same accumulator, which is LoRA's second product.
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
    thin,
    factors,
    weight,
    ends,
    E: tl.constexpr,
    E_PADDED: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    R: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DESCRIPTOR: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """out = weight * (source @ stack[e] + thin @ factors[e])"""
    COLUMN_TILES: tl.constexpr = (N + BN - 1) // BN
    start, stop, counts = tiles.count_row_tiles(ends, E, E_PADDED, BM)
    for tile in range(tl.program_id(0), tl.sum(counts) * COLUMN_TILES, tl.num_programs(0)):
        expert, rows, mask, column = tiles.locate(tile, start, stop, counts, COLUMN_TILES, E_PADDED, BM)
        n, read = column * BN, tiles.gathered(index, rows, mask)
        total = tl.zeros((BM, BN), tl.float32)
        total = tiles.accumulate(
            total, source, read, mask, stack, expert, n, K, N, BK, BN, TRANSPOSED, DESCRIPTOR, PRECISION
        )
        if thin is not None:
            total = tiles.accumulate(
                total, thin, rows, mask, factors, expert, n, R, N, 16, BN, TRANSPOSED, False, PRECISION
            )
        if weight is not None:
            total *= tl.load(weight + rows, mask=mask, other=0.0)[:, None]
        tiles.store_rows(out, total, rows, mask, n, N, N, BN)


@triton.jit
def project_up(
    hidden,
    pre,
    source,
    index,
    stack,
    thin,
    factors,
    ends,
    E: tl.constexpr,
    E_PADDED: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    R: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DESCRIPTOR: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """A tile of the gate and the matching tile of up, from one pass over the rows, and the activation of the two."""
    COLUMN_TILES: tl.constexpr = (N + BN - 1) // BN
    start, stop, counts = tiles.count_row_tiles(ends, E, E_PADDED, BM)
    for tile in range(tl.program_id(0), tl.sum(counts) * COLUMN_TILES, tl.num_programs(0)):
        expert, rows, mask, column = tiles.locate(tile, start, stop, counts, COLUMN_TILES, E_PADDED, BM)
        n, read = column * BN, tiles.gathered(index, rows, mask)
        gate, up = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BN), tl.float32)
        for k in range(0, K, BK):
            left = tiles.load_rows(source, read, mask, k, K, K, BK)
            gates = tiles.load_matrix(stack, expert, k, n, K, 2 * N, BK, BN, TRANSPOSED, DESCRIPTOR)
            ups = tiles.load_matrix(stack, expert, k, N + n, K, 2 * N, BK, BN, TRANSPOSED, DESCRIPTOR)
            gate = tl.dot(left, gates, gate, input_precision=PRECISION)
            up = tl.dot(left, ups, up, input_precision=PRECISION)
        if thin is not None:
            gate = tiles.accumulate(
                gate, thin, rows, mask, factors, expert, n, R, 2 * N, 16, BN, True, False, PRECISION
            )
            up = tiles.accumulate(
                up, thin, rows, mask, factors, expert, N + n, R, 2 * N, 16, BN, True, False, PRECISION
            )
        # Rounded first, so that the backward gets this very activation from what is saved.
        gate, up = gate.to(hidden.dtype.element_ty), up.to(hidden.dtype.element_ty)
        if pre is not None:
            tiles.store_rows(pre, gate, rows, mask, n, 2 * N, N, BN)
            tiles.store_rows(pre + N, up, rows, mask, n, 2 * N, N, BN)
        opened, _ = tiles.open_gate(gate.to(tl.float32), ACTIVATION)
        tiles.store_rows(hidden, opened * up.to(tl.float32), rows, mask, n, N, N, BN)


@triton.jit
def project_down_backward(
    grad_pre,
    hidden,
    grad_weight,
    source,
    index,
    stack,
    thin,
    factors,
    pre,
    weight,
    ends,
    E: tl.constexpr,
    E_PADDED: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    R: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DESCRIPTOR: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """`grad @ W_down`, which is never stored: one epilogue turns it into both gradients.

    `grad_weight` gets a column for each column tile, for the caller to sum.
    """
    COLUMN_TILES: tl.constexpr = (N + BN - 1) // BN
    start, stop, counts = tiles.count_row_tiles(ends, E, E_PADDED, BM)
    for tile in range(tl.program_id(0), tl.sum(counts) * COLUMN_TILES, tl.num_programs(0)):
        expert, rows, mask, column = tiles.locate(tile, start, stop, counts, COLUMN_TILES, E_PADDED, BM)
        n, read = column * BN, tiles.gathered(index, rows, mask)
        total = tl.zeros((BM, BN), tl.float32)
        total = tiles.accumulate(
            total, source, read, mask, stack, expert, n, K, N, BK, BN, TRANSPOSED, DESCRIPTOR, PRECISION
        )
        if thin is not None:
            total = tiles.accumulate(total, thin, rows, mask, factors, expert, n, R, N, 16, BN, False, False, PRECISION)
        share = tiles.gate_backward(total, pre, weight, hidden, grad_pre, rows, mask, n, N, BN, ACTIVATION)
        tl.store(grad_weight + rows * COLUMN_TILES + column, share, mask=mask)


@triton.jit
def outer(
    out,
    left,
    left_index,
    right,
    right_index,
    ends,
    M: tl.constexpr,
    N: tl.constexpr,
    ADD: tl.constexpr,
    PRECISION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
):
    """out[e] = left.T @ right over expert e's rows, which is zero if it has none: a weight's gradient."""
    COLUMN_TILES: tl.constexpr = (N + BN - 1) // BN
    expert, m, n = tl.program_id(1), tl.program_id(0) // COLUMN_TILES * BM, tl.program_id(0) % COLUMN_TILES * BN
    start, stop = tl.load(ends + expert - 1, mask=expert > 0, other=0), tl.load(ends + expert)
    if ADD:  # noqa: SIM102
        if start == stop:
            return
    total = tl.zeros((BM, BN), tl.float32)
    for first in range(start, stop, BK):
        rows = (first + tl.arange(0, BK)).to(tl.int64)
        mask = rows < stop
        lefts = tiles.load_rows(left, tiles.gathered(left_index, rows, mask), mask, m, M, M, BM)
        rights = tiles.load_rows(right, tiles.gathered(right_index, rows, mask), mask, n, N, N, BN)
        total = tl.dot(lefts.T, rights, total, input_precision=PRECISION)
    lines = m + tl.arange(0, BM)
    target = expert.to(tl.int64) * M + lines
    if ADD:
        total += tiles.load_rows(out, target, lines < M, n, N, N, BN).to(tl.float32)
    tiles.store_rows(out, total, target, lines < M, n, N, N, BN)
