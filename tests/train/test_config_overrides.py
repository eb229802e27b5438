"""--rope_scaling and --config_overrides hold from the first step to the served model."""

import json
import re
import shlex

import pytest
import torch
from transformers import AutoConfig

from moe_parallel import UsageError, cli, load_checkpoint, load_model, save_checkpoint
from moe_parallel.cli import args
from moe_parallel.options.run import Options
from moe_parallel.pretrained.build import build
from moe_parallel.pretrained.overrides import RopeScaling
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.spec import ModelSpec
from moe_parallel.verify.reference import summed_loss
from tests.cli.commands import command
from tests.marks import slow
from tests.ranks import on_ranks
from tests.reference import load_plain
from tests.releases import export_checkpoint, read_json
from tests.train.jobs import EXACT, EXAMPLES, job, write_rows

OLD_SPELLING = {"model_type": "qwen3_moe", "rope_theta": 1e6, "rope_scaling": None, "max_position_embeddings": 1024}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


def resolved(tmp_path, stored, overrides=None, scaling=None):
    """The resolved overrides and their config. Resolving those again must change nothing."""
    (tmp_path / "config.json").write_text(json.dumps(stored))
    wanted = ModelSpec(source=Repo(str(tmp_path)), config_overrides=overrides or {}, rope_scaling=scaling)
    spec = wanted.with_overrides_resolved(None)
    recorded = json.loads(json.dumps(spec.config_overrides))
    assert wanted.with_overrides_resolved(recorded).read_config().to_dict() == spec.read_config().to_dict()
    return recorded, spec.read_config()


