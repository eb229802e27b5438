"""An adapter in each form is the same adapter."""

import json
import random
import re
import shutil
import warnings

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoTokenizer
from trl import SFTConfig

from moe_parallel import Layout, UsageError, cli, load_model, prepare_peft, save_pretrained
from moe_parallel.integrations import MoESFTTrainer
from moe_parallel.lora.factors import Factors, join_rows
from tests.lora.stock import ATTENTION, EXPERTS, randomize_adapters, stock_model
from tests.marks import slow
from tests.paths import ROOT
from tests.ranks import on_ranks
from tests.reference import load_plain
from tests.releases import add_by_name, edit_json, load_release, logits, read_json, stored
from tests.train.jobs import EXACT, job, write_rows

CONFIG = "adapter_config.json"
USUAL = {"target_modules": ATTENTION, "target_parameters": EXPERTS}


def assert_same_logits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def export(*words):
    cli.main(["export", *map(str, words)])


def with_stock_peft(model, adapter, has_both_classes=False):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing|unexpected|did not match|no module was|no parameter was).*")
        if has_both_classes:
            warnings.filterwarnings("ignore", "Found unexpected adapter keys")
        return PeftModel.from_pretrained(model, adapter)


def write_and_read_back(source, settings, formats, out, **options):
    model = load_model(source, dtype=torch.float32, peft_config=LoraConfig(r=3, lora_alpha=5, **settings))
    trained = logits(randomize_adapters(model))
    for form in formats:
        save_pretrained(model, out / form, adapter_format=form, **options)
        again = load_model(source, Layout(expert=1), dtype=torch.float32, adapter_name_or_path=out / form)
        assert_same_logits(logits(again), trained)
    return trained


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mixtral", {"target_modules": "all-linear", "use_rslora": True, "modules_to_save": ["lm_head"]}),
        ("gpt_oss", USUAL | {"rank_pattern": {"q_proj": 5}, "alpha_pattern": {"down_proj": 2}}),
        ("granite", {"target_modules": ["experts", "v_proj"], "modules_to_save": ["router"]}),
        ("qwen3_5", {"target_modules": "all-linear"}),
        slow("qwen3_vl", {"target_modules": ["experts"], "layers_to_transform": [1]}),
        slow(
            "qwen2", {"target_modules": ["shared_expert.down_proj", "embed_tokens"], "target_parameters": EXPERTS[:1]}
        ),
    ],
    ids=str,
)
def test_the_per_expert_form_added_to_the_base_by_name_gives_the_trained_logits(release, tmp_path, name, settings):
    source = release(name)
    trained = on_ranks(2, write_and_read_back, source, settings, ["per-expert"], tmp_path)[0]
    assert not torch.allclose(trained, logits(load_release(source)), atol=1e-2)
    assert_same_logits(logits(load_release(add_by_name(source, tmp_path / "per-expert", tmp_path / "sum"))), trained)
    assert read_json(tmp_path / "per-expert", CONFIG)["base_model_name_or_path"] == source


def test_there_and_back_is_the_same_file_and_peft_reads_the_per_expert_form_too(release, tmp_path):
    source = release("mixtral")
    trained = on_ranks(2, write_and_read_back, source, USUAL, ["peft", "per-expert"], tmp_path)[0]
    export("--adapter", tmp_path / "peft", "--adapter_format", "per-expert", "--output_dir", tmp_path / "there")
    export("--adapter", tmp_path / "there", "--adapter_format", "peft", "--output_dir", tmp_path / "back")
    for ours, converted in (("per-expert", "there"), ("peft", "back")):
        torch.testing.assert_close(stored(tmp_path / converted), stored(tmp_path / ours), rtol=0, atol=0)
        assert read_json(tmp_path / converted, CONFIG) == read_json(tmp_path / ours, CONFIG)
    assert_same_logits(logits(with_stock_peft(load_plain(source), tmp_path / "there")), trained)


