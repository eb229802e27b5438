"""The report is one page that loads nothing, in which a user's text stays text."""

import json
import os
import random
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from moe_parallel import cli
from moe_parallel.report.charts import COLORS, Series, as_svg, heat_map, line_chart

MARKUP = '</title><script>alert(1)</script><img src=x onerror="alert(2)"> & $5'


def write_run(folder, label=None, steps=30):
    folder.mkdir()
    keys = ("loss", "learning_rate", "grad_norm", "tokens_per_second", "gpu_mem_used_peak")
    lines = [{"step": step, **dict.fromkeys(keys, 1 / step)} for step in range(1, steps + 1)]
    lines[0]["grad_norm"] = None
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 9')
    if label:
        (folder / "run.json").write_text(json.dumps({"label": label, "about": label}))
        (folder / "expert_load.json").write_text(json.dumps([[0, 2, 1], [1, 1, 1]]))
    return str(folder)


@pytest.fixture
def page(tmp_path):
    runs = write_run(tmp_path / "first", MARKUP), write_run(tmp_path / "<b>second", steps=1)
    cli.main(["report", runs[0], "--output", str(tmp_path / "page.html"), runs[1]])
    return tmp_path / "page.html"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert all(value.startswith(("data:", "#")) for name, value in attributes if name.endswith(("src", "href")))

    def handle_data(self, text):
        self.texts.append(text)


def test_runs_are_overlaid_and_their_labels_stay_text(page):
    found = Page(page.read_text())
    assert {MARKUP, "<b>second"} <= set(found.texts)
    assert not {"script", "img"} & set(found.tags)
    lines = [
        len(re.findall(f"fill: none; stroke: {color}; stroke-width: 1.2", page.read_text())) for color in COLORS[:2]
    ]
    assert (lines, found.tags.count("svg")) == ([5, 4], 6)


def test_the_heat_map_has_a_cell_for_each_expert():
    [cells] = heat_map([[0, 2, 1], [1, 9]]).axes[0].images
    assert cells.get_array().tolist() == [[0.1, 2, 1], [1, 4, None]]  # an idle expert is below the scale


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_it_with_no_console_message(page, tmp_path):
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    quiet += " disable-component-update disable-sync"
    options = [f"--{name}" for name in (*quiet.split(), *["no-sandbox"] * (os.geteuid() == 0), "enable-logging=stderr")]
    command = ["chromium", *options, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", page.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert MARKUP in Page(done.stdout).texts
    assert "CONSOLE" not in done.stderr


def test_any_values_stay_inside_the_chart_and_a_spike_is_kept():
    draw = random.Random(0)
    for _ in range(100):
        scale, offset = 10.0 ** draw.randint(-12, 12), draw.choice([0, 1, -3, 1e6])
        points = [(step, offset + scale * draw.choice([0, draw.random()])) for step in range(draw.randint(1, 9))]
        [axes] = line_chart([Series("red", points)]).axes
        assert all(axes.viewLim.contains(*point) for point in points)
    spike = as_svg(line_chart([Series("#ff0000", [(step, float(step == 4321)) for step in range(10_000)])]))
    corners = re.findall(r"[ML] \S+ (\S+)", re.search(r'<path d="([^"]*)"[^>]*stroke: #ff0000', spike)[1])
    assert len(corners) < 600
    assert len(set(corners)) == 2


@pytest.mark.parametrize(("content", "message"), [(None, "cannot be read"), (b"\xff\x00[1]\n", "has no steps")])
def test_what_is_no_run_is_refused(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "metrics.jsonl").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["report", str(tmp_path)])
    assert message in capsys.readouterr().err


def test_a_run_that_has_diverged_says_so(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 1.5}\n{"step": 2, "loss": null, "skipped": true}\n')
    cli.main(["report", str(tmp_path), "--output", str(tmp_path / "page.html")])
    assert {"not finite", "2, 1 skipped"} <= set(Page((tmp_path / "page.html").read_text()).texts)


def test_only_an_earlier_report_is_replaced(tmp_path, capsys):
    run, metrics = write_run(tmp_path / "run"), tmp_path / "run/metrics.jsonl"
    before = metrics.read_bytes()
    for output, message in [(metrics, "is not an earlier report"), (run, "cannot be written")]:
        with pytest.raises(SystemExit, match="2"):
            cli.main(["report", run, "--output", str(output)])
        assert message in capsys.readouterr().err
    assert metrics.read_bytes() == before
    for label in ("first", "second"):
        cli.main(["report", write_run(tmp_path / label), "--output", str(tmp_path / "page.html")])
    assert "second" in Page((tmp_path / "page.html").read_text()).texts
