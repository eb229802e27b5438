"""What a run says when one of its ranks fails, and the settings that it starts with."""

import os
import signal
import sys
from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.distributed.run import main as torchrun

from moe_parallel import cli
from moe_parallel.distributed.allocator import with_allocator_settings
from moe_parallel.train.launch.ranks import explain, explain_killed_rank

KILL, TERM, ABORT = -signal.SIGKILL, -signal.SIGTERM, -signal.SIGABRT


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ([(1, 2, 0), (0, TERM, 0)], None),
        ([(1, 1, 0), (0, KILL, 30)], None),
        ([(1, 2, 0), (0, ABORT, 1)], None),
        ([(1, KILL, 0), (0, TERM, 0)], "rank 1 was ended by SIGKILL. The operating system"),
        ([(0, 2, 0), (1, KILL, 0)], "rank 1 was ended by SIGKILL. The operating system"),
        ([(0, 2, 0), (1, -signal.SIGSEGV, 0)], "rank 1 was ended by SIGSEGV."),
        ([(1, ABORT, 0), (0, KILL, 30)], "rank 1 was ended by SIGABRT. NCCL ends a rank"),
        ([(1, TERM, 0), (0, KILL, 30)], "rank 1 was ended by SIGTERM."),
    ],
)
def test_only_a_signal_that_torchrun_did_not_send_is_a_cause(ends, expected):
    """Each end is a rank, its exit code, and the second at which torchrun saw it."""
    failures = {}
    for rank, code, second in ends:
        failures[rank] = ProcessFailure(rank, 1, code, "")
        failures[rank].timestamp = second
    message = explain_killed_rank(failures)
    assert message is None if expected is None else message.startswith(expected)


ONE_FAILS_AND_ONE_IS_STUCK = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
time.sleep(2 if os.environ["RANK"] == "1" else 100)
sys.exit(2)
"""


@pytest.mark.slow
def test_a_stuck_rank_that_torchrun_kills_is_not_blamed_on_memory():
    launch = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--no-python"]
    with pytest.raises(ChildFailedError) as caught:
        torchrun([*launch, sys.executable, "-c", ONE_FAILS_AND_ONE_IS_STUCK])
    assert explain_killed_rank(caught.value.failures) is None


def test_only_a_collectives_timeout_loses_its_traceback():
    for error in (RuntimeError("timeout must be positive"), RuntimeError("The compiler's worker timed out")):
        assert explain(error) is None
    for error in (
        dist.DistBackendError("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3)"),
        dist.DistStoreError("wait timeout after 60000ms"),
        RuntimeError("[unbound_buffer.cc:81] Timed out waiting 1500ms for recv operation to complete"),
    ):
        assert "--ddp_timeout" in explain(error)


@pytest.mark.skipif(sys.platform != "linux", reason="the settings are Linux's")
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}),
        ({"PYTORCH_CUDA_ALLOC_CONF": "a:1"}, {"PYTORCH_CUDA_ALLOC_CONF": "a:1,expandable_segments:True"}),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:False"}, {}),
        ({"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync", "THP_MEM_ALLOC_ENABLE": "0"}, {}),
    ],
)
def test_segments_are_expandable_unless_the_user_has_decided(given, expected):
    settings = with_allocator_settings(given)
    assert settings == {"THP_MEM_ALLOC_ENABLE": "1"} | given | expected
    assert with_allocator_settings(settings) == settings  # a launcher's ranks add nothing more


def test_the_command_sets_the_allocators_and_openmp_up(capsys):
    with mock.patch.dict(os.environ, clear=True):
        cli.main(["--help"])
        assert dict(os.environ) == with_allocator_settings({}) | {"GOMP_SPINCOUNT": "1000"}
