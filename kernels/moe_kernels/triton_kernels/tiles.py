"""The pieces that the grouped matmuls share: which tile a program takes, its loads, and the gate functions."""

import triton
import triton.language as tl


@triton.jit
def count_row_tiles(ends, E: tl.constexpr, E_PADDED: tl.constexpr, BM: tl.constexpr):
    """Each expert's first row, its end and its number of row tiles. A tile never spans two experts."""
    expert = tl.arange(0, E_PADDED)
    stop = tl.load(ends + expert, mask=expert < E, other=0)
    start = tl.load(ends + expert - 1, mask=(expert > 0) & (expert < E), other=0)
    return start, stop, (stop - start + BM - 1) // BM


@triton.jit
def locate(tile, start, stop, tiles, COLUMN_TILES: tl.constexpr, E_PADDED: tl.constexpr, BM: tl.constexpr):
    """Return a tile's expert, rows, row mask and column tile.

    Tiles run down 8 row tiles before they move across, so that those in flight share rows and weights in L2.
    """
    first = tile // (8 * COLUMN_TILES) * 8
    height = tl.minimum(tl.sum(tiles) - first, 8)
    within = tile % (8 * COLUMN_TILES)
    row_tile = first + within % height
    passed = tl.cumsum(tiles, 0)
    expert = tl.sum((passed <= row_tile).to(tl.int32))
    mine = tl.arange(0, E_PADDED) == expert
    rows = tl.sum(tl.where(mine, start + (row_tile - passed + tiles) * BM, 0)) + tl.arange(0, BM)
    return expert, rows.to(tl.int64), rows < tl.sum(tl.where(mine, stop, 0)), within // height


@triton.jit
def gathered(index, rows, mask):
    if index is not None:
        rows = tl.load(index + rows, mask=mask, other=0)
    return rows


@triton.jit
def load_rows(source, rows, mask, first, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = first + tl.arange(0, BLOCK)
    inside = mask[:, None] if WIDTH % BLOCK == 0 else mask[:, None] & (columns < WIDTH)[None, :]
    return tl.load(source + rows[:, None] * STRIDE + columns[None, :], mask=inside, other=0.0)


@triton.jit
def store_rows(target, values, rows, mask, first, STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = first + tl.arange(0, BLOCK)
    inside = mask[:, None] if WIDTH % BLOCK == 0 else mask[:, None] & (columns < WIDTH)[None, :]
    tl.store(target + rows[:, None] * STRIDE + columns[None, :], values.to(target.dtype.element_ty), mask=inside)


@triton.jit
def load_matrix(
    stack,
    expert,
    k,
    n,
    K: tl.constexpr,
    N: tl.constexpr,
    BK: tl.constexpr,
    BN: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DESCRIPTOR: tl.constexpr,
):
    """A [BK, BN] tile of an expert's [K, N] matrix. The stack is stored as [E, N, K] if TRANSPOSED."""
    if DESCRIPTOR:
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
    rows,
    mask,
    stack,
    expert,
    n,
    K: tl.constexpr,
    N: tl.constexpr,
    BK: tl.constexpr,
    BN: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DESCRIPTOR: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Add `source[rows] @ matrix[:, n : n + BN]` to `total`."""
    for k in range(0, K, BK):
        left = load_rows(source, rows, mask, k, K, K, BK)
        right = load_matrix(stack, expert, k, n, K, N, BK, BN, TRANSPOSED, DESCRIPTOR)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    return total


@triton.jit
def open_gate(gate, ACTIVATION: tl.constexpr):
    """Return the gate function and its derivative, in fp32."""
    if ACTIVATION == "swiglu":
        share = tl.sigmoid(gate)
        slope = share * (1 - share)
    elif ACTIVATION == "geglu":
        share = 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * gate * gate)
    elif ACTIVATION == "geglu_tanh":
        share = tl.sigmoid(1.5957691216057308 * gate * (1 + 0.044715 * gate * gate))
        slope = share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * gate * gate)
    else:
        tl.static_assert(ACTIVATION == "reglu")
        share = (gate > 0).to(tl.float32)
        slope = tl.zeros_like(gate)
    return gate * share, share + gate * slope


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
):
    """From a tile of `grad @ W_down`, store the pre-activation's gradient and the weighted activation.

    Returns the tile's share of the routing weights' gradient.
    """
    opened, slope = open_gate(load_rows(pre, rows, mask, n, 2 * WIDTH, WIDTH, BN).to(tl.float32), ACTIVATION)
    up = load_rows(pre + WIDTH, rows, mask, n, 2 * WIDTH, WIDTH, BN).to(tl.float32)
    routing = tl.load(weight + rows, mask=mask, other=0.0)[:, None]
    store_rows(grad_pre, unweighted * routing * up * slope, rows, mask, n, 2 * WIDTH, WIDTH, BN)
    store_rows(grad_pre + WIDTH, unweighted * routing * opened, rows, mask, n, 2 * WIDTH, WIDTH, BN)
    if hidden is not None:
        store_rows(hidden, opened * up * routing, rows, mask, n, WIDTH, WIDTH, BN)
    return tl.sum(unweighted * opened * up, axis=1)
