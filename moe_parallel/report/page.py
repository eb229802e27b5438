"""Building one HTML page that compares runs. The page has no scripts and loads no other files."""

import json
from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from moe_parallel.errors import UsageError, warn
from moe_parallel.files.names import LOAD, METRICS, RUN, SAMPLES, score_names
from moe_parallel.report.charts import COLORS, Series, as_svg, heat_map, line_chart, number

_START = '<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content="width=device-width">'
# Each chart's title, its metric and what to divide that by.
_CHARTS = (
    ("Loss", "loss", 1),
    ("Held-out loss", "eval_loss", 1),
    ("Share of held-out answers that did not stop", "eval_unfinished", 1),
    ("Reward", "reward", 1),
    ("Held-out reward", "eval_reward", 1),
    ("Share of pairs in which the chosen answer is preferred", "rewards/accuracies", 1),
    ("Share of held-out pairs in which the chosen answer is preferred", "eval_rewards/accuracies", 1),
    ("Reward margin", "rewards/margins", 1),
    ("KL divergence from the reference", "kl", 1),
    ("Tokens in a completion", "completions/mean_length", 1),
    ("Token accuracy", "mean_token_accuracy", 1),
    ("Learning rate", "learning_rate", 1),
    ("Gradient norm", "grad_norm", 1),
    ("Tokens a second", "tokens_per_second", 1),
    ("Peak memory of a rank, GiB", "gpu_mem_used_peak", 2**30),
    ("Busiest rank's load over the mean", "expert_load_imbalance", 1),
    ("Routing entropy, where 1 is even", "routing_entropy", 1),
    ("Auxiliary loss", "aux_loss", 1),
    ("Router z-loss", "z_loss", 1),
)


class Recorded(NamedTuple):
    label: str
    about: str
    lines: dict[int, dict[str, Any]]  # by step
    load: list[list[float]]

    def points(self, metric: str, unit: float = 1) -> list[tuple[int, float]]:
        return [
            (step, line[metric] / unit) for step, line in sorted(self.lines.items()) if _is_number(line.get(metric))
        ]


def write_report(folders: Sequence[str], output: Path) -> None:
    page = render([read_run(Path(folder).expanduser()) for folder in folders])
    try:
        _refuse_to_replace(output)
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"{output} cannot be written: {error.strerror}. Choose another --output.") from error


def _refuse_to_replace(output: Path) -> None:
    """Refuse to overwrite a file, unless it is empty or an earlier report."""
    if output.is_file():
        with output.open(encoding="utf-8", errors="replace") as file:
            start = file.read(len(_START))
        if start not in ("", _START):
            raise UsageError(f"{output} exists, and is not an earlier report. Choose another --output.")


def read_run(path: Path) -> Recorded:
    """Read a run from its folder or its metrics file. The run may still be writing, so broken lines are skipped."""
    file = path / METRICS if path.is_dir() else path
    try:
        texts = _logged_by_a_trainer(path) if path.is_dir() and not file.exists() else None
        texts = texts or [text for text in file.read_text("utf-8-sig", "replace").split("\n") if text.strip()]
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}. Name a run's output folder.") from error
    parsed = [line for line in map(_parsed, texts) if isinstance(line, dict)]
    lines: dict[int, dict[str, Any]] = {}
    for line in (line for line in parsed if type(line.get("step")) is int and abs(line["step"]) < 2**53):
        lines[line["step"]] = lines.get(line["step"], {}) | line  # a trainer logs its evaluation apart
    if not lines:
        raise UsageError(f"{file} has no steps. Name the output folder of a run that has logged at least one step.")
    if len(parsed) < len(texts):
        warn(f"{len(texts) - len(parsed)} lines of {file} are not JSON objects, and are left out.")
    run, load = (
        _parsed(f.read_text("utf-8-sig", "replace")) if f.is_file() else None
        for f in (file.with_name(RUN), file.with_name(LOAD))
    )
    run = run if isinstance(run, dict) else {}
    if load is not None and not (
        isinstance(load, list) and all(isinstance(row, list) and row and all(map(_is_number, row)) for row in load)
    ):
        raise UsageError(f"{file.with_name(LOAD)} is not a list of layers' loads. Remove it.")
    return Recorded(str(run.get("label") or file.absolute().parent.name), str(run.get("about", "")), lines, load or [])


