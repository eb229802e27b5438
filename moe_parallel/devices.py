"""This process's device, what it can compute in, and its process group."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from moe_parallel import private
from moe_parallel.messages import UsageError

# Ranks wait for one that is downloading a model or writing it out, which can outlast NCCL's 10 minutes.
TIMEOUT = timedelta(hours=2)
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
            "Lower --expert_degree, the other degrees or --nproc_per_node, "
            'or set CUDA_VISIBLE_DEVICES="" to run on the CPU.'
        )


def join_process_group(
    device_type: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    store: dist.Store | None = None,
) -> torch.device:
    """Start the default process group unless it runs already, and return this rank's device."""
    device = torch.device(device_type or default_device_type())
    if device.type != "cpu":
        module = torch.get_device_module(device.type)
        if not dist.is_initialized():
            require_devices(device.type, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
        if module.device_count() > 1 and module.current_device() == 0:
            known = dist.get_rank() if dist.is_initialized() else rank or int(os.environ.get("RANK", 0))
            module.set_device(int(os.environ.get("LOCAL_RANK", known % module.device_count())))
        device = torch.device(device.type, module.current_device())

    if not dist.is_initialized():
        size = world_size or int(os.environ.get("WORLD_SIZE", 1))
        if size == 1:
            store = dist.HashStore()
        elif store is None and "MASTER_ADDR" not in os.environ:
            raise UsageError(f"{size} ranks need a launcher to find each other. Start the script with torchrun.")
        dist.init_process_group(
            dist.get_default_backend_for_device(device),
            rank=int(os.environ.get("RANK", 0)) if rank is None else rank,
            world_size=size,
            store=store,
            timeout=TIMEOUT,
            device_id=None if device.type == "cpu" else device,
        )
    for name, given, actual in (("rank", rank, dist.get_rank()), ("world_size", world_size, dist.get_world_size())):
        if given not in (None, actual):
            raise UsageError(f"{name}={given}, but the process group says {actual}. Leave {name} out.")
    if device.type != "cpu" and dist.get_world_size() > 1:
        _connect_to_rank_zero(device)
    return device


def _connect_to_rank_zero(device: torch.device) -> None:
    """Use the point-to-point connections that a checkpoint and an export need.

    NCCL allocates a connection's buffers at its first use, outside torch's cache. By the first save, that cache may
    hold the whole card.
    """
    own = torch.zeros(1, device=device)
    everyones = [own.clone() for _ in range(dist.get_world_size())] if dist.get_rank() == 0 else None
    dist.gather(own, everyones, dst=0)
    dist.scatter(own, everyones, src=0)


def inherit_timeout(groups: Iterable[dist.ProcessGroup]) -> None:
    """Give these groups the default group's timeout. torch gives a new group its backend's, which for NCCL is short."""
    world = dist.group.WORLD
    if world is not None and any(name in dist.get_backend_config() for name in ("nccl", "gloo")):
        for group in groups:
            private.set_group_timeout(group, private.group_timeout(world))


def own_rank() -> int:
    """0 with no process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def gather(value: Any) -> list[Any]:
    """Every rank's value, in the order of the ranks. It works with no process group too."""
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def has_instructions(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the device multiplies matrices of `dtype` in hardware."""
    if dtype not in _CPU_INSTRUCTIONS:
        return True
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return any(capabilities.get(name) for name in _CPU_INSTRUCTIONS[dtype])
    return device.type != "cuda" or dtype != torch.bfloat16 or torch.cuda.is_bf16_supported(including_emulation=False)


def default_compute_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """Emulated 16-bit matmuls are many times slower than fp32 ones, so such weights are cast up as they are used."""
    return dtype if has_instructions(device, dtype) else torch.float32


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def free_memory(device: torch.device) -> int:
    """Bytes. On a CPU, what is free within the container's limit."""
    if device.type != "cpu":
        module = torch.get_device_module(device.type)
        return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    return min([psutil.virtual_memory().available, *_room_in_control_groups()])


def _room_in_control_groups() -> Iterator[int]:
    """A limit may be on any group above this process's. Cached files can be dropped, so they count as free."""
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
