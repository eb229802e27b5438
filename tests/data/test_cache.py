"""The token cache costs only what is missing, and gives the same examples however many nodes have made it."""

import os
import random
import resource
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from corpus import drop_from_page_cache

from moe_parallel.data import encoding
from moe_parallel.data.batching import cache, parts
from moe_parallel.data.encoding import Encoder
from moe_parallel.data.sources.find import TRAINING_SPLITS, find_sources
from moe_parallel.data.stored import TokenBlock
from moe_parallel.files import digests
from moe_parallel.train.data.sharing import sources_of_this_node, tokenize_together
from tests.data.reading import NOW, TOKENIZER, chat, tokenize, write
from tests.ranks import on_ranks

SMALL = {(encoding, "CHUNK_CHARACTERS"): 1000, (cache, "CHUNKS_IN_A_PART"): 2, (cache, "BUNDLE_BYTES"): 300}


def rows_of(numbers):
    return [chat(f"u:{n}", "a:x", "u:y", f"a:{n * n}") if n % 3 else {"text": f"text {n}"} for n in numbers]


def content(tokenized):
    examples = [(each.input_ids.tolist(), each.labels.tolist()) for each in tokenized.examples]
    return examples, tokenized.digest, tokenized.report, tokenized.examples.places.to_pylist()


@pytest.fixture
def in_one_part(tmp_path, monkeypatch):
    """A large file and many small ones, and their tokens. The cache is then empty, and takes small parts."""
    files = [write(tmp_path / "large.jsonl", rows_of(range(60)))]
    files += [write(tmp_path / f"{n}.jsonl", rows_of([n])) for n in range(100, 120)]
    monkeypatch.setenv("MOE_PARALLEL_CACHE", str(tmp_path / "in one part"))
    monkeypatch.setattr(cache, "_bundle_bounds", lambda sources: [0, len(sources)])
    expected = content(tokenize(*files))
    monkeypatch.undo()
    monkeypatch.setenv("MOE_PARALLEL_CACHE", str(tmp_path / "cache"))
    for (module, name), value in SMALL.items():
        monkeypatch.setattr(module, name, value)
    return files, expected


def count_rows(fails_at=None):
    """Return a patch that counts the rows that are tokenized, in its `call_count`."""
    own = Encoder._encode_row

    def encode(self, row, report):
        if row.place.endswith(f"line {fails_at}"):
            raise KeyboardInterrupt
        return own(self, row, report)

    return mock.patch.object(Encoder, "_encode_row", autospec=True, side_effect=encode)


def test_an_interrupted_pass_a_damaged_part_and_a_new_file_cost_only_what_is_missing(in_one_part, tmp_path):
    files, expected = in_one_part
    with count_rows(fails_at=51), pytest.raises(KeyboardInterrupt):
        tokenize(*files)
    with count_rows() as rows:
        assert content(tokenize(*files)) == expected
    assert 30 <= rows.call_count <= 40

    [damaged] = (tmp_path / "cache").glob("*-3.arrow")
    damaged.write_bytes(damaged.read_bytes()[:900] + b"\xff" * 99 + damaged.read_bytes()[999:])
    with count_rows() as rows:
        assert content(tokenize(*files)) == expected
    assert 0 < rows.call_count <= 10

    with count_rows() as rows:
        assert len(tokenize(*files[:9], write(tmp_path / "new.jsonl", rows_of([7])), *files[9:]).examples) == 81
    assert 0 < rows.call_count <= 10


def test_a_start_from_the_cache_reads_no_file_again_until_it_changes(in_one_part, monkeypatch):
    files, expected = in_one_part
    monkeypatch.setattr(digests, "LEAST_BYTES", 0)
    monkeypatch.setattr(digests, "SETTLING_SECONDS", -1)
    tokenize(*files)
    with (
        mock.patch.object(parts, "_checksum", None),
        mock.patch("moe_parallel.data.sources.find.BLOCK", "no size to read by"),
        mock.patch.object(TokenBlock, "example", None),
    ):
        assert tokenize(*files).digest == expected[1]
    before = files[0].stat()
    files[0].write_text(files[0].read_text().replace("text 3", "text 4"))
    os.utime(files[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tokenize(*files).digest != expected[1]


def on_a_node_of_its_own(files, scratch):
    rank, names = dist.get_rank(), list(map(str, files))
    os.environ.update(MOE_PARALLEL_CACHE=str(scratch / f"cache{rank}"), LOCAL_RANK="0")
    for (module, name), value in SMALL.items():
        mock.patch.object(module, name, value).start()
    mock.patch("moe_parallel.train.data.sharing.usable_cores", return_value=1).start()
    sources = sources_of_this_node("the data", names, TRAINING_SPLITS, [] if rank else find_sources(names, ()))
    with count_rows() as rows:
        encoder = Encoder(TOKENIZER, len(TOKENIZER), NOW)
        return content(tokenize_together(sources if rank < 2 else [], encoder, torch.device("cpu"))), rows.call_count


def test_opening_a_part_leaves_its_tokens_on_the_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_PARALLEL_CACHE", str(tmp_path / "cache"))
    tokenize(write(tmp_path / "rows", [{"input_ids": [5 + n] * 20_000} for n in range(50)]))
    [path] = (tmp_path / "cache").glob("*.arrow")
    cold = path.with_stem("cold")  # a copy, because the kernel keeps the pages of a file that is still mapped
    cold.write_bytes(path.read_bytes())
    drop_from_page_cache([cold])
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
    examples = parts.open_examples(["cold"])
    assert (resource.getrusage(resource.RUSAGE_THREAD).ru_inblock - before) * 512 < cold.stat().st_size / 10
    assert examples[49].input_ids.tolist() == [54] * 20_000


def test_the_nodes_that_see_the_data_share_the_work(in_one_part, tmp_path):
    files, expected = in_one_part
    found, counts = zip(*on_ranks(3, on_a_node_of_its_own, files, tmp_path), strict=True)
    assert found == (expected,) * 3
    assert sum(counts) == 80 and min(counts[:2]) > 30


def test_plain_text_takes_four_bytes_a_token(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_PARALLEL_CACHE", str(tmp_path / "cache"))
    examples = tokenize(write(tmp_path / "rows", [{"text": "abc " * 1000}] * 20)).examples
    assert sum(path.stat().st_size for path in (tmp_path / "cache").glob("*.arrow")) < 4.2 * examples.tokens.sum()


@pytest.mark.parametrize("seed", range(5))
def test_any_labels_come_back_as_they_were_given(seed):
    generator = random.Random(seed)
    ids = [np.array(generator.choices(range(9), k=generator.randint(1, 4)), np.int32) for _ in range(50)]
    labels = [np.array([generator.choice([token, token, -100, 3]) for token in each], np.int32) for each in ids]
    block = TokenBlock.of(np.concatenate(ids), np.concatenate(labels), np.array(list(map(len, ids)), np.int32))
    assert len(block.labels) < len(block.input_ids)
    for number, own in enumerate(labels):
        assert block.example(number).labels.tolist() == own.tolist()
        assert block.example(number, 1, 3).labels.tolist() == own[1:3].tolist()
