"""Operators whose CUDA kernel takes inputs that the CPU's does not, or which pick a kernel that the CPU lacks."""

import functools

import torch

from tests.simulated_gpu.native import require, stand_in

aten = torch.ops.aten


def install():
    for name in ("_softmax", "_log_softmax"):
        forward, backward = getattr(aten, name).default, getattr(aten, f"{name}_backward_data").default
        stand_in(forward, functools.partial(_softmax, forward))
        stand_in(backward, functools.partial(_softmax_backward, backward))
    for operator in (aten.convolution.default, aten.convolution_backward.default):
        stand_in(operator, lambda *args, operator=operator: operator(*args))
    stand_in(aten._fused_rms_norm.default, _rms_norm)
    stand_in(aten._fused_rms_norm_backward.default, _rms_norm_backward)
    stand_in(aten.histc.default, lambda values, *bins: aten.histc(values.double(), *bins).to(values.dtype))


def _softmax(operator, tensor, dim, half_to_float):
    return operator(tensor.float() if half_to_float else tensor, dim, False)


def _softmax_backward(operator, grad, output, dim, input_dtype):
    return operator(grad, output, dim, grad.dtype).to(input_dtype)


def _rms_norm(tensor, shape, weight, eps):
    """In fp32, with one rounding. It also returns the factor of each row, which is all that the backward keeps."""
    require(len(shape) == 1, "rms_norm: only a norm over the last dimension is simulated")
    require(weight is None or weight.dtype == tensor.dtype, "rms_norm: the weight must have the input's dtype")
    wide = tensor.float()
    factor = (wide.square().mean(-1, keepdim=True) + (torch.finfo().eps if eps is None else eps)).rsqrt()
    return (wide * factor * (1 if weight is None else weight)).to(tensor.dtype).contiguous(), factor


def _rms_norm_backward(grad, tensor, shape, factor, weight, wanted):
    normed, weighted = tensor.float() * factor, grad.float() * (1 if weight is None else weight)
    of_input = factor * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
    of_weight = (grad * normed).reshape(-1, *shape).sum(0)
    return of_input.to(tensor.dtype).contiguous(), of_weight.to(tensor.dtype) if wanted[1] else None
