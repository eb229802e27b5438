"""Quantized weights in every backend, against the reference on the same weights as floats."""

import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch

from moe_kernels import QuantizedWeight, WeightFormat, expert_mlp, quantized, reference_mlp
from moe_kernels.codecs import E8M0
from moe_kernels.trials import random_weight
from tests.kernels.backends import require
from tests.kernels.cases import BASE, Case, make, results, unwritten_memory_is_nan  # noqa: F401
from tests.marks import slow
from tests.quantized_releases import round_trip

F32 = torch.float32
FORMATS = {
    "fp8": WeightFormat("e4m3", (8, 16), F32, F32),
    "fp8 by row": WeightFormat("e5m2", (1, 48), torch.float16, F32),
    "mxfp4": WeightFormat("e2m1", (1, 32), E8M0, F32),
    "nvfp4": WeightFormat("e2m1", (1, 16), torch.float8_e4m3fn, F32, has_row_scales=True),
    "int4": WeightFormat("int4", (1, 8), torch.float16, torch.float16),
    "nf4": WeightFormat("nf4", (1, 32), F32, F32),
}
CASE = Case(tokens=13, hidden=96, width=24, ranks=(3, 5), frozen=BASE, idle=1)
GPT_OSS = replace(CASE, activation="swiglu_oai_interleaved", bias=True)


def drawn(name, shape):
    pytest.importorskip("bitsandbytes" if name == "nf4" else "torch")
    return random_weight(FORMATS[name], shape, torch.Generator().manual_seed(shape[1]))


def check(name, backend, case=CASE):
    (*tokens, experts), inputs = make(case)
    packed = [replace(part, weight=drawn(name, part.weight.shape)) for part in (experts.up, experts.down)]
    floats = [replace(part, weight=part.weight.dequantize(F32, plainly=True)) for part in packed]
    actual = results(
        lambda *args: expert_mlp(*args, backend=backend),
        (*tokens, replace(experts, up=packed[0], down=packed[1])),
        inputs,
    )
    expected = results(reference_mlp, (*tokens, replace(experts, up=floats[0], down=floats[1])), inputs)
    for key, value in expected.items():
        assert (actual[key] - value).norm() <= 1e-5 * value.norm(), key


@pytest.mark.parametrize("name", ["mxfp4", "nf4", *map(slow, ["fp8", "nvfp4", "int4"])])
def test_every_backend_dequantizes_a_few_experts_at_a_time(backend, name, monkeypatch):
    monkeypatch.setattr(quantized, "MOST_DEQUANTIZED", 2 * 48 * 96)
    with mock.patch.object(QuantizedWeight, "dequantize", autospec=True, side_effect=QuantizedWeight.dequantize) as spy:
        check(name, backend, GPT_OSS if name == "mxfp4" else CASE)
    sizes = [
        call.args[0].codes.numel() * call.args[0].format.codes_per_byte
        for call in spy.call_args_list
        if not call.kwargs
    ]
    assert max(sizes, default=0) <= quantized.MOST_DEQUANTIZED
    assert bool(sizes) == (backend != "triton" or name == "nf4")


def test_dequantizing_first_is_timed_against_decoding_in_the_matmul(timed, monkeypatch):
    from moe_kernels.triton_kernels import launch, tuning

    monkeypatch.setattr(quantized, "MOST_DEQUANTIZED", 2 * 48 * 96)
    with warnings.catch_warnings(action="error", category=UserWarning):
        check("mxfp4", "triton", GPT_OSS)
    choices = [tuned for key, tuned in tuning.TUNED.items() if dict(key[2:]).get("FORMAT")]
    assert [(tuned.fastest, len(tuned.milliseconds)) for tuned in choices] == [(launch.DEQUANTIZE_FIRST, 4)] * 4


@pytest.mark.parametrize("name", FORMATS)
def test_the_loop_over_experts_and_our_kernels_take_every_format(name):
    check(name, "grouped_mm")
    require("triton")
    check(name, "triton", replace(CASE, tokens=5, experts=3))


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "nf4"])
def test_the_kernel_decodes_every_finite_byte_to_torchs_bits(name):
    require("triton")
    from moe_kernels.triton_kernels.dequantize import dequantize

    weight = drawn(name, (2, 40, 288))
    weight.codes.view(-1)[:256] = torch.arange(256)
    expected = weight.dequantize(F32, plainly=True)
    assert expected.isfinite().float().mean() > 0.99
    assert torch.equal(dequantize(weight, F32)[expected.isfinite()], expected[expected.isfinite()])


@pytest.mark.parametrize("method", ["nf4", "fp8"])
@pytest.mark.parametrize("dtype", [F32, torch.bfloat16])
def test_quantizing_gives_the_librarys_weights_at_any_size_and_block(method, dtype):
    pytest.importorskip("bitsandbytes")
    generator = torch.Generator().manual_seed(0)
    for rows, columns in [(256, 384), (20, 24), (6, 10), (12, 96), (3, 160)]:
        matrix = torch.randn(rows, columns, generator=generator).to(dtype)
        weight, expected = quantized.quantize(matrix, method), round_trip(matrix.float(), method).to(dtype)
        assert torch.equal(weight.dequantize(dtype)[0], expected)
        assert torch.equal(weight.with_block((1, 2)).dequantize(dtype)[0], expected)
    assert not quantized.quantize(torch.zeros(4, 128, dtype=dtype), method).dequantize(dtype).any()


def test_the_backward_keeps_no_dequantized_weight():
    (*tokens, experts), _ = make(CASE)
    up, down = (replace(part, weight=drawn("mxfp4", part.weight.shape)) for part in (experts.up, experts.down))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        expert_mlp(*tokens, replace(experts, up=up, down=down))
    assert max(tensor.numel() for tensor in kept if tensor.is_floating_point()) < experts.down.weight.numel() / 4
