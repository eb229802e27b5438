import json
from datetime import datetime

import pytest

from moe_parallel import UsageError
from moe_parallel.checkpoint.source import read_tokenizer
from moe_parallel.data.examples import load_examples
from moe_parallel.data.formats import Encoder
from moe_parallel.train.options import DEFAULT_MODEL
from tests import models

TOKENIZER = models.tokenizer()
GOOD = {"prompt": "a", "completion": "b"}


def read(tmp_path, content, tokenizer=TOKENIZER, max_length=4096):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else "\n".join(map(json.dumps, content)).encode())
    encoder = Encoder(tokenizer, len(tokenizer), "### Response", datetime(2001, 2, 3))
    return [
        tuple(tokenizer.decode(example.input_ids[(example.labels == -100) == masked]) for masked in (True, False))
        for example in load_examples(path, encoder, max_length)
    ]


@pytest.mark.parametrize(
    ("row", "context", "target"),
    [
        ({"output": "Hi\n### Response\nYes"}, "<s>Hi\n### Response", "\nYes</s>"),
        ({"output": "<s>### Response a### Response b</s>"}, "<s>### Response a### Response", " b</s>"),
        ({"prompt": "Q", "completion": "A", "id": 3}, "<s>Q", "A</s>"),
        ({"prompt": "Q:", "completion": " A"}, "<s>Q", ": A</s>"),  # one token spans the boundary
        ({"prompt": "Q", "completion": ""}, "<s>Q", "</s>"),
        ({"prompt": "Q", "completion": 42, "output": None}, "<s>Q", "42</s>"),
        ({"question": "A", "answer": " A\n"}, "<s>03 Feb<turn>user\nA<end>\n<turn>assistant\n", "A<end>"),
        ({"input_ids": [0, 2, 3], "labels": [-100, -100, 3]}, "<s><turn>", "<end>"),
        ({"input_ids": [2, 3, 1], "attention_mask": [1, 1, 0]}, "", "<turn><end>"),
    ],
)
def test_each_shape_trains_on_its_response_and_end_token(tmp_path, row, context, target):
    assert read(tmp_path, [row]) == [(context, target)]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n\r\n").encode(),
        lambda text: ("[" + text.replace("\n", ",\n") + "]").encode(),
    ],
)
def test_other_ways_to_save_a_file_give_the_same_rows(tmp_path, resave):
    rows = [{"prompt": "é\u2028x", "completion": "y"}, GOOD]
    text = "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert read(tmp_path, resave(text)) == [("<s>é\u2028x", "y</s>"), ("<s>a", "b</s>")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a", ', "not valid JSON"),
        (b'{"a":' * 100_000, "too deep"),
        (b'"text"', "not a JSON object"),
        (b'{"prompt": "\xff"}', "not UTF-8"),
        (b'{"text": "a"}', "the columns are text"),
        (b'{"prompt": "a", "completion": null}', "the columns are prompt"),
        (b'{"prompt": ["a"], "completion": "b"}', "prompt is a list"),
        (b'{"prompt": "\\ud800", "completion": "b"}', "surrogate"),
        (b'{"prompt": "a", "completion": "b", "output": "c"}', "could be read as"),
        (b'{"output": "no marker"}', "--response_template"),
        (b'{"input_ids": [1, 2], "labels": [2]}', "2 input_ids and 1 labels"),
        (b'{"input_ids": [1, 999]}', "token 999"),
        (b'{"input_ids": [1, 2], "labels": [-1, 2]}', "token -1"),
        (b'{"input_ids": [1.5]}', "whole numbers"),
        (b'{"input_ids": []}', "no tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_row_is_named_by_its_line(tmp_path, line, message):
    with pytest.raises(UsageError, match=f"rows.jsonl, line 3: .*{message}"):
        read(tmp_path, json.dumps(GOOD).encode() + b"\n\n" + line)


def test_truncation_is_reported_and_refused_when_it_leaves_no_target(tmp_path, capsys):
    long = {"prompt": "abcdefgh", "completion": "i"}
    assert read(tmp_path, [GOOD, long], max_length=5)[1] == ("<s>abcd", "")
    assert "1 rows are cut to 5 tokens, and 1 have no target" in capsys.readouterr().err
    with pytest.raises(UsageError, match="Raise --max_seq_length"):
        read(tmp_path, [long], max_length=5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "end"), [(DEFAULT_MODEL, "<|end_of_text|>"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "<|im_end|>")]
)
def test_real_chat_templates(tmp_path, name, end):
    [(context, target)] = read(tmp_path, [{"question": "Six?", "answer": "It is 6."}], read_tokenizer(name))
    assert target == f"It is 6.{end}"
    assert ("February 03, 2001" in context) == (name == DEFAULT_MODEL)
