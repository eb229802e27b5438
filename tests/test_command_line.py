"""The script as users start it, through real launchers."""

import json
import socket
import subprocess
import sys

import psutil
import pytest

from tests.conftest import ROOT
from tests.train.test_run import write_rows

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


def test_a_lone_torchrun_starts_its_ranks_and_learns_the_sample(saved, tmp_path):
    extra = ["--expert_degree", "2", "--per_device_train_batch_size", "4", "--learning_rate", "2e-2"]
    done = finish(*TORCHRUN, *LOCAL, SCRIPT, "--model_name_or_path", saved("granite"), *extra)
    assert done.returncode == 0, done.stderr
    *lines, _ = map(json.loads, done.stdout.splitlines())
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.1
    assert done.stderr.count("is a demonstration") == done.stderr.count("2 cpu ranks") == 1
    assert len(list(tmp_path.glob("runs/*/model.safetensors"))) == 1


def test_two_nodes_train_on_data_json(saved, tmp_path):
    write_rows(tmp_path / "data.json")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [*TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    job = [SCRIPT, "--model_name_or_path", saved("mixtral"), "--output_dir", "out"]
    nodes = [subprocess.Popen([*launch, f"--node-rank={node}", *job], **PIPES) for node in (0, 1)]
    outputs = [node.communicate(timeout=600) for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert [len(output[0].splitlines()) for output in outputs] == [11, 0]


def test_bad_input_on_all_ranks_gives_one_message(saved):
    done = finish(sys.executable, SCRIPT, "--model_name_or_path", saved("gpt_oss"), "--expert_degree", "2")
    assert (done.returncode, len(errors(done))) == (2, 1)
    assert "--expert_degree 1" in errors(done)[0]
    assert "Traceback" not in done.stderr


def test_bad_input_on_one_rank_ends_all_with_one_message(saved, tmp_path):
    write_rows(tmp_path / "data.json")
    done = finish(
        *TORCHRUN, *LOCAL, "--nproc-per-node=2", SCRIPT, "--model_name_or_path", saved("dense"), "--output_dir=."
    )
    assert done.returncode != 0
    assert errors(done) == ["error: --output_dir . is not empty. Choose another, or pass --overwrite_output_dir."]
    assert "[rank1]" not in done.stderr


def test_an_unknown_flag_gives_one_message():
    done = finish(*TORCHRUN, *LOCAL, "--nproc-per-node=2", SCRIPT, "--max_stpes", "3")
    assert done.returncode != 0
    assert errors(done) == ["error: --max_stpes is not a known option. Did you mean --max_steps?"]


def test_a_killed_rank_ends_the_run(saved):
    job = ["--model_name_or_path", saved("mixtral"), "--expert_degree", "2", "--max_steps", "99999"]
    launcher = subprocess.Popen([sys.executable, "-m", "moe_parallel", "train", *job], **PIPES)
    assert json.loads(launcher.stdout.readline())["step"] == 1
    ranks = psutil.Process(launcher.pid).children()
    ranks[-1].kill()
    assert "SIGKILL" in launcher.communicate(timeout=120)[1]
    assert launcher.returncode != 0
    assert not any(rank.is_running() for rank in ranks)


def test_too_few_gpus_are_refused(monkeypatch):
    import torch

    from moe_parallel import UsageError
    from moe_parallel.train import launch

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(UsageError, match=r"needs 8 cuda devices .* finds 2"):
        launch.start_local_ranks(8, [])


@pytest.mark.parametrize(("cores", "ranks", "threads"), [(16, 4, 4), (2, 8, 1)])
def test_ranks_share_the_cores(monkeypatch, cores, ranks, threads):
    from moe_parallel.train import launch

    asked = []
    monkeypatch.setattr(launch, "usable_cores", lambda: cores)
    monkeypatch.setattr(launch.torch, "set_num_threads", asked.append)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    launch._share_cores()
    assert asked == [threads]


@pytest.mark.slow
def test_the_example_runs(saved):
    done = finish(*TORCHRUN, *LOCAL, "--nproc-per-node=2", str(ROOT / "examples/own_loop.py"), saved("mixtral"))
    assert done.stdout.count("loss") == 5, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_the_benchmarks_contenders_start_at_one_loss(saved, lora):
    small = [f"--lora={lora}", "--tokens=32", "--steps=1", "--rounds=1", "--dtype=float32"]
    done = finish(sys.executable, str(ROOT / "benchmarks/compare.py"), "--model_name_or_path", saved("mixtral"), *small)
    rows = [line.split("|") for line in done.stdout.splitlines() if line.startswith(("| moe", "| peer"))]
    assert len(rows) == 3, done.stderr
    assert len({row[-2].split(",")[0] for row in rows}) == 1


@pytest.mark.slow
def test_the_gpu_command_runs_in_the_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    done = finish(sys.executable, str(ROOT / "benchmarks/gpu.py"), "--tiny")
    assert done.returncode == 0, done.stdout + done.stderr
    for contender in ("ours, triton", "transformers grouped_mm"):
        assert sum(f"| {contender} | 0.0 |" in line for line in done.stdout.splitlines()) == 4
