"""This process's device: the dtypes that it computes in, its cores and its free memory."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from moe_parallel.errors import UsageError, setting

# The system kills a process that runs out of host memory, with no message. So some is left.
USABLE_HOST_SHARE = 0.9
_CPU_INSTRUCTIONS = {
    torch.bfloat16: ("avx512_bf16", "amx_bf16", "bf16"),
    torch.float16: ("avx512_fp16", "amx_fp16", "fp16_arith"),
}


def default_device_type() -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPUs have no collectives.
    return "cpu" if accelerator is None or accelerator.type == "mps" else accelerator.type


def require_devices(device_type: str, ranks: int) -> None:
    """Refuse to put `ranks` processes on this node if they would have to share a GPU."""
    if device_type != "cpu" and (found := torch.get_device_module(device_type).device_count()) < ranks:
        raise UsageError(
            f"This run needs {ranks} {device_type} devices on this node, one for each rank, and finds {found}. "
            f"Lower {setting('expert_degree')}, the other degrees or torchrun's --nproc_per_node, "
            'or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
        )


def has_instructions(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device multiplies matrices of `dtype` in hardware."""
    if dtype not in _CPU_INSTRUCTIONS:
        return True
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return any(capabilities.get(name) for name in _CPU_INSTRUCTIONS[dtype])
    return device.type != "cuda" or dtype != torch.bfloat16 or torch.cuda.is_bf16_supported(including_emulation=False)


def usable_cores() -> int:
    """Return the number of cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def free_memory(device: torch.device) -> int:
    """Return the device's free memory in bytes. For a CPU, that is what is free within the container's limit."""
    if device.type != "cpu":
        module = torch.get_device_module(device.type)
        return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    return min([psutil.virtual_memory().available, *_room_in_control_groups()])


def _room_in_control_groups() -> Iterator[int]:
    """Yield the free bytes under each memory limit of this process's cgroups and their ancestors.

    Cached files can be dropped, so they count as free.
    """
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            limit, used = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
            for name in (Path(group), *Path(group).parents):
                folder = Path(f"/sys/fs/cgroup/{controllers}/{name}")
                with contextlib.suppress(OSError, ValueError, KeyError):
                    usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield int((folder / limit).read_text()) - int(usage[used])


def apply_tf32(wanted: bool, device: torch.device) -> None:
    """Let this process's float32 matmuls use TF32, if that is `wanted` and the device is a GPU."""
    if wanted and device.type == "cuda":
        torch.set_float32_matmul_precision("high")
