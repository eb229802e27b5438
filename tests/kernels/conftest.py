"""The fixtures that the kernels' tests share."""

from collections import Counter

import pytest

from moe_kernels import fused, grouped_mm
from tests.kernels.backends import PACKAGES, require


@pytest.fixture(params=PACKAGES)
def backend(request, monkeypatch):
    """grouped_mm is as on a GPU: grouped, with Triton between the matmuls."""
    require(request.param)
    if request.param == "grouped_mm":
        monkeypatch.setattr(grouped_mm, "has_native_kernel", lambda device, dtype: True)
    if request.param in ("grouped_mm", "triton"):
        monkeypatch.setattr(fused, "runs_triton", lambda device: True)
    return request.param


@pytest.fixture
def timed(monkeypatch):
    """Tuning runs in the interpreter, from 10 rows on. Each candidate that is timed counts as the fastest so far."""
    require("triton")
    from moe_kernels.triton_kernels import tuning

    timed = []
    monkeypatch.setattr(tuning, "TUNED", {})
    monkeypatch.setattr(tuning, "_untuned_calls", Counter())
    monkeypatch.setattr(tuning, "FEWEST_ROWS_TO_TUNE", 10)
    monkeypatch.setattr(tuning, "can_time", lambda device: True)
    monkeypatch.setattr(tuning, "do_bench", lambda run, **options: timed.append(1) or -len(timed))
    return timed
