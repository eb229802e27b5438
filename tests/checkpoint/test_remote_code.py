"""A model that brings its own code, with experts that are modules of their own and that some batches leave idle."""

import json
import shutil
from datetime import datetime
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from moe_parallel import UsageError, load_model, save_pretrained
from moe_parallel.cli import args
from moe_parallel.convert import convert
from moe_parallel.options.commands import ConvertOptions
from moe_parallel.options.run import Options
from moe_parallel.pretrained.load import plan_load
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.weights import HFWeights
from moe_parallel.verify.run import verify
from tests.building import build_model, data_of
from tests.marks import slow
from tests.ranks import on_ranks
from tests.releases import edit_json, export_checkpoint, stored
from tests.train.jobs import EXACT, job, write_rows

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
    job(folder, data, scratch / "resumed", f"{extra} --max_steps 3 --resume_from_checkpoint {scratch}/out/checkpoint-2")
    options = args.parse(Options, f"{extra} --model_name_or_path {scratch / 'out'} --max_seq_length 12".split())
    return verify(options, torch.device("cpu"), False, 2)


def export_again(scratch):
    export_checkpoint(scratch / "out/checkpoint-2", scratch / "again", trust_remote_code=True)
    return type(AutoModelForCausalLM.from_pretrained(scratch / "again", trust_remote_code=True)).__name__


@pytest.mark.slow
def test_remote_code_is_refused_with_the_flags_that_train_it(saved, tmp_path):
    write_rows(tmp_path / "rows")
    folder = shutil.copytree(saved("dense"), tmp_path / "model")
    on_ranks(1, write_model, saved("dense"), folder)
    verdicts = on_ranks(2, train, folder, tmp_path)[0]
    assert "mlp.experts.*" in [verdict.name for verdict in verdicts]
    assert all(verdict.passes for verdict in verdicts), verdicts
    assert on_ranks(1, export_again, tmp_path) == ["OwnForCausalLM"]


# As Kimi-K2's: DeepSeek-V3 under another model type, with a module for each expert, and with a tokenizer of its own.
KIMI = """
from torch import nn
import transformers

class DeepseekV3Config(transformers.DeepseekV3Config):
    model_type = "kimi_like"

class DeepseekV3ForCausalLM(transformers.DeepseekV3ForCausalLM):
    config_class = DeepseekV3Config

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[1].mlp.experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(4))

class OwnTokenizer(transformers.PreTrainedTokenizer):
    "In Python, with a token for each byte, after the four of the template."

    vocab_size = 260

    def __init__(self, **settings):
        self.ids = {token: number for number, token in enumerate(["<s>", "</s>", "<turn>", "<end>"])}
        self.ids |= {f"byte {value}": 4 + value for value in range(256)}
        super().__init__(**settings)
        self.add_tokens(["<turn>", "<end>"], special_tokens=True)

    def get_vocab(self):
        return dict(self.ids)

    def _tokenize(self, text):
        return [f"byte {value}" for value in text.encode()]

    def _convert_token_to_id(self, token):
        return self.ids[token]

    def _convert_id_to_token(self, number):
        return list(self.ids)[number]

    def convert_tokens_to_string(self, tokens):
        parts = (bytes([int(token[5:])]) if token.startswith("byte") else token.encode() for token in tokens)
        return b"".join(parts).decode(errors="replace")

    def save_vocabulary(self, folder, filename_prefix=None):
        return ()
"""


def write_kimi(deepseek, folder, own_tokenizer):
    shutil.copytree(deepseek, folder)
    (folder / "own.py").write_text(KIMI)
    classes = {"AutoConfig": "own.DeepseekV3Config", "AutoModelForCausalLM": "own.DeepseekV3ForCausalLM"}
    edit_json(folder, "config.json", lambda config: config | {"model_type": "kimi_like", "auto_map": classes})
    (folder / "generation_config.json").write_text('{"eos_token_id": [3, 1]}')  # the template's end of turn too
    if own_tokenizer:
        own = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
        (folder / "tokenizer.json").unlink()
        edit_json(folder, "tokenizer_config.json", lambda config: config | own)
    return folder


