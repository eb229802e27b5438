"""The pieces that the grouped matmuls share: which tile a program takes, its loads, and the gate functions."""

import triton
import triton.language as tl

from moe_kernels.triton_kernels.dequantize import load_tile


@triton.jit
def count_row_tiles(ends, E: tl.constexpr, E_PADDED: tl.constexpr, BM: tl.constexpr, CONTINUES: tl.constexpr):
    """Return each expert's first row, its end and its number of row tiles. A tile never spans two experts.

    With CONTINUES, these experts are not the first, and the entry before `ends` says where they start.
    """
    expert = tl.arange(0, E_PADDED)
    stop = tl.load(ends + expert, mask=expert < E, other=0)
    start = tl.load(ends + expert - 1, mask=(expert >= (0 if CONTINUES else 1)) & (expert < E), other=0)
    return start, stop, (stop - start + BM - 1) // BM


@triton.jit
def locate(tile, start, stop, tiles, COLUMN_TILES: tl.constexpr, E_PADDED: tl.constexpr, BM: tl.constexpr):
    """Return a tile's expert, its first row, the end of its expert's rows, and its column tile.

    Tiles run down 8 row tiles before they move across, so that those in flight share rows and weights in L2.
    """
    first = tile // (8 * COLUMN_TILES) * 8
    height = tl.minimum(tl.sum(tiles) - first, 8)
    within = tile % (8 * COLUMN_TILES)
    row_tile = first + within % height
    passed = tl.cumsum(tiles, 0)
    expert = tl.sum((passed <= row_tile).to(tl.int32))
    mine = tl.arange(0, E_PADDED) == expert
    first_row = tl.sum(tl.where(mine, start + (row_tile - passed + tiles) * BM, 0))
    return expert, first_row, tl.sum(tl.where(mine, stop, 0)), within // height


@triton.jit
def row_numbers(first, end, BM: tl.constexpr):
    """Return a tile's rows, and which of them come before `end`."""
    rows = first + tl.arange(0, BM)
    return rows.to(tl.int64), rows < end


@triton.jit
def halves(tile):
    """Split a tile into its left and its right columns. An accumulator's values stay in their threads' registers."""
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def part_mask(mask, n, WIDTH: tl.constexpr):
    """Return the row mask for the part of a tile that starts at column `n`, which may be past the last column."""
    return mask & (tl.full(mask.shape, n, tl.int32) < WIDTH)


@triton.jit
def gathered(index, rows, mask):
    if index is not None:
        rows = tl.load(index + rows, mask=mask, other=0).to(tl.int64)
    return rows


