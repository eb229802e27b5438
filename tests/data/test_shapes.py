import json

import pytest

from moe_parallel import UsageError
from tests.data.reading import chat, read, tokenize, write

GOOD = {"prompt": "a", "completion": "b"}
TURNS = "<turn>user\nQ<end>\n<turn>assistant\n«A<end>»\n"


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"output": "Hi\n### Response\nYes"}, {}, "<s>Hi\n### Response«\nYes</s>»"),
        ({"output": "<s>### Response a### Response b</s>\n"}, {}, "<s>### Response a### Response« b</s>»"),
        ({"output": "Q\nA:\nB"}, {"response_template": "A:\\n"}, "<s>Q\nA:\n«B</s>»"),
        ({"output": "no marker"}, {"train_on_prompt": True}, "«<s>no marker</s>»"),
        ({"text": "Q=A"}, {}, "<s>«Q=A</s>»"),
        ({"text": "Q=A"}, {"response_template": "="}, "<s>Q=«A</s>»"),
        ({"prompt": "Q", "completion": "A", "id": 3}, {}, "<s>Q«A</s>»"),
        ({"prompt": "Q:", "completion": " A"}, {}, "<s>Q«: A</s>»"),  # one token spans the boundary
        ({"prompt": "Q", "completion": ""}, {}, "<s>Q«</s>»"),
        ({"Prompt ": "Q", "COMPLETION": 42, "output": None}, {}, "<s>Q«42</s>»"),
        ({"prompt": "Q", "completion": "A", "text": "T"}, {}, "<s>Q«A</s>»"),
        ({"prompt": "Q", "completion": "A", "text": "T"}, {"columns": {"text": "text"}}, "<s>«T</s>»"),
        ({"question": "Q", "answer": "A"}, {"columns": {"prompt": "question", "completion": "answer"}}, "<s>Q«A</s>»"),
        ({"x": "Q", "y": "A"}, {"columns": {"X": "question", "answer": "y"}}, f"<s>03 Feb{TURNS}"),
        ({"question": "Q", "answer": " A\n"}, {}, f"<s>03 Feb{TURNS}"),
        (
            {"question": "Q", "answer": "A"},
            {"train_on_prompt": True},
            "«<s>03 Feb<turn>user\nQ<end>\n<turn>assistant\nA<end>\n»",
        ),
        (
            {"dialog": [{"who": "Human", "said": "Q"}, {"who": "AI", "said": "A"}]},
            {"columns": {"messages": "dialog", "role": "who", "content": "said"}},
            f"<s>03 Feb{TURNS}",
        ),
        (
            {"prompt": chat("u:P", "a:B", "u:Q")["messages"], "completion": chat("a:A")["messages"]},
            {},
            f"<s>03 Feb<turn>user\nP<end>\n<turn>assistant\nB<end>\n{TURNS}",
        ),
        ({"instruction": None, "input": "Q", "response": "A"}, {}, f"<s>03 Feb{TURNS}"),
        ({"instruction": "Q", "input": float("nan"), "output": "A"}, {}, f"<s>03 Feb{TURNS}"),
        ({"conversations": {"from": ["human", "gpt"], "value": ["Q", "A"]}}, {}, f"<s>03 Feb{TURNS}"),
        ({"input_ids": [0, 2, 3], "labels": [-100, -100, 3]}, {}, "<s><turn>«<end>»"),
        ({"input_ids": [0, 2, 3], "completion_mask": [0, 1, 1], "text": "T"}, {}, "<s>«<turn><end>»"),
        ({"input_ids": [0, 2, 3], "loss_mask": [0, 0, 1]}, {}, "<s><turn>«<end>»"),
        ({"input_ids": [2, 3, 1], "attention_mask": [1, 1, 0]}, {}, "«<turn><end>»"),
    ],
)
def test_each_shape_trains_on_its_response_and_end_token(tmp_path, row, settings, expected):
    assert read(write(tmp_path / "rows", [row]), **settings) == [expected]


