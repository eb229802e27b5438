"""When a run evaluates and saves, the best model, early stopping, and the file that repeats a run."""

import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from moe_parallel import UsageError
from moe_parallel.cli import args
from moe_parallel.data.sources.find import separate
from moe_parallel.options.as_yaml import as_yaml
from moe_parallel.options.run import Options
from moe_parallel.train import trainer
from tests.marks import slow
from tests.ranks import on_ranks
from tests.reference import accuracy, load_plain, make_examples, mean_loss
from tests.train.jobs import EXACT, EXAMPLES, job, write_rows

# Half of it is learned, and the other half gets worse as the model overfits.
HELD_OUT = [*EXAMPLES[2:5], *make_examples(9, seed=1)]
FLAGS = f"{EXACT} --learning_rate 0.03 --lr_scheduler_type constant --per_device_train_batch_size 5 --max_steps 16"
BEST = f"{FLAGS} --eval_steps 2 --save_steps 3 --save_total_limit 1 --load_best_model_at_end"


def killed_before(step, *arguments):
    """With no chance to save."""
    real = trainer.Trainer._save_if_due

    def save_or_die(self, is_due, checkpointer, *rest):
        if self.progress.step == step:
            checkpointer.finish()
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        real(self, is_due, checkpointer, *rest)

    mock.patch.object(trainer.Trainer, "_save_if_due", save_or_die).start()
    job(*arguments)


@pytest.mark.parametrize("patience", ["", slow("--early_stopping_patience 3")])
def test_the_best_is_exported_also_across_a_kill(saved, tmp_path, patience):
    model, rows = saved("mixtral"), write_rows(tmp_path / "rows")
    flags = f"{BEST} {patience} --eval_data_path {write_rows(tmp_path / 'held', HELD_OUT)}"
    lines, notices = on_ranks(2, job, model, rows, tmp_path / "whole", flags)[0]
    losses = {line["step"]: line["eval_loss"] for line in lines if "eval_loss" in line}
    best = min(losses, key=losses.get)
    assert 2 <= best <= 8, losses
    assert max(losses) == (best + 6 if patience else 16)
    assert ("Stopping early" in notices) == bool(patience)
    assert mean_loss(load_plain(tmp_path / "whole"), HELD_OUT).item() == pytest.approx(losses[best], rel=1e-5)
    assert {path.name for path in tmp_path.glob("whole/checkpoint-*")} == {
        f"checkpoint-{step}" for step in (best, max(losses) // 3 * 3)
    }

    with pytest.raises(AssertionError, match="exit -9"):
        on_ranks(2, killed_before, best + 6, model, rows, tmp_path / "cut", flags)
    (tmp_path / "cut").rename(tmp_path / "moved")
    lines, _ = on_ranks(2, job, model, rows, tmp_path / "moved", f"{flags} --resume_from_checkpoint")[0]
    assert lines[0]["step"] > best + 2
    assert lines[-2]["step"] == max(losses)
    weights = [load_file(tmp_path / name / "model.safetensors") for name in ("whole", "moved")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def by_epoch_and_again(model, rows, scratch, flags):
    first = job(model, rows, scratch / "out", flags)[0]
    argv = f"--config {scratch}/out/resolved_options.yaml"
    with pytest.raises(UsageError, match="eval_b_loss"):
        job(model, rows, scratch / "never", f"{argv} --load_best_model_at_end --metric_for_best_model f1")
    return first, job(model, rows, scratch / "again", argv)[0]


@pytest.mark.slow
def test_epochs_shares_several_sets_and_a_repeat(saved, tmp_path):
    sets = {"a": EXAMPLES[:7], "b": HELD_OUT}
    flags = (
        f"{EXACT} --per_device_train_batch_size 4 --per_device_eval_batch_size 3 --num_epochs 2 --learning_rate 0.03"
    )
    flags += " --eval_strategy epoch --save_strategy epoch --eval_on_start --logging_steps 0.3 --warmup_ratio 0.4"
    flags += " --tensor_degree 2 --loss_parallel --eval_data_path "
    flags += " ".join(str(write_rows(tmp_path / f"{name}.jsonl", examples)) for name, examples in sets.items())
    model, rows = saved("qwen2"), write_rows(tmp_path / "rows")
    (*lines, _), (*again, _) = on_ranks(2, by_epoch_and_again, model, rows, tmp_path, flags)[0]
    assert [line["step"] for line in lines] == [0, 3, 5, 6, 9, 10]
    assert [line["step"] for line in lines if "eval_loss" in line] == [0, 5, 10]
    assert lines[1]["learning_rate"] == pytest.approx(0.03 * 2 / 4)
    assert {path.name for path in tmp_path.glob("out/checkpoint-*")} == {"checkpoint-5", "checkpoint-10"}
    for line, plain in ((lines[0], load_plain(model)), (lines[-1], load_plain(tmp_path / "out"))):
        for prefix, examples in {"eval_a": sets["a"], "eval_b": sets["b"], "eval": sets["a"] + sets["b"]}.items():
            assert line[f"{prefix}_loss"] == pytest.approx(mean_loss(plain, examples).item(), rel=1e-5)
            assert line[f"{prefix}_mean_token_accuracy"] == pytest.approx(accuracy(plain, examples))
    assert lines[-1]["eval_a_mean_token_accuracy"] > 0
    assert 0 < lines[-1]["mean_token_accuracy"] < 1
    assert [line.get("loss") for line in again] == [line.get("loss") for line in lines]


def test_the_resolved_options_read_back_as_they_were(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "x.jsonl").touch()
    options = Options.of(
        model_name_or_path="a/b",
        data_path=("x.jsonl[:5]", "c/d:train"),
        data_weights=(0.7, 0.3),
        chat_template="{{ 'a: b' }}\n",
        add_special_tokens=("<a>", "no", "1"),
        use_lora="all",
        learning_rate=1e-5,
        learning_rates={"experts": 2e-7},
        mixed_precision="no",
        save_steps=0.25,
        label="null?",
        truncate_model_for_debug=True,
    )
    (tmp_path / "run.yaml").write_text(as_yaml(options, "a/b"))
    expected = options.changed(data_path=(f"{tmp_path}/x.jsonl[:5]", "c/d:train"))
    parsed = args.read(Options, ["--config", "run.yaml"])
    assert (parsed.options, parsed.notices) == (expected, [])


def test_the_resolved_options_keep_a_comma_in_a_name_and_split_at_any_other(tmp_path, monkeypatch):
    (folder := tmp_path / "sets, old").mkdir()
    monkeypatch.chdir(folder)
    for name in ("a,b.jsonl", "c.jsonl", "d.jsonl"):
        (folder / name).touch()
    (folder / "run.yaml").write_text(as_yaml(Options.of(data_path=("a,b.jsonl[:5]", "c.jsonl, d.jsonl")), "a/b"))
    names = separate(args.read(Options, ["--config", "run.yaml"]).options.data.data_path)
    assert names == [f"{folder}/{name}" for name in ("a,b.jsonl[:5]", "c.jsonl", "d.jsonl")]
