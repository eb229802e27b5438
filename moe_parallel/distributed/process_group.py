"""The default process group: joining it, its timeout, and small collectives over all ranks."""

import atexit
import functools
import math
import os
import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from packaging.version import Version

from moe_parallel import _compat
from moe_parallel.distributed.devices import default_device_type, require_devices
from moe_parallel.errors import UsageError, warn
from moe_parallel.progress import working_on

# Ranks wait for one that is downloading a model or writing it out, which can outlast NCCL's 10 minutes.
TIMEOUT = timedelta(hours=2)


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
    _say_if_torch_is_untested(torch.__version__)
    if "gloo" in dist.get_backend_config() and dist.get_world_size() > 1:
        _pause_at_exit()
    return device


@functools.cache
def _say_if_torch_is_untested(version: str) -> None:
    if Version(version).release[:2] > _compat.NEWEST_TESTED_TORCH:
        warn(
            f"torch {version} is newer than {'.'.join(map(str, _compat.NEWEST_TESTED_TORCH))}, the newest that "
            "moe_parallel has been tested with. To check your model's gradients on it, run moe-parallel verify with "
            "the flags of your run."
        )


@functools.cache
def _pause_at_exit() -> None:
    """Make the process sleep briefly at exit, so that gloo's threads can finish.

    Those threads need the GIL to free the last collective's tensors, and abort a process that is shutting down.
    `destroy_process_group` does not join them while a mesh holds their group, and torch has no call that does.
    """
    atexit.register(time.sleep, 0.2)


def _connect_to_rank_zero(device: torch.device) -> None:
    """Open the point-to-point connections to rank 0 that a checkpoint and an export need.

    NCCL allocates a connection's buffers at its first use, outside torch's caching allocator. By the first save, that
    allocator may hold all of the GPU's memory.
    """
    own = torch.zeros(1, device=device)
    everyones = [own.clone() for _ in range(dist.get_world_size())] if dist.get_rank() == 0 else None
    dist.gather(own, everyones, dst=0)
    dist.scatter(own, everyones, src=0)


def inherit_timeout(groups: Iterable[dist.ProcessGroup]) -> None:
    """Give these groups the default group's timeout, instead of their backend's default, which for NCCL is short."""
    world = dist.group.WORLD
    if world is not None and any(name in dist.get_backend_config() for name in ("nccl", "gloo")):
        for group in groups:
            _compat.set_group_timeout(group, _compat.group_timeout(world))


def get_rank() -> int:
    """Return this process's rank, or 0 if there is no process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def gather_objects(value: Any) -> list[Any]:
    """Return every rank's value, in rank order. This also works with no process group."""
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        with working_on("Waiting for the other ranks"):
            dist.all_gather_object(values, value)
    return values


def ranks_per_node() -> int:
    """Return the greatest common divisor of the nodes' numbers of ranks. All ranks call this."""
    return math.gcd(*gather_objects(int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))))


def barrier() -> None:
    """Wait for all ranks. Unlike `dist.barrier`, this also works with no process group."""
    gather_objects(None)


def from_rank_zero(value: Any) -> Any:
    """Return rank 0's value on every rank. Unlike `gather_objects`, it sends nothing else."""
    values = [value]
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.broadcast_object_list(values, src=0)
    return values[0]
