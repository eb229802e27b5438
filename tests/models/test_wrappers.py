"""Models that users built or wrapped in their own way."""

import json
import shutil

import pytest
import torch
from accelerate import init_empty_weights
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from moe_parallel import UsageError, parallelize, save_pretrained, shard_moe
from tests import tiny_models
from tests.ranks import on_ranks
from tests.releases import stored


def load_wrap_and_save(folder, out, shard):
    with init_empty_weights():
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    shard(model, checkpoint_name_or_path=folder)
    layers = model.model.layers
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1])
    save_pretrained(torch.compile(model), out)


@pytest.mark.parametrize("shard", [shard_moe, parallelize])
@pytest.mark.parametrize("name", ["deepseek", "granite"])
def test_buffers_ties_and_settings_survive_empty_weights_and_wrappers(saved, tmp_path, name, shard):
    source = shutil.copytree(saved(name), tmp_path / "source")
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 3]}))
    on_ranks(2, load_wrap_and_save, source, tmp_path / "out", shard)
    torch.testing.assert_close(stored(tmp_path / "out"), stored(source), rtol=0, atol=0)
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [1, 3]


def save_a_new_model(out):
    with pytest.raises(UsageError, match="weights are not those of elsewhere"):
        parallelize(tiny_models.build("mixtral"), checkpoint_name_or_path="elsewhere")
    save_pretrained(parallelize(tiny_models.build("mixtral")), out)


def test_a_model_with_no_source_is_saved_as_transformers_would(saved, tmp_path):
    on_ranks(1, save_a_new_model, tmp_path)
    torch.testing.assert_close(stored(tmp_path), stored(saved("mixtral")), rtol=0, atol=0)
