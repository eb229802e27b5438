"""The two compilers of GPU code. Triton's kernels run in its interpreter, and inductor's graphs run as they are."""

import functools
import importlib.util
import os
import time
from unittest import mock

import numpy as np
import torch

from tests.interpreter import speed_up_interpreter
from tests.simulated_gpu.native import require

_triton_works = True


def install():
    # By its name in torch's table of backends, since importing inductor here would slow every start.
    torch._TorchCompileInductorWrapper.__call__ = _compile_graph
    if importlib.util.find_spec("triton"):
        _install_triton()


def use(card):
    global _triton_works
    _triton_works = card.triton
    # The product reads it, and would know that this is no GPU.
    os.environ.pop("TRITON_INTERPRET", None)


def _compile_graph(inductor, graph, inputs, **patches):
    from tests.compiling import without_code_generation

    return without_code_generation(graph, inputs, inductor.config)


def _install_triton():
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):  # which Triton reads as it is imported
        import triton
        import triton.testing
        from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

        triton.knobs.runtime.interpret = True
    speed_up_interpreter()
    GridExecutor._init_args_hst = _check_launch
    GridExecutor._restore_args_dev = lambda *args: None
    triton.testing.do_bench = _milliseconds
    _compute_bfloat16_rightly(InterpreterBuilder)


def _check_launch(executor, args, kwargs):
    """In place of the interpreter's copy to the host, which can read the device's memory where it is."""
    require(_triton_works, "Failed to find C compiler. Please specify via CC environment variable.")
    for value in (*args, *kwargs.values()):
        tensor = value if isinstance(value, torch.Tensor) else getattr(value, "base", None)
        if isinstance(tensor, torch.Tensor) and not tensor.is_cuda:
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
    return args, kwargs


def _milliseconds(function, **options):
    start = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start)


def _compute_bfloat16_rightly(builder):
    """The interpreter holds bf16 as integers and does arithmetic on those. Here each operation goes through fp32."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def is_bfloat16(value):
        return isinstance(value, TensorHandle) and value.dtype.scalar == tl.bfloat16

    def widened(value):
        if not is_bfloat16(value):
            return value
        return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounded(value):
        """To the nearest, and a tie to the even one."""
        bits = value.data.astype(np.float32).view(np.uint32)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return TensorHandle(np.where(np.isnan(value.data), 0x7FC0, nearest).astype(np.uint16), tl.bfloat16)

    def arithmetic(self, *operands, plain):
        result = plain(self, *map(widened, operands))
        narrows = any(map(is_bfloat16, operands)) and result.data.dtype != np.bool_
        return rounded(result) if narrows else result

    def cast(self, value, dtype, *rounding, plain):
        if dtype.scalar == tl.bfloat16:
            return rounded(widened(value))
        if is_bfloat16(value):
            return self.cast_impl(widened(value), dtype)
        return plain(self, value, dtype, *rounding)

    def dot(self, *operands, plain):
        return plain(self, *map(widened, operands))

    replacements = dict.fromkeys(("unary_op", "binary_op", "ternary_op"), arithmetic)
    replacements |= {"cast_impl": cast, "create_fp_to_fp": cast, "create_dot": dot}
    for name, replacement in replacements.items():
        setattr(builder, name, functools.partialmethod(replacement, plain=getattr(builder, name)))
