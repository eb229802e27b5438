"""`plan` answers for the user's own job, with commands that do what it has estimated."""

import json
import shlex

import pytest
from safetensors.torch import load_file
from transformers import AutoConfig

from moe_parallel import cli
from moe_parallel.cli import args
from moe_parallel.options.run import Options
from tests.data.reading import write
from tests.ranks import on_ranks
from tests.train.jobs import job


@pytest.fixture
def plan(capsys):
    def plan(folder, flags):
        try:
            cli.main(["plan", "--model_name_or_path", str(folder), "--json", *flags.split()])
        except SystemExit as stop:
            assert stop.code == 1
        return json.loads(capsys.readouterr().out)

    return plan


@pytest.mark.parametrize("extra", ["--use_lora all", "--packing --max_seq_length 64 --load_model_dtype float32"])
def test_the_steps_the_tokens_and_the_files_are_those_of_the_run(plan, saved, tmp_path, extra):
    lengths = [5 + n % 17 for n in range(48)]
    data = write(tmp_path / "rows.jsonl", [{"input_ids": [n + 4] * length} for n, length in enumerate(lengths)])
    flags, out = f"--num_epochs 2 --per_device_train_batch_size 3 --save_strategy epoch {extra}", tmp_path / "out"
    found = plan(saved("mixtral"), f"--gpus 2 --expert_degree 2 --data_path {data} {flags}")
    lines, _ = on_ranks(2, job, saved("mixtral"), data, out, flags)[0]
    assert (found["steps"], found["sequence_length"]) == (lines[-2]["step"], max(lengths))
    # An epoch's last step counts as a whole one.
    assert 0 <= found["total_tokens"] - 2 * sum(lengths) < 2 * found["total_tokens"] / found["steps"]

    def stored(files):
        return sum(tensor.nbytes for file in files for tensor in load_file(file).values())

    sizes, checkpoint = found["disk_bytes"], out / f"checkpoint-{found['steps']}"
    assert sizes["adapter"] == stored(out.glob("adapter_model.safetensors"))
    assert sizes["export"] == pytest.approx(
        stored(f for f in out.rglob("*.safetensors") if "checkpoint-" not in str(f)), 0.02
    )
    assert sizes["checkpoint"] == pytest.approx(stored(checkpoint.glob("*.safetensors")), abs=2**15)


def test_a_command_has_the_flags_that_its_speed_assumes_and_its_length_needs(plan, tmp_path):
    AutoConfig.for_model("mixtral", num_hidden_layers=2, max_position_embeddings=2048).save_pretrained(tmp_path)
    for flags, expected in (("", (2048, True, None)), ("--max_seq_length 8192", (8192, True, "yarn"))):
        words = shlex.split(plan(tmp_path, flags)["layouts"][0]["command"].partition(" train ")[2])
        options = args.parse(Options, words)
        assert (options.data.max_seq_length, options.data.packing, options.model.rope_scaling) == expected


def test_a_lower_rank_or_a_shorter_length_is_suggested_and_fits(plan, tmp_path):
    AutoConfig.for_model("mixtral", num_hidden_layers=4).save_pretrained(tmp_path)
    for flags, name in (("--lora_r 512", "--lora_r"), ("--max_seq_length 131072", "--max_seq_length")):
        flags = f"--gpus 1 --gpu_memory_gb 19 --use_lora all {flags}"
        [remedy] = [each for each in plan(tmp_path, flags)["would_fit"] if each.startswith(name)]
        assert plan(tmp_path, f"{flags} {remedy}")["layouts"]


def test_data_that_is_missing_is_refused_unless_only_a_config_names_it(plan, saved, tmp_path, capsys):
    (config := tmp_path / "run.yaml").write_text(f"data_path: {tmp_path}/elsewhere.jsonl\n")
    assert plan(saved("mixtral"), f"--config {config}")["steps"] is None
    with pytest.raises(SystemExit, match="2"):
        cli.main(["plan", "--model_name_or_path", saved("mixtral"), "--data_path", f"{tmp_path}/elsewhere.jsonl"])
    assert "elsewhere.jsonl" in capsys.readouterr().err