def train_kimi(folder, scratch, trust):
    extra = f"{EXACT} {trust} --max_steps 2 --save_steps 2"
    _, notices = job(folder, scratch / "rows", scratch / "out", extra)
    if trust:
        with pytest.raises(UsageError, match=r"tokenizer of .* is custom code.*--trust_remote_code"):
            job(folder, scratch / "rows", scratch / "refused", EXACT)
    job(folder, scratch / "rows", scratch / "lora", f"{extra} --use_lora all")
    options = args.parse(Options, f"{EXACT} {trust} --model_name_or_path {folder} --max_seq_length 12".split())
    save_pretrained(load_model(folder, dtype=torch.float32), scratch / "untrained")
    return notices, verify(options, torch.device("cpu"), False, 1)


def export_kimi(scratch, trust):
    """One rank alone also goes on from the checkpoint of two."""
    flags = f"{EXACT} --trust_remote_code {trust} --max_steps 3 --per_device_train_batch_size 2 --save_model false"
    flags += f" --resume_from_checkpoint {scratch}/out/checkpoint-2"
    job(scratch / "model", scratch / "rows", scratch / "resumed", flags)
    export_checkpoint(scratch / "out/checkpoint-2", scratch / "again", trust_remote_code=trust)
    convert(
        ConvertOptions.of(adapter=str(scratch / "lora"), output_dir=str(scratch / "merged"), trust_remote_code=trust)
    )


@pytest.mark.parametrize("trust", [slow(""), "--trust_remote_code"])
def test_an_architecture_that_transformers_has_is_sharded_and_exported_as_it_came(saved, tmp_path, trust):
    write_rows(tmp_path / "rows")
    folder = write_kimi(saved("deepseek"), tmp_path / "model", own_tokenizer=bool(trust))
    notices, verdicts = on_ranks(2, train_kimi, folder, tmp_path, trust)[0]
    assert "--expert_degree 2" in notices
    assert "runs as its architecture, DeepseekV3ForCausalLM" in notices
    assert all(verdict.passes for verdict in verdicts), verdicts
    on_ranks(1, export_kimi, tmp_path, bool(trust))
    torch.testing.assert_close(stored(tmp_path / "untrained"), stored(folder), rtol=0, atol=0)
    for name in ("untrained", "out", "again", "merged"):
        assert stored(tmp_path / name).keys() == stored(folder).keys()
        for file in ("config.json", "own.py", "tokenizer_config.json"):
            assert (tmp_path / name / file).read_bytes() == (folder / file).read_bytes(), (name, file)


def targets_by_a_python_tokenizer(folder, path):
    examples = data_of(Options.of(data_path=(str(path),), trust_remote_code=True), str(folder), datetime.now()).whole
    return [bytes(token - 4 for token in example.labels.tolist() if token >= 4).decode() for example in examples]


def test_a_tokenizer_in_python_finds_the_targets_in_a_text(saved, tmp_path):
    folder = write_kimi(saved("deepseek"), tmp_path / "model", own_tokenizer=True)
    answers = ["plain", "\u4e2d\u6587 \U0001f600 caf\u00e9", "a real \ufffd\ufffd\u00e9 and \ufffd"]
    turns = [[{"role": "user", "content": f"{each}?"}, {"role": "assistant", "content": each}] for each in answers]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))
    assert on_ranks(1, targets_by_a_python_tokenizer, folder, tmp_path / "chats.jsonl") == [answers]


def test_a_release_with_weights_that_its_named_architecture_lacks_is_refused(saved, tmp_path):
    folder = write_kimi(saved("deepseek"), tmp_path / "model", own_tokenizer=False)
    harmless = {"model.layers.2.enorm.weight": torch.ones(2), "model.layers.0.rotary_emb.inv_freq": torch.ones(2)}
    extra = {"model.layers.0.self_attn.gate.weight": torch.ones(2)}
    save_file(stored(folder) | harmless | extra, folder / "model.safetensors")
    with pytest.raises(UsageError, match=r"deepseek_v3 lacks: model.layers.0.self_attn.gate.weight\. So"):
        plan_load(build_model(folder, torch.float32), HFWeights(Repo(folder)))
