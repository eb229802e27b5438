"""An export in its source's quantized format, or in a new one, keeps the fine-tune and loads elsewhere."""

import json
import re

import pytest
import torch
from transformers import Mxfp4Config

from moe_parallel import Layout, UsageError, cli, iter_hf_weights, load_model, save_pretrained
from moe_parallel.distributed.shards import local
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.weights import HFWeights
from tests import tiny_models
from tests.checkpoint.quantized_exports import (
    adapted,
    as_bytes,
    as_floats,
    decoded_by_library,
    headers,
    kept_and_noise,
    side_files,
)
from tests.checkpoint.rewriting import rewritten
from tests.cli.commands import command
from tests.marks import slow
from tests.quantized_releases import RELEASES, WIDE
from tests.ranks import on_gpus, on_ranks
from tests.releases import load_release, logits, read_json, stored
from tests.train.jobs import job, write_rows

SOURCE = {"export_quantization": "source"}


def assert_library_agrees(folder):
    config = read_json(folder).get("quantization_config", {})
    parts, floats = stored(folder), as_floats(folder)
    for key in HFWeights(Repo(str(folder))).quantized:
        if (expected := decoded_by_library(parts, key, config)) is not None:  # some of them multiply in bf16
            torch.testing.assert_close(floats[key], expected, rtol=2**-7, atol=0)


def export_in_source_format(release, out):
    save_pretrained(adapted(release, 0, dtype=torch.bfloat16), out / "no delta", merge_lora=True, **SOURCE)
    save_pretrained(load_model(release, dtype=torch.bfloat16), out / "no step", **SOURCE)
    for name, size in (("small", 3e-4), ("large", 3e-2)):
        model = adapted(release, size, dtype=torch.float32)
        save_pretrained(model, out / name, merge_lora=True, **SOURCE)
        save_pretrained(model, out / f"{name} unrounded", merge_lora=True, dtype=torch.float32)


@pytest.mark.parametrize("kind", RELEASES)
def test_an_export_has_its_sources_format_and_keeps_the_update(quantized_release, tmp_path, kind):
    release = quantized_release(kind).release
    on_ranks(1, export_in_source_format, release, tmp_path)
    for name in ("no delta", "no step"):
        assert as_bytes(tmp_path / name) == as_bytes(release)
    base = as_floats(release)
    for name in ("no delta", "no step", "small", "large"):
        assert headers(tmp_path / name) == headers(release)
        assert side_files(tmp_path / name) == side_files(release)
    for name in ("small", "large"):
        share, _ = kept_and_noise(base, as_floats(tmp_path / f"{name} unrounded"), as_floats(tmp_path / name))
        assert share == pytest.approx(1, abs=0.1)
        [said] = re.findall(r"keep ([\d.]+)% of", (tmp_path / name / "README.md").read_text())
        assert float(said) / 100 == pytest.approx(share, abs=0.002)
        assert_library_agrees(tmp_path / name)
    before, after = as_bytes(release), as_bytes(tmp_path / "small")
    assert not [key for key in before if before[key] != after[key] and not re.search("experts|[qo]_proj", key)]


def export_a_moved_weight(release, out):
    model = load_model(release, dtype=torch.bfloat16)
    weight = local(model.model.layers[0].self_attn.q_proj.weight)
    weight[0, 0], weight[1, 0] = 100, weight[1, :32].abs().max() * 1.01
    save_pretrained(model, out, **SOURCE)


def test_after_full_training_only_a_block_that_has_outgrown_its_scale_changes(quantized_release, tmp_path):
    """The loaded bf16 values are off the grid, and that is no part of the change."""
    release, key = quantized_release("compressed int4").release, "model.layers.0.self_attn.q_proj.weight"
    on_ranks(1, export_a_moved_weight, release, tmp_path)
    before, after = stored(release), stored(tmp_path)
    assert {name for name in before if not torch.equal(before[name], after[name])} == {f"{key}_packed", f"{key}_scale"}
    assert (before[f"{key}_scale"] != after[f"{key}_scale"]).nonzero().tolist() == [[0, 0]]
    assert torch.equal(before[f"{key}_packed"][2:], after[f"{key}_packed"][2:])
    assert as_floats(tmp_path)[key][0, 0] == pytest.approx(100, rel=0.1)


