"""Packing, evaluation and the cache in a whole run, and `moe-parallel data`."""

import json
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_parallel import UsageError, cli
from moe_parallel.cli import args
from moe_parallel.data.batching import cache
from moe_parallel.data.examples import join
from moe_parallel.options.run import Options
from moe_parallel.train.data import reader as data
from moe_parallel.train.data import sharing
from tests.building import data_of
from tests.data.reading import chat, write
from tests.marks import slow
from tests.ranks import on_ranks
from tests.reference import load_plain, make_examples, mean_loss
from tests.train.jobs import EXACT, EXAMPLES, job, write_rows

HELD_OUT = make_examples(7, seed=1)


def job_on_nodes_that_share_no_disk(scratch, *args):
    os.environ.update(MOE_PARALLEL_CACHE=str(scratch / f"cache{dist.get_rank()}"), LOCAL_RANK=str(dist.get_rank() % 2))
    mock.patch.object(sharing, "_BYTES_AT_A_TIME", 500).start()
    if dist.get_rank():
        mock.patch.object(sharing, "find_sources", side_effect=UsageError("This node lacks the data.")).start()
        mock.patch.object(cache.Corpus, "tokenize", None).start()
        mock.patch.object(data, "find_sources", None).start()
    return job(*args)


@pytest.mark.parametrize(
    ("name", "ranks", "extra"),
    [
        ("qwen3", 1, "--per_device_train_batch_size 20"),
        ("granite", 3, "--per_device_train_batch_size 3 --packing"),
        ("unpackable", 2, "--per_device_train_batch_size 10"),
        slow("qwen3_5", 2, "--per_device_train_batch_size 5 --packing"),
    ],
)
def test_the_training_and_evaluation_losses_are_exact(saved, tmp_path, name, ranks, extra):
    extra += f" {EXACT} --max_seq_length 24 --max_steps 3 --learning_rate 1e-2 --eval_steps 2 --logging_steps 5"
    extra += f" --num_warmup_steps 2 --eval_data_path {write_rows(tmp_path / 'held', HELD_OUT)}"
    arguments = tmp_path, saved(name), write_rows(tmp_path / "rows"), tmp_path / "out", extra
    (second, third, _), notices = on_ranks(ranks, job_on_nodes_that_share_no_disk, *arguments)[0]
    with torch.no_grad():
        # The first step's rate is 0.
        assert second["loss"] == pytest.approx(float(mean_loss(load_plain(saved(name)), EXAMPLES)), rel=1e-5)
        assert third["eval_loss"] == pytest.approx(float(mean_loss(load_plain(tmp_path / "out"), HELD_OUT)), rel=1e-5)
    assert second["eval_loss"] != third["eval_loss"]
    assert ("is padded" in notices) == (name == "unpackable")


def test_wrapped_rows_are_pieces_of_one_stream(saved, tmp_path):
    extra = f"{EXACT} --packing --packing_strategy wrapped --max_seq_length 10 --shuffle False --max_steps 1"
    extra += " --per_device_train_batch_size 3"
    [((line, _), _)] = on_ranks(1, job, saved("hybrid"), write_rows(tmp_path / "rows"), tmp_path / "out", extra)
    pieces = [join(EXAMPLES).cut(start, start + 10) for start in (0, 10, 20)]
    assert line["loss"] == pytest.approx(mean_loss(load_plain(saved("hybrid")), pieces).item(), rel=1e-5)


def test_the_export_has_the_template_and_stops_at_the_end_token(saved, tmp_path):
    rows, extra = write(tmp_path / "rows", [chat("u:Q", "a:A")] * 4), "--chat_template alpaca --eos_token <end>"
    on_ranks(1, job, saved("dense"), rows, out := tmp_path / "out", f"{extra} --eval_fraction 0.5")
    assert "### Instruction" in (out / "chat_template.jinja").read_text()
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [3, 1]


def test_the_held_out_rows_are_not_trained_on(saved, tmp_path):
    def split(*extra):
        argv = ["--data_path", str(write_rows(tmp_path / "rows")), "--eval_fraction", *extra]
        found = data_of(args.parse(Options, argv), saved("dense"), data.datetime.now())
        return [
            [example.input_ids.tolist() for example in part] for part in (found.training, *found.evaluation.values())
        ]

    training, held_out = split("0.25")
    assert len(held_out) == 5
    assert sorted(training + held_out) == sorted(example.input_ids.tolist() for example in EXAMPLES)
    assert split("0.25")[1] == held_out != split("0.25", "--seed", "1")[1]
    with pytest.raises(UsageError, match="leaves 0 examples to train on"):
        split("0.99")


def test_the_data_command_shows_what_is_trained(saved, tmp_path, capsys):
    files = [
        write(tmp_path / "a", [{"prompt": "Q\x1b", "completion": "A"}]),
        write(tmp_path / "b", [chat("u:Q", "a:A")]),
    ]
    command = ["data", "--model_name_or_path", saved("dense"), "--data_path", *map(str, files), "--max_seq_length"]
    cli.main([*command, "5"])
    out, notices = capsys.readouterr()
    for expected in ("<s>Q\\x1b[[A</s>]]", "Targets: 20.0% of 10 tokens", "bfd: 2 sequences of 5 tokens, 100.0% full"):
        assert expected in out
    assert "1 example in the prompt/completion format and 1 example in the OpenAI messages format" in notices
    assert "Examples with no target: 1." in notices
    assert "1 example is truncated to 5 tokens, which loses 2 of 4 targets (50.0%)" in notices

    cli.main([*command, "5", "--json"])
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert first["labels"] == [-100] * 3 + first["input_ids"][3:]
    assert second["labels"] == [-100] * 5

    with pytest.raises(SystemExit):
        cli.main([*command, "3"])
    assert "Raise --max_seq_length above 3" in capsys.readouterr().err