def _logged_by_a_trainer(folder: Path) -> list[str]:
    """Return the lines of the longest history that transformers' Trainer has left in the folder or its checkpoints."""
    files = [*folder.glob("trainer_state.json"), *folder.glob("checkpoint-*/trainer_state.json")]
    states = (_parsed(file.read_text("utf-8-sig", "replace")) for file in files)
    histories = [state.get("log_history") for state in states if isinstance(state, dict)]
    longest: list[Any] = max([[], *(each for each in histories if isinstance(each, list))], key=len)
    return list(map(json.dumps, longest))


def render(runs: list[Recorded]) -> str:
    charts = []
    scores = [(f"Held-out {name}", f"eval_{name}", 1) for name in _score_names(runs)]
    for title, metric, unit in (*_CHARTS[:2], *scores, *_CHARTS[2:]):
        series = [Series(_color(n), run.points(metric, unit)) for n, run in enumerate(runs)]
        if series := [each for each in series if each.points]:
            charts.append(f"<figure><figcaption>{escape(title)}</figcaption>{as_svg(line_chart(series))}</figure>")
    maps = [
        f"<figure><figcaption>{escape(run.label)}</figcaption>{as_svg(heat_map(run.load))}</figure>"
        for run in runs
        if run.load
    ]
    loads = (
        "<h2>Expert load</h2><p>Each expert's tokens over its layer's mean: blue is fewer, and red is more, up to four "
        f"times. Black is none. The first layer is at the top.</p><section class=maps>{''.join(maps)}</section>"
    )
    return (
        f"{_START}<meta http-equiv=Content-Security-Policy "
        "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">"
        f'<link rel=icon href="data:,"><title>{escape(", ".join(run.label for run in runs))}</title>'
        f"<style>{files('moe_parallel.report').joinpath('report.css').read_text()}</style>"
        f"<h1>Training report</h1><table>{''.join(_table(runs))}</table>"
        f"<section>{''.join(charts)}</section>{''.join(map(_answers, runs))}{loads if maps else ''}</html>\n"
    )


def _table(runs: list[Recorded]) -> Iterator[str]:
    yield "<tr><th>run<th>steps<th>last loss<th>held-out loss<th>tokens per second<th>peak GiB"
    for place, run in enumerate(runs):
        metrics = (("loss", 1), ("eval_loss", 1), ("tokens_per_second", 1), ("gpu_mem_used_peak", 2**30))
        cells = [number(points[-1][1]) if (points := run.points(*each)) else "" for each in metrics]
        if run.lines[max(run.lines)].get("loss", 0) is None:
            cells[0] = "not finite"
        skipped = sum(bool(line.get("skipped")) for line in run.lines.values())
        steps = f"{max(run.lines):,}, {skipped} skipped" if skipped else f"{max(run.lines):,}"
        name = f'<i style="background:{_color(place)}"></i><b>{escape(run.label)}</b><small>{escape(run.about)}</small>'
        yield f"<tr><td>{name}<td>{steps}<td>{'<td>'.join(cells)}"


def _score_names(runs: list[Recorded]) -> list[str]:
    """Return the names of the metrics that have scored generated answers in any of the runs."""
    return list(dict.fromkeys(name for run in runs for line in run.lines.values() for name in score_names(line)))


def _answers(run: Recorded) -> str:
    """Return a table of the logged answers for each evaluation, as plain text. The last one is open."""
    tables: list[str] = []
    for step, line in sorted(run.lines.items(), reverse=True):
        samples = line[SAMPLES] if isinstance(line.get(SAMPLES), list) else []
        if rows := "".join(_answer_row(sample) for sample in samples if isinstance(sample, dict)):
            tables.append(
                f"<details{'' if tables else ' open'}><summary>After step {step:,}</summary><table class=answers>"
                f"<tr><th>prompt<th>the data's answer<th>the model's answer{rows}</table></details>"
            )
    return f"<h2>Answers of {escape(run.label)}</h2>{''.join(tables)}" if tables else ""


def _answer_row(sample: dict[str, Any]) -> str:
    texts = (escape(str(sample.get(key) or "")) for key in ("prompt", "expected", "generated"))
    notes = [f"{name} {number(value)}" for name, value in sample.items() if _is_number(value)]
    notes += ["it did not stop"] if sample.get("finished") is False else []
    return f"<tr><td>{'<td>'.join(texts)}<small>{escape(', '.join(notes))}</small>"


def _color(place: int) -> str:
    return COLORS[place % len(COLORS)]


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e100
