"""The norm of gradients that live on several meshes."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from moe_kernels import fused
from moe_parallel.distributed.shards import local

# A CPU sums a norm in one fp32 accumulator, which drifts on long tensors, and makes an fp32 copy of a bf16 one.
_CPU_CHUNK = 2**18


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Clip gradients in place like `torch.nn.utils.clip_grad_norm_`, for parameters on different device meshes.

    All ranks must call this function.

    Args:
        parameters: The parameters whose gradients are clipped.
        max_norm: The largest norm that the gradients may have, taken together as one vector.
        norm_type: The order of the norm. It may be `inf`.
        error_if_nonfinite: Raise a `RuntimeError` if the norm is NaN or infinite.
        foreach: Not used. It is accepted for compatibility with torch's function.

    Returns:
        The norm before clipping, which is the same on all ranks.
    """
    grads = [p.grad for p in ([parameters] if isinstance(parameters, Tensor) else parameters) if p.grad is not None]
    norm = total_norm(grads, float(norm_type))
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"The gradients' norm is {float(norm)}, so they cannot be clipped.")
    factor = clip_factor(norm, max_norm)
    for grad in grads:
        local(grad).mul_(factor)
    return norm


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    return (max_norm / (norm + 1e-6)).clamp(max=1.0)


@torch.no_grad()
def total_norm(grads: list[Tensor], norm_type: float = 2.0) -> Tensor:
    """Return the norm of all gradients as one vector, with one all-reduce.

    A plain tensor counts as replicated on all ranks.
    """
    if not grads:
        return torch.tensor(0.0)
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    largest = math.isinf(norm_type)
    terms = [torch.zeros((), dtype=torch.float64, device=grads[0].device)]
    by_copies: dict[int, list[Tensor]] = {}
    for grad in grads:
        if (part := local(grad)).numel():
            by_copies.setdefault(world_size // _num_shards(grad), []).append(part)
    for copies, parts in by_copies.items():
        if largest:  # gloo's and NCCL's maximum may drop a NaN
            terms.append(_norms(parts, norm_type).max().nan_to_num(math.inf, math.inf))
        else:
            terms.append(_sum_of_powers(parts, norm_type) / copies)
    total = torch.stack(terms).max() if largest else torch.stack(terms).sum()
    if world_size > 1:
        dist.all_reduce(total, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM)
    return (total if largest else total.pow(1 / norm_type)).float()


def _num_shards(grad: Tensor) -> int:
    if not isinstance(grad, DTensor):
        return 1
    if any(placement.is_partial() for placement in grad.placements):
        raise ValueError("A gradient is still a partial sum over ranks. Redistribute it before taking its norm.")
    sizes = zip(grad.device_mesh.shape, grad.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def _sum_of_powers(parts: list[Tensor], norm_type: float) -> Tensor:
    is_usual = norm_type == 2 and all(part.is_floating_point() and part.itemsize in (2, 4) for part in parts)
    if is_usual and len({part.device for part in parts}) == 1 and fused.runs_triton(parts[0].device):
        from moe_kernels.triton_kernels.norm import sum_of_squares

        return sum_of_squares([part.contiguous() for part in parts])
    return _norms(parts, norm_type).pow(norm_type).sum()


def _norms(parts: list[Tensor], norm_type: float) -> Tensor:
    chunks = [chunk for part in parts for chunk in (part.flatten().split(_CPU_CHUNK) if part.is_cpu else [part])]
    wide = [torch.promote_types(chunk.dtype, torch.float32) for chunk in chunks]
    norms = [torch.linalg.vector_norm(chunk, norm_type, dtype=dtype) for chunk, dtype in zip(chunks, wide, strict=True)]
    return torch.stack(norms).double()
