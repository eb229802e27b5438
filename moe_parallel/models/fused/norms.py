"""A family's RMSNorm on torch's fused kernel, which reads its input once and keeps no fp32 copy of it.

A norm is recognized by the values that it computes, so a norm that does more than RMSNorm is left unchanged.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_parallel.models.patching import attach, find_attached, override_attrs, wrap_forward


class RMSNormSpec(NamedTuple):
    eps: float
    adds_one: bool  # to the weight, as Gemma's and Qwen3.5's do


def fuse_norms(model: nn.Module) -> None:
    for module in model.modules():
        if (spec := rms_norm_spec(module)) is not None:
            wrap_forward(module, _forward, module, spec)
            attach(module, spec)


def is_fused(module: nn.Module) -> bool:
    return find_attached(module, RMSNormSpec) is not None


def rms_norm_spec(module: Any) -> RMSNormSpec | None:
    """Return the spec of a plain RMSNorm, or None for any other module. The weight may be on the meta device."""
    eps, parameters = getattr(module, "variance_epsilon", getattr(module, "eps", None)), dict(module.named_parameters())
    if "RMSNorm" not in type(module).__name__ or not isinstance(eps, float) or "forward" in vars(module):
        return None
    if set(parameters) - {"weight"} or any(parameter.ndim != 1 for parameter in parameters.values()):
        return None
    generator, size = torch.Generator().manual_seed(0), len(module.weight) if parameters else 16
    # The second row is small enough for eps to show.
    x = torch.randn(1, 2, size, generator=generator, device="cpu") * torch.tensor([[1.0], [eps**0.5]], device="cpu")
    weight = torch.randn(size, generator=generator, device="cpu") if parameters else None

    def own(dtype: torch.dtype) -> Any:
        with override_attrs({} if weight is None else {(module, "weight"): weight.to(dtype)}), torch.no_grad():
            return module.forward(x.to(dtype))

    try:
        expected, narrow = own(torch.float32), own(torch.bfloat16)
    except Exception:  # it takes more inputs, or another shape
        return None
    if not isinstance(narrow, Tensor) or (narrow.shape, narrow.dtype) != (x.shape, torch.bfloat16):
        return None
    specs = (RMSNormSpec(eps, adds_one) for adds_one in (False, True))
    return next((spec for spec in specs if torch.allclose(_rms_norm(x, weight, spec), expected, 1e-5, 1e-6)), None)


def _forward(forward: Callable[..., Any], module: nn.Module, spec: RMSNormSpec, *args: Any, **kwargs: Any) -> Any:
    """Run the norm on the fused kernel where possible, and otherwise on the family's own code.

    The compiler fuses the family's code by itself. The kernel takes a single dtype, which autocast would widen.
    """
    if torch.compiler.is_compiling() or len(args) != 1 or kwargs:
        return forward(*args, **kwargs)
    x, weight = args[0], getattr(module, "weight", None)
    is_usual = weight is None or (type(weight) in (Tensor, nn.Parameter) and weight.dtype == x.dtype)
    if not (is_usual and x.is_cuda and x.numel()) or torch.is_autocast_enabled("cuda"):
        return forward(x)
    return _rms_norm(x, weight, spec)


def _rms_norm(x: Tensor, weight: Tensor | None, spec: RMSNormSpec) -> Tensor:
    if weight is None or not spec.adds_one:
        return F.rms_norm(x, x.shape[-1:], weight, spec.eps)
    # In 16 bits, `1 + weight` would round away what a weight near zero has learned.
    normed = F.rms_norm(x, x.shape[-1:], None, spec.eps)
    return torch.addcmul(normed, normed, weight)
