"""Starting the ranks of a run, and ending them all with one message."""

import contextlib
import logging
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from moe_parallel import _compat
from moe_parallel.distributed.devices import default_device_type, free_memory, require_devices, usable_cores
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.errors import UsageError, explain_os_error, first_line, logger
from moe_parallel.progress import working_on
from moe_parallel.state import get_state
from moe_parallel.terminal import ends_with_its_reader
from moe_parallel.train.launch.restarts import LAUNCH_VARIABLE, fresh_store, is_orphaned, launch_name

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
LESS_MEMORY = (
    "Try --activation_checkpointing full, a lower --per_device_train_batch_size with more "
    "--gradient_accumulation_steps, a lower --max_seq_length, --load_model_dtype bfloat16, --use_lora all (alone or "
    "with --quantize_experts nf4), --offload activations, or more ranks."
)

_SECONDS_TO_SAVE = 1800
_SECONDS_TO_NOTICE = 15  # half of what torchrun leaves between its SIGTERM and its SIGKILL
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
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_CAUSES = {
    "SIGKILL": f" The operating system sends that signal when memory runs out. {LESS_MEMORY}",
    "SIGABRT": " NCCL ends a rank with that signal when it has waited for longer than --ddp_timeout.",
}


class Stopped(Exception):
    """The exception that all ranks raise once they have saved a checkpoint in response to a stop signal."""

    def __init__(self, number: int, advice: str) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. {advice}")
        self.number = number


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
            f"The layout needs {count} ranks, but this machine only has the memory to start {most}. Lower the degrees. "
            "(--expert_degree counts ranks, not experts.)"
        )
    os.environ[LAUNCH_VARIABLE] = launch_name()
    threading.Thread(target=_stop_when_orphaned, daemon=True).start()
    # Those of a torchrun that started this lone process would send the new ranks to its store.
    for name in [name for name in os.environ if name.startswith(_LAUNCHER_VARIABLES)]:
        del os.environ[name]
    os.environ["PYTHONPATH"] = os.pathsep.join(path for path in sys.path if path)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # By default torchrun would die of SIGUSR1, and give the ranks 30 seconds to save.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SECONDS_TO_SAVE))
    signals = ",".join(number.name for number in (*STOP_SIGNALS, signal.SIGQUIT))
    launch = ["--standalone", "--local-addr=127.0.0.1", f"--signals-to-handle={signals}"]
    # A rank that fails has said why. The launcher's own report would bury that.
    logging.disable(logging.ERROR)
    try:
        torchrun([*launch, f"--nproc-per-node={count}", "-m", "moe_parallel", *argv])
    except ChildFailedError as error:
        if message := explain_killed_rank(error.failures):
            print(f"error: {message}", file=sys.stderr)
        sys.exit(max(1, *(other.exitcode for other in error.failures.values())))
    except SignalException as error:
        sys.exit(128 + error.sigval)
    sys.exit(0)


def explain_killed_rank(failures: Mapping[int, Any]) -> str | None:
    """Name the rank that a signal has ended, if that is why the run failed. A rank that exited has said why itself.

    `failures` are the failures that torchrun saw, in order. Once one rank has failed, torchrun sends the others
    SIGTERM, and later SIGKILL to those that are stuck in a collective. Neither signal is the cause of the failure.
    """
    first = next(iter(failures.values()))
    for rank, failure in failures.items():
        # The ranks that lose a killed one can exit before torchrun has looked.
        killed_at_once = (
            failure.exitcode == -signal.SIGKILL and failure.timestamp < first.timestamp + _SECONDS_TO_NOTICE
        )
        if killed_at_once or -failure.exitcode in _CRASHES or (failure is first and failure.exitcode < 0):
            return f"rank {rank} was ended by {failure.signal_name()}.{_CAUSES.get(failure.signal_name(), '')}"
    return None


