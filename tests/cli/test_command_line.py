"""The script as users start it, through real launchers."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch

import moe_parallel
from tests.cli.processes import (
    LOCAL,
    PIPES,
    SCRIPT,
    TORCHRUN,
    errors,
    finish,
    in_scratch_on_cpu,  # noqa: F401
)
from tests.data.reading import write
from tests.marks import slow
from tests.paths import ROOT
from tests.quantized_releases import WIDE
from tests.train.jobs import write_rows
from tests.train.resuming import history, names, weights


def test_a_lone_torchrun_starts_its_ranks_and_learns_the_sample(saved, tmp_path):
    extra = ["--expert_degree", "2", "--per_device_train_batch_size", "4", "--learning_rate", "2e-2"]
    done = finish(*TORCHRUN, *LOCAL, SCRIPT, "--model_name_or_path", saved("granite"), *extra)
    assert done.returncode == 0, done.stderr
    *lines, _ = map(json.loads, done.stdout.splitlines())
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.1
    assert done.stderr.count("is a demonstration") == done.stderr.count("2 CPU ranks") == 1
    assert len(list(tmp_path.glob("runs/*/model.safetensors"))) == 1


def start_nodes(*jobs):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = [*TORCHRUN, f"--nnodes={len(jobs)}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [subprocess.Popen([*launch, f"--node-rank={node}", SCRIPT, *job], **PIPES) for node, job in enumerate(jobs)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--max_steps=3", "The ranks differ in --max_steps"),
        ("--max_stpes=2", "--max_stpes is not a known option"),
        ("--sequence_parallel", "Set --tensor_degree above 1"),
    ],
)
def test_a_node_with_other_flags_ends_all_nodes_with_one_message_each(saved, flag, message):
    job = ["--model_name_or_path", saved("mixtral"), "--max_steps=2"]
    for node in start_nodes(job, [*job, flag]):
        [error] = [line for line in node.communicate(timeout=120)[1].splitlines() if line.startswith("error: ")]
        assert message in error
        assert node.returncode != 0


@pytest.mark.slow
def test_two_nodes_train_on_data_json_save_and_resume(saved, tmp_path):
    write_rows(tmp_path / "data.json")

    def start(*extra):
        job = ["--model_name_or_path", saved("mixtral"), "--output_dir=out", "--resume_from_checkpoint", *extra]
        return start_nodes(job, job)

    nodes = start("--max_steps=9999", "--save_steps=1000")
    nodes[0].stdout.readline()
    nodes[1].terminate()
    outputs = [node.communicate(timeout=600) for node in nodes]
    assert "Stopped by SIGTERM" in outputs[0][1]
    last = len(history(tmp_path / "out"))

    nodes = start(f"--max_steps={last + 2}")
    outputs = [node.communicate(timeout=600) for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert [len(output[0].splitlines()) for output in outputs] == [3, 0]
    assert history(tmp_path / "out", ["step"]) == [[step + 1] for step in range(last + 2)]


@pytest.mark.parametrize(
    "number", [signal.SIGUSR1, *(pytest.param(n, marks=pytest.mark.slow) for n in (signal.SIGTERM, signal.SIGINT))]
)
def test_a_signal_to_the_self_started_launcher_saves_and_exits(saved, tmp_path, number):
    job = ["--model_name_or_path", saved("mixtral"), "--expert_degree=2", "--max_steps=99999", "--output_dir=out"]
    launcher = subprocess.Popen([sys.executable, SCRIPT, *job], **PIPES)
    launcher.stdout.readline()
    launcher.send_signal(number)
    notices = launcher.communicate(timeout=120)[1]
    assert (launcher.returncode, "Traceback" in notices) == (128 + number, False), notices
    assert names(tmp_path / "out") == [f"checkpoint-{len(history(tmp_path / 'out'))}"]


@pytest.mark.slow
def test_a_lone_torchrun_restarts_its_run_and_its_death_stops_the_ranks(saved, tmp_path):
    job = ["--model_name_or_path", saved("mixtral"), "--expert_degree=2", "--max_steps=99999", "--save_steps=2"]
    job += ["--output_dir=out", "--overwrite_output_dir"]
    launcher = subprocess.Popen([*TORCHRUN, *LOCAL, "--max-restarts=1", SCRIPT, *job], **PIPES)
    steps = (json.loads(line)["step"] for line in launcher.stdout)
    assert 6 in steps
    psutil.Process(launcher.pid).children()[0].children()[-1].kill()
    assert 60 in steps
    launcher.send_signal(signal.SIGUSR1)
    notices = launcher.communicate(timeout=300)[1]
    assert "Resumed from" in notices
    assert "Stopped by SIGTERM" in notices


@pytest.mark.slow
def test_twenty_kills_under_max_restarts_change_nothing(saved, tmp_path):
    """Every other kill waits for a checkpoint that is half written."""
    write_rows(tmp_path / "data.json")
    job = [SCRIPT, "--model_name_or_path", saved("mixtral", attention_dropout=0.1), "--max_steps=160", "--save_steps=2"]
    job += ["--save_total_limit=2", "--learning_rate=1e-3"]
    launch = [*TORCHRUN, *LOCAL, "--nproc-per-node=2", "--max-restarts=20", "--monitor-interval=0.1"]
    assert finish(*launch, *job, "--output_dir=unbroken").returncode == 0

    generator, out, during_a_save = random.Random(0), tmp_path / "out", 0
    with (tmp_path / "notices").open("w") as notices:
        launcher = subprocess.Popen(
            [*launch, *job, "--output_dir=out"], **PIPES | {"stdout": notices, "stderr": notices}
        )
        old = []
        for kill in range(20):
            while len(ranks := [p for p in psutil.Process(launcher.pid).children() if p not in old]) < 2:
                time.sleep(0.05)
            printed = (tmp_path / "notices").read_text().count('"step"')
            target = printed + generator.randint(1, 5)
            while (tmp_path / "notices").read_text().count('"step"') < target or (
                kill % 2 and not [*out.glob(".part*")]
            ):
                assert launcher.poll() is None
                time.sleep(0.002)
            time.sleep(generator.uniform(0, 0.01 if kill % 2 else 0.1))
            during_a_save += bool([*out.glob(".part*")])
            generator.choice(sorted(old := ranks, key=lambda rank: rank.pid)).kill()
        assert launcher.wait(600) == 0
    assert during_a_save >= 5
    assert "damaged" not in (tmp_path / "notices").read_text()
    assert history(out) == history(tmp_path / "unbroken")
    torch.testing.assert_close(weights(out), weights(tmp_path / "unbroken"), rtol=0, atol=0)
    assert names(out) == ["checkpoint-158", "checkpoint-160"]


def test_bad_input_on_all_ranks_gives_one_message(saved):
    done = finish(sys.executable, SCRIPT, "--model_name_or_path", saved("jetmoe"), "--expert_degree", "2")
    assert (done.returncode, len(errors(done))) == (2, 1)
    assert "--expert_degree 1" in errors(done)[0]
    assert "Traceback" not in done.stderr


@pytest.mark.slow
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


@pytest.mark.slow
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
    from moe_parallel import UsageError
    from moe_parallel.train.launch import ranks as launch

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **options: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(UsageError, match=r"needs 8 cuda devices .* finds 2"):
        launch.start_local_ranks(8, [])


@pytest.mark.parametrize(("cores", "ranks", "threads"), [(16, 4, 4), (2, 8, 1)])
def test_ranks_share_the_cores(monkeypatch, cores, ranks, threads):
    from moe_parallel.train.launch import ranks as launch

    asked = []
    monkeypatch.setattr(launch, "usable_cores", lambda: cores)
    monkeypatch.setattr(launch.torch, "set_num_threads", asked.append)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    launch.share_cores()
    assert asked == [threads]


@pytest.mark.slow
def test_the_example_runs(saved):
    done = finish(*TORCHRUN, *LOCAL, "--nproc-per-node=2", str(ROOT / "examples/own_loop.py"), saved("mixtral"))
    assert done.stdout.count("loss") == 5, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_the_benchmarks_contenders_start_at_one_loss(saved, lora):
    small = [f"--lora={lora}", "--tokens=32", "--steps=1", "--rounds=1", "--multiples=1", "--peer_setting=eager"]
    small += ["--dtype=float32"]
    done = finish(sys.executable, str(ROOT / "benchmarks/compare.py"), "--model_name_or_path", saved("mixtral"), *small)
    rows = [line.split("|") for line in done.stdout.splitlines() if line.startswith(("| moe", "| peer", "| plain"))]
    assert len(rows) == 4 - lora, done.stderr
    assert len({row[-2].split(",")[0] for row in rows}) == 1


@pytest.mark.slow
def test_the_dpo_benchmarks_contenders_end_at_one_loss(saved, tmp_path):
    rows = [{"question": f"{n} and {n}?", "answer": f"It is {2 * n}."} for n in range(9)]
    small = ["--data_path", write(tmp_path / "rows.jsonl", rows), "--pairs=2", "--steps=1", "--rounds=1"]
    model = saved("mixtral", **WIDE)  # torch's grouped_mm takes no odd sizes
    done = finish(sys.executable, str(ROOT / "benchmarks/dpo.py"), "--model_name_or_path", model, *small)
    assert done.returncode == 0, done.stderr[-3000:]
    losses = [float(loss) for loss in re.findall(r", ([\d.]+) \|$", done.stdout, re.MULTILINE)]
    assert losses == pytest.approx([losses[0]] * 5, abs=0.01)


def test_the_version_is_the_packages():
    done = finish(sys.executable, "-m", "moe_parallel", "--version")
    assert done.stdout.startswith(f"moe-parallel {moe_parallel.__version__} (torch {torch.__version__.split('+')[0]}")


@pytest.mark.parametrize("words", ["train --help", slow("plan {}"), slow("generate {} --prompt a --expert_degree 2")])
def test_a_closed_pipe_gives_no_traceback(saved, words):
    reading, writing = os.pipe()
    os.close(reading)
    words = words.format(f"--model_name_or_path {saved('mixtral')}").split()
    done = subprocess.run(
        [sys.executable, "-m", "moe_parallel", *words], stdout=writing, stderr=subprocess.PIPE, text=True
    )
    os.close(writing)
    assert not re.search("Traceback|Broken|error:", done.stderr), done.stderr
