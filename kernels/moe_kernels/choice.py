"""Choosing a backend that works here, and is seen to."""

import functools
import os
import warnings

import torch

from moe_kernels.backends import BACKENDS, load_backend
from moe_kernels.grouped_mm import has_native_kernel
from moe_kernels.interface import Experts, LoRA, Projection
from moe_kernels.op import expert_mlp
from moe_kernels.reference import reference_mlp

BACKEND_NAMES = ("auto", *BACKENDS)


class BackendUnavailableError(RuntimeError):
    """The named backend cannot run here. The message says why."""


def choose_backend(name: str, device: torch.device, dtype: torch.dtype, num_weights: int = 0) -> str:
    """Resolve "auto" to a backend, or check that the named one can compute in `dtype` on `device`.

    Every backend takes every form of `Experts`. `num_weights` is the size of the largest projection on this device.
    """
    if name not in BACKEND_NAMES:
        raise ValueError(f"There is no experts backend {name!r}. Use one of {', '.join(BACKEND_NAMES)}.")
    if name in ("scattermoe", "megablocks") and num_weights >= 2**31:
        raise BackendUnavailableError(f"its 32-bit offsets cannot address a projection of {num_weights:,} weights")
    if name == "auto":
        name = "triton" if device.type == "cuda" and not has_native_kernel(device, dtype) else "grouped_mm"
        if reason := _unavailable_reason(name, device, dtype):
            other = "triton" if name == "grouped_mm" else "grouped_mm"
            warnings.warn(f"The {name} backend cannot run: {reason}. The experts run on {other} instead.", stacklevel=2)
            name = other
    if reason := _unavailable_reason(name, device, dtype):
        raise BackendUnavailableError(reason)
    return name


def _unavailable_reason(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    if name == "grouped_mm" and device.type != "cuda":
        return None
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not (interpreted and device.type == "cpu"):
        return "it needs a GPU, or TRITON_INTERPRET=1 on a CPU"
    if interpreted and dtype == torch.bfloat16:
        return "Triton's interpreter computes bfloat16 wrongly"
    try:
        load_backend(name)
    except ImportError as error:
        return f"{error.name or name} cannot be imported ({BACKENDS[name][1]})"
    return check_itself(name, device, dtype)


@functools.cache
def check_itself(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Say what is wrong, if a small case with odd sizes, LoRA and an idle expert does not match the reference."""
    generator = torch.Generator().manual_seed(0)
    # torch has one kernel for groups with over 128 rows and columns, as real weights have, and one for LoRA's.
    tokens, hidden, width = (201, 136, 144) if name == "grouped_mm" else (21, 72, 40)

    def normal(*shape: int) -> torch.Tensor:
        values = torch.randn(shape, generator=generator, device="cpu") / shape[-1] ** 0.5
        return values.to(device, dtype).requires_grad_()

    def projection(outputs: int, inputs: int) -> Projection:
        return Projection(normal(3, outputs, inputs), lora=LoRA(normal(3, 6, inputs), normal(3, outputs, 6), 0.5))

    with torch.inference_mode(False), torch.enable_grad():
        x, weight = normal(tokens, hidden), normal(tokens, 2)
        experts = Experts(projection(2 * width, hidden), projection(hidden, width))
        index, inputs = torch.tensor([[2, 0]] * tokens, device=device), [x, weight, *experts.tensors().values()]
        expected = reference_mlp(8 * x.float(), index, weight, experts)
        try:
            actual = expert_mlp(8 * x, index, weight, experts, backend=name).float()
            ours, theirs = ([out, *torch.autograd.grad(out, inputs, x.detach().float())] for out in (actual, expected))
        except Exception as error:
            return f"it fails on a small input ({error!r})"
    # A GPU may multiply fp32 as TF32.
    tolerance = 1e-4 if dtype == torch.float32 and device.type == "cpu" else 3e-2
    for found, right in zip(ours, theirs, strict=True):
        if not (error_size := (found - right).float().norm() / right.float().norm()) < tolerance:
            return f"on a small input it is off the reference by {error_size.item():.1e}"
    return None