def run_rank(job: Callable[[torch.device], None]) -> None:
    """Run one rank's job. When it fails the process exits, upon which the launcher ends the other ranks."""
    store = None
    if not is_lone_process() and "MASTER_ADDR" in os.environ:
        with working_on("Waiting for the other ranks to start"):
            store = fresh_store(*next(dist.rendezvous("env://")))
    try:
        with working_on("Connecting the ranks"):
            device = join_process_group(store=store)
        if device.type == "cpu":
            share_cores()
        job(device)
        sys.stdout.flush()
        dist.barrier()
    except Stopped as stopped:
        logger.info(str(stopped))
        dist.barrier()
        _exit_now(128 + stopped.number)
    except KeyboardInterrupt:
        _exit_now(128 + signal.SIGINT)
    except Exception as error:
        if ends_with_its_reader(error):
            _someone_failed_first(store, reports=True)  # so that the ranks that lose this one say nothing
            _exit_now(128 + signal.SIGPIPE)
        message = explain(error)
        if _someone_failed_first(store, reports=message is not None):
            _exit_now(2)
        if message is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        _exit_now(2)
    dist.destroy_process_group()


def explain(error: Exception) -> str | None:
    """Return a message for a failure that the user can do something about, or None for a bug."""
    text, rank = first_line(error), os.environ.get("RANK", 0)
    if isinstance(error, UsageError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return explain_os_error(error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in text:
        return f"Rank {rank} ran out of memory ({text[:160]}). {LESS_MEMORY}"
    if _is_collective_timeout(error, text):
        return (
            f"Rank {rank} timed out waiting for the others, so one of them is stuck or far slower. Resume from the "
            "last checkpoint, with a higher --ddp_timeout if a step can take that long."
        )
    if isinstance(error, RuntimeError) and re.search("Connection (closed|reset) by peer|remote process exited", text):
        return (
            f"Rank {rank} lost its connection to another rank, which has failed or was killed. Resume from the last "
            "checkpoint."
        )
    return None


def _is_collective_timeout(error: Exception, text: str) -> bool:
    if isinstance(error, dist.DistError):
        return re.search("timed out|timeout", text, re.IGNORECASE) is not None
    # gloo's has no class of its own, and neither have all of NCCL's in torch 2.16.
    wordings = r"Timed out waiting \d+ms for (send|recv)|NCCL operation timed out|Operation timed out after \d+"
    return isinstance(error, RuntimeError) and re.search(wordings, text) is not None


def set_timeout(model: nn.Module, seconds: float) -> None:
    """Set the collective timeout of the default process group and of all the model's process groups."""
    meshes = {parameter.device_mesh for parameter in model.parameters() if isinstance(parameter, DTensor)}
    for_activations = ours.groups.values() if (ours := get_state(model).meshes) else ()
    for group in {dist.group.WORLD, *for_activations, *(group for mesh in meshes for group in mesh.get_all_groups())}:
        if group is not None:
            _compat.set_group_timeout(group, timedelta(seconds=seconds))


def _stop_when_orphaned() -> None:
    while not is_orphaned():
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)


def share_cores() -> None:
    cores = usable_cores()
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # torchrun sets OMP_NUM_THREADS to 1 for several ranks, which would leave cores idle. Any other limit holds.
    limit = cores if ranks > 1 and os.environ.get("OMP_NUM_THREADS") == "1" else torch.get_num_threads()
    torch.set_num_threads(max(1, min(limit, cores // ranks)))


def _someone_failed_first(store: dist.Store | None, reports: bool) -> bool:
    """Return whether another rank on this node has already reported a failure.

    Only one rank on each node reports bad input. Ranks whose collectives break after it has exited print nothing.
    """
    if store is None:
        return False
    with contextlib.suppress(dist.DistError):
        key = f"refused on node {os.environ.get('GROUP_RANK', 0)}"
        if reports:
            return store.add(key, 1) > 1
        return store.add(key, 0) > 0
    return False


def _exit_now(code: int) -> NoReturn:
    """Flush the output and exit at once.

    A normal exit would wait for the process group, whose other ranks may be stuck in a collective.
    """
    with contextlib.suppress(OSError):
        sys.stderr.flush()
        sys.stdout.flush()
    os._exit(code)
