"""Host memory for what is offloaded from a GPU."""

import math
import mmap
import os
import weakref
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from moe_parallel.distributed.devices import USABLE_HOST_SHARE, free_memory
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError, setting

_GIB = 2**30


def pinned_empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Allocate a long-lived pinned tensor. torch's own `pin_memory` would round its size up to a power of two."""
    if not (size := math.prod(shape) * dtype.itemsize):
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_DONTFORK)  # or Linux would copy the pinned pages for each worker of a data loader
    pages = np.frombuffer(mapping, dtype=np.uint8)
    runtime, address = torch.cuda.cudart(), pages.ctypes.data
    if error := int(runtime.cudaHostRegister(address, size, 0)):
        raise UsageError(
            f"CUDA cannot pin {size / _GIB:.2f} GiB more of host memory (CUDA error {error}). Free some host memory, "
            f"or leave {setting('offload')} out."
        )
    weakref.finalize(pages, runtime.cudaHostUnregister, address).atexit = False
    return torch.from_numpy(pages).view(dtype).view(tuple(shape))


def require_host_memory(needed: Mapping[str, float]) -> None:
    """Refuse to offload more than a node's host memory can hold, which all ranks of the node share.

    All ranks call this, each with the bytes that it offloads, by kind.
    """
    reports = gather_objects((os.environ.get("GROUP_RANK", "0"), dict(needed), free_memory(torch.device("cpu"))))
    for node in dict.fromkeys(node for node, _, _ in reports):
        own = [report for report in reports if report[0] == node]
        by_kind = {kind: sum(sizes.get(kind, 0) for _, sizes, _ in own) for kind in needed}
        usable = USABLE_HOST_SHARE * min(free for _, _, free in own)
        if sum(by_kind.values()) > usable:
            parts = ", ".join(f"{kind} {size / _GIB:.1f}" for kind, size in by_kind.items() if size)
            raise UsageError(
                f"{setting('offload')} needs {sum(by_kind.values()) / _GIB:.1f} GiB of host memory on node {node} "
                f"({parts}), and {usable / _GIB:.1f} GiB are usable. Offload less, shrink what is offloaded, or free "
                "some host memory."
            )