def modules_of(folder):
    """Of layer 0, with the experts' numbers left out."""
    keys = [
        key.removeprefix("base_model.model.").partition(".lora_")[0] for key in stored(folder) if "layers.0." in key
    ]
    return {re.sub(r"experts\.\d+", "experts.N", key) for key in keys}


GATED = ("gate_proj", "up_proj", "down_proj")
QKV = {f"self_attn.{name}_proj" for name in "qkv"}
FUSED = {"mlp.experts", "mlp.experts.base_layer"}


@pytest.mark.parametrize(
    ("name", "dense", "in_vllm", "in_sglang"),
    [
        (
            "mixtral",
            "v_proj",
            {"self_attn.v_proj", *(f"block_sparse_moe.experts.N.w{n}" for n in "123")},
            QKV | {f"block_sparse_moe.experts.N.{name}" for name in GATED},
        ),
        ("gpt_oss", "q_proj", {"self_attn.q_proj"} | FUSED, QKV | {f"mlp.experts.N.{name}" for name in GATED}),
        (
            "qwen3_5",
            "in_proj_qkv",
            {"linear_attn.in_proj_qkv"} | FUSED,
            {f"linear_attn.in_proj_{part}" for part in "qkvz"} | {f"mlp.experts.N.{name}" for name in GATED},
        ),
    ],
    ids=["mixtral", "gpt_oss", "qwen3_5"],
)
def test_a_servers_form_has_its_names_whole_groups_and_one_size(release, tmp_path, name, dense, in_vllm, in_sglang):
    settings = {"target_modules": [dense], "target_parameters": EXPERTS[1:], "use_rslora": True}
    settings |= {"rank_pattern": {dense: 6}}
    on_ranks(2, write_and_read_back, release(name), settings, ["vllm", "sglang"], tmp_path)
    layer = "model.language_model.layers.0." if name == "qwen3_5" else "model.layers.0."
    for server, expected in (("vllm", in_vllm), ("sglang", in_sglang)):
        assert modules_of(tmp_path / server) == {layer + module for module in expected}
        config = read_json(tmp_path / server, CONFIG)
        assert (config["r"], config["use_rslora"], config["rank_pattern"], config["alpha_pattern"]) == (
            6,
            False,
            {},
            {},
        )


@pytest.mark.parametrize("server", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"target_modules": "all-linear"}, "a router: model.layers.0.mlp.gate"),
        ({"target_modules": ["q_proj"], "modules_to_save": ["norm"]}, "norm.weight.* whole"),
        ({"target_modules": ["lm_head"]}, "a head or a tower: lm_head"),
    ],
    ids=["router", "modules_to_save", "head"],
)
def test_what_a_server_would_ignore_is_refused_with_the_advice_to_merge(release, tmp_path, server, settings, cause):
    model = prepare_peft(load_plain(release("mixtral")), LoraConfig(**settings))
    with pytest.raises(UsageError, match=f"{cause}.*leave adapter_format out, and pass merge_lora=True"):
        save_pretrained(model, tmp_path, adapter_format=server)
    assert not list(tmp_path.iterdir())


def test_a_form_that_is_not_for_this_export_is_refused(release, tmp_path):
    plain = load_plain(release("mixtral"))
    adapted = prepare_peft(load_plain(release("mixtral")), LoraConfig(**USUAL))
    for model, options, message in [
        (plain, {"adapter_format": "vllm"}, "the export is a whole model"),
        (adapted, {"adapter_format": "vllm", "merge_lora": True}, "the export is a whole model"),
        (adapted, {"adapter_format": "gguf"}, "Use peft, per-expert, vllm or sglang"),
        (adapted, {"adapter_format": "vllm", "text_only_adapter": True}, "conflicts"),
    ]:
        with pytest.raises(UsageError, match=message):
            save_pretrained(model, tmp_path, **options)


def train_for_servers(source, other, router_adapter, rows, out):
    flags = f"{EXACT} --max_steps 1 --use_lora all --lora_r 20 --save_steps 1"
    with pytest.warns(match="SGLang would not apply an adapter of linear_attn.in_proj_b, linear_attn.in_proj_a"):
        notices = job(source, rows, out / "run", f"{flags} --adapter_format sglang")[1]
    with pytest.raises(UsageError, match="a router"):
        job(other, rows, out / "refused", f"--adapter_name_or_path {router_adapter} --adapter_format vllm")
    return notices


