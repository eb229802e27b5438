"""Running the real command in processes of its own."""

import subprocess
import sys

import pytest

from tests.paths import ROOT

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
LOCAL = ["--standalone", "--local-addr=127.0.0.1"]
SCRIPT = str(ROOT / "scripts/train_moe.py")
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture(autouse=True)
def in_scratch_on_cpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def finish(*command):
    return subprocess.run(command, timeout=600, **PIPES)


def errors(done):
    return [line for line in done.stderr.splitlines() if line.startswith("error: ")]
