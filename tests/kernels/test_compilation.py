import json
import os
import subprocess
import sys

import pytest

# What one block may use. The default configs fit the smallest.
SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
MATMULS = {"project", "project_up", "project_down_backward", "outer"}
STREAMING = {"_activate", "_activate_backward", "_combine", "_spread", "_logsumexp", "_logit_gradient"}
STREAMING |= {"_moments", "_adamw", "_sum_of_squares"}


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "configs"), [(90, "default"), *((c, "all") for c in SHARED_KIB)])
def test_kernels_compile_for_each_card_and_fit_it(capability, configs):
    is_oldest_triton = pytest.importorskip("triton").__version__.startswith("3.6.")
    command = [sys.executable, "-m", "tests.kernels.compile_for_gpus", str(capability), configs]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = list(map(json.loads, done.stdout.splitlines()))
    assert {k["kernel"] for k in kernels} - {"_dequantize"} == MATMULS | STREAMING | {
        "_count_by_chunk",
        "_counting_sort",
    }
    assert any(kernel["sizes"]["FORMAT"] for kernel in kernels) == (configs == "all")
    for kernel in kernels:
        assert kernel["fp32"] or kernel["tensor_cores"] == (kernel["kernel"] in MATMULS), kernel
        sizes, is_default = kernel["sizes"], kernel["config"] == 0
        has_descriptors = capability in (90, 100)
        if kernel["kernel"] == "project_up" or not has_descriptors:
            assert kernel["descriptors"] == (has_descriptors and not sizes["FORMAT"]), kernel
        # The tuner passes over a config that is too large for a small card.
        assert kernel["shared"] <= 1024 * SHARED_KIB[capability] or not (is_default or has_descriptors), kernel
        assert not kernel["atomics"], kernel
        is_narrow = sizes["ALIGNED"] is False or (sizes["WIDTH"] or 128) < 128
        assert kernel["wide_loads"] or is_narrow or kernel["kernel"] not in STREAMING, kernel
        spare_bytes = 32 if is_oldest_triton and sizes["FORMAT"] and not has_descriptors else 0
        assert kernel["spilled"] <= spare_bytes or kernel["fp32"] or not is_default, kernel
        is_thin = min(sizes[name] or 64 for name in "KMN") < 64
        if kernel["kernel"] in MATMULS and not (is_thin or kernel["fp32"] or sizes["FORMAT"]):
            assert kernel["buffers"] >= (3 if has_descriptors else 2), kernel
            assert capability != 90 or kernel["wgmma_columns"] >= (256 if kernel["config"] == 2 else 128), kernel
