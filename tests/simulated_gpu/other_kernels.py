"""Operators whose CUDA kernel takes inputs that the CPU's does not, or which pick a kernel that the CPU lacks."""

import functools

import torch

from tests.simulated_gpu.native import stand_in

aten = torch.ops.aten


def install():
    for name in ("_softmax", "_log_softmax"):
        forward, backward = getattr(aten, name).default, getattr(aten, f"{name}_backward_data").default
        stand_in(forward, functools.partial(_softmax, forward))
        stand_in(backward, functools.partial(_softmax_backward, backward))
    for operator in (aten.convolution.default, aten.convolution_backward.default):
        stand_in(operator, lambda *args, operator=operator: operator(*args))
    stand_in(aten.histc.default, lambda values, *bins: aten.histc(values.double(), *bins).to(values.dtype))


def _softmax(operator, tensor, dim, half_to_float):
    return operator(tensor.float() if half_to_float else tensor, dim, False)


def _softmax_backward(operator, grad, output, dim, input_dtype):
    return operator(grad, output, dim, grad.dtype).to(input_dtype)
