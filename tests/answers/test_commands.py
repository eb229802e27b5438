"""`generate` on a file, `eval --metric`, and the answers of `train`, against plain transformers prompt by prompt."""

import datetime
import io
import json
import shutil
import sys
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

from moe_parallel import UsageError
from moe_parallel.answers.generate import Generator, Prompt
from moe_parallel.report.page import read_run, render
from moe_parallel.terminal import printable
from tests import tiny_models
from tests.cli.commands import command
from tests.data.reading import chat, write
from tests.marks import slow
from tests.ranks import on_gpus, on_ranks
from tests.reference import load_plain
from tests.releases import load_release
from tests.train.jobs import EXACT, job
from tests.vision_models import drawn_rows, plain_inputs

ROWS = [chat(*["u:Hi", "a:Yes?"] * (n % 3), f"u:{n**n} is", f"a:{n % 2}", id=n) for n in range(11)]
NEW = 6


def plain_answer(model, tokenizer, inputs, stops=(1, 3)):
    tokens = model.eval().generate(**inputs, max_new_tokens=NEW, do_sample=False, eos_token_id=list(stops))
    return tokenizer.decode(
        [token for token in tokens[0, inputs["input_ids"].shape[1] :].tolist() if token not in stops]
    )


def plain_answers(model, folder, conversations):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompts = (
        tokenizer.apply_chat_template(each, add_generation_prompt=True, return_tensors="pt") for each in conversations
    )
    return [plain_answer(model, tokenizer, prompt) for prompt in prompts]


def lines_of(path):
    return list(map(json.loads, path.read_text().splitlines()))


def run(name, words):
    return command(name, f"{words} --max_new_tokens {NEW}".split())


@pytest.mark.parametrize(
    ("launch", "ranks", "flags"),
    [
        (on_ranks, 2, "--expert_degree 2"),
        slow(on_ranks, 3, "--per_device_eval_batch_size 1 --expert_degree 1"),
        slow(on_ranks, 4, "--tensor_degree 2 --sequence_parallel --loss_parallel --per_device_eval_batch_size 2"),
        slow(on_ranks, 4, "--context_degree 2"),
        pytest.param(on_gpus, 2, "--experts_backend grouped_mm", marks=[pytest.mark.gpu, pytest.mark.slow]),
    ],
)
def test_a_file_gets_each_rows_own_answer_in_order(saved, tmp_path, launch, ranks, flags):
    folder = saved("mixtral", initializer_range=0.3)
    rows = [*ROWS, chat("s:Be brief.", "u:No answer here"), {"question": "Why?"}]
    data, out = write(tmp_path / "rows.jsonl", rows), tmp_path / "new/answers.jsonl"
    launch(ranks, run, "generate", f"--model_name_or_path {folder} --data_path {data} --output_file {out} {flags}")
    prompts = [*(row["messages"][:-1] for row in ROWS), rows[-2]["messages"], chat("u:Why?")["messages"]]
    expected = plain_answers(load_plain(folder), folder, prompts)
    assert len(set(expected)) > 8
    assert [line.pop("generated") for line in lines_of(out)] == expected
    assert [{name: line[name] for name in row} for line, row in zip(lines_of(out), rows, strict=True)] == rows


@pytest.mark.parametrize("family", ["qwen3_vl", slow("gemma4"), slow("qwen3_5")])
def test_rows_with_images_are_answered_beside_rows_without(vision_model, tmp_path, family):
    folder, rows = vision_model(family), drawn_rows(tmp_path, 6)
    words = f"--model_name_or_path {folder} --data_path {write(tmp_path / 'rows.jsonl', rows)}"
    printed = on_ranks(2, run, "generate", f"{words} --per_device_eval_batch_size 2")[0][0]
    model, tokenizer = load_release(folder), AutoTokenizer.from_pretrained(folder)
    for line, row in zip(map(json.loads, printed.splitlines()), rows, strict=True):
        inputs = plain_inputs(folder, tmp_path, {"messages": row["messages"][:-1]}, add_generation_prompt=True)
        assert line["generated"] == plain_answer(model, tokenizer, inputs, [tokenizer.eos_token_id])


def chat_with(folder, typed):
    with mock.patch.object(sys, "stdin", io.StringIO(typed)):
        return run("generate", f"--model_name_or_path {folder} --chat --system_prompt Hush")[0]