@pytest.mark.parametrize(
    "column", [{"seq_lengths": [2, 1]}, {"position_ids": [0, 1, 0]}, {"attention_mask": [1, 1, 2]}]
)
def test_a_row_that_is_packed_already_comes_apart(tmp_path, column):
    assert read(write(tmp_path / "rows", [{"input_ids": [0, 2, 3], **column}])) == ["«<s><turn>»", "«<end>»"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a", ', "not valid JSON"),
        (b'{"a":' * 100_000, "nested more than 64"),
        (b'{"a":' * 70 + b"1" + b"}" * 70, "nested more than 64"),
        (b'{"text": "' + b"a" * 2**24 + b'"}', "more than 16,777,216 characters"),
        (b'"text"', "not a JSON object"),
        (b'{"text": "\xc3\xa9 \xff"}', "not UTF-8"),
        (b'{"body": "a", "title": "b"}', "the columns are body, title.*--columns"),
        (b'{"prompt": "a", "completion": null, "text": "a"}', "completion is empty"),
        (b'{"text": ["a"]}', "text is a list"),
        (b'{"prompt": "a", "completion": NaN}', "completion is empty"),
        (b'{"prompt": "a", "completion": "b", "label": false}', "label is false"),
        (b'{"text": "a", "Text": "b"}', "two columns are named text"),
        (json.dumps(chat({"role": "assistant", "content": "a", "train_detail": [1]})).encode(), "train_detail"),
        (b'{"prompt": "\\ud800", "completion": "b"}', "surrogate"),
        (b'{"prompt": "a", "completion": "b", "system": "c"}', "leaves out the system"),
        (b'{"prompt": "a", "completion": "b", "messages": []}', "could be read as.*--columns messages=messages"),
        (b'{"output": "no marker"}', "--response_template"),
        (b'{"input": "a", "output": "b"}', "--columns question=input,answer=output"),
        (b'{"instruction": "a", "output": "b", "history": ["c"]}', "not a list of pairs"),
        (b'{"messages": "hello"}', "not a JSON list"),
        (json.dumps(chat("u:Q")).encode(), "no assistant turn"),
        (json.dumps(chat(*["u:Q", "a:A"] * 2049)).encode(), "more than 4,096 turns"),
        (json.dumps(chat({"role": "narrator", "content": "a"})).encode(), "the role 'narrator'"),
        (json.dumps(chat("u:Q", {"role": "assistant", "content": None})).encode(), "turn 2 has no content"),
        (json.dumps(chat({"role": "assistant", "content": "a", "weight": 0.5})).encode(), "the weight 0.5"),
        (json.dumps(chat({"role": "user", "content": [{"type": "image_url"}]})).encode(), "a turn has an image"),
        (
            json.dumps(chat("u:Q", "a:A", chat_template_kwargs={"chat_template": "x"})).encode(),
            "not a template variable",
        ),
        (b'{"input_ids": [1, 2], "labels": [2]}', "2 input_ids and 1 labels"),
        (b'{"input_ids": [1, 999]}', "token 999"),
        (b'{"input_ids": [1, 2], "labels": [-1, 2]}', "token -1"),
        (b'{"input_ids": [1.5]}', "whole numbers"),
        (b'{"input_ids": [], "id": 1}', "no tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_row_is_named_by_its_line_or_skipped_and_counted(tmp_path, line, message):
    (path := tmp_path / "rows.jsonl").write_bytes(b"\n".join([good := json.dumps(GOOD).encode(), b"", line, good]))
    with pytest.raises(UsageError, match=f"rows.jsonl, line 3: .*{message}"):
        read(path)
    kept = tokenize(path, skip_bad_rows=True)
    assert (len(kept.examples), kept.report.skipped.total()) == (2, 1)


def test_columns_that_map_nothing_are_refused(tmp_path):
    path = write(tmp_path / "rows", [GOOD])
    with pytest.raises(UsageError, match="names no column that"):
        read(path, columns={"x": "y"})
    with pytest.raises(UsageError, match="without the body that --columns names"):
        read(path, columns={"text": "body"})


@pytest.mark.parametrize("count", [1, 2])
def test_each_instance_of_an_instruction_is_an_example(tmp_path, count):
    row = {"instruction": "Add one.", "instances": [{"input": "6", "output": "7"}, {"Input": "", "output": "1"}]}
    form = "<s>03 Feb<turn>user\n{}<end>\n<turn>assistant\n«{}<end>»\n".format
    assert read(write(tmp_path / "rows", [row] * count)) == [form("Add one.\n6", 7), form("Add one.", 1)] * count