def test_the_script_trains_what_the_server_applies_and_refuses_before_it_trains(release, tmp_path, capsys):
    source, other = release("qwen3_5"), release("mixtral")
    get_peft_model(load_plain(other), LoraConfig(target_modules="all-linear")).save_pretrained(tmp_path / "router")
    notices = on_ranks(
        1, train_for_servers, source, other, tmp_path / "router", write_rows(tmp_path / "rows"), tmp_path
    )[0]
    assert f"--model-path {source} --enable-lora --lora-paths tuned={tmp_path / 'run'}\n" in notices
    assert not (tmp_path / "refused").exists()
    for form in ("sglang", "vllm"):
        export("--checkpoint", tmp_path / "run/checkpoint-1", "--adapter_format", form, "--output_dir", tmp_path / form)
    torch.testing.assert_close(stored(tmp_path / "sglang"), stored(tmp_path / "run"), rtol=0, atol=0)
    assert f"--lora-modules tuned={tmp_path / 'vllm'} --max-lora-rank 32\n" in capsys.readouterr().err


def foreign_adapter(base, folder, skipped="none"):
    """As PEFT wrote it on transformers 4: every projection has an A of its own."""
    torch.manual_seed(0)
    tensors = {}
    for key, weight in stored(base).items():
        if re.search(r"(w\d|q_proj|\.gate)\.weight", key) and skipped not in key:
            module = f"base_model.model.{key.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = 0.2 * torch.randn(2, weight.shape[1])
            tensors[f"{module}.lora_B.weight"] = 0.2 * torch.randn(weight.shape[0], 2)
    LoraConfig(r=2, lora_alpha=3, target_modules=["w1", "w2", "w3", "q_proj", "gate"]).save_pretrained(folder)
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


def train_on(source, adapter, rows, out):
    before = logits(load_model(source, dtype=torch.float32, adapter_name_or_path=adapter))
    job(source, rows, out, f"{EXACT} --max_steps 1 --adapter_name_or_path {adapter}")
    return before


@pytest.mark.parametrize("skipped", ["none", slow("experts.1."), slow("w3")])
def test_another_tools_per_expert_adapter_is_trained_on(release, tmp_path, skipped):
    source = release("mixtral")
    adapter = foreign_adapter(source, tmp_path / "foreign", skipped)
    expected = logits(load_release(add_by_name(source, adapter, tmp_path / "sum")))
    assert_same_logits(
        on_ranks(2, train_on, source, adapter, write_rows(tmp_path / "rows"), tmp_path / "out")[0], expected
    )
    moved = (logits(with_stock_peft(load_plain(source), tmp_path / "out")) - expected).abs().max()
    assert 0 < moved < 0.1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("experts.3.", "experts.4.", "no place for .*experts.4"),
        ("layers.1.", "layers.2.", "no place for .*layers.2"),
        ("0.w2.lora_B", "0.w9.lora_B", "without its other factor"),
        ("layers.0.self_attn.q_proj", "layers.0.self_attn.k_proj", r"adapted as \[24, 24\]"),
    ],
)
def test_a_per_expert_adapter_that_does_not_fit_is_refused(release, tmp_path, capsys, old, new, message):
    adapter = foreign_adapter(release("mixtral"), tmp_path / "foreign")
    save_file({key.replace(old, new): t for key, t in stored(adapter).items()}, adapter / "adapter_model.safetensors")
    with pytest.raises(SystemExit):
        export("--adapter", adapter, "--model_name_or_path", release("mixtral"), "--output_dir", tmp_path / "out")
    assert re.search(f"does not fit: .*{message}", capsys.readouterr().err)