def merge_in_16_bits(source, out):
    save_pretrained(adapted(source, 2e-5), out / "merged", merge_lora=True)
    save_pretrained(adapted(source, 2e-5), out / "unrounded", merge_lora=True, dtype=torch.float32)


def test_the_default_merge_keeps_a_delta_that_is_finer_than_bf16(tmp_path):
    source = tiny_models.save(tiny_models.build("mixtral", **WIDE).bfloat16(), tmp_path / "source")
    on_ranks(1, merge_in_16_bits, source, tmp_path)
    base, unrounded = as_floats(source), as_floats(tmp_path / "unrounded")
    assert kept_and_noise(base, unrounded, {key: t.bfloat16().float() for key, t in unrounded.items()})[0] < 0.5
    assert kept_and_noise(base, unrounded, as_floats(tmp_path / "merged"))[0] == pytest.approx(1, abs=0.03)


def merge_a_diverged_adapter(source, out, value):
    model = adapted(source, 0.01, dtype=torch.bfloat16)
    local(next(p for name, p in model.named_parameters() if "q_proj.lora_A" in name))[0] = value
    with pytest.raises(UsageError, match="not finite"):
        save_pretrained(model, out, merge_lora=True)


@pytest.mark.parametrize("value", [torch.nan, slow(torch.inf)])
def test_the_rounding_does_not_hide_a_weight_that_is_not_finite(saved, tmp_path, value):
    on_ranks(1, merge_a_diverged_adapter, saved("mixtral"), tmp_path, value)
    assert not list(tmp_path.glob("*.safetensors"))


def test_vllm_finds_in_the_ignore_list_the_names_that_it_asks_for(tmp_path):
    def with_draft_experts(tensors):
        return tensors | {"mtp.layers.0.experts.down_proj": torch.zeros(4, 64, 32)}

    plain = tiny_models.save(tiny_models.build("gemma4", hidden_size=64, moe_intermediate_size=32), tmp_path / "plain")
    source, tensors = rewritten(plain, tmp_path / "source", with_draft_experts)
    on_ranks(1, export_anew, source, tmp_path, ["int4"])
    ignored = read_json(tmp_path / "int4")["quantization_config"]["ignore"]
    assert "model.layers.1.self_attn.v_proj.weight" not in tensors
    assert "model.layers.1.self_attn.v_proj" in ignored
    [pattern] = [each.removeprefix("re:") for each in ignored if each.startswith("re:")]
    assert re.match(pattern, "mtp.layers.0.experts.0.down_proj")
    assert not re.match(pattern, "model.layers.0.experts.0.down_proj")


def export_anew(source, out, methods):
    model = load_model(source) if "nemotron" in read_json(source)["model_type"] else adapted(source, 0.01)
    merges = hasattr(model, "peft_config")
    save_pretrained(model, out / "none", merge_lora=merges)
    for method in methods:
        save_pretrained(model, out / method, merge_lora=merges, export_quantization=method)
    return {method: logits(load_model(out / method, dtype=torch.float32)) for method in ("none", *methods)}


ALL = ("fp8", "int4", "mxfp4", "nvfp4")


