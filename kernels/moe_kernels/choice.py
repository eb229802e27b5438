"""Choosing a backend that can run on this device and passes a check of its results."""

import os
import warnings

import torch

from moe_kernels.activations import ACTIVATIONS
from moe_kernels.backends import BACKENDS, load_backend
from moe_kernels.grouped_mm import has_native_kernel
from moe_kernels.interface import ExpertShapes
from moe_kernels.trials import check_itself, seconds_a_pass

BACKEND_NAMES = ("auto", *BACKENDS)


class BackendUnavailableError(RuntimeError):
    """The named backend cannot run here. The message says why."""


def choose_backend(name: str, device: torch.device, dtype: torch.dtype, *, shapes: ExpertShapes | None = None) -> str:
    """Resolve "auto" to a backend, or check that the named one can compute in `dtype` on `device`.

    Every backend takes every form of `Experts`. With `shapes`, "auto" and the check go by those experts.
    """
    if name not in BACKEND_NAMES:
        raise ValueError(f"There is no experts backend {name!r}. Use one of {', '.join(BACKEND_NAMES)}.")
    if name in ("scattermoe", "megablocks") and shapes and (size := _largest_projection(shapes)) >= 2**31:
        raise BackendUnavailableError(f"its 32-bit offsets cannot address a projection of {size:,} weights")
    if name == "auto":
        name = _likely_fastest(device, dtype, shapes)
        if reason := _unavailable_reason(name, device, dtype, shapes):
            other = "triton" if name == "grouped_mm" else "grouped_mm"
            warnings.warn(f"The {name} backend cannot run: {reason}. The experts run on {other} instead.", stacklevel=2)
            name = other
    if reason := _unavailable_reason(name, device, dtype, shapes):
        raise BackendUnavailableError(reason)
    return name


def time_backends(device: torch.device, dtype: torch.dtype, shapes: ExpertShapes, num_pairs: int) -> dict[str, float]:
    """Return the seconds of a pass on each backend that "auto" may choose, or nothing if there is no choice to make.

    A backend that fails at these shapes is left out, with a warning. Running out of memory raises.
    """
    names = ("grouped_mm", "triton")
    if not has_native_kernel(device, dtype) or any(_unavailable_reason(name, device, dtype, shapes) for name in names):
        return {}
    from moe_kernels.triton_kernels.launch import is_interpreted

    if is_interpreted():
        return {}
    seconds = {}
    for name in names:
        try:
            seconds[name] = seconds_a_pass(name, device, dtype, shapes, num_pairs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's own are no RuntimeError
            warnings.warn(f"The {name} backend fails at these experts' shapes: {error!r}", stacklevel=2)
    return seconds


def _likely_fastest(device: torch.device, dtype: torch.dtype, shapes: ExpertShapes | None) -> str:
    """Return the backend that is likely to be the fastest, without timing any.

    Our Triton kernels fuse LoRA and biases, each of which costs grouped_mm more passes over the rows. They also take
    quantized weights with no host sync.
    """
    if device.type != "cuda":
        return "grouped_mm"
    if not has_native_kernel(device, dtype):
        return "triton"
    if shapes and any(shapes.formats):
        return "triton"
    is_fused = shapes and ACTIVATIONS[shapes.activation].fusable and not shapes.lora_dropout
    return "triton" if shapes and is_fused and (any(shapes.lora_ranks) or shapes.has_bias) else "grouped_mm"


def _unavailable_reason(name: str, device: torch.device, dtype: torch.dtype, shapes: ExpertShapes | None) -> str | None:
    if name == "grouped_mm" and device.type != "cuda":
        return None
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not (interpreted and device.type == "cpu"):
        return "it needs a GPU, or TRITON_INTERPRET=1 on a CPU"
    if interpreted and dtype == torch.bfloat16:
        return "Triton's interpreter computes bfloat16 wrongly. Unset TRITON_INTERPRET, or compute in float32"
    try:
        load_backend(name)
    except ImportError as error:
        return f"{error.name or name} cannot be imported ({BACKENDS[name][1]})"
    return check_itself(name, device, dtype, shapes)


def _largest_projection(shapes: ExpertShapes) -> int:
    outputs = shapes.intermediate_size * (2 if ACTIVATIONS[shapes.activation].gated else 1)
    return shapes.num_experts * shapes.hidden_size * outputs
