"""The rounding that keeps a fine-tune, on each grid and for updates of any size."""

from unittest import mock

import pytest
import torch

from moe_kernels import WeightFormat, codecs
from moe_parallel.export.quantized.encode import fit_scales
from moe_parallel.export.rounding import Place, Rounder, grid_of
from moe_parallel.pretrained.quantized.config import MXFP4

CPU = torch.device("cpu")
CODES = ["e2m1", "int4", "e4m3", "e5m2", "nf4", "fp4", torch.bfloat16, torch.float16]


def values_of(code):
    if isinstance(code, torch.dtype):
        values = torch.arange(-(2**15), 2**15).short().view(code).float()
    elif code in codecs.FLOAT8:
        values = torch.arange(256).byte().view(codecs.FLOAT8[code]).float()
    else:
        values = codecs.code_values(code)
    return values[values.isfinite()].unique()


def nearest_of(values, weights):
    return values[torch.bucketize(weights, (values[1:] + values[:-1]) / 2)]


@pytest.mark.parametrize("code", CODES, ids=str)
@pytest.mark.parametrize("size", [0, 0.01, 0.3, 3])
def test_an_update_is_kept_with_no_more_noise_than_stochastic_rounding_has(code, size):
    if code in ("nf4", "fp4"):
        pytest.importorskip("bitsandbytes")
    torch.manual_seed(0)
    values, scales = values_of(code), torch.rand(256, 1).add(0.5).expand(-1, 1024)
    spread = min(values[-1] / 12, 1)
    units = nearest_of(values, torch.randn(256, 1024) * spread)
    gap = values.diff()[torch.bucketize(units, values[1:-1], right=True)].mean()
    update = torch.randn(256, 1024) * min(size * gap, spread * 2) * scales
    base, rounder = units * scales, Rounder(0, CPU)
    rounded = rounder.round(Place("w"), base, base + update, grid_of(code), scales)
    torch.testing.assert_close(rounded, nearest_of(values, rounded), rtol=0, atol=1e-7)
    if isinstance(code, str):
        decoded = codecs.decode_values(codecs.encode_values(rounded, code), code)
        assert torch.equal(decoded, nearest_of(values, rounded))
    if not size:
        assert torch.equal(rounded, units)
        assert rounder.kept_share is None
        return
    share = float(((rounded * scales - base) * update).sum() / update.square().sum())
    assert share == pytest.approx(1, abs=0.06)
    assert rounder.kept_share == pytest.approx(share, abs=2e-3)

    exact = ((base + update) / scales).clamp(values[0], values[-1])
    below = torch.bucketize(exact, values[1:-1], right=True)
    stochastic = ((exact - values[below]) * (values[below + 1] - exact)).sum()
    assert (rounded - exact).square().sum() < stochastic * (0.75 if size == 3 else 1.1)


def test_the_result_does_not_depend_on_how_a_matrix_is_cut():
    torch.manual_seed(0)
    base = torch.randn(700, 1000).bfloat16()
    tuned, results = base + torch.randn(700, 1000) / 1000, []
    for threads in (1, 3):
        with mock.patch.object(torch, "get_num_threads", return_value=threads):
            Rounder(0, CPU).round_into(out := torch.empty_like(base), Place("w"), base, tuned)
        results.append(out)
    Rounder(0, CPU).round_into(tail := torch.empty_like(base[300:]), Place("w", 300), base[300:], tuned[300:])
    assert torch.equal(*results)
    assert torch.equal(tail, results[0][300:])


@pytest.mark.parametrize("form", [MXFP4, WeightFormat("int4", (1, 32), torch.bfloat16)], ids=lambda form: form.title)
def test_a_block_gets_a_new_scale_only_where_that_errs_less_than_clipping(form):
    values = values_of(form.code)
    weights = values.repeat(3)[:32].repeat(3, 1)
    weights[1, 0], weights[2, 0] = values[-1] * 1.05, values[-1] * 3
    assert (fit_scales(weights, torch.ones(3, 1), form) > 1).flatten().tolist() == [False, False, True]
