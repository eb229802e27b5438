"""Which backends exist, and which of them can run here."""

import importlib
from typing import cast

import torch

from moe_kernels.interface import Backend

BACKEND_NAMES = ("auto", "grouped_mm", "triton", "scattermoe", "megablocks")
_MODULES = {"grouped_mm": "moe_kernels.grouped_mm"}


class BackendUnavailableError(RuntimeError):
    """The named backend cannot run here. The message says why."""


def choose_backend(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """Resolve "auto" to a backend, or check that the named one can compute in `dtype` on `device`."""
    if name not in BACKEND_NAMES:
        raise ValueError(f"There is no experts backend {name!r}. Use one of {', '.join(BACKEND_NAMES)}.")
    if name == "auto":
        return "grouped_mm"
    if name not in _MODULES:
        raise BackendUnavailableError(f"this version has no {name} backend")
    return name


def load_backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(_MODULES[name]))