@pytest.mark.parametrize(
    ("family", "sizes", "methods", "not_for_transformers"),
    [
        ("mixtral", {"hidden_size": 128, "intermediate_size": 128}, ALL, {"nvfp4"}),
        ("granite", {"hidden_size": 128, "intermediate_size": 128}, ALL, set(ALL)),
        ("gpt_oss", WIDE, ["mxfp4"], set()),
        slow("qwen2", {"hidden_size": 64, "moe_intermediate_size": 32}, ALL, {"nvfp4"}),
        slow("nemotron", {"hidden_size": 64, "moe_intermediate_size": 32}, ALL, {"nvfp4"}),
        slow("llama4", WIDE, ALL, set()),
    ],
)
def test_a_new_format_loads_in_transformers_unless_the_export_says_not(
    tmp_path, family, sizes, methods, not_for_transformers
):
    pytest.importorskip("compressed_tensors")
    source = tiny_models.save(
        tiny_models.build(family, **sizes, initializer_range=0.05).bfloat16(), tmp_path / "source"
    )
    [ours] = on_ranks(1, export_anew, source, tmp_path, methods)
    for method in methods:
        out, size = tmp_path / method, ours[method].norm()
        assert 0 < (ours[method] - ours["none"]).norm() / size < (0.05 if method == "fp8" else 0.3)
        assert_library_agrees(out)
        assert ("Load it with vLLM" in (out / "README.md").read_text()) == (method in not_for_transformers)
        if method not in not_for_transformers:
            options = {"quantization_config": Mxfp4Config(dequantize=True)} if family == "gpt_oss" else {}
            theirs = logits(load_release(out, dtype=torch.bfloat16, **options))
            errors = (theirs - ours[method]).norm(dim=-1) / theirs.norm(dim=-1)
            assert errors.median() < 0.02  # in bf16 a few tokens go to other experts
    if "nvfp4" in methods:  # vLLM runs both halves with the gate's
        overall = [
            t for key, t in sorted(stored(tmp_path / "nvfp4").items()) if re.search(r"\.0\.[^.]*\.weight_global", key)
        ]
        assert len({float(each) for each in overall}) == len(overall) * (2 if family != "nemotron" else 3) // 3


def export_at(release, out, layout, method, seed):
    model = adapted(release, 1e-3, layout, dtype=torch.bfloat16)
    save_pretrained(model, out, merge_lora=True, export_quantization=method, seed=seed)
    save_pretrained(model, out / "adapter")
    streamed = iter_hf_weights(model, merge_lora=True, export_quantization=method, seed=seed)
    return {key: tensor.cpu().flatten().view(torch.uint8).numpy().tobytes() for key, tensor in streamed}


@pytest.mark.parametrize(
    ("kind", "method", "launch", "layout"),
    [
        ("modelopt", "source", on_ranks, Layout(expert=2)),
        slow("gpt-oss", "source", on_gpus, Layout(expert=2)),
        slow("to fp8", "nvfp4", on_ranks, Layout(expert=2, tensor=2)),
        slow("compressed int4", "source", on_gpus, Layout(expert=2, split_experts=True)),
        slow("bitsandbytes nf4", "source", on_gpus, Layout(expert=1)),
        slow("fp8", "int4", on_gpus, Layout(expert=2)),
    ],
)
def test_the_bytes_follow_the_seed_and_not_the_layout(quantized_release, tmp_path, kind, method, launch, layout):
    release = quantized_release(kind).release
    streams = launch(2, export_at, release, tmp_path / "two", layout, method, 7)
    on_ranks(1, export_at, release, tmp_path / "one", None, method, 7)
    expected = as_bytes(tmp_path / "one")
    assert [as_bytes(tmp_path / "two"), *streams] == [expected] * 3
    for seed in (7, 8):
        words = f"export --adapter {tmp_path}/one/adapter --export_quantization {method} --seed {seed}"
        cli.main([*words.split(), "--output_dir", str(tmp_path / str(seed))])
    assert as_bytes(tmp_path / "7") != as_bytes(tmp_path / "8")


