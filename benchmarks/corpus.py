"""The time and memory that `moe-parallel data` takes on a large corpus: whole, after a kill, and from the cache.

    python benchmarks/corpus.py MODEL [MEGABYTES]

The corpus is JSON lines of about 4 kB of English each, in which the lines of Python's own documentation are shuffled.
It runs on Linux. Memory leaves out the mapped files, whose pages the kernel shares and can drop at any time.
"""

import contextlib
import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import psutil


def write_corpus(path: Path, megabytes: int) -> None:
    lines = [line.strip() for text in topics.values() for line in text.splitlines() if len(line.split()) > 7]
    generator = random.Random(0)
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            file.write(json.dumps({"text": " ".join(generator.choices(lines, k=generator.randint(10, 115)))}) + "\n")


def run(arguments: list[str], cache: Path, kill_after: float = math.inf) -> tuple[float, float, float]:
    """Return a Python process's seconds, the peak MB of its largest process, and the MB that it read from the disk."""
    start, environment = time.perf_counter(), os.environ | {"MOE_PARALLEL_CACHE": str(cache)}
    process, peak = psutil.Popen([sys.executable, *arguments], env=environment, stdout=subprocess.DEVNULL), 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        with contextlib.suppress(psutil.NoSuchProcess):
            sizes = [each.memory_info() for each in (process, *process.children(recursive=True))]
            peak = max(peak, *(size.rss - size.shared for size in sizes))
        if time.perf_counter() - start > kill_after:
            os.kill(process.pid, signal.SIGKILL)
        time.sleep(0.1)
    if ended[1] and kill_after == math.inf:
        sys.exit(f"{arguments} failed.")
    return time.perf_counter() - start, peak / 1e6, ended[2].ru_inblock * 512 / 1e6


def drop_from_page_cache(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(model: str, megabytes: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_corpus(corpus := folder / "corpus.jsonl", megabytes)
        write_corpus(small := folder / "small.jsonl", 1)
        command = ["-m", "moe_parallel", "data", "--model_name_or_path", model, "--packing", "--data_path"]
        run([*command, str(small)], folder / "small")
        results = {"imports and the tokenizer alone": run([*command, str(small)], folder / "small")}
        command.append(str(corpus))
        results["a whole pass"] = whole = run(command, folder / "whole")
        drop_from_page_cache([corpus, *(folder / "whole").glob("*.arrow")])
        results["a start from the cache, which is not in memory"] = run(command, folder / "whole")
        run(command, folder / "killed", kill_after=whole[0] / 2)
        results["the rest of a pass that was killed halfway"] = run(command, folder / "killed")
        size = sum(path.stat().st_size for path in (folder / "whole").glob("*.arrow"))
    print(f"| {megabytes:,} MB of text, in a cache of {size / 1e6:,.0f} MB | seconds | peak MB | MB read |")
    print("|---|---|---|---|")
    for name, (seconds, peak, read) in results.items():
        print(f"| {name} | {seconds:.1f} | {peak:,.0f} | {read:,.0f} |")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 1000)
