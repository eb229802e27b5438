"""AdamW with stochastic rounding for bf16 tensors in host memory, in one pass over them and on several cores.

numba compiles the loop at its first use, in about a second, and needs no C compiler.
"""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

_compiled: Any = numba.njit(nogil=True, error_model="numpy")


def adamw_step(
    flat: Sequence[Tensor],
    random_bits: Sequence[Tensor],
    chunk: int,
    step: int,
    group: dict[str, Any],
    factor: float,
    threads: int,
) -> None:
    """Update a weight and its two moments from its gradient times `factor`. `flat` has those four, flattened.

    `random_bits` has 16 bits for each value, in a tensor for each `chunk` of values. The number of `threads` does not
    change the result.
    """
    rate, (beta1, beta2) = float(group["lr"]), group["betas"]
    corrected = rate / (1 - beta1**step), (1 - beta2**step) ** -0.5
    constants = factor, 1 - rate * group["weight_decay"], 1 - beta1, beta2, 1 - beta2, *corrected, group["eps"]
    arrays = [tensor.detach().view(torch.uint16).numpy() for tensor in flat]
    in_fp32, bits = tuple(map(np.float32, constants)), [each.numpy().view(np.uint32) for each in random_bits]

    def update_share(thread: int) -> None:
        for number in range(thread, len(bits), threads):
            _update(*(array[number * chunk : (number + 1) * chunk] for array in arrays), bits[number], in_fp32)

    list(_pool(threads).map(update_share, range(threads)))


@functools.cache
def _pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads)


@numba.njit(inline="always")
def _widened(stored: Any) -> Any:
    """Return a bf16 value, given as its bits, in fp32. bf16 is the upper half of fp32."""
    return np.uint32(np.uint32(stored) << 16).view(np.float32)


@numba.njit(inline="always")
def _rounded(value: Any, bits: Any) -> Any:
    return np.uint16(np.uint32(np.float32(value).view(np.uint32) + bits) >> 16)


@_compiled
def _update(weight: Any, average: Any, square: Any, grad: Any, bits: Any, constants: Any) -> None:
    factor, decay, of_gradient, beta2, of_square, step_size, correction, eps = constants
    for at in range(len(weight)):
        gradient, first = _widened(grad[at]) * factor, _widened(average[at])
        first += of_gradient * (gradient - first)
        second = beta2 * _widened(square[at]) + of_square * gradient * gradient
        value = _widened(weight[at]) * decay - step_size * first / (np.sqrt(second) * correction + eps)
        weight[at] = _rounded(value, bits[at])
        average[at] = _rounded(first, bits[at])
        square[at] = _rounded(second, bits[at])