def test_the_factor_follows_the_length(tmp_path):
    recorded, config = resolved(tmp_path, OLD_SPELLING, scaling=RopeScaling("yarn", 4096))
    assert recorded == {"rope_parameters": YARN | {"rope_theta": 1e6}, "max_position_embeddings": 4096}
    assert config.rope_parameters == recorded["rope_parameters"]
    linear = resolved(tmp_path, OLD_SPELLING, {"max_position_embeddings": 512}, RopeScaling("linear", 4096))[1]
    assert linear.rope_parameters == {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
    before = AutoConfig.for_model("gpt_oss").rope_parameters
    after = resolved(tmp_path, {"model_type": "gpt_oss"}, scaling=RopeScaling("yarn", 2**19))[1].rope_parameters
    assert after == before | {"factor": 128.0}


def test_a_setting_of_the_text_model_goes_into_its_config(tmp_path):
    stored = AutoConfig.for_model("qwen3_5_moe").to_dict()
    stored["text_config"]["rope_parameters"]["mrope_section"] = [12, 10, 10]
    recorded, config = resolved(tmp_path, stored, {"num_experts_per_tok": 2}, RopeScaling("yarn", 2**20))
    assert recorded.keys() == {"text_config"}
    assert config.text_config.num_experts_per_tok == 2
    assert config.text_config.rope_parameters["partial_rotary_factor"] == 0.25
    assert config.text_config.rope_parameters["mrope_section"] == [12, 10, 10]


def test_the_stated_context_is_yarns_also_when_a_run_repeats_its_flags(tmp_path):
    assert resolved(tmp_path, OLD_SPELLING, {"rope_scaling": YARN})[1].max_position_embeddings == 4096
    config = resolved(tmp_path, OLD_SPELLING, {"max_position_embeddings": 512}, RopeScaling("yarn", 4096))[1]
    assert (config.max_position_embeddings, config.rope_parameters["factor"]) == (4096, 8)


def test_only_full_attention_is_scaled_where_layers_have_their_own_rope(tmp_path):
    rope = resolved(tmp_path, {"model_type": "gemma3_text"}, scaling=RopeScaling("linear", 2**18))[1].rope_parameters
    assert (rope["full_attention"]["factor"], rope["sliding_attention"]["rope_type"]) == (2, "default")


@pytest.mark.parametrize(
    ("stored", "overrides"),
    [
        (OLD_SPELLING, {"rope_scaling": YARN, "max_position_embeddings": 4096}),
        ({"model_type": "gemma4_text"}, {"sliding_window": 4}),
        (OLD_SPELLING, {"rope_theta": 5e6}),
        (OLD_SPELLING | {"rope_scaling": YARN}, {"rope_scaling": None}),
        (OLD_SPELLING | {"num_experts": 8}, {"num_experts": 4, "norm_topk_prob": True}),
        ({"model_type": "qwen2_moe", "sliding_window": 8}, {"use_sliding_window": True}),
    ],
)
def test_an_override_is_an_edit_of_the_file(tmp_path, stored, overrides):
    config = resolved(tmp_path, stored, overrides)[1]
    (tmp_path / "config.json").write_text(json.dumps(stored | overrides))
    assert config.to_dict() == AutoConfig.from_pretrained(str(tmp_path)).to_dict()


@pytest.mark.parametrize(
    ("stored", "overrides", "scaling", "words"),
    [
        (OLD_SPELLING, {"num_expert": 4}, None, "num_expert is no setting"),
        (OLD_SPELLING, {"rope_scaling.facter": 4}, None, "rope_scaling.facter is no setting"),
        (OLD_SPELLING, {"model_type": "llama"}, None, "model_type is no setting"),
        (OLD_SPELLING, {"hidden_act.x": 1}, None, "hidden_act.x is no setting"),
        (OLD_SPELLING, {"num_experts_per_tok": "four"}, None, "refuses the config with the new num_experts_per_tok"),
        (OLD_SPELLING, {"rope_parameters.factor": 4}, None, "no effect on an unscaled model"),
        (OLD_SPELLING, {"rope_scaling.type": "yarnn"}, None, "not 'yarnn'"),
        (OLD_SPELLING, {"rope_theta": "5e6,hidden_act=gelu"}, None, "takes a number"),
        ({"model_type": "gemma4_text"}, {"rope_theta": 5e6}, None, "has several RoPEs"),
        (OLD_SPELLING, {}, RopeScaling("yarn", 1024), "fit the model's context"),
        (OLD_SPELLING | {"rope_scaling": YARN}, {}, RopeScaling("linear", 2**20), "of the type yarn already"),
        ({"model_type": "jamba"}, {}, RopeScaling("yarn", 2**20), "has no RoPE"),
    ],
)
def test_what_cannot_hold_is_refused(tmp_path, stored, overrides, scaling, words):
    with pytest.raises(UsageError, match=words):
        resolved(tmp_path, stored, overrides, scaling)


@pytest.mark.parametrize(
    "text",
    [
        'config_overrides: [\'rope_scaling={"type": "yarn", "factor": 4}\']',
        "config_overrides: {rope_scaling: {type: yarn, factor: 4}}",
        "rope_scaling: {type: yarn, factor: 4}",
        "model_init_kwargs: {rope_scaling: {type: yarn, factor: 4}}",
        "overrides_of_model_config: {rope_scaling: {type: yarn, factor: 4}}",
    ],
)
def test_each_tools_spelling_gives_the_same_overrides(tmp_path, text):
    (tmp_path / "run.yaml").write_text(text)
    options = args.parse(Options, ["--config", str(tmp_path / "run.yaml")])
    assert options.model.as_spec().config_overrides == {"rope_scaling": {"type": "yarn", "factor": 4}}


def resume_in_own_loop(source, out):
    scaled = load_model(source, rope_scaling="yarn", max_seq_length=64)
    save_checkpoint(scaled, out)
    load_checkpoint(scaled, out)
    with pytest.raises(UsageError, match="another config"):
        load_checkpoint(load_model(source), out)
    with pytest.raises(UsageError, match="cannot build the model with the new hidden_act"):
        load_model(source, config_overrides={"hidden_act": "nope"})


def test_a_checkpoint_is_refused_by_a_model_without_its_overrides(saved, tmp_path):
    on_ranks(1, resume_in_own_loop, saved("mixtral", max_position_embeddings=8), tmp_path / "out")


def test_grpo_refuses_a_vllm_that_cannot_have_the_overrides_and_tells_a_server_them(saved):
    generation = pytest.importorskip("moe_parallel.integrations.generation")
    model = build(ModelSpec(source=Repo(saved("mixtral")), config_overrides={"num_experts_per_tok": 3}))
    flag = re.escape("""--hf-overrides '{"num_experts_per_tok": 3}'""")
    with pytest.raises(UsageError, match=flag):
        generation._require_same_config_in_vllm(model, "colocate")
    with pytest.warns(Warning, match=flag):
        generation._require_same_config_in_vllm(model, "server")


def train_with_yarn(source, rows, out, flags):
    flags += f" {EXACT} --eval_data_path {rows} --max_steps 2 --save_steps 2 --max_seq_length 64 --learning_rate 1e-2"
    changes = "--rope_scaling yarn --config_overrides num_experts_per_tok=3 rope_theta=5e2"
    lines, notices = job(source, rows, out, f"{flags} {changes}")
    with pytest.raises(UsageError, match="the model has changed"):
        job(source, rows, out, f"{flags} --resume_from_checkpoint True --max_steps 3")
    subjects = ["--model_name_or_path", out], ["--checkpoint", out / "checkpoint-2"]
    printed = [command("eval", [*words, "--data_path", rows])[0] for words in subjects]
    losses = [line["eval_loss"] for line in (*lines, *map(json.loads, filter(None, printed))) if "eval_loss" in line]
    return losses, notices


@pytest.mark.parametrize("flags", ["--use_lora all", slow("")])
def test_a_model_that_trained_with_yarn_has_the_runs_loss_in_plain_transformers(saved, tmp_path, flags):
    source, out = saved("mixtral", max_position_embeddings=8), tmp_path / "out"
    losses, notices = on_ranks(2, train_with_yarn, source, write_rows(tmp_path / "rows"), out, flags)[0]
    if flags:
        [served] = [
            shlex.split(line)[-1] for line in notices.splitlines() if re.search("vllm serve.*--hf-overrides", line)
        ]
        assert json.loads(served)["rope_parameters"]["factor"] == 8
        export_checkpoint(out / "checkpoint-2", tmp_path / "adapter", config_overrides=("num_experts_per_tok=3",))
        cli.main(["export", "--adapter", str(tmp_path / "adapter"), "--output_dir", str(out := tmp_path / "merged")])
    assert read_json(out)["num_experts_per_tok"] == 3
    model = load_plain(out)
    assert model.config.rope_parameters == YARN | {
        "factor": 8,
        "original_max_position_embeddings": 8,
        "rope_theta": 500,
    }
    with torch.no_grad():
        total = sum(float(summed_loss(model, example)) for example in EXAMPLES)
    expected = total / sum(int((example.labels[1:] != -100).sum()) for example in EXAMPLES)
    assert losses == pytest.approx([expected] * 3, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shrink", [False, True])
def test_verify_and_plan_take_them(saved, shrink):
    words = ["--model_name_or_path", saved("mixtral", max_position_embeddings=8), "--max_seq_length", 32]
    words += ["--rope_scaling", "linear", "--config_overrides", "num_experts_per_tok=3"]
    printed, notices = on_ranks(2, command, "verify", [*words, "--shrink", shrink])[0]
    assert printed
    assert "exceeds the model's context" not in notices
    cli.main(["plan", *map(str, words), "--gpus", "2"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        *(({"num_experts_per_tok": k}, "Set num_experts_per_tok to a number from 1 to 4") for k in (0, 5, None)),
        *(({"topk_group": k}, "Set topk_group to a number from 1 to 2") for k in (0, 3, None)),
        *(({"n_group": n}, "Set n_group to 1 or 2") for n in (0, 3, 4, 8, None)),
    ],
)
def test_overrides_that_no_router_could_follow_are_refused(saved, overrides, message):
    with pytest.raises(UsageError, match=message):
        build(ModelSpec(source=Repo(saved("deepseek")), config_overrides=overrides))


def test_a_router_follows_overrides_at_the_limits(saved):
    overrides = {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 4}
    config = build(ModelSpec(source=Repo(saved("deepseek")), config_overrides=overrides)).config
    assert load_plain(saved("deepseek"), config=config)(torch.tensor([[2, 3]])).logits.isfinite().all()
