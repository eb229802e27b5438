"""`plan` takes the released models and the recipes, and nothing that `train` would refuse."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from moe_parallel import UsageError
from moe_parallel.planner.flops import FlopCounter
from moe_parallel.train.layout_search import Cluster
from tests import tiny_models
from tests.cli.planning import planner
from tests.paths import ROOT
from tests.ranks import on_ranks
from tests.released_configs import CONFIGS, FULL_SIZES, NOT_IN_TRANSFORMERS, write_config
from tests.releases import edit_json, stored
from tests.train.jobs import job, write_rows

RECIPES = {
    "gpt_oss_120b": ("gpt-oss-120b", 8, "H100"),
    "qwen3_5_35b_a3b": ("qwen3.5", 8, "H100"),
    "qwen3_30b_a3b_24gb": ("qwen3", 1, "4090"),
    "gpt_oss_20b_24gb": ("gpt-oss", 1, "3090"),
    "gpt_oss_120b_one_h100": ("gpt-oss-120b", 1, "H100"),
}
EIGHT = Cluster.of(8, 8, "H100", None)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_a_released_config_is_planned_or_refused_with_its_reason(name, tmp_path):
    write_config(CONFIGS[name], tmp_path)
    if name in NOT_IN_TRANSFORMERS:
        with pytest.raises(UsageError, match=r"own code|has built in"):
            planner(tmp_path)
        return
    planned = planner(tmp_path, "--use_lora all")
    assert planned.shards_experts
    assert 0 < planned.candidates(EIGHT)[0].mfu < 0.7


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_fits_as_it_is_written(recipe, tmp_path):
    model, gpus, card = RECIPES[recipe]
    cluster = Cluster.of(gpus, 8, card, None)
    planned = planner(write_config(FULL_SIZES[model], tmp_path), f"--config {ROOT}/examples/recipes/{recipe}.yaml")
    [plain] = [each for each in planned.candidates(cluster) if not each.complexity]
    assert plain.memory.fits(cluster.usable)


def refused_alike(cases, scratch):
    for folder, flags, message in cases:
        with pytest.raises(UsageError, match=message):
            planner(folder, flags)
        with pytest.raises(UsageError, match=message):
            job(folder, scratch / "rows", scratch / "out", flags)


def test_what_train_refuses_plan_refuses_in_the_same_words(saved, tmp_path):
    awq, modelopt, packed = (shutil.copytree(saved("mixtral"), tmp_path / name) for name in ("awq", "modelopt", "int8"))
    edit_json(awq, "config.json", lambda config: config | {"quantization_config": {"quant_method": "awq"}})
    Path(modelopt, "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    save_file({key: tensor.to(torch.int8) for key, tensor in stored(packed).items()}, packed / "model.safetensors")
    cases = [
        (awq, "", "its method is awq"),
        (modelopt, "", "by ModelOpt"),
        (packed, "", "is stored as I8"),
        (saved("unpackable"), "--packing", "cannot isolate the examples"),
        (saved("unpackable"), "--context_degree 2", "its sequences cannot be sharded"),
        (saved("jetmoe"), "--expert_degree 2", "cannot be sharded"),
        (saved("jetmoe"), "--expert_degree 1 --experts_backend grouped_mm", "--experts_backend auto"),
        (saved("nemotron"), "--use_lora all --adapter_format sglang", "experts with no gate"),
        (saved("gemma4"), "--truncate_model_for_debug 2", "cannot be loaded with fewer layers"),
    ]
    write_rows(tmp_path / "rows")
    on_ranks(2, refused_alike, cases, tmp_path)


def test_it_proposes_no_axis_that_the_model_cannot_have(saved):
    layouts = [each.run.layout for each in planner(saved("unpackable")).candidates(EIGHT)]
    assert any(layout.tensor > 1 for layout in layouts)
    assert not any(layout.context > 1 for layout in layouts)
    assert any(each.run.layout.context > 1 for each in planner(saved("nemotron")).candidates(EIGHT))


def test_mfu_counts_scans_and_each_layers_own_heads_and_no_embedding():
    hybrid, gemma = (tiny_models.build(name) for name in ("qwen3_5", "gemma4"))

    def matmuls(model):
        routed = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
        others = (p for name, p in model.model.named_parameters() if p.ndim > 1 and "embed_tokens" not in name)
        return 6 * (sum(p.numel() for p in others) - routed / 2)

    # Two layers of 4 heads, each of which writes a state of 8 by 6 and reads it twice. One token attends to itself.
    assert FlopCounter.of(hybrid).count([1], 0) == matmuls(hybrid) + 3 * 2 * (4 * 3 * 2 * 8 * 6) + 6 * 4 * 2 * 8
    # Of 7 tokens, 28 pairs in full attention with heads of 16, and 25 under a window of 5 with heads of 8.
    assert FlopCounter.of(gemma).count([7], 0) == 7 * matmuls(gemma) + 2 * 6 * 4 * 2 * (28 * 16 + 25 * 8)