def test_a_chat_remembers_its_turns_until_it_is_cleared(saved):
    folder = saved("mixtral", initializer_range=0.3)
    printed = on_ranks(2, chat_with, folder, "One\n\nTwo\n/clear\nTwo\n/exit\nThree\n")[0]

    def answer(*turns):
        return plain_answers(load_plain(folder), folder, [chat("s:Hush", *turns)["messages"]])[0]

    expected = [first := answer("u:One"), answer("u:One", f"a:{first}", "u:Two"), answer("u:Two")]
    assert expected[1] != expected[2]
    assert printed == "".join(f"{printable(text)}\n" for text in expected)


OWN_METRIC = """
def own(generated, expected, row):
    return row["id"] + len(generated) / 100
"""


def train_and_score(folder, scratch):
    data, metrics = scratch / "rows.jsonl", f"exact_match {scratch}/own.py:own"
    flags = f"{EXACT} --use_lora all --learning_rate 0.05 --max_steps 24 --eval_fraction 0.3"
    flags += " --per_device_train_batch_size 4"
    quiet = job(folder, scratch / "copy.jsonl", scratch / "quiet", f"{flags} --eval_steps 8")[0]
    flags += f" --eval_metric {metrics} --eval_samples 2 --eval_max_new_tokens {NEW} --eval_steps 8 --eval_on_start"
    lines, notices = job(folder, data, scratch / "out", f"{flags} --load_best_model_at_end")
    words = f"--adapter {scratch}/out --data_path {data} --eval_fraction 0.3 --metric {metrics}"
    return quiet, lines, notices, run("eval", f"{words} --output_file {scratch}/scored.jsonl")


@pytest.mark.slow
def test_training_and_eval_score_the_held_out_rows_alike(saved, tmp_path):
    folder = saved("mixtral", initializer_range=0.3)
    rows = [chat(f"u:<b>{n**3} is", "a:7", id=n) for n in range(20)]
    # The token cache is made from a copy, whose name its rows then have.
    shutil.copy(write(tmp_path / "rows.jsonl", rows), tmp_path / "copy.jsonl")
    (tmp_path / "own.py").write_text(OWN_METRIC)
    quiet, lines, notices, (printed, table) = on_ranks(2, train_and_score, folder, tmp_path)[0]
    assert [line["loss"] for line in lines if "loss" in line] == [line["loss"] for line in quiet if "loss" in line]

    scored, figures = lines_of(tmp_path / "scored.jsonl"), json.loads(printed)
    held = [rows[line["id"]] for line in scored]
    assert len(held) == figures["examples"] == 6
    prompts = [row["messages"][:-1] for row in held]
    tuned = PeftModel.from_pretrained(load_plain(folder), tmp_path / "out")
    assert [line["generated"] for line in scored] == plain_answers(tuned, folder, prompts)
    assert [line["base"]["generated"] for line in scored] == plain_answers(load_plain(folder), folder, prompts)
    losses = [tuned(**inputs).loss * 2 for inputs in map(labelled(folder), held)]
    assert figures["eval_loss"] == pytest.approx(sum(losses).item() / 12, rel=1e-3)

    evaluations = [line for line in lines if "eval_exact_match" in line]
    best = max(evaluations, key=lambda line: line["eval_exact_match"])
    assert (evaluations[0]["eval_exact_match"], best["eval_exact_match"]) == (0, 1) and best is not evaluations[-1]
    assert f"The best eval_exact_match is 1.0000, after step {best['step']}." in notices
    for logged, shown in ((best, figures), (evaluations[0], figures["base"])):
        names = ("eval_loss", "eval_exact_match", "eval_own", "eval_unfinished")
        assert [logged[name] for name in names] == pytest.approx([shown[name] for name in names], rel=1e-4)
    assert figures["eval_own"] == pytest.approx(sum(row["id"] for row in held) / 6 + 0.01)
    assert "eval_exact_match" in table and "tuned" in table

    assert [sample["prompt"] for sample in best["eval_samples"]] == [row["messages"][0]["content"] for row in held[:2]]
    page = render([read_run(tmp_path / "out")])
    assert "Held-out exact_match" in page and f"&lt;b&gt;{held[0]['id'] ** 3} is" in page


