"""Running a whole program, with the ranks that it starts, on simulated cards."""

import contextlib
import dataclasses
import os
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.simulated_gpu.build import CACHE, build_library
from tests.simulated_gpu.order import assert_same_order

_HERE = Path(__file__).parent
SECONDS_BETWEEN_CHECKS = 2


def run_on_cards(card, command, timeout=None, **options):
    """`subprocess.run`, which also raises if the ranks' collectives differ, and then does not wait for them."""
    build_library()
    with tempfile.TemporaryDirectory() as logs:
        paths = [str(_HERE / "site"), str(_HERE.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | dataclasses.replace(card, log_folder=logs).as_environment()
        # Kernels that are timed here must not pass for those of a real card of the same name.
        environment.setdefault("MOE_PARALLEL_CACHE", str(CACHE / "cache"))
        environment["PYTHONPATH"] = os.pathsep.join(paths)
        process, waited = subprocess.Popen(command, env=environment, **options), 0
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    stdout, stderr = process.communicate(timeout=SECONDS_BETWEEN_CHECKS)
                    break
                assert_same_order(logs, finished=False)
                waited += SECONDS_BETWEEN_CHECKS
                if timeout and waited > timeout:
                    raise subprocess.TimeoutExpired(command, timeout)
        except BaseException:
            _kill_with_descendants(process.pid)
            raise
        assert_same_order(logs, finished=process.returncode == 0)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def _kill_with_descendants(pid):
    """torchrun gives each rank a session of its own."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