def test_no_change_of_form_changes_a_delta():
    draw = random.Random(0)

    def delta(factors):
        return factors.scale * factors.b @ factors.a

    for _ in range(50):
        inputs, height, shared = draw.randint(1, 6), draw.randint(1, 4), draw.random() < 0.5
        first = torch.randn(draw.randint(1, 3), inputs)
        halves = [first, first if shared else torch.randn(draw.randint(1, 3), inputs)]
        parts = [Factors(a, torch.randn(height, len(a)), draw.uniform(0.1, 4)) for a in halves]
        rows = draw.choice([(slice(height), slice(height, None)), (slice(0, None, 2), slice(1, None, 2))])
        joined = join_rows(list(zip(rows, parts, strict=True)), 2 * height)
        assert joined.rank == (len(first) if shared else sum(map(len, halves)))
        changed = joined.with_rank(9).with_scale(draw.uniform(0.1, 4)).without_padding()
        assert changed.rank == joined.rank
        for where, part in zip(rows, parts, strict=True):
            torch.testing.assert_close(delta(changed.rows(where)), delta(part))
        torch.testing.assert_close(delta(joined.transposed()), delta(joined).T)


def adapt_a_release_with_a_tower(source, out):
    settings = USUAL | {"modules_to_save": ["post_attention_layernorm"], "rank_pattern": {"q_proj": 2}}
    trained = write_and_read_back(source, settings, ["peft"], out / "default")
    write_and_read_back(source, settings, ["peft"], out / "text", text_only_adapter=True)
    save_pretrained(prepare_peft(load_release(source), LoraConfig(r=3, lora_alpha=5, **settings)), out / "whole")
    return trained


def test_an_adapter_loads_on_both_classes_of_a_release_with_a_tower(release, tmp_path):
    source, default = release("qwen3_5"), tmp_path / "default/peft"
    trained = on_ranks(1, adapt_a_release_with_a_tower, source, tmp_path)[0]
    assert stored(default).keys() == stored(tmp_path / "whole").keys()
    assert read_json(default, CONFIG) == read_json(tmp_path / "whole", CONFIG)
    assert read_json(default, CONFIG)["base_model_name_or_path"] == source
    assert type(AutoTokenizer.from_pretrained(default)) is type(AutoTokenizer.from_pretrained(source))
    for base in (load_release(source), load_plain(source)):
        assert_same_logits(logits(with_stock_peft(base, default, has_both_classes=True)), trained)
    assert_same_logits(logits(with_stock_peft(load_plain(source), tmp_path / "text/peft")), trained)


