"""The time and memory that `moe-parallel data` takes on a large corpus: whole, after a kill, and from the cache.

    python benchmarks/corpus.py MODEL [MEGABYTES]

The corpus is JSON lines of about 4 kB of English each, in which the lines of Python's own documentation are shuffled.
"""

import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics


def write_corpus(path: Path, megabytes: int) -> None:
    lines = [line.strip() for text in topics.values() for line in text.splitlines() if len(line.split()) > 7]
    generator = random.Random(0)
    with path.open("w") as file:
        while file.tell() < megabytes * 10**6:
            file.write(json.dumps({"text": " ".join(generator.choices(lines, k=generator.randint(10, 115)))}) + "\n")


def run(arguments: list[str], cache: Path, kill_after: float | None = None) -> tuple[float, float]:
    """Return the seconds of a Python process, and the most MB that it or one of its workers had in memory."""
    start, environment = time.perf_counter(), os.environ | {"MOE_PARALLEL_CACHE": str(cache)}
    process = subprocess.Popen([sys.executable, *arguments], env=environment, stdout=subprocess.DEVNULL)
    if kill_after:
        time.sleep(kill_after)
        process.send_signal(signal.SIGKILL)
    _, status, usage = os.wait4(process.pid, 0)
    if status and not kill_after:
        sys.exit(f"{arguments} failed.")
    return time.perf_counter() - start, usage.ru_maxrss / 1e3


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
        results["a start from the cache"] = run(command, folder / "whole")
        run(command, folder / "killed", kill_after=whole[0] / 2)
        results["the rest of a pass that was killed halfway"] = run(command, folder / "killed")
        size = sum(path.stat().st_size for path in (folder / "whole").glob("*.arrow"))
    print(f"| {megabytes:,} MB of text, in a cache of {size / 1e6:,.0f} MB | seconds | peak MB |\n|---|---|---|")
    print("\n".join(f"| {name} | {seconds:.1f} | {peak:,.0f} |" for name, (seconds, peak) in results.items()))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 1000)
