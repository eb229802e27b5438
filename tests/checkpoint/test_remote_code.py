"""A model that brings its own code, with experts that are modules of their own and that some batches leave idle."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from moe_parallel import UsageError
from moe_parallel.cli import args
from moe_parallel.cli.verify.run import verify
from moe_parallel.train.options import Options
from tests.ranks import on_ranks
from tests.releases import export_checkpoint
from tests.train.test_run import EXACT, job, write_rows

CODE = """
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class Block(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.gate = nn.Linear(size, 40)
        self.experts = nn.ModuleList(nn.Linear(size, size) for _ in range(40))

    def forward(self, x):
        weight, index = self.gate(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for expert in index.unique().tolist():
            out[index == expert] = self.experts[expert](x[index == expert])
        return out * weight[..., None]

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Block(config.hidden_size)
"""


def write_model(dense, folder):
    (folder / "own.py").write_text(CODE)
    config = json.loads(Path(dense, "config.json").read_text())
    config |= {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    AutoModelForCausalLM.from_config(config, trust_remote_code=True).save_pretrained(folder)


def train(folder, scratch):
    data = scratch / "rows"
    for extra, message in [
        ("", "--trust_remote_code --expert_degree 1"),
        ("--trust_remote_code", "Use --expert_degree 1"),
    ]:
        with pytest.raises(UsageError, match=message):
            job(folder, data, scratch / "out", extra)
    extra = f"{EXACT} --trust_remote_code --expert_degree 1"
    job(folder, data, scratch / "out", f"{extra} --max_steps 2 --save_steps 2")
    options = args.parse(Options, f"{extra} --model_name_or_path {scratch / 'out'} --max_seq_length 12".split())
    return verify(options, torch.device("cpu"), False, 2)


def export_again(scratch):
    export_checkpoint(scratch / "out/checkpoint-2", scratch / "again", trust_remote_code=True)
    return type(AutoModelForCausalLM.from_pretrained(scratch / "again", trust_remote_code=True)).__name__


def test_remote_code_is_refused_with_the_flags_that_train_it(saved, tmp_path):
    write_rows(tmp_path / "rows")
    folder = shutil.copytree(saved("dense"), tmp_path / "model")
    on_ranks(1, write_model, saved("dense"), folder)
    verdicts = on_ranks(2, train, folder, tmp_path)[0]
    assert "mlp.experts.*" in [verdict.name for verdict in verdicts]
    assert all(verdict.passes for verdict in verdicts), verdicts
    assert on_ranks(1, export_again, tmp_path) == ["OwnForCausalLM"]
