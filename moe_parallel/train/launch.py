"""Starting the ranks of a run, and ending them all with one message."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import NoReturn

import torch
import torch.distributed as dist

from moe_parallel.devices import default_device_type, free_memory, join_process_group, require_devices, usable_cores
from moe_parallel.messages import UsageError

_BYTES_TO_START_A_RANK = 2**29
_LAUNCHER_VARIABLES = (
    "TORCHELASTIC_",
    "MASTER_",
    "GROUP_",
    "ROLE_",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "RANK",
    "WORLD_SIZE",
)


def is_lone_process() -> bool:
    return os.environ.get("WORLD_SIZE", "1") == "1"


def start_local_ranks(count: int, argv: list[str]) -> NoReturn:
    """Run `moe-parallel ARGV` on `count` ranks of this machine through torch's launcher, and exit as they do."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main as torchrun

    require_devices(default_device_type(), count)
    if count > (most := free_memory(torch.device("cpu")) // _BYTES_TO_START_A_RANK):
        raise UsageError(
            f"The layout needs {count} ranks, and this machine has the memory to start {most}. "
            "--expert_degree counts ranks, not experts: lower it."
        )
    # Those of a torchrun that started this lone process would send the new ranks to its store.
    for name in [name for name in os.environ if name.startswith(_LAUNCHER_VARIABLES)]:
        del os.environ[name]
    os.environ["PYTHONPATH"] = os.pathsep.join(path for path in sys.path if path)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # A rank that fails has said why. The launcher's own report would bury that.
    logging.disable(logging.ERROR)
    try:
        torchrun(["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={count}", "-m", "moe_parallel", *argv])
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if not any(other.exitcode > 0 for other in error.failures.values()) or failure.exitcode == -9:
            print(f"error: rank {rank} was ended by {failure.signal_name()}.", file=sys.stderr)
        sys.exit(max(1, *(other.exitcode for other in error.failures.values())))
    except SignalException as error:
        sys.exit(128 + error.sigval)
    sys.exit(0)


def run_rank(job: Callable[[torch.device], None]) -> None:
    """Run one rank's job. When it fails the process exits, upon which the launcher ends the other ranks."""
    store = None
    if not is_lone_process() and "MASTER_ADDR" in os.environ:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        store = dist.PrefixStore(f"attempt {attempt}", next(dist.rendezvous("env://"))[0])
    try:
        device = join_process_group(store=store)
        if device.type == "cpu":
            _share_cores()
        job(device)
    except Exception as error:
        if _someone_failed_first(store, error):
            _exit_now(2)
        if not isinstance(error, UsageError):
            raise
        print(f"error: {error}", file=sys.stderr)
        _exit_now(2)
    dist.barrier()
    dist.destroy_process_group()


@contextlib.contextmanager
def refusing_together() -> Iterator[None]:
    """Raise on all ranks what the block, which must have no collectives, refuses on any. So each node says why."""
    refusals: list[str | None] = [None] * dist.get_world_size()
    try:
        yield
    except UsageError as error:
        dist.all_gather_object(refusals, str(error))
    else:
        dist.all_gather_object(refusals, None)
    if refusal := next(filter(None, refusals), None):
        raise UsageError(refusal)


def _share_cores() -> None:
    cores = usable_cores()
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # torchrun sets OMP_NUM_THREADS to 1 for several ranks, which would leave cores idle. Any other limit holds.
    limit = cores if ranks > 1 and os.environ.get("OMP_NUM_THREADS") == "1" else torch.get_num_threads()
    torch.set_num_threads(max(1, min(limit, cores // ranks)))


def _someone_failed_first(store: dist.Store | None, error: Exception) -> bool:
    """One rank on each node reports bad input. Ranks whose collectives break once it has left add nothing."""
    if store is None:
        return False
    with contextlib.suppress(dist.DistError):
        key = f"refused on node {os.environ.get('GROUP_RANK', 0)}"
        if isinstance(error, UsageError):
            return store.add(key, 1) > 1
        return store.add(key, 0) > 0
    return False


def _exit_now(code: int) -> NoReturn:
    """A normal exit would wait for the process group, whose other ranks may be stuck in a collective."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)
