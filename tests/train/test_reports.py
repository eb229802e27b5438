import contextlib
import csv
import functools
import io
import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from moe_parallel import UsageError
from moe_parallel.cli import args
from moe_parallel.data.batching.loader import Step
from moe_parallel.options.run import Options
from moe_parallel.planner.flops import FlopCounter
from moe_parallel.train import run, trainer
from moe_parallel.train.metrics import meters, reports, results_table
from moe_parallel.train.metrics.expert_load import ExpertLoad
from tests.ranks import on_ranks
from tests.train.jobs import job, write_rows

CPU = torch.device("cpu")


class Clock:
    """It moves only when it is told to."""

    now = 0.0

    def __call__(self):
        return self.now

    def taking(self, seconds, function):
        def timed(*args):
            self.now += seconds
            return function(*args)

        return timed


def read_meters():
    clock, seen = Clock(), []
    meter = meters.Meters(FlopCounter(3, 0), 60, ExpertLoad(torch.nn.Module(), CPU), CPU, clock)
    for seconds, compilations in [(100, 1), (1, 1), (50, 2), (3, 2), *[(5, 2)] * meters.WINDOW]:
        clock.now += seconds
        meter.count(Step([], [range(4), range(6)], 5), compilations)
        with meter.paused():
            clock.now += 1000
        seen.append(meter.read())
    return [(line["tokens_per_second"], line["mfu"]) for line in seen]


def test_the_window_moves_and_skips_warm_up_compilation_and_pauses():
    [seen] = on_ranks(1, read_meters)
    assert [*seen[:4], seen[-1]] == [pytest.approx((rate, rate / 20)) for rate in (0.1, 10, 10, 5, 2)]


def job_with_a_slow_rank(*args):
    """A step takes 20 s. Rank 1 waits 4 s for its data and computes for 16, and rank 0 waits 10 s of those for it."""
    clock, slow = Clock(), dist.get_rank() == 1
    start, prefetched = dist.all_to_all_single, trainer.prefetched

    def start_slowly(*given, **named):
        """Each of the two layers has five all-to-alls, and rank 0 waits a second for each."""
        return SimpleNamespace(wait=clock.taking(0 if slow else 1, start(*given, **named).wait))

    with (
        mock.patch.object(run, "Meters", functools.partial(meters.Meters, clock=clock)),
        mock.patch.object(dist, "all_to_all_single", start_slowly),
        mock.patch.object(trainer, "prefetched", lambda *a: map(clock.taking(4 * slow, lambda s: s), prefetched(*a))),
        mock.patch.object(trainer.Trainer, "train_step", clock.taking(16 if slow else 10, trainer.Trainer.train_step)),
    ):
        return job(*args)[0]


def test_a_slow_rank_shows_as_waiting(saved, tmp_path):
    extra = "--max_steps 3 --per_device_train_batch_size 2 --save_model False --activation_checkpointing none"
    arguments = saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path / "out", extra
    *lines, _ = on_ranks(2, job_with_a_slow_rank, *arguments)[0]
    assert [(line["exchange_wait_share"], line["data_wait_share"]) for line in lines] == [(10 / 20, 4 / 20)] * 3


def reported_jobs(source, data, scratch):
    table = f"--results_csv {scratch}/tables/results.csv --max_steps 4 --per_device_train_batch_size 2"
    job(source, data, scratch / "out", f"{table} --profile --report_to tensorboard --gradient_accumulation_steps 3")
    job(source, data, scratch / "other", f'{table} --label =1,"a" --activation_checkpointing full')
    with pytest.raises(UsageError, match="does not have the columns"):
        job(source, data, scratch / "third", f"--results_csv {data}")


def test_the_table_the_profile_and_tensorboard(saved, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    on_ranks(2, reported_jobs, saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path)
    header, *rows = csv.reader((tmp_path / "tables/results.csv").open())
    assert ",".join(header) == results_table.COLUMNS
    assert [row[:5] + row[7:] for row in rows] == [["out", *"223", "12", "none"], ['\'=1,"a"', *"2214", "full"]]
    assert all(float(cell) > 0 for row in rows for cell in row[5:7])

    names = [event["name"] for event in json.loads((tmp_path / "out/profile/trace.json").read_text())["traceEvents"]]
    assert {"data", "forward", "backward", "gradient norm", "all-to-all wait", "ProfilerStep#2"} <= set(names)
    assert "ProfilerStep#1" not in names
    losses = [line["loss"] for line in map(json.loads, (tmp_path / "out/metrics.jsonl").open()) if "loss" in line]
    logged = events.EventAccumulator(str(tmp_path / "out/logs/tensorboard")).Reload().Scalars("loss")
    assert [(event.step, pytest.approx(event.value)) for event in logged] == list(enumerate(losses, 1))


def job_on_a_terminal(source, data, out):
    argv = f"--model_name_or_path {source} --data_path {data} --output_dir {out} --shuffle False --max_steps 2"
    terminal = io.StringIO()
    with mock.patch.object(terminal, "isatty", return_value=True), contextlib.redirect_stdout(terminal):
        run.run(args.parse(Options, argv.split()), CPU)
    return terminal.getvalue().splitlines()


def test_a_terminal_gets_short_lines_and_the_file_json(saved, tmp_path):
    [lines] = on_ranks(1, job_on_a_terminal, saved("mixtral"), write_rows(tmp_path / "rows"), tmp_path / "out")
    first, _, summary = map(json.loads, (tmp_path / "out/metrics.jsonl").read_text().splitlines())
    assert lines[0].startswith(f"step 1  loss {first['loss']:.4f}  accuracy {first['mean_token_accuracy']:.1%}  ")
    assert f"  norm {first['grad_norm']:.3g}  lr 1.00e-05  tok/s " in lines[0]
    assert lines[1].endswith("GiB  skipped")
    assert lines[2].endswith(f"at {summary['train_tokens_per_second']:,.0f} tokens/s.")
    assert max(map(len, lines)) <= 100


def test_a_label_that_a_spreadsheet_would_convert_stays_text(tmp_path):
    converted = ["TRUE", "Mar-1", "$5", "1e5", "007", "3/4", "12:30 pm", "5%", "-x", "@a", "2026-01-02", "(3)"]
    plain = ["baseline", "ep8-lr1e-5", "march", "run 2", "A100", "T4", "s1", "e5"]
    for label in converted + plain:
        results_table.append_result(tmp_path / "results.csv", label, {"world_size": 1})
    assert b"\r" not in (tmp_path / "results.csv").read_bytes()
    _, *rows = csv.reader((tmp_path / "results.csv").open())
    assert [row[0] for row in rows] == [f"'{label}" for label in converted] + plain


@pytest.mark.slow
def test_wandb_offline(saved, tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    on_ranks(1, offline_job, saved("dense"), write_rows(tmp_path / "rows"), tmp_path / "out", "--report_to wandb")
    [record] = (tmp_path / "out/logs/wandb").glob("offline-run*/*.wandb")
    assert b"grad_norm" in record.read_bytes()


def offline_job(*args):
    reports.os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    job(*args)
