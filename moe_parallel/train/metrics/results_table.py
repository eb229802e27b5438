"""The table that --results_csv names, which has a row for each run."""

import csv
import os
import re
from pathlib import Path
from typing import Any

from moe_parallel.errors import UsageError, warn

COLUMNS = "label,world_size,per_gpu_batch,grad_accum,effective_batch,tokens_per_sec,peak_mem_gb,activation_ckpt"

_MONTHS = "january february march april may june july august september october november december"
# Those that a number, a date, a time or a truth value may have.
_WORDS_OF_VALUES = {*_MONTHS.split(), *(month[:3] for month in _MONTHS.split()), "sept", "true", "false", "am", "pm"}


def check_results_table(path: Path) -> None:
    nearest = next(place for place in (path, *path.absolute().parents) if place.exists())
    if not os.access(nearest, os.W_OK) or nearest.is_dir() == (nearest == path):
        raise UsageError(f"--results_csv {path} cannot be written. Choose another file.")
    if nearest == path:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            header = next(csv.reader([file.readline(2**12)]))
        if header not in ([], COLUMNS.split(",")):
            raise UsageError(f"--results_csv {path} does not have the columns {COLUMNS}. Choose another file.")


def append_result(path: Path, label: str, figures: dict[str, Any]) -> None:
    """Append a run's row to the table, which several runs may do at once.

    A failure only warns, since the model is still to be saved.
    """
    label = label.replace("\r", " ")
    row = [f"'{label}" if _is_converted(label) else label, *(figures.get(column) for column in COLUMNS.split(",")[1:])]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        before = path.read_text("utf-8-sig", "replace") if path.exists() else ""
        with path.open("a", encoding="utf-8", errors="replace", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            if not before.endswith("\n"):
                writer.writerow([] if before else COLUMNS.split(","))
            writer.writerow(row)
    except OSError as error:
        warn(f"{path} cannot be written: {error.strerror}. This run's row is {','.join(map(str, row))}")


def _is_converted(label: str) -> bool:
    """Whether a spreadsheet might run the label as a formula, or take it for anything but text."""
    if re.match(r" *[-=+@#\t\n]", label):
        return True
    # Less the letters within a number or a time, as in 1e5 and 2026-01-02T03:04Z.
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=\d)([et](?=[-+]?\d)|z$)", "", label.lower()))
    is_value = _WORDS_OF_VALUES.issuperset(words)
    return is_value and (bool(re.search(r"\d", label)) or words in (["true"], ["false"]))