def labelled(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def inputs(row):
        ids = torch.tensor([tokenizer.apply_chat_template(row["messages"])["input_ids"][:-1]])
        return {"input_ids": ids, "labels": ids.where(torch.arange(ids.size(1)) >= ids.size(1) - 2, -100)}

    return inputs


def refuse(folder, scratch):
    data, model = scratch / "rows.jsonl", f"--model_name_or_path {folder}"
    for name, words, message in [
        ("generate", f"--data_path {data} --output_file {data}", "is the data that is read"),
        ("generate", f"--prompt a --output_file {data}", "holds no earlier answers"),
        ("generate", f"--prompt a --output_file {scratch}", "cannot be used"),
        ("generate", f"--data_path {scratch}/long.jsonl", "long.jsonl, line 2: the prompt has .* context"),
        ("generate", "", "needs a prompt"),
        ("eval", f"--data_path {data}", "no effect without --metric"),
        (
            "eval",
            f"--data_path {scratch}/long.jsonl --metric json --skip_bad_rows",
            "line 1: its answer has no JSON value",
        ),
    ]:
        with pytest.raises(UsageError, match=message):
            run(name, f"{model} {words}")
    for prompt in ("a", "b"):
        run("generate", f"{model} --prompt {prompt} --output_file {scratch}/answers.jsonl")


def test_bad_input_is_named_and_no_file_of_the_users_is_lost(saved, tmp_path):
    before = write(tmp_path / "rows.jsonl", ROWS).read_text()
    write(tmp_path / "long.jsonl", [chat("u:a", "a:b"), chat(f"u:{'a' * 2**18}", "a:b")])
    on_ranks(2, refuse, saved("mixtral"), tmp_path)
    assert (tmp_path / "rows.jsonl").read_text() == before
    assert [line["prompt"] for line in lines_of(tmp_path / "answers.jsonl")] == ["b"]


def scored_rows(folder, scratch, flags):
    printed, _ = run("eval", f"--model_name_or_path {folder} --output_file {scratch}/scored.jsonl {flags}")
    return json.loads(printed), lines_of(scratch / "scored.jsonl")


def test_only_held_out_rows_are_scored_in_a_slice_of_several_files(saved, tmp_path):
    (shards := tmp_path / "shards").mkdir()
    for shard in range(4):
        write(
            shards / f"{shard}.jsonl",
            [chat(f"u:{n}", "a:b" + "c" * n, id=n) for n in range(10 * shard, 10 * shard + 10)],
        )
    flags = f"--data_path {shards}[:36] --eval_fraction 0.1 --metric exact_match"
    figures, rows = on_ranks(1, scored_rows, saved("mixtral"), tmp_path, flags)[0]
    assert (len(rows), sum(row["id"] + 2 for row in rows)) == (figures["examples"], figures["targets"])


def test_pairs_in_a_table_are_scored_with_no_loss_and_keep_their_columns(saved, tmp_path):
    day = datetime.datetime(2026, 5, 4, 3, 2, 1, tzinfo=datetime.UTC)
    rows = [
        {"question": f"{n}?", "chosen": "a", "rejected": "b", "scores": n, "day": day, "blob": b"x"} for n in range(3)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "pairs.parquet")
    flags = f"--data_path {tmp_path}/pairs.parquet --metric exact_match --compare_with {saved('mixtral')}"
    figures, written = on_ranks(1, scored_rows, saved("mixtral"), tmp_path, flags)[0]
    assert "eval_loss" not in figures and figures["examples"] == 3
    for number, row in enumerate(written):
        assert (row["original_scores"], datetime.datetime.fromisoformat(row["day"]), row["blob"]) == (number, day, None)
        assert (row["base"]["generated"], row["base"]["scores"]) == (row["generated"], row["scores"])


@pytest.mark.parametrize(("ending", "final"), [("", ""), ("</think>5", "5")])
def test_reasoning_that_the_prompt_has_opened_is_not_the_answer(ending, final):
    tokenizer = tiny_models.tokenizer()
    prompt = Prompt(np.array(tokenizer.encode("<turn>assistant\n<think>\n")))
    tokens = tokenizer.encode(f"maybe 4 or{ending}", add_special_tokens=False)
    assert Generator(None, tokenizer, None, None)._as_answer(prompt, tokens, [3]).final == final
