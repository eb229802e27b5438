"""No target of a long example is lost unless the user has asked for that, and then the summary counts it."""

import random
import re
import textwrap
from collections import Counter

import numpy as np
import pytest

from moe_parallel import UsageError, cli
from moe_parallel.cli import args
from moe_parallel.data.batching.loader import flatten
from moe_parallel.errors import logger, printing_warnings
from moe_parallel.models.packing.adaptive_rope import context_length
from moe_parallel.options.run import Options
from moe_parallel.train.data.batching import describe_packing, training_sequences
from tests import tiny_models
from tests.building import data_of
from tests.data.reading import NOW, chat, read, write


@pytest.fixture
def trained(saved, capsys):
    def trained(path, flags="", **config):
        """The packed sequences, and what the run says of them."""
        options = args.parse(Options, f"--data_path {path} {flags}".split())
        with printing_warnings():
            data = data_of(options, saved("dense", **config), NOW)
            sequences = training_sequences(data)
        if options.data.packing:
            logger.info(describe_packing(data.training, sequences, options.data.sequence_length))
        return list(sequences), capsys.readouterr().err

    return trained


@pytest.mark.parametrize("seed", range(40))
def test_every_token_is_a_target_once_or_is_counted_as_lost(trained, tmp_path, seed):
    draw, rows, expected, start = random.Random(seed), [], Counter(), 0
    for _ in range(draw.randint(2, 12)):  # no two tokens are alike
        ids = list(range(start, start := start + draw.choice([2, 3, draw.randint(2, 30), draw.randint(30, 150)])))
        prompt = draw.choice([0, draw.randrange(len(ids))]) if rows else 0
        ids = ids if rows else ids[:2]
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
        expected.update(ids[max(prompt, 1) :])
    length, rule = draw.choice([None, 2, 3, 16, 50]), draw.choice([None, None, "split", "truncate", "drop"])
    packing = draw.choice(["", "--packing", "--packing --packing_strategy wrapped"])
    flags = f"--max_seq_length {length} --long_examples {rule} {packing} --skip_bad_rows"
    config = {"vocab_size": 2000, "max_position_embeddings": draw.choice([64, 256])}
    sequences, notices = trained(write(tmp_path / "rows", rows), flags, **config)

    found = Counter()
    for batch in map(flatten, sequences):
        ids, labels, positions = (batch[name][0].numpy() for name in ("input_ids", "labels", "position_ids"))
        is_target = (labels != -100) & (positions > 0)
        found.update(labels[is_target].tolist())
        assert (ids[np.flatnonzero(is_target) - 1] + 1 == labels[is_target]).all()  # each follows its own token
        assert len(ids) <= (length or 4096)
        assert positions.max() < (length or config["max_position_embeddings"])
    lost = sum(int(count.replace(",", "")) for count in re.findall(r"([\d,]+) of [\d,]+ targets", notices))
    assert not found - expected
    assert (expected - found).total() == lost
    assert lost == 0 or "wrapped" in packing or rule != "split"


def test_by_default_a_text_is_split_and_a_conversation_stays_whole(trained, tmp_path):
    rows = [{"text": "a" * 9000}, chat("u:Q", "a:" + "b" * 5000), chat("u:Q", "a:A")]
    sequences, notices = trained(write(tmp_path / "rows", rows), "--packing", max_position_embeddings=8192)
    assert [list(map(len, each)) for each in sequences] == [[4096], [4096], [812, 30], [5029]]
    assert "split into 3 pieces" in notices
    assert "1 example has more than 4,096 tokens, up to 5,029" in notices
    assert not re.search(r"\d targets \(", notices)  # as any notice of lost targets has


def test_a_conversation_that_passes_the_context_is_a_broken_row(trained, tmp_path):
    path = write(tmp_path / "rows", [chat("u:Q", "a:A"), chat("u:Q", "a:" + "b" * 100)])
    with pytest.raises(
        UsageError, match=r"line 2: the example has 129 tokens.* context has only 64.*--long_examples drop"
    ):
        trained(path, max_position_embeddings=64)
    assert len(trained(path, "--skip_bad_rows", max_position_embeddings=64)[0]) == 1


def test_a_scaled_rope_has_a_longer_context():
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
    assert context_length(tiny_models.build("dense", max_position_embeddings=80, rope_parameters=yarn).config) == 256


@pytest.mark.parametrize(
    ("command", "notice"),
    [
        ("data", "--max_seq_length 128 exceeds the model's context of 64 tokens"),
        ("plan --gpus 2 --gpu H100", "context has 64 tokens, so the commands add --rope_scaling yarn"),
    ],
)
def test_a_length_that_passes_the_context_is_said(saved, capsys, command, notice):
    model = saved("mixtral", max_position_embeddings=64)
    cli.main([*command.split(), "--model_name_or_path", model, "--max_seq_length", "128"])
    assert capsys.readouterr().err.count(notice) == 1


SENTENCE = "When the tide had gone out, the two of them walked {} miles along the shore and said very little."
PARAGRAPHS = [" ".join(SENTENCE.format(10 * first + n) for n in range(4)) for first in range(3)]


def test_a_book_with_wrapped_lines_is_refused_until_its_unit_is_given(tmp_path):
    paragraphs = [textwrap.fill(each, 72) for each in PARAGRAPHS]
    (path := tmp_path / "book.txt").write_text("\n\n".join(paragraphs) + "\n", newline="\r\n")
    with pytest.raises(UsageError, match=r"has wrapped lines, such as line 1.*--text_unit"):
        read(path)
    units = {"file": ["\n\n".join(paragraphs)], "paragraph": paragraphs, "line": "\n".join(paragraphs).split("\n")}
    for unit, texts in units.items():
        assert read(path, text_unit=unit) == [f"<s>«{text}</s>»" for text in texts]


@pytest.mark.parametrize(
    "lines",
    [
        PARAGRAPHS,
        [SENTENCE.format(n) for n in range(30)],
        [f"a dog of kind {n:03} that runs along the beach{'.' * (n % 3 == 0)}" for n in range(30)],
        [f"the worker {n:03} has reported that its queue is empty" for n in range(30)],
    ],
    ids=range(4),
)
def test_a_file_of_whole_lines_needs_no_unit(tmp_path, lines):
    (path := tmp_path / "lines.txt").write_text("\n".join(lines))
    assert read(path) == [f"<s>«{line}</s>»" for line in lines]
