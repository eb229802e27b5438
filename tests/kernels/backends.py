"""The package that each backend needs."""

import contextlib
import os

import pytest

from moe_kernels.backends import load_backend

PACKAGES = {"grouped_mm": "triton", "triton": "triton", "scattermoe": "scattermoe", "megablocks": "stk"}


def require(backend, interpreted=True):
    if interpreted and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs Triton's interpreter")
    with contextlib.suppress(ImportError):
        load_backend(backend)  # first, so that scattermoe leaves the reference alone
    return pytest.importorskip(PACKAGES[backend])
