"""The backends through the training job."""

import functools
import os
import tempfile
import warnings
from pathlib import Path

import pytest
import torch

from moe_parallel.cli import args
from moe_parallel.options.run import Options
from moe_parallel.verify.run import verify
from tests.kernels.backends import require
from tests.marks import slow
from tests.ranks import on_ranks
from tests.train.jobs import EXACT, job, write_rows

FLAGS = "--use_lora all --lora_r 6 --max_steps 3 --learning_rate 0.05 --load_model_dtype float32 --mixed_precision no "
FLAGS += "--per_device_train_batch_size 2 --save_model False "


@functools.cache
def train(folder, extra):
    with tempfile.TemporaryDirectory() as scratch:
        (*lines, _), notices = on_ranks(
            2, job, folder, write_rows(Path(scratch, "rows")), f"{scratch}/out", FLAGS + extra
        )[0]
    return [line[name] for line in lines for name in ("loss", "grad_norm")], notices


@pytest.mark.parametrize(
    ("backend", "extra"),
    [
        slow("triton", "--experts_backend triton"),
        ("scattermoe", "--use_scattermoe --use_megablocks_sharding"),
        slow("megablocks", "--use_megablocks_sharding"),
    ],
)
def test_each_backend_gives_the_same_lora_run_on_two_ranks(saved, backend, extra):
    require(backend)
    values, notices = train(saved("mixtral"), extra)
    assert f"experts use the {backend} backend" in notices
    assert values == pytest.approx(train(saved("mixtral"), "")[0], rel=1e-4)


def job_without_the_interpreter(*args):
    os.environ["TRITON_INTERPRET"] = "0"
    with warnings.catch_warnings(record=True) as caught:
        job(*args)
    return [str(warning.message) for warning in caught if "backend" in str(warning.message)]


def test_asking_for_a_library_that_cannot_run_says_why_once(saved, tmp_path):
    arguments = saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path / "out", FLAGS + "--use_scattermoe"
    [said], silent = on_ranks(2, job_without_the_interpreter, *arguments)
    assert said.startswith("The scattermoe backend cannot run: it needs a GPU")
    assert said.endswith("on grouped_mm instead.")
    assert not silent


def mismatches(folder, backend):
    argv = f"--model_name_or_path {folder} {EXACT} --experts_backend {backend} --max_seq_length 8 --use_lora mlp-only"
    verdicts = verify(args.parse(Options, argv.split()), torch.device("cpu"), False, 1)
    return [verdict for verdict in verdicts if not verdict.passes]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["triton", "megablocks", "scattermoe"])
def test_each_backend_takes_biases_interleaved_weights_and_a_gate_of_the_familys_own(saved, backend):
    require(backend)
    assert on_ranks(2, mismatches, saved("gpt_oss", num_hidden_layers=1), backend)[0] == []
