"""The manual builds as a site in strict mode, with the API from the docstrings and nothing from other hosts."""

import html
import inspect
import re
import subprocess
import sys

import pytest

import moe_parallel
from moe_parallel import integrations
from tests.paths import ROOT

pytest.importorskip("mkdocs")

BUILD_WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from mkdocs.__main__ import cli; cli()"


def words_of(text):
    return " ".join(re.findall(r"\w+", text))


def test_the_site_builds_in_strict_mode(tmp_path):
    """One test checks everything, so that the site is built once however the tests are spread over processes."""
    command = [sys.executable, "-c", BUILD_WITHOUT_TORCH, "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]

    api = (tmp_path / "api-reference.html").read_text()
    documented = set(re.findall(r'<h3 id="moe_parallel\.(?:\w+\.)*(\w+)"', api))
    assert documented == {*moe_parallel.__all__, *integrations.__all__, *integrations._ON_TRL}
    summary = inspect.getdoc(moe_parallel.shard_moe).split("\n\n")[0]
    assert words_of(summary) in words_of(html.unescape(re.sub(r"<[^>]+>", "", api)))

    in_navigation = set(re.findall(r'<a href="([\w-]+)\.html" class="md-nav__link', api))
    assert in_navigation == {page.stem for page in (ROOT / "docs").glob("*.md")}

    assert 'href="repository/examples/own_loop.py.html"' in (tmp_path / "api.html").read_text()
    assert "shard_moe" in (tmp_path / "repository/examples/own_loop.py.html").read_text()

    for page in tmp_path.rglob("*.html"):
        assert not re.findall(r'<(?:link|script|img|iframe)\b[^>]*(?:href|src)="(?:https?:)?//[^"]*', page.read_text())
