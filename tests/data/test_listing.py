"""Nothing is dropped or added unsaid."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from moe_parallel import UsageError, cli
from tests.data.reading import chat, read, tokenize, write

ROW = {"prompt": "a", "completion": "b"}


@pytest.fixture
def said(saved, capsys):
    def said(*words, family="mixtral"):
        cli.main(["data", "--model_name_or_path", saved(family), "--data_path", *map(str, words)])
        return capsys.readouterr().err

    return said


@pytest.mark.parametrize("pattern", ["", "/**/*"])
def test_a_folders_files_are_listed_with_their_examples_and_so_is_all_that_is_left_out(tmp_path, said, pattern):
    (tmp_path / ".ipynb_checkpoints").mkdir()
    write(tmp_path / ".ipynb_checkpoints/part-checkpoint.jsonl", [ROW])
    write(tmp_path / "a.jsonl", [ROW | {"id": 1}, ROW | {"source": "x"}])
    write(tmp_path / "empty.jsonl", [])
    (tmp_path / "broken.csv").write_text("prompt,completion\na,\n")
    for name in ("requirements.txt", "README.md", "config.json"):
        (tmp_path / name).write_text("{}")
    for notices in [said(f"{tmp_path}{pattern}", "--skip_bad_rows") for _ in ("tokenized", "from the cache")]:
        assert "2 examples in the prompt/completion format (unused columns: id, source)" in notices
        assert "a.jsonl: 2 examples\n" in notices
        assert "broken.csv: 0 examples, and 1 row skipped" in notices
        assert f"no example in {tmp_path}/broken.csv, {tmp_path}/empty.jsonl." in notices
        [left_out] = [line for line in notices.splitlines() if "are not read" in line]
        assert all(name in left_out for name in ("requirements.txt", "README.md", "config.json"))
        assert ".ipynb_checkpoints" in left_out or pattern


def test_split_names_still_count_and_a_file_of_an_unknown_kind_is_named(tmp_path, said):
    for name in ("Train.jsonl", "Test.jsonl", "extra.jsonl", "more.jsonl.zst"):
        write(tmp_path / name, [ROW])
    notices = said(tmp_path)
    assert "and leaving out Test.jsonl, extra.jsonl." in notices
    assert "not read: more.jsonl.zst." in notices
    assert "1 example in the prompt/completion format" in notices


@pytest.mark.parametrize(
    ("name", "text", "remark"),
    [
        ("a.csv", "Export\nprompt,completion\na,b\n", "has its header in line 2. What is above it, from 'Export'"),
        ("a.csv", "prompt,completion,note\na,b\n", "has short rows: line 2 has 2 cells and the header 3"),
        ("a.json", json.dumps({"system": "S", "data": [ROW]}), "is read from its key data, without system"),
    ],
)
def test_what_a_file_has_beside_its_rows_is_named(tmp_path, said, name, text, remark):
    (path := tmp_path / name).write_text(text)
    assert f"warning: {path} {remark}" in said(path)
    assert read(path) == ["<s>a«b</s>»"]


PAIR = {"chosen": "good", "rejected": "bad"}
IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Q", **PAIR}, "preference data.*moe-parallel dpo"),
        ({"text": "Q", **PAIR}, "preference data.*moe-parallel dpo"),
        (chat("u:Q", "a:A", "u:R", **PAIR), "preference data.*moe-parallel dpo"),
        ({"question": "Q", "response_chosen": "a", "response_rejected": "b"}, "preference data.*moe-parallel dpo"),
        *(
            (ROW | {"label": label}, "preference data.*moe-parallel kto")
            for label in (False, "False", " FALSE", 0, "0")
        ),
        (chat("u:Q", "a:A", kto_tag=False), "preference data.*moe-parallel kto"),
        ({"text": "Q", "chosen": "a", "rejected": None}, "preference data.*moe-parallel dpo"),
        ({"input": "Q", "preferred_output": "a", "non_preferred_output": "b"}, "preference data.*moe-parallel dpo"),
        ({"image": "a.png", "caption": "A cat."}, "refers to images"),
        (chat(IMAGE, "a:A"), "refers to images"),
        (chat("u:<image>What is it?", "a:A", images=["a.png"]), "refers to images"),
    ],
    ids=range(15),
)
def test_data_for_another_trainer_is_named_and_never_trained(tmp_path, row, message):
    with pytest.raises(UsageError, match=message) as caught:
        read(path := write(tmp_path / "rows", [row]))
    assert "skip_bad_rows" not in str(caught.value)
    assert read(path, skip_bad_rows=True) == []


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", **PAIR},
        {"question": "Q", "system": "S", **PAIR},
        {"prompt": "Q", **{name: chat("u:Q", f"a:{answer}")["messages"] for name, answer in PAIR.items()}},
    ],
)
def test_the_advice_for_imitating_the_chosen_answers_works(tmp_path, row):
    with pytest.raises(UsageError) as caught:
        read(path := write(tmp_path / "rows", [row]))
    ours, theirs = str(caught.value).rpartition("--columns ")[2].rstrip(".").split("=")
    [text] = read(path, columns={ours: theirs})
    assert (text.count("Q"), text.count("«"), "«good" in text) == (1, 1, True)


def test_what_only_resembles_preference_data_is_read(tmp_path):
    rows = [chat("u:Q", "a:good", **PAIR), ROW | {"label": 1}, {"text": "A", "chosen_by": "B", "rejected_count": 1}]
    rows += [{"text": "A dull film.", "label": label} for label in (0, "False")]
    assert len(read(write(tmp_path / "rows", rows))) == 5


def test_data_that_is_named_like_a_repositorys_file_is_read_and_an_environment_is_not(tmp_path):
    for name in ("citation_qa.jsonl", "readme_qa.jsonl", "venv/lib/rows.jsonl", "wandb/rows.jsonl"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write(tmp_path / name, [ROW])
    assert len(read(tmp_path)) == 2


def test_parquet_gives_the_examples_and_the_report_of_json(tmp_path, said):
    tool = {"name": "convert", "parameters": {"properties": {"binary_number": {"type": "string"}}}}
    turn = {"role": "assistant", "content": "", "tool_calls": [{"name": "convert", "arguments": {"binary": "101"}}]}
    row = chat("u:Q", turn, tools=[tool], images=[{"path": "a.png"}], made="2001")
    table = pa.Table.from_pylist([row | {"images": [{"path": None, "bytes": b"\xff"}]}])
    pq.write_table(table.set_column(3, "made", pa.array([2**62], pa.timestamp("ns"))), tmp_path / "rows.parquet")
    paths = write(tmp_path / "rows", [row]), tmp_path / "rows.parquet"
    from_json, from_parquet = (tokenize(path, as_before=True) for path in paths)
    assert (from_parquet.digest, from_parquet.report) == (from_json.digest, from_json.report)
    assert '"binary": "101"' in read(paths[1], as_before=True)[0]
    notices = said(write(paths[0], [row | {"tools": None}]), "--use_images", "False")
    assert "(unused columns: images, made)" in notices
    assert "1 example has a column of images" in notices
    with pytest.raises(UsageError, match=r"its answer would be trained without that column.*--use_images False"):
        tokenize(paths[1])


def test_data_refuses_the_packing_that_train_refuses(tmp_path, said, capsys):
    path = write(tmp_path / "rows", [ROW])
    assert "1 example in the" in said(path, "--packing")
    with pytest.raises(SystemExit, match="2"):
        said(path, "--packing", family="unpackable")
    assert "cannot isolate the examples of a packed sequence" in capsys.readouterr().err
