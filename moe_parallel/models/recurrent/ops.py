"""The two operations by which a recurrent block mixes tokens: a causal convolution and a scan.

The compiler cannot trace the libraries' kernels, nor a loop over chunks, so they run inside custom operations. These
keep only their inputs, and run the forward once more in the backward.

Shapes: B batch, T tokens, C channels, W taps.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from moe_parallel import _compat
from moe_parallel.models.packed_batch import Boundaries
from moe_parallel.models.paths import Group, Paths, groups_of
from moe_parallel.models.recurrent import convolution, libraries, scan

# The plain scan takes as many key heads at a time as keep its largest tensor to this many elements, or else one.
CPU_SCAN_ELEMENTS, GPU_SCAN_ELEMENTS = 2**19, 2**25


@dataclass(frozen=True)
class SequenceOps:
    boundaries: Boundaries | None  # with none, each sequence is one example
    fast: tuple[str, ...] = ()  # the kernels of the libraries that have passed their check

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        """Apply the causal convolution within each example. `x` is [B, T, C] and `weight` is [C, W]."""
        if self.boundaries is not None and (halos := self.boundaries.halos) is not None:
            out = self.convolve_by(halos.seq_idx, x.index_select(1, halos.tokens), weight, bias, activation)
            return out.index_select(1, halos.own)
        return self.convolve_by(self.boundaries.seq_idx if self.boundaries else None, x, weight, bias, activation)

    def convolve_by(
        self, seq_idx: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
    ) -> Tensor:
        """Apply the causal convolution to some of the batch's tokens. `seq_idx` gives each token's example."""
        if libraries.CONVOLUTION in self.fast and x.is_cuda:
            return _fast_convolution([x, weight] if bias is None else [x, weight, bias], seq_idx, activation)
        num_examples = self.boundaries.cu_seqlens.shape[0] - 1 if self.boundaries else x.shape[0]
        out = convolution.convolve(x.to(weight.dtype), weight, bias, seq_idx, num_examples)
        return (out if activation is None else _activation(activation)(out)).to(x.dtype)

    def scan(self, rule: str, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        """Run the scan for `rule` within each example, on the tensors of `scan.scan`, each with B before T."""
        examples = (self.boundaries.cu_seqlens, self.boundaries.host_cu_seqlens) if self.boundaries else (None, None)
        is_fast = rule in self.fast and v.is_cuda and v.dtype.itemsize == 2
        if self.boundaries is not None and self.boundaries.paths is not None:
            return _scan_of_paths(
                [q, k, v, g, beta], self.boundaries.host_cu_seqlens, *self.boundaries.paths, rule, is_fast
            )
        return _scan([q, k, v, g, beta], *examples, rule, is_fast)


def _activation(name: str) -> Callable[[Tensor], Tensor]:
    return torch.nn.functional.silu if name in ("silu", "swish") else ACT2FN[name]


def _gradients_of(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    with _compat.with_autograd():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return list(torch.autograd.grad(function(*leaves), leaves, grad))


def _empty_like_each(grad: Tensor, tensors: list[Tensor], *others: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


@torch.library.custom_op("moe_parallel::linear_attention", mutates_args=())
def _scan(
    tensors: list[Tensor], cu_seqlens: Tensor | None, host_cu_seqlens: Tensor | None, rule: str, is_fast: bool
) -> Tensor:
    if is_fast:
        return libraries.scan(rule, cu_seqlens, host_cu_seqlens, *tensors).contiguous()
    out = _empty_output(tensors)
    with torch.autocast(out.device.type, enabled=False):
        for *inputs, part in _some_heads_at_a_time(rule, [*tensors, out]):
            part.copy_(_plain_scan(rule, host_cu_seqlens, *inputs))
    return out


@_scan.register_fake
def _empty_output(tensors: list[Tensor], *others: Any) -> Tensor:
    return tensors[2].new_empty(tensors[2].shape)


@torch.library.custom_op("moe_parallel::scan_backward", mutates_args=())
def _scan_backward(
    grad: Tensor,
    tensors: list[Tensor],
    cu_seqlens: Tensor | None,
    host_cu_seqlens: Tensor | None,
    rule: str,
    is_fast: bool,
) -> list[Tensor]:
    if is_fast:
        kernel = functools.partial(libraries.scan, rule, cu_seqlens, host_cu_seqlens)
        return [each.contiguous() for each in _gradients_of(kernel, tensors, grad)]
    grads, plain = _empty_like_each(grad, tensors), functools.partial(_plain_scan, rule, host_cu_seqlens)
    with torch.autocast(grad.device.type, enabled=False):
        for *parts, grad_part in _some_heads_at_a_time(rule, [*tensors, *grads, grad]):
            inputs, results = parts[: len(tensors)], parts[len(tensors) :]
            for result, found in zip(results, _gradients_of(plain, inputs, grad_part), strict=True):
                result.copy_(found)
    return grads


@torch.library.custom_op("moe_parallel::linear_attention_of_paths", mutates_args=())
def _scan_of_paths(
    tensors: list[Tensor],
    host_cu_seqlens: Tensor,
    tokens: Tensor,
    bounds: Tensor,
    host_bounds: Tensor,
    rule: str,
    is_fast: bool,
) -> Tensor:
    """Scan each branch's whole path, a few paths at a time, and keep the results of the branch's own tokens."""
    out = _empty_output(tensors)
    for group, gathered, examples in _gathered_paths(tensors, host_cu_seqlens, Paths(tokens, bounds, host_bounds)):
        out[:, group.own] = _scan(gathered, *examples, rule, is_fast).index_select(1, group.own_places(out.device))
    return out


_scan_of_paths.register_fake(_empty_output)


@torch.library.custom_op("moe_parallel::scan_of_paths_backward", mutates_args=())
def _scan_of_paths_backward(
    grad: Tensor,
    tensors: list[Tensor],
    host_cu_seqlens: Tensor,
    tokens: Tensor,
    bounds: Tensor,
    host_bounds: Tensor,
    rule: str,
    is_fast: bool,
) -> list[Tensor]:
    totals = [t.new_zeros(t.shape, dtype=torch.promote_types(t.dtype, torch.float32)) for t in tensors]
    for group, gathered, examples in _gathered_paths(tensors, host_cu_seqlens, Paths(tokens, bounds, host_bounds)):
        of_paths = grad.new_zeros(gathered[2].shape).index_copy_(1, group.own_places(grad.device), grad[:, group.own])
        for total, part in zip(totals, _scan_backward(of_paths, gathered, *examples, rule, is_fast), strict=True):
            total.index_add_(1, tokens[group.gathered], part.to(total.dtype))
    return [total.to(tensor.dtype) for total, tensor in zip(totals, tensors, strict=True)]


def _gathered_paths(
    tensors: list[Tensor], host_cu_seqlens: Tensor, paths: Paths
) -> Iterator[tuple[Group, list[Tensor], list[Tensor]]]:
    """Yield groups of at most a batch's tokens, with the tensors of their paths, and those paths' `cu_seqlens`."""
    for group in groups_of(host_cu_seqlens, paths.host_bounds, tensors[0].shape[1]):
        gathered = [tensor.index_select(1, paths.tokens[group.gathered]) for tensor in tensors]
        yield group, gathered, [each[group.edges] - group.path_bounds[0] for each in (paths.bounds, paths.host_bounds)]


def _plain_scan(rule: str, host_cu_seqlens: Tensor | None, *tensors: Tensor) -> Tensor:
    batch, length = tensors[0].shape[:2]
    ends = range(0, batch * length + 1, length) if host_cu_seqlens is None else host_cu_seqlens.tolist()
    return scan.scan(rule, tuple(ends), *(tensor.flatten(0, 1) for tensor in tensors)).unflatten(0, (batch, length))


def elements_per_key_head(rule: str, key_size: int, values: int, value_heads: int) -> int:
    """Return the elements of the plain scan's largest tensor, for one token and one key head.

    A key head has `value_heads` value heads, with `values` elements in all.
    """
    return max(values, value_heads * key_size * (scan.CHUNK_SIZES[rule] if rule == "kda" else 1))


def _some_heads_at_a_time(rule: str, tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yield views of the tensors for a few key heads at a time.

    Each tensor has its heads in dimension 2. The first tensor must be the scan's query, and the third its value.
    """
    (batch, length, groups, key_size), value = tensors[0].shape, tensors[2]
    each = elements_per_key_head(rule, key_size, value[0, 0].numel() // groups, value.shape[2] // groups)
    size = max((CPU_SCAN_ELEMENTS if value.is_cpu else GPU_SCAN_ELEMENTS) // (batch * length * each), 1)
    for first in range(0, groups, size):
        yield [t[:, :, first * t.shape[2] // groups : (first + size) * t.shape[2] // groups] for t in tensors]


@torch.library.custom_op("moe_parallel::causal_conv1d", mutates_args=())
def _fast_convolution(tensors: list[Tensor], seq_idx: Tensor | None, activation: str | None) -> Tensor:
    return libraries.convolve(seq_idx, activation, *tensors).contiguous()


@_fast_convolution.register_fake
def _empty_convolved(tensors: list[Tensor], *others: Any) -> Tensor:
    return tensors[0].new_empty(tensors[0].shape)


@torch.library.custom_op("moe_parallel::causal_conv1d_backward", mutates_args=())
def _fast_convolution_backward(
    grad: Tensor, tensors: list[Tensor], seq_idx: Tensor | None, activation: str | None
) -> list[Tensor]:
    kernel = functools.partial(libraries.convolve, seq_idx, activation)
    return [each.contiguous() for each in _gradients_of(kernel, tensors, grad.contiguous())]


def _register_backward(operation: Any, backward: Any) -> None:
    """Register the backward of a custom operation whose first argument lists all its differentiable inputs."""

    def keep(ctx: Any, inputs: Any, output: Tensor) -> None:
        tensors, *others = inputs
        ctx.save_for_backward(*tensors, *(other if isinstance(other, Tensor) else None for other in others))
        ctx.count, ctx.settings = len(tensors), [None if isinstance(other, Tensor) else other for other in others]

    def gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        others = [
            each if tensor is None else tensor for tensor, each in zip(saved[ctx.count :], ctx.settings, strict=True)
        ]
        return backward(grad, list(saved[: ctx.count]), *others), *(None for _ in others)

    backward.register_fake(_empty_like_each)
    operation.register_autograd(gradients, setup_context=keep)


_register_backward(_scan, _scan_backward)
_register_backward(_scan_of_paths, _scan_of_paths_backward)
_register_backward(_fast_convolution, _fast_convolution_backward)
