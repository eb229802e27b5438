"""Support for ranks that torchrun may restart after a failure."""

import os
import socket
import time
import uuid

import psutil
import torch.distributed as dist

from moe_parallel.distributed.process_group import TIMEOUT

# A lone process hands this to the ranks that it starts, for it is its own torchrun that restarts them.
LAUNCH_VARIABLE = "MOE_PARALLEL_LAUNCH"

_LAUNCHER = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None


def launch_name() -> str:
    """Return a name that is unique to this node's torchrun and the same in all its restarts.

    The name is empty if torchrun does not restart failed ranks.
    """
    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) < 1:
        return os.environ.get(LAUNCH_VARIABLE, "")
    launcher = psutil.Process(os.getppid())
    return f"{socket.gethostname()}:{launcher.pid}:{launcher.create_time() - psutil.boot_time():.0f}"


def is_orphaned() -> bool:
    """Whether the torchrun that started this rank has died.

    torchrun dies of a signal that it was not told to forward, and its ranks would keep training unnoticed.
    """
    return _LAUNCHER not in (None, os.getppid())


def fresh_store(store: dist.Store, rank: int, world_size: int) -> dist.Store:
    """Return a namespace in torchrun's store that no earlier attempt has written to.

    The ranks agree on it by a handshake, since nodes count their restarts differently.
    """
    mine = uuid.uuid4().hex
    if rank:
        store.set(f"hello {rank}", mine)
        attempt = store.get(f"answer {mine}").decode()
        store.add(f"joined {attempt}", 1)
        return dist.PrefixStore(attempt, store)
    deadline = time.monotonic() + TIMEOUT.total_seconds()
    while store.add(f"joined {mine}", 0) < world_size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("Timed out while the ranks were starting.")
        # A greeting may still be that of a dead rank, so each is answered until all have joined.
        for other in range(1, world_size):
            store.set(f"answer {store.get(f'hello {other}').decode()}", mine)
        time.sleep(0.05)
    return dist.PrefixStore(mine, store)
