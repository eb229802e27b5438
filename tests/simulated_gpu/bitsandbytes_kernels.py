"""bitsandbytes' CUDA kernels need a CUDA build of torch, so its CPU kernels stand in for those that we use."""

import functools
import sys
import types

import torch

from tests.simulated_gpu.native import stand_in

OPERATORS = (
    "quantize_4bit",
    "dequantize_4bit",
    "quantize_blockwise",
    "dequantize_blockwise",
    "optimizer_update_8bit_blockwise",
)


class _CudaBackend(types.ModuleType):
    """bitsandbytes asks it for `ops` as it is imported, where there is a card."""

    def __getattr__(self, name):
        if name != "ops":
            raise AttributeError(name)
        return _register()


def install():
    sys.modules["bitsandbytes.backends.cuda"] = _CudaBackend("bitsandbytes.backends.cuda")


def use(card):
    if "bitsandbytes" in sys.modules:  # which then saw no card
        _register()


@functools.cache
def _register():
    for name in OPERATORS:
        operator = getattr(torch.ops.bitsandbytes, name).default
        stand_in(operator, lambda *args, operator=operator: operator(*args))
