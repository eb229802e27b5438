"""Running a function on real processes. They fork from a server that has imported torch once, so they start at once."""

import dataclasses
import faulthandler
import functools
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_parallel.models.attention.varlen.flash import NotDownloadedError
from tests.simulated_gpu.build import build_library, unavailable_reason
from tests.simulated_gpu.card import Card
from tests.simulated_gpu.commands import SECONDS_BETWEEN_CHECKS
from tests.simulated_gpu.order import assert_same_order

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preload"])
TIMEOUT = timedelta(minutes=5)


@dataclasses.dataclass(frozen=True)
class _Job:
    call: functools.partial
    world_size: int
    backend: str
    card: Card | None = None  # to simulate


def on_ranks(world_size, function, *args, end=True, **kwargs):
    """Return each CPU rank's result. A failure or a hang on any rank fails the test. `end` waits for all ranks."""
    return _run(_Job(functools.partial(function, *args, **kwargs), world_size, "gloo"), end)


def on_gpus(world_size, function, *args, end=True, **kwargs):
    """`on_ranks` over NCCL, for a test that is marked `gpu`: on this machine's GPUs, or else on simulated ones."""
    if not torch.cuda.is_available():
        return on_simulated_gpus(Card(), world_size, function, *args, end=end, **kwargs)
    if torch.cuda.device_count() < world_size:
        pytest.skip(f"needs {world_size} GPUs")
    return _run(_Job(functools.partial(function, *args, **kwargs), world_size, "nccl"), end)


def gpus_up_to(count):
    """For a test that means something on fewer too."""
    return min(count, torch.cuda.device_count() or count)


def on_simulated_gpus(card, world_size, function, *args, end=True, **kwargs):
    """It also fails if the ranks differ in their collectives or in the order of those."""
    require_simulated_gpu()
    card = dataclasses.replace(card, count=max(card.count, world_size))
    return _run(_Job(functools.partial(function, *args, **kwargs), world_size, "nccl", card), end)


def require_simulated_gpu():
    if reason := unavailable_reason():
        pytest.skip(reason)
    build_library()


def _run(job, end):
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            CONTEXT.Process(target=_rank_main, args=(rank, job, folder, end)) for rank in range(job.world_size)
        ]
        connect = _simulating_server().connect_to_new_process if job.card else forkserver.connect_to_new_process
        try:
            with mock.patch.object(forkserver, "connect_to_new_process", connect):
                for process in processes:
                    process.start()
            _wait_for(processes, Path(folder))
        finally:
            for process in filter(lambda process: process.pid, processes):
                process.kill()
        assert_same_order(folder, finished=end)
        return [pickle.loads(Path(folder, f"result{rank}").read_bytes()) for rank in range(job.world_size)]


@functools.cache
def _simulating_server():
    """A second one, since the simulated device cannot be taken out of a torch that has it."""
    server = forkserver.ForkServer()
    # A module that is not installed is passed over.
    server.set_forkserver_preload(["tests.simulated_gpu.install", "tests.preload", "bitsandbytes"])
    return server


def _wait_for(processes, folder):
    running, deadline = {process.sentinel: process for process in processes}, time.monotonic() + 600
    while running:
        ended = wait(list(running), SECONDS_BETWEEN_CHECKS)
        assert_same_order(folder, finished=False)
        assert time.monotonic() < deadline, "the ranks hang"
        for process in map(running.pop, ended):
            process.join()
            errors = sorted(folder.glob("error*"), key=lambda path: path.stat().st_mtime_ns)
            assert process.exitcode == 0, errors[0].read_text() if errors else f"exit {process.exitcode}"


def _rank_main(rank, job, folder, end):
    size = str(job.world_size)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    faulthandler.enable()
    torch.set_num_threads(1)
    warnings.simplefilter("default", UserWarning)
    mock.patch(
        "moe_parallel.models.attention.varlen.flash._download_flash_3", side_effect=NotDownloadedError("it is a test")
    ).start()
    try:
        if job.card:
            _simulate(dataclasses.replace(job.card, log_folder=folder))
        if job.backend == "gloo":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        else:
            torch.cuda.set_device(rank)
        options = {"rank": rank, "world_size": job.world_size, "timeout": TIMEOUT}
        dist.init_process_group(job.backend, init_method=f"file://{folder}/store", **options)
        result = job.call()
        if end:
            dist.barrier(device_ids=None if job.backend == "gloo" else [rank])
    except BaseException:
        # The parent may look at any moment, and must not find a file that is still empty.
        (partial := Path(folder, f"partial{rank}")).write_text(f"rank {rank}: {traceback.format_exc()}")
        partial.rename(Path(folder, f"error{rank}"))
        os._exit(1)
    Path(folder, f"result{rank}").write_bytes(pickle.dumps(result))
    os._exit(0)


def _simulate(card):
    from tests.simulated_gpu import install

    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    install.use(card)
    # The interpreter's time goes by the number of programs. tests/kernels runs these with their own tile sizes.
    mock.patch("moe_kernels.triton_kernels.rowwise._ROWS", 256).start()
    mock.patch("moe_kernels.triton_kernels.tensor_table.BLOCK", 2**13).start()
    # Tiny examples reach cuDNN too, and it runs wherever it is right, whatever the host's speed at the moment.
    mock.patch("moe_parallel.models.attention.varlen.cudnn.SHORTEST_ALONE", 8).start()
    mock.patch("moe_parallel.models.attention.choice.time_kernels", _flash_2_is_slowest).start()
    # These two would take a CPU many seconds, whatever the model's size.
    mock.patch("moe_parallel.planner.flops.GPU_MATMUL_SIZE", 64).start()
    mock.patch("moe_parallel.optim.adamw.GPU_CHUNK", 2**13).start()


def _flash_2_is_slowest(kernels, *problem):
    return {kernel.title: 1.0 + number if number else 9.0 for number, kernel in enumerate(kernels)}
