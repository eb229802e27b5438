"""Running a function on real processes. They fork from a server that has imported torch once, so they start at once."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preload"])


def on_ranks(world_size, function, *args, timeout=600, backend="gloo", end=True, **kwargs):
    """Return each rank's result. A failure or a hang on any rank fails the test. `end` waits for all ranks."""
    with tempfile.TemporaryDirectory() as folder:
        job = (world_size, folder, backend, end, function, args, kwargs)
        processes = [CONTEXT.Process(target=_rank_main, args=(rank, *job)) for rank in range(world_size)]
        for process in processes:
            process.start()
        try:
            running = {process.sentinel: process for process in processes}
            while running:
                ended = wait(list(running), timeout)
                assert ended, "the ranks hang"
                for process in map(running.pop, ended):
                    process.join()
                    errors = sorted(Path(folder).glob("error*"), key=lambda path: path.stat().st_mtime_ns)
                    assert process.exitcode == 0, errors[0].read_text() if errors else f"exit {process.exitcode}"
        finally:
            for process in processes:
                process.kill()
        return [pickle.loads(Path(folder, f"result{rank}").read_bytes()) for rank in range(world_size)]


def _rank_main(rank, world_size, folder, backend, end, function, args, kwargs):
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size)
    )
    if backend == "gloo":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    warnings.simplefilter("default", UserWarning)
    try:
        options = {"rank": rank, "world_size": world_size, "timeout": timedelta(minutes=5)}
        dist.init_process_group(backend, init_method=f"file://{folder}/store", **options)
        result = function(*args, **kwargs)
        if end:
            dist.barrier()
    except BaseException:
        Path(folder, f"error{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    Path(folder, f"result{rank}").write_bytes(pickle.dumps(result))
    os._exit(0)