def train_and_compare(release, rows, out, flags):
    data = f"--eval_data_path {rows} --load_model_dtype float32 --mixed_precision no"
    lines, notices = job(
        release, rows, out, f"{data} --max_steps 4 --save_steps 4 --export_quantization source {flags}"
    )
    printed = [command("eval", ["--model_name_or_path", each, "--data_path", rows])[0] for each in (release, out)]
    if not lines:  # only rank 0 prints
        return None
    losses = [json.loads(each)["eval_loss"] for each in printed]
    return notices, [losses[0], next(line["eval_loss"] for line in reversed(lines) if "eval_loss" in line), losses[1]]


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--use_lora all --merge_lora --learning_rate 1e-2", "--learning_rate 1e-3"])
def test_a_run_and_the_export_command_report_the_three_losses(quantized_release, tmp_path, capfd, flags):
    release, rows, out = quantized_release("compressed nvfp4").release, write_rows(tmp_path / "rows"), tmp_path / "out"
    notices, losses = on_ranks(2, train_and_compare, release, rows, out, flags)[0]
    pattern = r"loss is ([\d.]+) for the base, ([\d.]+) for the model as it was trained, and ([\d.]+) for the export"
    assert list(map(float, re.findall(pattern, notices)[0])) == pytest.approx(losses, abs=2e-4)
    assert losses[2] < losses[0]
    assert "Most of the weights are in NVFP4." in notices

    words = f"export --checkpoint {out}/checkpoint-4 --export_quantization source --eval_data_path {rows}"
    cli.main([*words.split(), *["--merge_lora"] * ("lora" in flags), "--output_dir", str(tmp_path / "again")])
    assert as_bytes(tmp_path / "again") == as_bytes(out)
    assert list(map(float, re.findall(pattern, capfd.readouterr().err)[-1])) == pytest.approx(losses, abs=0.02)


def export_whole_and_truncated(release, out):
    save_pretrained(load_model(release), out / "whole", **SOURCE)
    save_pretrained(load_model(release, num_layers=1), out / "short", **SOURCE)
    save_pretrained(load_model(release), out / "replaced", **SOURCE)
    save_pretrained(load_model(release), out / "replaced")


def test_what_the_model_does_not_load_keeps_its_bytes(quantized_release, tmp_path):
    def with_draft_layer(tensors):
        return tensors | {key.replace("layers.1", "layers.2"): t for key, t in tensors.items() if "layers.1" in key}

    release, _ = rewritten(quantized_release("modelopt").release, tmp_path / "release", with_draft_layer)
    on_ranks(1, export_whole_and_truncated, release, tmp_path)
    assert as_bytes(tmp_path / "whole") == as_bytes(release)
    assert as_bytes(tmp_path / "short") == {
        k: v for k, v in as_bytes(release).items() if not re.search(r"layers.[12]", k)
    }
    assert not (tmp_path / "replaced/hf_quant_config.json").exists()


def refusals(dense, narrow, with_biases, out):
    messages = []
    for model, settings in (
        (adapted(narrow, 0), SOURCE),
        (load_model(narrow), {"export_quantization": "int8"}),
        (load_model(narrow), SOURCE | {"dtype": torch.float16}),
        (load_model(narrow), {"export_quantization": "int4"}),
        (load_model(dense), {"export_quantization": "fp8"}),
        (load_model(with_biases), {"export_quantization": "fp8"}),
    ):
        with pytest.raises(UsageError) as error:
            save_pretrained(model, out, **settings)
        messages.append(str(error.value))
    return messages


def test_what_cannot_be_written_is_refused_with_a_way_out(saved, tmp_path):
    expected = ["Add merge_lora=True", "not 'int8'", "Leave dtype out", "for every 32 weights", "has none", "='mxfp4'"]
    for messages in on_ranks(2, refusals, saved("dense"), saved("mixtral"), saved("gpt_oss"), tmp_path / "out"):
        assert [words for words, message in zip(expected, messages, strict=True) if words not in message] == []
    assert not (tmp_path / "out").exists()


def test_the_commands_for_an_adapter_fit_its_quantized_base(quantized_release, tmp_path):
    for kind, is_served in (("fp8", True), ("bitsandbytes nf4", False)):
        on_ranks(1, export_at, quantized_release(kind).release, tmp_path / kind, None, "source", 0)
        model, adapter = ((tmp_path / kind / part / "README.md").read_text() for part in ("", "adapter"))
        assert ("vllm serve" in model, "vllm serve" in adapter, "quantization source" in adapter) == (is_served,) * 3
