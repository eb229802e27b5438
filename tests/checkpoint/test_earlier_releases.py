"""What release 0.2.0 has stored opens, and gives the losses that it gave there.

That release wrote each folder here: the checkpoint after two of four steps, the metrics of all four, the final
adapter, and what its `eval` printed of that adapter. tests/train/test_resume.py opens those of release 0.1.0.
"""

import json

import pytest

from moe_parallel import UsageError, cli
from moe_parallel.checkpoint.folder import CheckpointReader
from moe_parallel.checkpoint.upgrade import upgrade
from tests.cli.commands import command
from tests.ranks import on_ranks
from tests.releases import read_json
from tests.train.jobs import EXACT, job
from tests.train.resuming import FORMAT_1, history

pytest.importorskip("bitsandbytes")

STORED = FORMAT_1 / "0.2.0"
BASE, ROWS = STORED / "base", STORED / "rows.jsonl"
COMMON = f"{EXACT} --max_steps 4 --learning_rate 0.01 --per_device_train_batch_size 2"
FLAGS = {
    "moments_8bit": "--optim adamw_8bit",
    "nf4": "--use_lora all --lora_r 2 --quantize_experts nf4",  # which two ranks wrote
    "new_tokens": "--use_lora all --lora_r 2 --add_tokens <sum> <a> <b> <c>",
}


def resumed_twice(kind, out):
    """The second resume starts from a checkpoint of today, which has to hand the first one's settings on."""
    flags = f"{COMMON} {FLAGS[kind]}"
    job(BASE, ROWS, out / "first", f"{flags} --save_steps 1 --resume_from_checkpoint {STORED / kind}/checkpoint")
    job(BASE, ROWS, out / "second", f"{flags} --resume_from_checkpoint {out}/first/checkpoint-3")
    with pytest.raises(UsageError, match="--long_examples was truncate and is split"):
        job(
            BASE,
            ROWS,
            out / "refused",
            f"{flags} --long_examples split --resume_from_checkpoint {STORED / kind}/checkpoint",
        )


@pytest.mark.parametrize("kind", FLAGS)
def test_a_checkpoint_resumes_at_its_place(kind, tmp_path):
    on_ranks(1, resumed_twice, kind, tmp_path)
    expected = [pytest.approx(line, rel=1e-4) for line in history(STORED / kind, ["epoch", "loss", "grad_norm"])]
    for name in ("first", "second"):
        assert history(tmp_path / name, ["epoch", "loss", "grad_norm"]) == expected


def loss_of(*words):
    return json.loads(command("eval", [*words, "--data_path", ROWS])[0])["eval_loss"]


def losses(kind, out):
    """Return those of the adapter, of its merged model, of the checkpoint, and of that one's merged model."""
    base, found = ["--model_name_or_path", str(BASE)], []
    quantized = ["--quantize_experts", "nf4"] if kind == "nf4" else []
    for name in ("adapter", "checkpoint"):
        stored = [f"--{name}", str(STORED / kind / name), *base]
        cli.main(["export", *stored, "--merge_lora", "--output_dir", str(out / name)])
        found += [loss_of(*stored, *quantized), loss_of("--model_name_or_path", out / name)]
    return found


@pytest.mark.parametrize("kind", ["nf4", "new_tokens"])
def test_an_adapter_and_its_checkpoint_run_and_merge(kind, tmp_path):
    [(adapter, merged, checkpoint, merged_checkpoint)] = on_ranks(1, losses, kind, tmp_path)
    assert adapter == pytest.approx(read_json(STORED / kind, "eval.json")["eval_loss"], rel=1e-5)
    assert merged == pytest.approx(adapter, rel=2e-3)  # it has the base's bf16
    assert merged_checkpoint == pytest.approx(checkpoint, rel=1e-5)
    assert checkpoint > 1.01 * adapter


@pytest.mark.parametrize(
    "path", sorted(FORMAT_1.rglob("checkpoint.json")), ids=lambda path: str(path.parent.relative_to(FORMAT_1))
)
def test_upgrading_twice_changes_nothing(path):
    state = CheckpointReader(path.parent).state
    assert upgrade(state, path.parent) == state
    assert state["extra"]["inherited"]["long_examples"] == "truncate"
