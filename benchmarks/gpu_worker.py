"""The process of one case of gpu.py. It reads the case from its standard input, once its imports are done."""

import json
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from card import checks, choices, kernels, steps

from moe_parallel.distributed.devices import default_device_type

_SECONDS_OF_GRACE = 10
# Each takes a function to report figures to, and its case's settings.
FUNCTIONS: dict[str, Callable[..., None]] = {
    "our_steps": steps.our_steps,
    "peft_steps": steps.peft_steps,
    "kernels": kernels.measure_contender,
    "attention_kernels": choices.attention_kernels,
    "tile_configs": choices.tile_configs,
    "gpu_tests": checks.gpu_tests,
    "script_run": checks.script_run,
    "verify_shrunk": checks.verify_shrunk,
}


def main(folder: Path) -> int:
    case = json.load(sys.stdin)
    signal.alarm(int(case["seconds"]) + _SECONDS_OF_GRACE)  # in case gpu.py itself is killed
    figures: dict[str, Any] = {}
    notices: list[str] = []

    def report(**values: Any) -> None:
        """Write the figures to disk at once, so that they survive a crash or the time limit."""
        figures.update(values, warnings=notices)
        (folder / "partial").write_text(json.dumps(figures))
        (folder / "partial").replace(folder / "figures.json")

    def note_warning(message: Any, *where: Any) -> None:
        """Record a warning with the figures, so that a fallback to another backend or to eager layers is visible."""
        notices.append(str(message)[:400])

    warnings.showwarning = note_warning  # type: ignore[assignment]
    card = torch.cuda.get_device_name() if default_device_type() == "cuda" else "CPU"
    report(machine=f"{card}, torch {torch.__version__}, transformers {transformers.__version__}")
    settings = case["settings"]
    if case["function"] == "gpu_tests":
        settings["deadline"] = time.monotonic() + case["seconds"]
        settings["passed"] = [] if case["earlier"].get("status") == "ok" else case["earlier"].get("passed", [])
    try:
        FUNCTIONS[case["function"]](report, folder, **settings)
    except Exception as error:
        report(status="out of memory" if isinstance(error, torch.OutOfMemoryError) else "failed")
        traceback.print_exc()
        return 1
    report()
    return 0


if __name__ == "__main__":
    code = main(Path(sys.argv[1]))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)  # tearing down a process group and a compiler's workers takes seconds
