"""Slices of local files, weighted mixes, and which tokens of which shapes are trained."""

import random
from collections import Counter

import numpy as np
import pytest

from moe_parallel import UsageError
from moe_parallel.cli import args
from moe_parallel.data.batching.mix import draw_mix
from moe_parallel.options.run import Options
from moe_parallel.train.data.batching import training_sequences
from tests.building import data_of
from tests.data.reading import NOW, chat, read, write
from tests.ranks import on_ranks
from tests.train.jobs import EXACT, EXAMPLES, job, write_rows


def numbers(texts):
    return [int(text.split("#")[1]) for text in texts]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [("[:3]", [0, 1, 2]), ("[8:]", [8, 9]), ("[-2:]", [8, 9]), ("[20%:40%]", [2, 3]), ("[ 7 : 1_000 ]", [7, 8, 9])],
)
def test_a_slice_of_a_file_a_glob_or_a_folder(tmp_path, rows, expected):
    (tmp_path / "all.csv").write_bytes(b"\xef\xbb\xbftext\r\n\r\n" + b"".join(b"#%d#\r\n\r\n" % n for n in range(10)))
    (parts := tmp_path / "parts").mkdir()
    for start in (0, 5):
        write(parts / f"{start}.jsonl", [{"text": f"#{n}#"} for n in range(start, start + 5)])
    for name in (tmp_path / "all.csv", parts, parts / "*.jsonl"):
        assert numbers(read(f"{name}{rows}")) == expected


def test_a_file_whose_name_looks_like_a_slice_is_read_whole(tmp_path):
    assert len(read(write(tmp_path / "a[:1]", [{"text": "a"}, {"text": "b"}]))) == 2


def test_a_mix_has_its_shares_and_repeats_as_little_as_it_can():
    draw = random.Random(0)
    for seed in range(100):
        sizes = [draw.randint(1, 40) for _ in range(draw.randint(1, 4))]
        sources, weights = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1]), [draw.uniform(0.2, 3) for _ in sizes]
        mix = draw_mix(sources, weights, draws_all := seed % 2 == 0, seed)
        times = Counter(mix.draws.tolist())
        for source, weight in zip(sources, weights, strict=True):
            own = [times[example] for example in source]
            assert abs(sum(own) - len(mix.draws) * weight / sum(weights)) <= len(sizes) / 2
            assert max(own) - min(own) <= 1
            assert min(own) >= 1 if draws_all else max(own) <= 1
        assert any(all(times[example] == 1 for example in source) for source in sources)


def test_nothing_that_is_held_out_is_drawn_and_bad_weights_are_refused(saved, tmp_path):
    a, b = (
        write(tmp_path / name, [{"text": f"{name}{n}"} for n in range(size)]) for name, size in (("a", 30), ("b", 6))
    )

    def data(flags):
        options = args.parse(Options, f"--data_path {a} {b} --packing --max_seq_length 30 {flags}".split())
        return data_of(options, saved("dense"), NOW), options

    found, _ = data("--data_weights 1,1 --eval_fraction 0.3")
    texts = Counter(found.tokenizer.decode(e.input_ids, skip_special_tokens=True) for e in found.training)
    assert sum(texts[text] for text in texts if text[0] == "b") == texts.total() / 2
    assert not texts.keys() & {
        found.tokenizer.decode(e.input_ids, skip_special_tokens=True) for e in found.evaluation[""]
    }
    sequences = training_sequences(found)
    assert all(len({tuple(e.input_ids) for e in sequences[n]}) == len(sequences[n]) for n in range(len(sequences)))
    with pytest.raises(UsageError, match="has 3 numbers, and --data_path names 2"):
        data("--data_weights 1 2 3")


def losses(model, a, b, out, batch_size):
    flags = f"{EXACT} --data_path {b}[:4] --data_weights 2 1 --per_device_train_batch_size {batch_size} --max_steps 5"
    return [line["loss"] for line in job(model, a, out, f"{flags} --save_model False")[0][:-1]]


def test_a_mixs_order_is_the_same_on_any_number_of_ranks(saved, tmp_path):
    files = write_rows(tmp_path / "a", EXAMPLES[:12]), write_rows(tmp_path / "b", EXAMPLES[12:])
    one, two = (on_ranks(n, losses, saved("mixtral"), *files, tmp_path / str(n), 6 // n)[0] for n in (1, 2))
    assert len(one) == 5
    assert two == pytest.approx(one, rel=1e-5)


def test_the_prompt_is_trained_in_one_kind_of_row(tmp_path):
    path = write(tmp_path / "rows", [chat("u:Q", "a:A"), {"prompt": "P", "completion": "C"}])
    masked, whole = read(path), read(path, train_on_prompt=True)
    assert read(path, train_on_prompt="conversations") == [whole[0], masked[1]] != masked
    assert read(path, train_on_prompt="completions") == [masked[0], whole[1]] != masked


def test_alpacas_own_prompt(tmp_path):
    [text] = read(write(tmp_path / "rows", [{"instruction": "Add", "input": "1 2", "output": "3"}]), alpaca_prompt=True)
    assert text.endswith("### Instruction:\nAdd\n\n### Input:\n1 2\n\n### Response:\n«3</s>»")
    assert "<turn>" not in text
