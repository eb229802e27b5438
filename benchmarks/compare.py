"""Train with moe_parallel and with its peer in turn, on the same rows, and print their speed and memory.

    python benchmarks/compare.py [--data_path FILE] [--help]

Each contender gets fresh processes. Rounds interleave them, so that a change in the machine's speed reaches all.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
from moe_parallel.data.files import SAMPLE
from moe_parallel.data.formats import Encoder
from settings import CONTENDERS, Settings

from moe_parallel import flags
from moe_parallel.checkpoint.source import read_config, read_tokenizer
from moe_parallel.cli import CPU_ALLOCATOR_SETTINGS
from moe_parallel.data.examples import load_examples
from moe_parallel.messages import UsageError, notice


def make_rows(settings: Settings) -> np.ndarray:
    """Join the file's examples, over again if they are too few, and cut them into [steps, ranks, tokens]."""
    name = settings.model_name_or_path
    vocab_size = read_config(name).get_text_config().vocab_size
    encoder = Encoder(read_tokenizer(name), vocab_size, settings.response_template, datetime(2026, 1, 1))
    examples = load_examples(Path(settings.data_path or SAMPLE), encoder, 2**20)
    stream = np.concatenate([example.input_ids for example in examples])
    return np.resize(stream, (settings.warmup_steps + settings.steps, settings.ranks, settings.tokens))


def measure(contender: str, settings: Settings, folder: Path) -> dict[str, Any]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    worker = [str(Path(__file__).with_name("worker.py")), contender, str(folder), *sys.argv[1:]]
    # The peer gets our allocator settings too.
    environment = {**CPU_ALLOCATOR_SETTINGS, **os.environ}
    command = [*launcher, f"--nproc-per-node={settings.ranks}", *worker]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}\nerror: {contender} failed.")
    return json.loads((folder / "result.json").read_text())


def report(results: dict[str, list[dict[str, Any]]], settings: Settings) -> None:
    ours = results["moe_parallel"][0]
    peak = max(run["peak_flops"] for runs in results.values() for run in runs)
    print(
        f"{settings.model_name_or_path}, {settings.layers} layers, {'LoRA' if settings.lora else 'full'}, "
        f"{ours['dtype']}, {settings.ranks} ranks of {settings.tokens} tokens on {ours['device']}. "
        f"Measured matmul peak of all ranks: {peak / 1e9:,.0f} GFLOP/s.\n"
    )
    print(
        "| | tokens/s | peak GiB a rank | our speed over its | our memory over its | share of peak | first, last loss |"
    )
    print("|---|---|---|---|---|---|---|")
    seconds = {name: statistics.median(s for run in runs for s in run["seconds"]) for name, runs in results.items()}
    memory = {name: max(run["peak_bytes"] for run in runs) for name, runs in results.items()}
    for name, runs in results.items():
        print(
            f"| {name} | {settings.ranks * settings.tokens / seconds[name]:,.0f} | {memory[name] / 2**30:.2f} "
            f"| {seconds[name] / seconds['moe_parallel']:.2f} | {memory['moe_parallel'] / memory[name]:.2f} "
            f"| {ours['flops'] / seconds[name] / peak:.0%} | {runs[0]['losses'][0]:.4f}, {runs[0]['losses'][-1]:.4f} |"
        )


def main() -> None:
    if "--help" in sys.argv:
        print(flags.help_text(Settings, "python benchmarks/compare.py"))
        return
    settings = flags.parse(Settings, sys.argv[1:])
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in CONTENDERS}
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "rows.npy"), make_rows(settings))
        for number in range(settings.rounds):
            for name in CONTENDERS:
                notice(f"Round {number + 1} of {settings.rounds}: {name}")
                results[name].append(measure(name, settings, Path(folder)))
    report(results, settings)


if __name__ == "__main__":
    try:
        main()
    except UsageError as error:
        sys.exit(f"error: {error}")
