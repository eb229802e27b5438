"""The estimates are near what a step allocates and sends, and `plan` lists what fits."""

import contextlib
import dataclasses
import json
import shlex
from unittest import mock

import estimates
import pytest
import torch
import torch.distributed as dist
from harness.shapes import released_config
from transformers import AutoConfig

from moe_parallel import Layout, _compat, cli
from moe_parallel.cli import args as flags
from moe_parallel.options.parallel import layout_of, parallel_config
from moe_parallel.options.run import Options
from moe_parallel.planner import defaults
from moe_parallel.planner.traffic import Flow
from moe_parallel.train.data.batching import sized_for, training_sequences
from moe_parallel.train.model.trainable import resolve_run
from tests.building import data_of
from tests.data.reading import NOW, write
from tests.ranks import on_ranks

SIZES = {
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 2000,
}
SIZES |= {"initializer_range": 0.02}
SHAPES = {
    "granite": {"intermediate_size": 128, "num_local_experts": 16},
    "qwen2": {"moe_intermediate_size": 96, "shared_expert_intermediate_size": 384, "num_experts": 12},
    "qwen3": {"moe_intermediate_size": 96, "intermediate_size": 640, "num_experts": 16, "head_dim": 48},
    "dense": {"intermediate_size": 768},
}
EXACT = "--load_model_dtype float32 --mixed_precision no"
CASES = [
    (2, "granite", f"{EXACT} --activation_checkpointing selective"),
    (2, "qwen3", "--activation_checkpointing none"),
    (2, "qwen2", "--activation_checkpointing full --gradient_accumulation_steps 2"),
    (2, "dense", "--activation_checkpointing none --use_lora all"),
    (2, "granite", "--activation_checkpointing none --use_lora all --use_tp_sharding"),
    (2, "qwen3", "--activation_checkpointing selective --expert_degree 1"),
    (2, "qwen2", "--activation_checkpointing selective --tensor_degree 2 --sequence_parallel --loss_parallel"),
    (2, "dense", "--activation_checkpointing full --tensor_degree 2"),
    (2, "qwen3", "--activation_checkpointing none --context_degree 2"),
    (4, "granite", "--activation_checkpointing full --expert_degree 2"),
    (4, "qwen3", f"{EXACT} --activation_checkpointing selective --replicate_degree 2"),
]


def measure(folder, extra, roomy):
    mock.patch.object(defaults, "usable_bytes", lambda *args: 2**40).start()
    if not roomy:
        choose = defaults.plan_memory
        mock.patch.object(
            defaults, "plan_memory", lambda *args: choose(*args)._replace(reshard_after_forward=True)
        ).start()
    options = flags.parse(Options, f"--model_name_or_path {folder} --max_seq_length 1024 {extra}".split())
    return estimates.measure(options, torch.device("cpu"))


@pytest.mark.parametrize(
    ("ranks", "name", "extra"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (n > 0)) for n, case in enumerate(CASES)],
)
def test_the_peak_and_the_bytes_sent_are_near_those_of_a_step(saved, ranks, name, extra):
    results = on_ranks(ranks, measure, saved(name, **SIZES | SHAPES[name]), extra, roomy="lora" in extra)[0]
    ratios = {name: estimated / found for name, (estimated, found) in results.items()}
    assert ratios == {"peak": pytest.approx(1, abs=0.1), "sent": pytest.approx(1, abs=0.05)}


def test_what_leaves_a_node():
    assert Flow("expert", 15, 16, 1).between_nodes(8) == 8
    assert Flow("expert", 15, 8, 1).between_nodes(8) == 0
    assert Flow("FSDP", 16, 16, 1).between_nodes(8) == 2
    assert Flow("FSDP", 16, 2, 8).between_nodes(8) == 16


@pytest.fixture
def plan(tmp_path, capsys):
    """For Mixtral-8x7B, which is the default of its config, cut to 8 layers."""
    AutoConfig.for_model("mixtral", num_hidden_layers=8).save_pretrained(tmp_path)

    def plan(extra, code=None):
        argv = ["plan", "--model_name_or_path", str(tmp_path), *extra.split()]
        with pytest.raises(SystemExit, match=str(code)) if code else contextlib.nullcontext():
            cli.main(argv)
        out = capsys.readouterr()
        return json.loads(out.out) if "--json" in extra else out.out + out.err

    return plan


