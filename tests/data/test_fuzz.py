"""Whatever a file or a command line holds, it gives examples or options, or one clear message."""

import gzip
import io
import json
import random
import shutil
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from moe_parallel import UsageError
from moe_parallel.cli import args
from moe_parallel.data.batching import parts
from moe_parallel.data.batching.summary import report_data
from moe_parallel.data.encoding import Encoder
from moe_parallel.data.sources.find import TRAINING_SPLITS, find_sources
from moe_parallel.options.commands import COMMANDS
from moe_parallel.train.data.sharing import tokenize_alone
from tests.data.conversations import call, calling, random_conversation
from tests.data.reading import NOW, chat, read
from tests.data.tables import table
from tests.data.templates import RESULTS_INSIDE, tokenizer_for
from tests.marks import slow

ROUNDS = [400, slow(20_000)]
ROWS = [
    {"question": "Café?", "answer": 3.1, "label": True},
    {"instruction": "I", "instances": [{"input": "a", "output": "b"}], "history": [["h", "i"]]},
    {"prompt": chat("u:Q")["messages"], "completion": "A", "chat_template_kwargs": {"a": 1}, "documents": [{"t": "x"}]},
    {"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "seq_lengths": [1, 2], "attention_mask": [1, 1, 1]},
    {"text": "<image> T", "images": [], "chosen": None},
    chat("u:Q", calling(call(at="x"), content="A", tool_responses=[{"name": "f", "response": "r"}])),
    chat(
        {"role": "user", "content": [{"type": "tool_result", "content": "r"}]},
        {"from": "tool_call", "value": '{"name": "f"}'},
    ),
]
VALUES = [
    None,
    True,
    0,
    -1,
    2**70,
    0.5,
    float("nan"),
    "",
    " ",
    "x",
    "[",
    "[1]",
    "{1: 2}",
    "{1, 2}",
    "[b'x', 1j]",
    "\ud800",
]
VALUES += [
    "Zq7mark0s0kram7qZ",
    "Zq7mark99e0kram7qZ",
    "</think>",
    "<a></a>",
    "tool",
    "assistant",
    [],
    {},
    [[]],
    [{}],
    {"a": []},
]
PIECES = [
    *(bytes([byte]) for byte in b'\0\r\n"\\,;\t[]{}:\xff\xe9'),
    b"\xef\xbb\xbf",
    b"\xff\xfe",
    b"1e999",
    b"9" * 5000,
]


def mutated(value, generator):
    if generator.random() < 0.04:
        return generator.choice(VALUES)
    if isinstance(value, dict):
        keys = [key for key in value if generator.random() > 0.03]
        return {key: mutated(value[key], generator) for key in keys}
    return [mutated(item, generator) for item in value] if isinstance(value, list) else value


def damaged(data, generator):
    for _ in range(generator.choice([0, 0, 1, 1, 3])):
        start = generator.randrange(len(data) + 1)
        piece = generator.choice([b"", generator.choice(PIECES), generator.randbytes(2)])
        data = data[:start] + piece + data[start + generator.choice([0, 1, len(piece), 20, len(data)]) :]
    return data


def as_arrow(rows, parquet):
    data, stream = pa.Table.from_pylist(rows), io.BytesIO()
    if parquet:
        pq.write_table(data, stream, compression="none")
    else:
        with pa.ipc.new_stream(stream, data.schema) as writer:
            writer.write(data)
    return stream.getvalue()


def random_file(generator):
    row = generator.choice([*ROWS, random_conversation(generator)[0]])
    rows = [row, mutated(row, generator) or row]
    suffix = generator.choice([".jsonl", ".jsonl", ".json", ".csv", ".tsv", ".txt", ".parquet", ".arrow", ""])
    if suffix in (".parquet", ".arrow"):
        return suffix, damaged(as_arrow([row, row], suffix == ".parquet"), generator)
    if suffix in (".csv", ".tsv") and isinstance(rows[1], dict) and rows[1].keys() <= row.keys():
        text = table(rows, generator.choice([json.dumps, repr]), delimiter="," if suffix == ".csv" else "\t")
    else:
        text = json.dumps(rows, indent=1) if suffix == ".json" else "".join(json.dumps(each) + "\n" for each in rows)
    data = text.encode(generator.choice(["utf-8"] * 5 + ["utf-16", "utf-32", "cp1252"]), "replace")
    return suffix, damaged(gzip.compress(data) if generator.random() < 0.1 else data, generator)


@pytest.mark.parametrize("rounds", ROUNDS)
def test_any_file(tmp_path, monkeypatch, capsys, rounds):
    monkeypatch.setenv("MOE_PARALLEL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(parts.os, "fsync", mock.Mock())
    generator, tokenizer, sound = random.Random(rounds), tokenizer_for(RESULTS_INSIDE), 0
    settings = [{}, {"skip_bad_rows": True}, {"data_encoding": "shift_jis"}, {"data_encoding": "utf-16"}]
    encoders = [Encoder(tokenizer, len(tokenizer), NOW, **each) for each in settings]
    for _ in range(rounds):
        suffix, data = random_file(generator)
        (path := tmp_path / f"rows{suffix}").write_bytes(data)
        try:
            shutil.rmtree(tmp_path / "cache", ignore_errors=True)
            tokenized = tokenize_alone(find_sources([str(path)], TRAINING_SPLITS), generator.choice(encoders), 1)
            report_data("Data", str(path), [str(path)], tokenized, None)
            sound += 1
        except UsageError as error:
            assert path.name in str(error), data
        except Exception as error:
            raise AssertionError((suffix, data)) from error
        capsys.readouterr()
    assert rounds / 10 < sound < rounds


def test_an_arrow_file_with_a_damaged_length(tmp_path):
    data = as_arrow([{"text": "a" * 100}], parquet=False)
    body = next(reversed(list(pa.ipc.MessageReader.open_stream(data)))).body.size
    (path := tmp_path / "rows.arrow").write_bytes(
        data.replace(body.to_bytes(8, "little"), (2**60).to_bytes(8, "little"))
    )
    with pytest.raises(UsageError, match="is damaged, or too large"):
        read(path)


WORDS = ["", " ", "-", "--", "=", "-1", "-x", "0", "1", "2", "0.5", "1e400", "nan", "9" * 30, "9" * 5000, "True", "off"]
WORDS += ["None", "~", "~nobody_here/x", "a" * 300, "a=1", "a=1,a=2", "[", "{}", "0.9,0.95", "a\nb", "\udcff", "all"]
YAML_VALUES = [
    "",
    "[]",
    "{}",
    "[a, [b]]",
    "{a: 1}",
    "&a [*a]",
    "*a",
    "!!int x",
    '"\\0"',
    '"\\ud800"',
    '"\\Uffffffff"',
    "|\n a",
]


@pytest.mark.parametrize("rounds", ROUNDS)
def test_any_command_line_and_config(tmp_path, rounds):
    generator, config, sound = random.Random(rounds), tmp_path / "run.yaml", 0
    for _ in range(rounds):
        cls = generator.choice([cls for cls, _ in COMMANDS.values()])
        names = [*cls.flags(), "config", "nopacking", "self", "help_", "_", "é"]
        words = []
        for name in generator.choices(names, k=generator.randrange(4)):
            flag, values = generator.choice(["--", "--", "--", "-", "---"]) + name, generator.choices(WORDS, k=2)
            words += generator.choice([[flag], [flag, values[0]], [f"{flag}={values[0]}"], [flag, *values]])
        lines = [f"{name}: {generator.choice(WORDS + YAML_VALUES)}\n" for name in generator.choices(names, k=2)]
        config.write_bytes(damaged("".join(lines).encode(errors="surrogateescape"), generator))
        words += ["--config", str(config)] if generator.random() < 0.4 else []
        try:
            args.parse(cls, words)
            sound += 1
        except UsageError as error:
            assert str(error)
        except BaseException as error:
            raise AssertionError((words, config.read_bytes())) from error
    assert rounds / 20 < sound < rounds
