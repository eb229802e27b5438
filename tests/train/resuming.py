"""Stopping a run, and reading what it has left in its folder."""

import json
import os
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from safetensors.torch import load_file

from moe_parallel.files.model_folder import SERVER_FOLDERS
from moe_parallel.train import trainer
from moe_parallel.train.launch import ranks as launch
from tests.train.jobs import job

FORMAT_1 = Path(__file__).parents[1] / "format_1"


def weights(out):
    return {key: tensor for file in out.glob("*.safetensors") for key, tensor in load_file(file).items()}


def history(out, keys=("step", "epoch", "loss", "grad_norm", "learning_rate")):
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [[line[key] for key in keys] for line in lines if "step" in line]


def names(out):
    return sorted(path.name for path in out.iterdir() if path.is_dir() and path.name not in SERVER_FOLDERS)


def stopped_job(step, *args):
    """The last rank alone gets a signal during that step."""
    take = trainer.Trainer.train_step

    def signalled(self, batch):
        if self.progress.step + 1 == step and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        return take(self, batch)

    with mock.patch.object(trainer.Trainer, "train_step", signalled), pytest.raises(launch.Stopped, match="SIGUSR1"):
        job(*args)