def test_a_conversion_rounds_nothing_and_drops_a_servers_zeros(release, tmp_path):
    load_plain(release("mixtral")).bfloat16().save_pretrained(base := tmp_path / "base")
    stock_model(base, LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"])).save_pretrained(tmp_path / "a")
    export("--adapter", tmp_path / "a", "--adapter_format", "per-expert", "--output_dir", tmp_path / "b")
    torch.testing.assert_close(stored(tmp_path / "b"), stored(tmp_path / "a"), rtol=0, atol=0)

    stock_model(base, LoraConfig(target_modules=["q_proj", "v_proj"])).save_pretrained(tmp_path / "c")
    export("--adapter", tmp_path / "c", "--adapter_format", "sglang", "--output_dir", tmp_path / "d")
    export("--adapter", tmp_path / "d", "--adapter_format", "peft", "--output_dir", tmp_path / "e")
    torch.testing.assert_close(stored(tmp_path / "e"), stored(tmp_path / "c"), rtol=0, atol=0)


def test_what_the_first_release_stored_of_a_text_only_class_loads_resumes_and_exports(tmp_path):
    """Its adapter has the text-only class's keys and no base, and its checkpoint has that class's config."""
    old = ROOT / "tests/format_1/tower"
    base = ["--model_name_or_path", old / "base"]
    expected = logits(with_stock_peft(load_plain(old / "base"), old / "adapter"))
    export("--adapter", old / "adapter", *base, "--output_dir", tmp_path / "merged")
    export("--checkpoint", old / "checkpoint", *base, "--output_dir", tmp_path / "adapter")
    assert_same_logits(logits(load_release(tmp_path / "merged")), expected)
    assert_same_logits(logits(with_stock_peft(load_release(old / "base"), tmp_path / "adapter", True)), expected)
    flags = f"{EXACT} --use_lora all --lora_r 2 --learning_rate 0.03 --max_steps 3"
    flags += f" --resume_from_checkpoint {old}/checkpoint"
    lines, _ = on_ranks(1, job, old / "base", old / "rows.jsonl", tmp_path / "resumed", flags)[0]
    assert lines[0]["loss"] == pytest.approx(json.loads((old / "expected.json").read_text())["loss"], rel=1e-5)


def train_all_linear(source, out):
    settings = SFTConfig(
        str(out), max_steps=2, learning_rate=0.02, use_cpu=True, bf16=False, report_to=[], save_steps=2
    )
    trainer = MoESFTTrainer(
        source,
        args=settings,
        train_dataset=Dataset.from_dict({"text": ["one two"] * 32}),
        processing_class=AutoTokenizer.from_pretrained(source),
        peft_config=LoraConfig(target_modules="all-linear"),
    )
    trainer.train()
    trainer.save_model(out / "adapter")
    trained = logits(trainer.model)
    assert_same_logits(logits(load_model(source, dtype=torch.float32, adapter_name_or_path=out / "adapter")), trained)
    return trained


def test_all_linear_trains_a_release_with_a_convolution_in_its_tower(release, tmp_path):
    source = release("qwen3_5")
    trained = on_ranks(2, train_all_linear, source, tmp_path)[0]
    assert any(".visual." in key for key in stored(tmp_path / "adapter"))
    assert_same_logits(logits(with_stock_peft(load_release(source), tmp_path / "adapter")), trained)
    export("--checkpoint", tmp_path / "checkpoint-2", "--merge_lora", "--output_dir", tmp_path / "merged")
    assert_same_logits(logits(load_release(tmp_path / "merged")), trained)


def test_a_base_with_a_relative_path_is_found_from_anywhere(release, tmp_path, monkeypatch, capsys):
    shutil.copytree(release("mixtral"), tmp_path / "project/models/base")
    monkeypatch.chdir(tmp_path / "project")
    save_pretrained(prepare_peft(load_plain("models/base"), LoraConfig(**USUAL)), "runs/new")
    shutil.copytree("runs/new", "runs/old")
    edit_json("runs/old", CONFIG, lambda config: config | {"base_model_name_or_path": "models/base"})
    monkeypatch.chdir(tmp_path)
    for name in ("new", "old"):
        export("--adapter", f"project/runs/{name}", "--output_dir", name)
        torch.testing.assert_close(stored(name), stored(release("mixtral")))
    shutil.rmtree("project/models")
    with pytest.raises(SystemExit):
        export("--adapter", "project/runs/new", "--output_dir", "lost")
    assert "models/base, which is not there. Give that model's folder" in capsys.readouterr().err


def test_an_adapter_of_a_truncated_model_says_so(release, tmp_path, capsys):
    model = load_plain(release("mixtral"), num_hidden_layers=1)
    save_pretrained(prepare_peft(model, LoraConfig(**USUAL)), tmp_path / "adapter")
    with pytest.raises(SystemExit):
        export("--adapter", tmp_path / "adapter", "--output_dir", tmp_path / "whole")
    assert "Add --truncate_model_for_debug 1" in capsys.readouterr().err
    shutil.copytree(tmp_path / "adapter", tmp_path / "stock")
    save_file(stored(tmp_path / "adapter"), tmp_path / "stock/adapter_model.safetensors")  # with no fingerprint
    export("--adapter", tmp_path / "stock", "--output_dir", tmp_path / "whole")
    assert re.search(
        "warning: .*only the first 1 of the model's 2 layers.*--truncate_model_for_debug 1", capsys.readouterr().err
    )
    export("--adapter", tmp_path / "adapter", "--truncate_model_for_debug", 1, "--output_dir", tmp_path / "cut")
    assert "warning" not in capsys.readouterr().err
    assert_same_logits(logits(load_plain(tmp_path / "cut")), logits(model))
