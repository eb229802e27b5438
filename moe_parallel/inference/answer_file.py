"""The file of JSON lines to which `generate` and `eval` write each row with its answer."""

import contextlib
import itertools
import json
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from moe_parallel.answers.generate import Answer
from moe_parallel.data.sources.find import separate
from moe_parallel.data.sources.slices import without_slice
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.process_group import get_rank
from moe_parallel.errors import UsageError, warn
from moe_parallel.options.data import DataOptions


def check_output_file(name: str | None, data: DataOptions) -> None:
    """Refuse, before anything is loaded, a file that cannot be written or that holds anything but earlier answers."""
    with raise_on_all_ranks():
        if name is None or get_rank() != 0:
            return
        path, sources = Path(name), separate([*(data.data_path or ()), *(data.eval_data_path or ())])
        if any(Path(without_slice(source)).resolve() == path.resolve() for source in sources):
            raise UsageError(f"--output_file {name} is the data that is read. Name another file.")
        path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not path.exists()
        path.open("a").close()
        if is_new:
            path.unlink()
        elif path.is_file() and path.stat().st_size and not _holds_answers(path):
            raise UsageError(f"--output_file {name} exists, and holds no earlier answers. Name another file.")


def _holds_answers(path: Path) -> bool:
    with path.open("rb") as file, contextlib.suppress(ValueError, AttributeError):
        return {"generated", "finished"} <= json.loads(file.readline()).keys()
    return False


def with_answer(row: Mapping[str, Any], answer: Answer, **more: Any) -> dict[str, Any]:
    """Return the row with its answer. A column of the row that has one of the new names gets the prefix `original_`."""
    added = {"generated": answer.text, "finished": answer.stop is not None, **more}

    def renamed(name: str) -> str:
        return next(new for count in itertools.count(1) if (new := "original_" * count + name) not in row)

    return {renamed(name) if name in added else name: value for name, value in row.items()} | added


def write_rows(rows: Iterable[Mapping[str, Any]], name: str | None) -> None:
    """Write the rows on rank 0 as they come, to the file or else to standard output. All ranks consume them.

    The file is replaced only once the first row is there, and a run that is stopped keeps what it has written.
    """
    with contextlib.ExitStack() as stack:
        file = None if name else sys.stdout
        for row in rows:
            if get_rank() == 0:
                file = file or stack.enter_context(
                    Path(str(name)).open("w", encoding="utf-8", errors="backslashreplace")
                )
                line = json.dumps(row, ensure_ascii=name is None)
                # Python's splitlines, among others, would end a line at these.
                print(
                    line.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}), file=file, flush=True
                )


def warn_of_unfinished(answers: Iterable[Answer], whose: str = "The model") -> None:
    if cut := [answer for answer in answers if answer.stop is None]:
        warn(
            f"{whose} has not stopped within {cut[0].length:,} tokens in {len(cut):,} of its answers. "
            "--max_new_tokens allows more."
        )
