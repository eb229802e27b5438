import json
import os
import subprocess
import sys

import pytest

# What one block may use. The default configs also fit the 99 KiB of sm86 and sm89.
SHARED_KIB = {80: 163, 90: 227, 100: 227}
MATMULS = {"project", "project_up", "project_down_backward", "outer"}
STREAMING = {"_activate", "_activate_backward", "_combine", "_spread", "_logsumexp", "_logit_gradient"}
STREAMING |= {"_moments", "_adamw", "_sum_of_squares"}


@pytest.mark.parametrize(
    ("capability", "configs"), [(90, "default"), *(pytest.param(c, "all", marks=pytest.mark.slow) for c in SHARED_KIB)]
)
def test_kernels_compile_for_each_card_and_fit_it(capability, configs):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpus", str(capability), configs]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = list(map(json.loads, done.stdout.splitlines()))
    assert {k["kernel"] for k in kernels} - {"_dequantize"} == MATMULS | STREAMING | {"_counting_sort"}
    assert any(kernel["sizes"]["FORMAT"] for kernel in kernels) == (configs == "all")
    for kernel in kernels:
        assert kernel["fp32"] or kernel["tensor_cores"] == (kernel["kernel"] in MATMULS), kernel
        takes_descriptors = capability >= 90 and kernel["kernel"] == "project_up" and not kernel["sizes"]["FORMAT"]
        assert kernel["descriptors"] or not takes_descriptors, kernel
        assert kernel["shared"] <= 1024 * (99 if kernel["default"] and capability == 80 else SHARED_KIB[capability]), (
            kernel
        )
        assert not kernel["atomics"], kernel
        is_narrow = kernel["sizes"]["ALIGNED"] is False or (kernel["sizes"]["WIDTH"] or 128) < 128
        assert kernel["wide_loads"] or is_narrow or kernel["kernel"] not in STREAMING, kernel
        assert not (kernel["default"] and kernel["spilled"] and not kernel["fp32"]), kernel
