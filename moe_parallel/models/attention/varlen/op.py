"""Packed attention as one operation with a backward, whichever kernel runs it. The compiler sees only the operation."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_parallel.models.attention.sinks import add_sinks, sink_gradient
from moe_parallel.models.attention.varlen.branches import over_paths
from moe_parallel.models.attention.varlen.flash import FLASH_2
from moe_parallel.models.attention.varlen.interface import Call, Kernel
from moe_parallel.models.paths import Paths, has_ancestors

MOST_HEAD_SIZE = 256
MOST_QUERY_ELEMENTS = 2**27  # in one call of a backward kernel: 32,768 tokens of 32 heads of 128
_ALIGNMENT = 8  # elements, since the kernels read 16 bytes at a time

# By dtype and head size, the fastest first. It is global, because a custom operation takes no Python object.
RANKED: dict[tuple[torch.dtype, int], list[Kernel]] = {}


def has_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    return device.type == "cuda" and takes(dtype, head_size) and torch.cuda.get_device_properties(device).major >= 8


def takes(dtype: torch.dtype, head_size: int) -> bool:
    return dtype.itemsize == 2 and head_size <= MOST_HEAD_SIZE


def kernel_for(dtype: torch.dtype, head_size: int, has_window: bool) -> Kernel:
    # Only torch's own kernel follows torch's switch for deterministic algorithms.
    ranked = [] if torch.are_deterministic_algorithms_enabled() else RANKED.get((dtype, head_size), [])
    return next((kernel for kernel in ranked if kernel.takes_windows or not has_window), FLASH_2)


def padded_head_size(size: int) -> int:
    return size + -size % _ALIGNMENT


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    host_cu_seqlens: Tensor,
    window: int | None,
    scale: float | None,
    sinks: Tensor | None = None,
    paths: Paths | None = None,
) -> Tensor:
    """Compute causal attention within each packed example, on the fastest kernel that can run the call.

    `query` is [T, H, D], `key` and `value` are [T, G, D], and `cu_seqlens` [N + 1] has the examples' boundaries. With
    `paths`, each example is a branch that also attends to its ancestors.
    """
    width = value.shape[2]
    scale = query.shape[2] ** -0.5 if scale is None else scale
    # The kernels take one head size, which latent attention does not have.
    size = padded_head_size(max(query.shape[2], width))
    query, key, value = (F.pad(t, (0, size - t.shape[2])) if t.shape[2] < size else t for t in (query, key, value))
    examples = [cu_seqlens, host_cu_seqlens, *(paths or ())]
    return _attention(query, key, value, sinks, examples, window, scale)[0][..., :width]


def _prepare(query: Tensor, examples: list[Tensor], window: int | None, scale: float) -> tuple[Kernel, Call]:
    """Return the kernel and its call. `examples` are `cu_seqlens`, its copy on the host, and any fields of `Paths`."""
    cu_seqlens, host_cu_seqlens, *paths = examples
    call = Call(cu_seqlens, host_cu_seqlens.tolist(), window, scale)
    if paths and has_ancestors(host_cu_seqlens, Paths(*paths).host_bounds):
        flash = kernel_for(query.dtype, query.shape[2], has_window=True)
        return over_paths(flash, host_cu_seqlens, Paths(*paths)), call
    if window is not None and window >= call.max_seqlen:
        call = call._replace(window=None)
    return kernel_for(query.dtype, query.shape[2], has_window=call.window is not None), call


def _aligned(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors, with a copy of each view whose rows do not start at multiples of 16 bytes.

    The kernels do not check the alignment, and crash on such a view.
    """

    def is_aligned(tensor: Tensor) -> bool:
        offsets = tensor.storage_offset(), *tensor.stride()[:-1]
        return tensor.stride(-1) == 1 and all(offset % _ALIGNMENT == 0 for offset in offsets)

    return [t if is_aligned(t) else t.clone(memory_format=torch.contiguous_format) for t in tensors]


@torch.library.custom_op("moe_parallel::gpu_attention", mutates_args=())
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    examples: list[Tensor],
    window: int | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Return the output and its logsumexp [H, T]."""
    kernel, call = _prepare(query, examples, window, scale)
    out, logsumexp = kernel.forward(_aligned([query, key, value]), call)
    if sinks is not None:
        add_sinks(out, logsumexp.T, sinks)
    return out.contiguous(), logsumexp.contiguous()


@_attention.register_fake
def _empty_results(query: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


@torch.library.custom_op("moe_parallel::gpu_attention_backward", mutates_args=())
def _attention_backward(
    tensors: list[Tensor], examples: list[Tensor], window: int | None, scale: float
) -> list[Tensor]:
    """Return the gradients of the query, key and value. `tensors` are those that `Kernel.backward` takes."""
    kernel, call = _prepare(tensors[1], examples, window, scale)
    grad, query, key, value, out = _aligned(tensors[:-1])
    if (groups := count_head_groups(query.numel(), key.shape[1])) == 1:
        return [each.contiguous() for each in kernel.backward([grad, query, key, value, out, tensors[-1]], call)]
    grads = _empty_gradients(tensors)
    parts = (each.chunk(groups, dim=1) for each in (grad, query, key, value, out, tensors[-1].T, *grads))
    for *inputs, logsumexp, of_query, of_key, of_value in zip(*parts, strict=True):
        for total, part in zip(
            (of_query, of_key, of_value), kernel.backward([*inputs, logsumexp.T], call), strict=True
        ):
            total.copy_(part)
    return grads


def count_head_groups(query_elements: float, key_heads: int) -> int:
    """Return in how many groups of heads a backward runs. A kernel's temporaries are several times its queries."""
    divisors = (groups for groups in range(1, key_heads) if key_heads % groups == 0)
    return next((groups for groups in divisors if query_elements <= groups * MOST_QUERY_ELEMENTS), key_heads)


@_attention_backward.register_fake
def _empty_gradients(tensors: list[Tensor], *others: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors[1:4]]


def _keep(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:4], *output, *inputs[4])
    ctx.settings = inputs[5:]


def _gradients(ctx: Any, grad: Tensor, _: Any) -> tuple[Any, ...]:
    query, key, value, sinks, out, logsumexp, *examples = ctx.saved_tensors
    grads = _attention_backward([grad, query, key, value, out, logsumexp], examples, *ctx.settings)
    of_sinks = sink_gradient(grad, out, logsumexp.T, sinks) if ctx.needs_input_grad[3] else None
    return *grads, of_sinks, [None] * len(examples), None, None


_attention.register_autograd(_gradients, setup_context=_keep)
