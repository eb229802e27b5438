"""A run on examples that pass the default length, and a resume of a run that began under other rules for them."""

import json
from unittest import mock

import pytest

from moe_parallel import UsageError, cli
from moe_parallel.checkpoint import folder
from moe_parallel.options import data as options
from moe_parallel.planner.memory_plan import MemoryPlan
from tests.data.reading import chat, write
from tests.ranks import on_ranks
from tests.train.jobs import EXACT, job

ROWS = [chat("u:Q", "a:" + "b" * size) for size in (1, 50, 90, 2, 3)]  # of 30, 79, 119, 31 and 32 tokens


def losses(lines):
    return [line["loss"] for line in lines if "loss" in line]


def with_little_memory(source, rows, scratch):
    mock.patch.object(options, "DEFAULT_LENGTH", 64).start()
    flags = f"{EXACT} --packing --shuffle False --save_steps 1 --num_epochs 2"
    assert "truncated" not in job(source, rows, scratch / "roomy", flags)[1]
    with mock.patch.object(MemoryPlan, "fits", property(lambda plan: plan.tokens <= 100)):
        with pytest.raises(UsageError, match=r"line 3: the example has 119 tokens.* up to 79.*--long_examples drop"):
            job(source, rows, scratch / "refused", flags)
        expected = losses(job(source, rows, scratch / "skipped", f"{flags} --skip_bad_rows")[0])
    flags += f" --skip_bad_rows --resume_from_checkpoint {scratch}/skipped/checkpoint-1"
    assert losses(job(source, rows, scratch / "resumed", flags)[0]) == expected[1:]  # although it would fit now
    return len(expected)


@pytest.mark.slow
def test_an_example_that_does_not_fit_the_memory_is_a_broken_row(saved, tmp_path):
    assert on_ranks(2, with_little_memory, saved("mixtral"), write(tmp_path / "rows", ROWS), tmp_path)[0] == 4


def as_release_0_2_wrote_it(checkpoint):
    manifest = json.loads((path := checkpoint / folder.MANIFEST).read_bytes())
    extra = manifest["state"]["extra"]
    for name in ("long_examples", "text_unit", "lora_trainable_tokens", "split_turns"):
        del extra["options"][name]
    for name in ("--long_examples", "--text_unit", "--split_turns", "images"):
        del extra["identity"]["data"][name]
    del extra["inherited"], extra["longest_example"]
    content = {key: value for key, value in manifest.items() if key not in ("format", "xxh3")}
    path.write_text(json.dumps(manifest | {"xxh3": folder._content_checksum(content)}))


def test_a_run_of_an_earlier_release_keeps_the_settings_that_it_began_under(saved, tmp_path):
    def train(out, flags):
        words = f"train --config {config} --save_steps 1 --max_steps 4 --output_dir {tmp_path / out} {EXACT} {flags}"
        on_ranks(1, cli.main, words.split(), end=False)
        return losses(map(json.loads, (tmp_path / out / "metrics.jsonl").read_text().splitlines()))

    line = "and the tide came in over the flats again. All the boats were still"
    (book := tmp_path / "book.txt").write_text("".join(f"{line} {n}\n" for n in range(7)) + "out.\n")
    config = tmp_path / "trl.yaml"
    config.write_text(f"model_name_or_path: {saved('mixtral')}\ndataset_name: {book}\nuse_peft: true\nmax_length: 32")
    before = "--long_examples truncate --text_unit line --lora_trainable_tokens none --lora_alpha 16 --lora_dropout 0 "
    before += "--per_device_train_batch_size 1 --learning_rate 1e-4 --weight_decay 0.01 --router_aux_loss_coef 0 "
    expected = train("old", before + "--use_lora all")
    as_release_0_2_wrote_it(tmp_path / "old/checkpoint-1")
    assert train("first", f"--resume_from_checkpoint {tmp_path}/old/checkpoint-1") == expected
    assert train("second", f"--resume_from_checkpoint {tmp_path}/first/checkpoint-2") == expected