@triton.jit
def load_rows(source, rows, mask, first, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = first + tl.arange(0, BLOCK)
    inside = mask[:, None] if WIDTH % BLOCK == 0 else mask[:, None] & (columns < WIDTH)[None, :]
    return tl.load(source + rows[:, None] * STRIDE + columns[None, :], mask=inside, other=0)


@triton.jit
def load_operand(source, first_row, rows, mask, first, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Load a tile as `load_rows` does. From a descriptor, load consecutive rows from `first_row` on, unmasked."""
    if isinstance(source, tl.tensor_descriptor):
        tile = source.load([first_row, first])
    else:
        tile = load_rows(source, rows, mask, first, STRIDE, WIDTH, BLOCK)
    return tile


@triton.jit
def store_rows(target, values, rows, mask, first, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = first + tl.arange(0, BLOCK)
    inside = mask[:, None] if WIDTH % BLOCK == 0 else mask[:, None] & (columns < WIDTH)[None, :]
    tl.store(target + rows[:, None] * STRIDE + columns[None, :], values.to(target.dtype.element_ty), mask=inside)


@triton.jit
def store_matrix(stack, tile, expert, m, n, M: tl.constexpr, N: tl.constexpr, BN: tl.constexpr, ADD: tl.constexpr):
    """Write a tile of an expert's [M, N] matrix, or add to it."""
    lines = m + tl.arange(0, tile.shape[0])
    target = expert.to(tl.int64) * M + lines
    if ADD:
        tile += load_rows(stack, target, lines < M, n, N, N, BN).to(tl.float32)
    store_rows(stack, tile, target, lines < M, n, N, N, BN)


@triton.jit
def load_matrix(
    stack,
    scales,
    row_scales,
    expert,
    k,
    n,
    K: tl.constexpr,
    N: tl.constexpr,
    BK: tl.constexpr,
    BN: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DESCRIPTOR: tl.constexpr,
    FORMAT: tl.constexpr,
):
    """Load a [BK, BN] tile of an expert's [K, N] matrix. The stack is stored as [E, N, K] if TRANSPOSED.

    With `scales`, the stack has the codes of a quantized weight.
    """
    if scales is not None:
        if TRANSPOSED:
            tile = load_tile(stack, scales, row_scales, expert, n, k, N, K, BN, BK, FORMAT).T
        else:
            tile = load_tile(stack, scales, row_scales, expert, k, n, K, N, BK, BN, FORMAT)
    elif DESCRIPTOR:
        if TRANSPOSED:
            tile = stack.load([expert, n, k]).reshape(BN, BK).T
        else:
            tile = stack.load([expert, k, n]).reshape(BK, BN)
    else:
        ks, ns = (k + tl.arange(0, BK))[:, None], (n + tl.arange(0, BN))[None, :]
        offsets = ns.to(tl.int64) * K + ks if TRANSPOSED else ks.to(tl.int64) * N + ns
        tile = tl.load(stack + expert.to(tl.int64) * K * N + offsets, mask=(ks < K) & (ns < N), other=0.0)
    return tile


@triton.jit
def accumulate(
    total,
    source,
    first_row,
    rows,
    mask,
    stack,
    scales,
    row_scales,
    expert,
    n,
    STRIDE: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    BK: tl.constexpr,
    BN: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DESCRIPTOR: tl.constexpr,
    FORMAT: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Add `source[rows] @ matrix[:, n : n + BN]` to `total`."""
    for k in range(0, K, BK):
        left = load_operand(source, first_row, rows, mask, k, STRIDE, K, BK)
        right = load_matrix(stack, scales, row_scales, expert, k, n, K, N, BK, BN, TRANSPOSED, DESCRIPTOR, FORMAT)
        total = tl.dot(left, right.to(left.dtype), total, input_precision=PRECISION)
    return total


@triton.jit
def add_small_terms(
    total,
    thin,
    factors,
    bias,
    rows,
    mask,
    expert,
    n,
    R: tl.constexpr,
    N: tl.constexpr,
    BN: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Add LoRA's second product and the bias, where they are given, to a tile that starts at column `n` of `N`."""
    if thin is not None:
        total = accumulate(
            total,
            thin,
            0,
            rows,
            mask,
            factors,
            None,
            None,
            expert,
            n,
            R,
            R,
            N,
            16,
            BN,
            TRANSPOSED,
            False,
            None,
            PRECISION,
        )
    if bias is not None:
        columns = n + tl.arange(0, BN)
        total += tl.load(bias + expert.to(tl.int64) * N + columns, mask=columns < N, other=0.0).to(tl.float32)[None, :]
    return total


@triton.jit
def load_gate_and_up(pre, rows, mask, n, WIDTH: tl.constexpr, BN: tl.constexpr, INTERLEAVED: tl.constexpr):
    """Load the gate and up values of the units from `n` on, in fp32."""
    if INTERLEAVED:
        both = load_rows(pre, rows, mask, 2 * n, 2 * WIDTH, 2 * WIDTH, 2 * BN)
        gate, up = tl.split(both.reshape(both.shape[0], BN, 2))
    else:
        gate = load_rows(pre, rows, mask, n, 2 * WIDTH, WIDTH, BN)
        up = load_rows(pre + WIDTH, rows, mask, n, 2 * WIDTH, WIDTH, BN)
    return gate.to(tl.float32), up.to(tl.float32)


@triton.jit
def store_gate_and_up(pre, gate, up, rows, mask, n, WIDTH: tl.constexpr, BN: tl.constexpr, INTERLEAVED: tl.constexpr):
    if INTERLEAVED:
        both = tl.join(gate, up).reshape(gate.shape[0], 2 * BN)
        store_rows(pre, both, rows, mask, 2 * n, 2 * WIDTH, 2 * WIDTH, 2 * BN)
    else:
        store_rows(pre, gate, rows, mask, n, 2 * WIDTH, WIDTH, BN)
        store_rows(pre + WIDTH, up, rows, mask, n, 2 * WIDTH, WIDTH, BN)


@triton.jit
def gate_factors(gate, up, ACTIVATION: tl.constexpr):
    """Return the activation's two factors in fp32, the gate's and then up's, each followed by its derivative."""
    up_slope = 1.0
    if ACTIVATION == "swiglu":
        share = tl.sigmoid(gate)
        slope = share + gate * share * (1 - share)
    elif ACTIVATION == "swiglu_oai":
        clamped = gate > 7.0
        gate = tl.where(clamped, 7.0, gate)
        share = tl.sigmoid(1.702 * gate)
        slope = tl.where(clamped, 0.0, share + 1.702 * gate * share * (1 - share))
        up_slope = (tl.abs(up) <= 7.0).to(tl.float32)
        up = tl.where(up > 7.0, 7.0, tl.where(up < -7.0, -7.0, up)) + 1
    elif ACTIVATION == "geglu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
        slope = share + gate * 0.3989422804014327 * tl.exp(-0.5 * gate * gate)
    elif ACTIVATION == "geglu_tanh":
        share = tl.sigmoid(1.5957691216057308 * gate * (1 + 0.044715 * gate * gate))
        slope = share + gate * share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * gate * gate)
    else:
        tl.static_assert(ACTIVATION == "reglu")
        share = (gate > 0).to(tl.float32)
        slope = share
    return gate * share, slope, up, up_slope


@triton.jit
def activation(gate, up, ACTIVATION: tl.constexpr):
    opened, _slope, multiplied, _up_slope = gate_factors(gate.to(tl.float32), up.to(tl.float32), ACTIVATION)
    return opened * multiplied


@triton.jit
def gate_backward(
    unweighted,
    pre,
    weight,
    hidden,
    grad_pre,
    rows,
    mask,
    n,
    WIDTH: tl.constexpr,
    BN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    """From a tile of `grad @ W_down`, store the pre-activation's gradient and the weighted activation.

    Returns the tile's share of the routing weights' gradient.
    """
    gate, up = load_gate_and_up(pre, rows, mask, n, WIDTH, BN, INTERLEAVED)
    opened, slope, up, up_slope = gate_factors(gate, up, ACTIVATION)
    routing = tl.load(weight + rows, mask=mask, other=0.0)[:, None]
    grad = unweighted * routing
    store_gate_and_up(grad_pre, grad * up * slope, grad * opened * up_slope, rows, mask, n, WIDTH, BN, INTERLEAVED)
    if hidden is not None:
        store_rows(hidden, opened * up * routing, rows, mask, n, WIDTH, WIDTH, BN)
    return tl.sum(unweighted * opened * up, axis=1)


@triton.jit
def gate_backward_in_parts(
    unweighted,
    pre,
    weight,
    hidden,
    grad_pre,
    grad_weight,
    rows,
    mask,
    n,
    WIDTH: tl.constexpr,
    BN: tl.constexpr,
    PART: tl.constexpr,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    """Apply `gate_backward` to at most PART columns at a time. Each part has a column of `grad_weight`."""
    if BN > PART:
        parts = halves(unweighted)
        for half in tl.static_range(2):
            first = n + half * (BN // 2)
            gate_backward_in_parts(
                parts[half],
                pre,
                weight,
                hidden,
                grad_pre,
                grad_weight,
                rows,
                mask,
                first,
                WIDTH,
                BN // 2,
                PART,
                ACTIVATION,
                INTERLEAVED,
            )
    else:
        mask = part_mask(mask, n, WIDTH)
        share = gate_backward(
            unweighted, pre, weight, hidden, grad_pre, rows, mask, n, WIDTH, BN, ACTIVATION, INTERLEAVED
        )
        tl.store(grad_weight + rows * ((WIDTH + PART - 1) // PART) + n // PART, share, mask=mask)
