import csv
import gzip
import json
import random
import re
import shutil

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from moe_parallel import UsageError
from moe_parallel.data.encoding import Encoder
from tests import tiny_models
from tests.data.reading import chat, read, tokenize, write
from tests.data.tables import table

PAIRS = [("Café, or\u2028tea?", 'Say "tea";\nthen go.'), ("None", "007")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
EXPECTED = [f"<s>03 Feb<turn>user\n{q}<end>\n<turn>assistant\n«{a}<end>»\n" for q, a in PAIRS]


def write_arrow(path, rows):
    with pa.ipc.new_file(path, (data := pa.Table.from_pylist(rows)).schema) as writer:
        writer.write(data)


WRITERS = {
    "rows.json": write,
    "array.jsonl": lambda path, rows: path.write_text(json.dumps(rows, indent=2)),
    "indented.txt": lambda path, rows: path.write_text("".join(json.dumps(row, indent=1) for row in rows)),
    "rows.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(write(path, rows).read_bytes())),
    "rows.csv": lambda path, rows: path.write_text(table(rows)),
    "rows.TSV": lambda path, rows: path.write_text(table(rows, repr, delimiter="\t")),
    "rows.parquet": lambda path, rows: pq.write_table(pa.Table.from_pylist(rows), path),
    "rows.arrow": write_arrow,
    "saved": lambda path, rows: datasets.Dataset.from_list(rows).save_to_disk(path),
}
SHAPES = {
    "messages": lambda s, h, q, a: chat(f"s:{s}", f"u:{h[0]}", f"a:{h[1]}", f"u:{q}\n!", f"a:{a}"),
    "parts": lambda s, h, q, a: chat(
        *(
            {"role": role, "content": [{"type": "text", "text": text[:1]}, {"type": "text", "text": text[1:]}]}
            for role, text in zip(["Developer", *["USER", "Assistant"] * 2], [s, *h, f"{q}\n!", a], strict=True)
        )
    ),
    "sharegpt": lambda s, h, q, a: {
        "conversations": [
            {"from": f, "value": v} for f, v in zip(["human", "gpt"] * 2, [*h, f"{q}\n!", a], strict=True)
        ],
        "system": s,
    },
    "alpaca": lambda s, h, q, a: {"instruction": q, "input": "!", "output": a, "system": s, "history": [h]},
    "completion": lambda s, h, q, a: {
        "prompt": chat(f"s:{s}", f"u:{h[0]}")["messages"],
        "completion": chat(f"a:{h[1]}", f"u:{q}\n!", f"a:{a}")["messages"],
    },
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_same_conversations_in_every_shape_and_file_type_give_the_same_tokens(tmp_path, name):
    before = "<turn>system\nS<end>\n<turn>user\nH<end>\n<turn>assistant\n«I<end>»\n"
    expected = [f"<s>03 Feb{before}<turn>user\n{q}\n!<end>\n<turn>assistant\n«{a}<end>»\n" for q, a in PAIRS]
    for shape, make in SHAPES.items():
        WRITERS[name](path := tmp_path / f"{shape} {name}", [make("S", ["H", "I"], *pair) for pair in PAIRS])
        assert read(path) == expected, shape
    examples = tokenize(path).examples
    WRITERS[name](
        path := tmp_path / name, [{"input_ids": e.input_ids.tolist(), "labels": e.labels.tolist()} for e in examples]
    )
    assert read(path) == expected


JSON = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = table(ROWS)
RESAVINGS = [
    lambda text: text.encode("utf-8-sig"),
    lambda text: text.encode("utf-16"),
    lambda text: text.encode("utf-16-be"),
    lambda text: text.replace("\n", "\r\n").encode(),
    lambda text: text.replace("\n", "\r").encode(),
    lambda text: f"\n \n{text}\n\n".encode(),
    lambda text: text.rstrip().replace("question", "Question ").replace("answer", "ANSWER").encode(),
]
TEXTS = [
    ("a.jsonl", JSON),
    ("a.jsonl", JSON + '{}\n{"question": null, "answer": ""}\n'),
    ("a.jsonl", "[" + JSON.replace("\n", ",\n") + "]"),
    ("a.json", json.dumps({"version": 1, "data": ROWS}, indent=1)),
    ("a.json", JSON.replace('", "answer', '",\n "answer')),
    ("a.csv", CSV),
    ("a.csv", f"Text\n{CSV}"),
    ("a.csv", f"Export, 2024\n,\n{CSV},\n,,\n"),
    ("a.csv", "sep=;\n" + table(ROWS, delimiter=";")),
    ("a.csv", table(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL)),
    ("a.csv", CSV + "question,answer\n"),
    ("a.csv", table([{"": "1", **row, "notes": ""} for row in ROWS])),
]


@pytest.mark.parametrize(("name", "text"), TEXTS, ids=range(len(TEXTS)))
def test_a_file_as_people_save_it_gives_the_same_examples(tmp_path, name, text):
    for number, resave in enumerate(RESAVINGS):
        (tmp_path / name).write_bytes(resave(text))
        assert read(tmp_path / name) == EXPECTED, number


def test_a_spreadsheets_own_formats_are_read(tmp_path):
    rows = [{"instruction": "Café?", "input": "", "output": "Oui"}]
    (tmp_path / "a.csv").write_bytes(table(rows).encode("cp1252"))
    (tmp_path / "a.txt").write_bytes(table(rows, delimiter="\t").encode("utf-16"))
    assert read(tmp_path / "a.*") == ["<s>03 Feb<turn>user\nCafé?<end>\n<turn>assistant\n«Oui<end>»\n"] * 2
    [(source, remark)] = tokenize(tmp_path / "a.*").report.remarks
    assert source == 0
    assert re.search("read as Windows-1252, with words such as 'Café\\?'.*--data_encoding", remark)


@pytest.mark.parametrize(
    ("encoding", "text"), [("cp1250", "Zażółć gęślą jaźń"), ("cp1251", "Привет всем"), ("gbk", "今天天气很好")]
)
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding, text):
    (tmp_path / "a.csv").write_bytes(f"text\n{text}\n".encode(encoding))
    with pytest.raises(UsageError, match="--data_encoding"):
        read(tmp_path / "a.csv")
    # Files in Unicode beside it are still read as that.
    (tmp_path / "b.txt").write_text(text)
    (tmp_path / "c.txt").write_text(text, "utf-16")
    (tmp_path / "d.jsonl").write_text(json.dumps({"text": text}, ensure_ascii=False))
    assert read(tmp_path, data_encoding=encoding) == [f"<s>«{text}</s>»"] * 4


@pytest.mark.parametrize("text", ["Hyvää päivää 0, älä välitä", "ÉTÉ À NOËL", "Q €"])
def test_windows_1252_that_is_rich_in_accents_is_read(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode("cp1252"))
    assert read(tmp_path / "a.txt") == [f"<s>«{text}</s>»"]


@pytest.mark.parametrize("given", [None, "utf-8", "utf-16"])
@pytest.mark.parametrize("text", ["Wie groß?", "Привет"])
def test_a_stray_byte_in_a_utf8_table_is_one_broken_row(tmp_path, text, given):
    (tmp_path / "a.csv").write_bytes(f"text\n{text}\n{text}\n".encode() + b"caf\xe9\n")
    assert read(tmp_path / "a.csv", skip_bad_rows=True, data_encoding=given) == [f"<s>«{text}</s>»"] * 2


def test_valid_utf8_is_never_taken_for_another_encoding_and_a_late_accent_counts(tmp_path):
    generator = random.Random(0)
    for _ in range(40):
        text = "a" + "".join(chr(generator.choice([*range(0xA1, 0x200), *range(0x2190, 0x2300)])) for _ in range(4))
        (tmp_path / "a.txt").write_text(text)
        assert read(tmp_path / "a.txt") == [f"<s>«{text}</s>»"]
    (tmp_path / "a.txt").write_bytes(("\n" * 2**21 + "¿Qué? ¡Sí!").encode("cp1252"))
    assert read(tmp_path / "a.txt") == ["<s>«¿Qué? ¡Sí!</s>»"]


@pytest.mark.parametrize("form", [b"%s\n%s\n", b"[\n%s,\n%s\n]"])
def test_a_stray_byte_in_json_is_one_broken_row(tmp_path, form):
    (tmp_path / "a.json").write_bytes(form % (b'{"text": "caf\xe9"}', '{"text": "café"}'.encode()))
    assert read(tmp_path / "a.json", skip_bad_rows=True, data_encoding="cp1252") == ["<s>«café</s>»"]


@pytest.mark.parametrize("form", ["%s", "[\n%s]"])
def test_a_number_is_trained_as_it_was_typed(tmp_path, form):
    rows = [f'{{"prompt": "a", "completion": {number}}}' for number in ("3.10", "1e5", "-0.0", "1.5")]
    (tmp_path / "a.json").write_text(form % ",\n".join(rows))
    assert read(tmp_path / "a.json") == [f"<s>a«{number}</s>»" for number in ("3.10", "1e5", "-0.0", "1.5")]


def test_a_row_of_one_column_is_not_taken_for_the_header(tmp_path):
    (tmp_path / "a.csv").write_text("text\nFirst\nquestion, answer\nThird, fourth\n")
    assert read(tmp_path / "a.csv") == [f"<s>«{row}</s>»" for row in ("First", "question, answer", "Third, fourth")]
    assert "though line 3 looks like one too" in tokenize(tmp_path / "a.csv").report.remarks[0][1]


def test_a_columns_name_is_reported_with_nothing_that_steers_a_terminal(tmp_path):
    (tmp_path / "a.csv").write_bytes(b"text,a\x1b[2J" + b"\x9b\n" + "é,b\n".encode() * 2)
    assert list(tokenize(tmp_path / "a.csv").report.unused_columns) == ["a\\x1b[2j\\udc9b"]


def test_plain_text_has_an_example_on_each_line(tmp_path):
    (tmp_path / "a.txt").write_text("Text, or not\n\n[1] b, c\n")
    assert read(tmp_path / "a.txt") == ["<s>«Text, or not</s>»", "<s>«[1] b, c</s>»"]


def test_a_tsv_file_may_have_no_quoting(tmp_path):
    (tmp_path / "a.tsv").write_text('prompt\tcompletion\n"a\tb\nc"\td\n')
    assert read(tmp_path / "a.tsv") == ['<s>"a«b</s>»', '<s>c"«d</s>»']


def test_brackets_and_commas_inside_an_arrays_strings_are_text(tmp_path):
    generator = random.Random(0)
    rows = [{"text": "".join(generator.choices('a"\\]é,{😀', k=9)), "n": [-1.5e10], "b": None} for _ in range(30)]
    for indent in (None, 1):
        (tmp_path / "a.json").write_text(json.dumps(rows, indent=indent))
        assert read(tmp_path / "a.json") == [f"<s>«{row['text']}</s>»" for row in rows]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b'T\nquestion,answer\n"a\nb",c\nd,e,f\n', "a.csv, line 5: the row has 3 cells"),
        ("a.csv", b"question,answer\na,\n", "line 2: answer is empty"),
        ("a.csv", b'question,answer\na,"b\nc,d\n', "line 2: the quoting is broken"),
        ("a.csv", b"text,Text\na,b\n", "two columns are named text"),
        ("a.csv", b"x,y\na,b\n", "the columns are x, y"),
        ("a.csv", b"instruction,output,input\nQ,one\ntwo, with a comma\n", "line 3: .*the rest of a cell above"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\noid sha256:a\n", "Git LFS pointer"),
        ("a.json", b'[\n{"text": "a"},\n{"text": }\n]', "line 3: this is not valid JSON"),
        ("a.json", b'[\n{"text": "a"},\n', "no closing"),
        ("a.json", b'[{"a":' * 100_000, "nested more than"),
        ("a.json.gz", gzip.compress(JSON.encode())[:-9], "cannot be read"),
        ("a.parquet", b"PAR1 and no more", "cannot be read"),
        ("a.xlsx", b"PK\x03\x04\x14\x00\x00\xff", "export a spreadsheet as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read(tmp_path / name)


def test_several_files_a_glob_and_a_folder_are_read_in_order(tmp_path):
    first, second = write(tmp_path / "a [1].jsonl", ROWS[:1]), tmp_path / "b.csv"
    second.write_text(table(ROWS[1:]))
    assert read(first, second) == read(f"{first},{second}") == read(tmp_path / "*") == read(tmp_path) == EXPECTED
    (tmp_path / "dangling.parquet").symlink_to(tmp_path / "absent")
    with pytest.raises(UsageError, match="does not exist"):
        read(tmp_path / "*.parquet")


def test_a_data_set_gives_the_split_that_is_asked_for(tmp_path, monkeypatch):
    splits = {"train": datasets.Dataset.from_list(ROWS), "test": datasets.Dataset.from_list(ROWS[1:])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    (repository := tmp_path / "repository").mkdir()
    for split, dataset in splits.items():
        dataset.to_parquet(repository / f"{split.title()}set.parquet")
    for folder in (tmp_path / "saved", repository):
        assert (read(folder), read(f"{folder}:test")) == (EXPECTED, EXPECTED[1:])
    with pytest.raises(UsageError, match=r"no split dev.*train or test"):
        read(f"{tmp_path}/saved:dev")

    asked, load = [], datasets.load_dataset
    for split in splits:
        (repository / f"{split.title()}set.parquet").rename(repository / f"{split}.parquet")
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *name, **options: asked.append(name) or load(str(repository), **options)
    )
    assert [read(f"owner/name{end}") for end in ("", ":train[:1]", ":main:test")] == [
        EXPECTED,
        EXPECTED[:1],
        EXPECTED[1:],
    ]
    assert asked == [("owner/name", None), ("owner/name", None), ("owner/name", "main")]


def test_the_cache_goes_by_content_and_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_PARALLEL_CACHE", str(tmp_path / "cache"))
    runs, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *args: runs.append(1) or encode(*args))
    path = write(tmp_path / "a.jsonl", ROWS)
    assert read(path) == read(shutil.copy(path, tmp_path / "b.jsonl")) == EXPECTED
    assert len(runs) == 1

    [file] = (tmp_path / "cache").iterdir()
    file.write_bytes(file.read_bytes()[:-20])
    assert read(path) == EXPECTED
    file.write_bytes(file.read_bytes()[:500] + bytes(200) + file.read_bytes()[700:])
    assert read(path) == EXPECTED
    (splitting := tiny_models.tokenizer()).split_special_tokens = True
    assert tokenize(path, tokenizer=splitting).digest != tokenize(path).digest
    assert read(path, train_on_prompt=True) != EXPECTED
    (other := tiny_models.tokenizer()).chat_template += "."
    assert read(path, tokenizer=other) != EXPECTED
    assert read(write(path, ROWS[::-1])) == EXPECTED[::-1]
    assert len(runs) == 7

    monkeypatch.setenv("MOE_PARALLEL_CACHE", str(path / "below a file"))
    with pytest.raises(UsageError, match="set MOE_PARALLEL_CACHE"):
        read(path)


def test_a_column_may_mix_numbers_and_text(tmp_path):
    rows = [{"prompt": "a", "completion": value} for value in (42, "b", 0.5)]
    assert read(write(tmp_path / "rows", rows)) == ["<s>a«42</s>»", "<s>a«b</s>»", "<s>a«0.5</s>»"]
