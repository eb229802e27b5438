"""A long wait shows itself on a terminal and in a log, and other libraries' warnings are printed once."""

import io
import logging
import time
import warnings

import pytest

from moe_parallel import progress
from moe_parallel.cli.library_logs import logging_warnings_once
from moe_parallel.errors import printing_warnings


class Stream(io.StringIO):
    def wait_for(self, text):
        deadline = time.monotonic() + 30
        while text not in self.getvalue():
            assert time.monotonic() < deadline, self.getvalue()
            time.sleep(0.02)


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "Loading:  25%"), (False, "Loading: 25% after")])
def test_a_task_that_blocks_is_shown_and_a_short_one_is_not(monkeypatch, is_terminal, shown):
    (stream := Stream()).isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LOG_LINES", 1)
    with progress.working_on("Quick"):
        pass
    with progress.working_on("Outer"), progress.working_on("Loading", 4) as task:
        task.done = 1
        stream.wait_for(shown)
    assert "Quick" not in stream.getvalue()
    assert task.bar is None or task.bar.disable


@pytest.mark.parametrize(("rank", "times"), [("0", 1), ("1", 0)])
def test_another_librarys_warning_is_printed_once_by_rank_zero(monkeypatch, capsys, rank, times):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setattr(warnings, "showwarning", lambda message, *where: print(message))
    monkeypatch.setattr(library := logging.getLogger("another library"), "handlers", [logging.StreamHandler()])
    with printing_warnings(), logging_warnings_once():
        warnings.simplefilter("always")
        for step in range(3):
            warnings.warn("warned", stacklevel=1)
            library.warning("logged in step %d", step)
            library.error("failed")
    out, err = capsys.readouterr()
    assert (out.count("warned"), err.count("logged"), err.count("failed")) == (times, times, 3)