def test_the_layouts_that_fit_come_best_first_with_commands_that_parse(plan, monkeypatch):
    monkeypatch.setattr(_compat, "FSDP_TAKES_A_MESH_PER_PARAMETER", True)  # torch 2.11 keeps replicas whole
    found = plan("--gpus 16 --max_seq_length 16384 --learning_rates norm=0 --betas 0.9,0.95 --top 50 --json")
    layouts = found["layouts"]
    speeds = [row["estimated_tokens_per_second_per_gpu"] for row in layouts]
    assert all(speed >= 0.95 * max(speeds[number:]) - 1 for number, speed in enumerate(speeds))
    assert len({row["layout"]["tensor"] * row["layout"]["context"] for row in layouts}) > 2
    assert layouts[0]["memory_bytes"]["weights"] == pytest.approx(
        11.87e9 * 2 / 16 * layouts[0]["layout"]["replicate"], rel=0.01
    )
    for row in layouts:
        options = flags.parse(Options, shlex.split(row["command"].partition(" train ")[2]))
        assert dataclasses.asdict(layout_of(options.layout)) == row["layout"]
        assert (options.data.max_seq_length, options.optimizer.betas, options.optimizer.learning_rates) == (
            16384,
            (0.9, 0.95),
            {"norm": 0},
        )
        groups = 16 // (options.layout.tensor_degree * options.layout.context_degree)
        assert options.batches.gradient_accumulation_steps * groups == row["global_batch_size"] == 16
        assert row["estimated_hours"] * 3600 * 16 * row["estimated_tokens_per_second_per_gpu"] == pytest.approx(
            1e9, 0.01
        )
        assert row["memory_bytes"]["peak"] < found["usable_bytes"]
        assert row["sent_bytes"]["between_nodes"] > 0
    assert "--nproc_per_node 4 -m moe_parallel train" in plan("--gpus 4 --use_lora --expert_degree 2")


def test_the_hours_are_those_of_the_runs_tokens_and_are_marked_as_estimates(plan):
    assert plan("--max_steps 100 --max_seq_length 1024 --json")["total_tokens"] == 100 * 8 * 1024
    table = plan("--total_tokens 2e6 --top 1")
    assert "The hours are for computing 2,000,000 tokens. All figures are estimates." in table
    assert "~tokens/s" in table


@pytest.mark.slow
def test_sequences_of_4k_get_expert_parallelism_alone(tmp_path, capsys):
    released_config("qwen3").save_pretrained(tmp_path)
    for extra in ("--gpus 8", "--gpus 16 --per_device_train_batch_size 4"):
        cli.main(f"plan --model_name_or_path {tmp_path} --max_seq_length 4096 {extra} --json".split())
        best = json.loads(capsys.readouterr().out)["layouts"][0]
        assert best["layout"] == dataclasses.asdict(Layout(expert=8))
        assert 0.1 < best["estimated_mfu"] < 0.4


def test_where_nothing_fits_each_remedy_does(plan):
    remedies = plan("--gpus 2 --gpu L40S --json", code=1)["would_fit"]
    assert [remedy.split()[0] for remedy in remedies] == ["--optim", "--gpus", "--gpu", "--use_lora"]
    for remedy in remedies:
        assert plan(f"--gpus 2 --gpu L40S --json {remedy}")["layouts"]
    assert "Give --gpu_memory_gb" in plan("--gpu T4", code=2)
    assert "does not divide the 8 ranks" in plan("--expert_degree 3", code=2)


@pytest.mark.parametrize("name", ["gpt-oss", "qwen3.5"])
def test_the_same_tokens_take_the_same_activations_as_short_examples_and_as_one(tmp_path, capsys, name):
    released_config(name).save_pretrained(tmp_path)
    kept = []
    for batch in ("--max_seq_length 512 --per_device_train_batch_size 16", "--max_seq_length 8192"):
        flags = "--expert_degree 8 --use_lora --truncate_model_for_debug 4 --activation_checkpointing none --top 50"
        cli.main(f"plan --model_name_or_path {tmp_path} {flags} --json {batch}".split())
        layouts = json.loads(capsys.readouterr().out)["layouts"]
        assert any(row["layout"]["context"] == 2 for row in layouts)
        plain = next(row for row in layouts if row["layout"] == dataclasses.asdict(Layout(expert=8)))
        kept.append(plain["memory_bytes"]["activations"])
    assert kept[0] == kept[1]


@pytest.mark.parametrize(
    ("packing", "longest"), [("", 9), ("--packing", 9), ("--packing --packing_strategy wrapped", 64)]
)
def test_a_run_is_estimated_for_the_tokens_that_attend_to_each_other(saved, tmp_path, packing, longest):
    rows = write(tmp_path / "rows.jsonl", [{"input_ids": [5] * length} for length in (4, 9, 6)])
    options = flags.parse(Options, f"--data_path {rows} --max_seq_length 64 {packing}".split())
    data = data_of(options, saved("mixtral"), NOW)
    sequences, spec = training_sequences(data), resolve_run(options).spec
    assert sized_for(parallel_config(options), spec, data, sequences, options.batches, 1).max_seqlen == longest


QWEN3_30B = {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
QWEN3_30B |= {"head_dim": 128, "moe_intermediate_size": 768, "num_experts": 128, "norm_topk_prob": True}


def trace(argv, ranks):
    dist.destroy_process_group()
    return estimates.trace(flags.parse(Options, argv.split()), ranks)["peak"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes", "ranks", "extra"),
    [
        ("mixtral", {}, 8, "selective"),
        ("qwen3_moe", QWEN3_30B, 16, "selective --max_seq_length 16384"),
        ("qwen2_moe", {}, 8, "selective --max_seq_length 8192 --expert_degree 4"),
    ],
)
def test_the_peak_is_near_that_of_a_trace_of_a_large_model(tmp_path, family, sizes, ranks, extra):
    AutoConfig.for_model(family, **sizes).save_pretrained(tmp_path)
    argv = f"--model_name_or_path {tmp_path} --activation_checkpointing {extra}"
    [(estimated, traced)] = on_ranks(1, trace, argv, ranks, end=False)
    assert estimated == pytest.approx(traced, rel=0.1)
