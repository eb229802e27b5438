"""Measure and check moe_parallel on one GPU, in parts of at most 8 minutes. The first gives the headline figures.

    python benchmarks/gpu.py --part 1

    1  Qwen3-30B-A3B at 4 x 4k tokens with default flags, LoRA beside PEFT, a run over NCCL, and the kernels' choices.
    2  The `gpu` tests, and `verify`.
    3  Other steps of Qwen3-30B-A3B.
    4  GPT-OSS and Qwen3.5.
    5  Quantized and offloaded experts, planned for smaller cards.
    6  The experts' backends beside their peers.

Each case has a process and a time limit of its own, and the most valuable come first. A second run skips the cases that
have passed with the same card, packages and code. It downloads no model.
"""

import argparse
import contextlib
import dataclasses
import fnmatch
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import xxhash

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "kernels")]

from card.cases import PARTS, Case, list_cases  # noqa: E402
from card.table import print_tables  # noqa: E402

from moe_parallel.distributed.agreement import source_fingerprint  # noqa: E402
from moe_parallel.distributed.allocator import with_allocator_settings  # noqa: E402

PART_SECONDS = 450
_LEAST_SECONDS_TO_START = 20
_LOG_CHARACTERS = 4000


class Worker:
    """A process that imports torch and then waits for its case, so that the next one can start while a case runs."""

    def __init__(self, environment: dict[str, str], scratch: Path) -> None:
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        command = [sys.executable, str(Path(__file__).with_name("gpu_worker.py")), str(self.folder)]
        with (self.folder / "log").open("wb") as log:
            streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            self.process = subprocess.Popen(command, env=environment, cwd=ROOT, start_new_session=True, **streams)

    def run(self, case: Case, seconds: float, earlier: dict[str, Any]) -> dict[str, Any]:
        """Return the status and all that the case has reported, which it does as it goes.

        `earlier` is the case's last result in this folder.
        """
        job = dataclasses.asdict(case) | {"seconds": seconds, "earlier": earlier}
        try:
            self.process.communicate(json.dumps(job).encode(), seconds)
            result = {"status": "failed" if self.process.returncode else "ok"}
        except subprocess.TimeoutExpired:
            result = {"status": "timed out"}
        finally:
            self.stop()
        if (figures := self.folder / "figures.json").exists():
            result |= json.loads(figures.read_text())
        if result["status"] != "ok":
            result["log"] = (self.folder / "log").read_text(errors="replace")[-_LOG_CHARACTERS:]
        return result

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def run_part(cases: list[Case], seconds: float, environment: dict[str, str], path: Path) -> None:
    """Run the cases within a total time limit, and append each case's result to `path`."""
    deadline, earlier = time.monotonic() + seconds, read_results(path)
    with tempfile.TemporaryDirectory() as scratch:
        spare = Worker(environment, Path(scratch))
        try:
            for case in cases:
                start = time.monotonic()
                if case.package and importlib.util.find_spec(case.package) is None:
                    result = {"status": "not installed"}
                elif deadline - start < _LEAST_SECONDS_TO_START:
                    result = {"status": "out of time"}
                else:
                    worker, spare = spare, Worker(environment, Path(scratch))
                    result = worker.run(case, min(case.seconds, deadline - start), earlier.get(case.name, {}))
                    if result["status"] == "timed out" and deadline - start < case.seconds:
                        result["status"] = "out of time"
                line = {"case": case.name, "part": case.part, "seconds": round(time.monotonic() - start, 1)}
                with path.open("a") as file:
                    file.write(json.dumps(line | {"settings": case.settings} | result) + "\n")
                print(f"{case.name}: {result['status']} after {line['seconds']} s", flush=True)
        finally:
            spare.stop()


def read_results(path: Path) -> dict[str, dict[str, Any]]:
    """Return each case's latest result in the file, by the case's name."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {result["case"]: result for result in map(json.loads, lines)}


def fingerprint(card: str, tiny: bool) -> str:
    """Hash all that a result depends on beside its case: the card, the installed packages and the code."""
    packages = sorted(f"{package.name} {package.version}" for package in importlib.metadata.distributions())
    own_files = [file.read_text() for name in ("benchmarks", "tests") for file in sorted((ROOT / name).rglob("*.py"))]
    return xxhash.xxh3_64_hexdigest(repr([card, tiny, packages, source_fingerprint(), own_files]).encode())


def parse_arguments() -> tuple[argparse.Namespace, list[Case]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, help="a folder for results.jsonl, with the selected cases' results")
    parser.add_argument("--store", type=Path, default=ROOT / "runs/gpu", help="the folder that remembers all results")
    parser.add_argument("--part", type=int, nargs="+", action="extend", choices=PARTS, help="by default all")
    parser.add_argument(
        "--case", nargs="+", action="extend", help="names or globs. These run even if they have passed."
    )
    parser.add_argument("--list", action="store_true", help="print the cases' names, and run nothing")
    parser.add_argument("--tokens", type=int, default=4096, help="on each rank, for the single kernels")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to try the command itself, also on a CPU")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    cases = [case for case in list_cases(arguments.tiny, arguments.tokens) if case.part in (arguments.part or PARTS)]
    for pattern in arguments.case or ():
        if not fnmatch.filter([case.name for case in cases], pattern):
            parser.error(f"no case matches {pattern!r}. --list prints their names.")
    patterns = arguments.case or ["*"]
    return arguments, [case for case in cases if any(fnmatch.fnmatch(case.name, pattern) for pattern in patterns)]


def main() -> int:
    arguments, cases = parse_arguments()
    if arguments.list:
        print("\n".join(f"{case.part} {case.name}" for case in cases))
        return 0
    import torch

    # Through `finally`, so that no case stays on the card.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    environment = with_allocator_settings(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join([*sys.path[:2], *filter(None, [os.environ.get("PYTHONPATH")])])
    if not torch.cuda.device_count():
        if not arguments.tiny:
            sys.exit("error: there is no GPU. To try the command on a CPU, add --tiny.")
        environment["TRITON_INTERPRET"] = "1"
    card = torch.cuda.get_device_name() if torch.cuda.device_count() else "CPU"
    path = arguments.store.expanduser() / f"{fingerprint(card, arguments.tiny)}.jsonl"
    copy = arguments.output and arguments.output.expanduser() / "results.jsonl"
    for flag, file in (("--store", path), ("--output", copy or path)):
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.touch()
        except OSError as error:
            sys.exit(f"error: {file} cannot be written: {error.strerror}. Choose another {flag}.")

    before = {} if arguments.case else read_results(path)
    passed = {name: result["settings"] for name, result in before.items() if result["status"] == "ok"}
    try:
        for part in PARTS:
            if remaining := [case for case in cases if case.part == part and passed.get(case.name) != case.settings]:
                run_part(remaining, float("inf") if arguments.tiny else PART_SECONDS, environment, path)
    finally:
        results = read_results(path)
        if copy:  # which keeps what earlier runs wrote there of other cases
            selected = read_results(copy) | {case.name: results[case.name] for case in cases if case.name in results}
            copy.write_text("".join(json.dumps(result) + "\n" for result in selected.values()))
    print_tables([results[case.name] for case in cases])
    print(f"\nAll figures, and the logs of what failed, are in {copy or path}.")
    ours = [results[case.name]["status"] for case in cases if not case.is_peer]
    return int(any(status in ("failed", "timed out", "out of memory") for status in ours))


if __name__ == "__main__":
    sys.exit(main())
