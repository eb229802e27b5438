"""Importing this puts the simulated device into torch. `use` then says what cards there are."""

from tests.simulated_gpu import native  # noqa: F401 - before anything that imports torch

# isort: split
from tests.simulated_gpu import (
    attention,
    bitsandbytes_kernels,
    compilers,
    cuda_module,
    cudnn,
    matmuls,
    nccl,
    other_kernels,
    sdpa,
)

for part in (cuda_module, matmuls, attention, cudnn, sdpa, other_kernels, nccl, compilers, bitsandbytes_kernels):
    part.install()


def use(card):
    """Call it once, before the process's first CUDA tensor."""
    cuda_module.use(card)
    nccl.use(card)
    compilers.use(card)
    bitsandbytes_kernels.use(card)
