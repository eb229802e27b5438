"""Train with moe_parallel and with its peers in turn, on the same examples, and print their speed and memory.

    python benchmarks/compare.py [--help]

Each contender gets fresh processes. Rounds interleave them, so that a change in the machine's speed reaches all.
"""

import dataclasses
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness.contenders import OURS, PADDED, Settings
from harness.links import linked_nodes
from harness.shapes import SHAPES, save_shape

from moe_parallel.cli import args
from moe_parallel.cli.help import help_text
from moe_parallel.distributed.allocator import with_allocator_settings
from moe_parallel.errors import UsageError, logger
from moe_parallel.options.data import DataOptions
from moe_parallel.pretrained.files import read_config, read_tokenizer
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.spec import ModelSpec
from moe_parallel.resolve import resolve
from moe_parallel.train.data.reader import read_data

Results = dict[str, list[dict[str, Any]]]  # each contender's rounds


def make_rows(settings: Settings) -> list[list[list[int]]]:
    """Return the input ids and labels of every sequence of every step.

    The sequences are the first examples, or all examples concatenated and cut to length.
    """
    count = (settings.warmup_steps + settings.steps) * settings.ranks * (settings.rows or 1)
    name = settings.tokenizer or settings.model_name_or_path
    if read_tokenizer(Repo(name)) is None and not (settings.rows or settings.data_path):
        vocab_size = read_config(Repo(name)).get_text_config().vocab_size
        return [
            [row, row] for row in np.random.default_rng(0).integers(vocab_size, size=(count, settings.tokens)).tolist()
        ]
    examples = read_data(
        DataOptions(data_path=settings.data_path, max_seq_length=2**15),
        resolve(ModelSpec(source=Repo(name))),
        datetime(2026, 1, 1),
    ).training
    if settings.rows:
        rows = [(e.input_ids, e.labels) for e in (examples[index % len(examples)] for index in range(count))]
    else:
        stream = np.concatenate([example.input_ids for example in examples])
        rows = [(row, row) for row in np.resize(stream, (count, settings.tokens))]
    return [[part.tolist() for part in row] for row in rows]


def launch(worker: list[str], settings: Settings) -> subprocess.CompletedProcess[str]:
    """Run the ranks of every node to their end. Return the outcome of a node that has failed, or else of the first."""
    with linked_nodes(settings.nodes, settings.link_mbit, settings.network_mbit) as nodes:

        def run(number: int) -> subprocess.CompletedProcess[str]:
            # The peers get our allocator settings too.
            node, environment = nodes[number], with_allocator_settings(os.environ)
            if node.interface:  # which has no way to the hub
                environment |= {"GLOO_SOCKET_IFNAME": node.interface, "HF_HUB_OFFLINE": "1"}
            places = [f"--nnodes={len(nodes)}", f"--node-rank={number}", f"--master-addr={nodes[0].address}"]
            places = places if len(nodes) > 1 else ["--standalone"]
            places += [f"--local-addr={node.address}", f"--nproc-per-node={settings.ranks // len(nodes)}"]
            command = [*node.prefix, sys.executable, "-m", "torch.distributed.run", *places, *worker]
            return subprocess.run(command, env=environment, capture_output=True, text=True)

        with ThreadPoolExecutor() as pool:
            return max(pool.map(run, range(len(nodes))), key=lambda done: abs(done.returncode))


def measure(contender: str, settings: Settings, folder: Path) -> dict[str, Any] | None:
    """Run one contender in fresh processes and return its result, or None if a peer fails, e.g. out of memory."""
    (folder / "settings.json").write_text(json.dumps(dataclasses.asdict(settings)))
    done = launch([str(Path(__file__).with_name("compare_worker.py")), contender, str(folder)], settings)
    if done.returncode and contender == OURS:
        sys.exit(f"{done.stderr}\nerror: {contender} failed.")
    if done.returncode:
        reasons = [line for line in done.stderr.splitlines() if "Error" in line or line.startswith("error")]
        logger.info(f"{contender} ({settings.peer_setting}) failed: {(reasons or ['it was killed'])[0][:300]}")
        return None
    return json.loads((folder / "result.json").read_text())


def best_settings(contender: str, settings: Settings, folder: Path) -> Settings:
    if contender in (OURS, PADDED) or settings.peer_setting != "best":
        return settings
    names: list[Any] = ["grouped_mm", "eager", "compiled"]
    speeds = {}
    for name in names:
        if result := measure(contender, dataclasses.replace(settings, peer_setting=name), folder):
            speeds[name] = statistics.median(result["speeds"])
    print(
        f"Settings of {contender}, in tokens/s: " + ", ".join(f"{name} {speed:,.0f}" for name, speed in speeds.items())
    )
    return dataclasses.replace(settings, peer_setting=max(speeds, key=speeds.__getitem__, default=names[0]))


def report(results: Results, settings: Settings, name: str, accumulation: int) -> None:
    ours = results[OURS][0]
    peak = max(run["peak_flops"] for runs in results.values() for run in runs)
    size = f"{settings.tokens} tokens"
    if settings.rows:
        size = f"{accumulation} x {settings.rows // accumulation} examples"
    print(
        f"\n{name}, {settings.layers} layers, {'LoRA' if settings.lora else 'full'}, {ours['dtype']}, "
        f"{settings.ranks} ranks of {size} on {ours['device']}. "
        f"Peak of all ranks: {peak / 1e9:,.0f} GFLOP/s. Our all-to-alls in a step: {ours['all_to_alls']:g}, "
        f"in {ours['chunks']} chunks, with {ours['sent_bytes'] / 1e6:,.1f} MB between ranks, of which "
        f"{ours['network_bytes'] / 1e6:,.1f} MB between nodes.\n"
    )
    print("| | tokens/s | peak GiB a rank | our speed over its | our memory over its | MFU | first, last loss |")
    print("|---|---|---|---|---|---|---|")
    speed = {
        name: statistics.median(s for run in runs for s in run["speeds"]) for name, runs in results.items() if runs
    }
    memory = {name: max(run["peak_bytes"] for run in runs) for name, runs in results.items() if runs}
    for name, runs in results.items():
        if not runs:
            print(f"| {name} | failed | | | | | |")
            continue
        print(
            f"| {name} | {speed[name]:,.0f} | {memory[name] / 2**30:.2f} | {speed[OURS] / speed[name]:.2f} "
            f"| {memory[OURS] / memory[name]:.2f} | {ours['flops_per_token'] * speed[name] / peak:.0%} "
            f"| {runs[0]['losses'][0]:.4f}, {runs[0]['losses'][-1]:.4f} |",
            flush=True,
        )


def compare(settings: Settings, folder: Path) -> None:
    name = settings.model_name_or_path
    if torch.cuda.is_available() and (settings.link_mbit or settings.nodes > 1):
        raise UsageError('--link_mbit and --nodes are for CPU ranks. Set CUDA_VISIBLE_DEVICES="", or leave them out.')
    if name in SHAPES:
        save_shape(name, settings.layers, settings.shrink or (1 if torch.cuda.is_available() else 4), folder / name)
        settings = dataclasses.replace(settings, model_name_or_path=str(folder / name))
    settings = dataclasses.replace(settings, ranks=min(settings.ranks, torch.cuda.device_count() or settings.ranks))
    tokens = settings.tokens
    for multiple in ["1"] if settings.rows else " ".join(settings.multiples or "124").replace(",", " ").split():
        settings = dataclasses.replace(settings, tokens=tokens * int(multiple))
        (folder / "rows.json").write_text(json.dumps(make_rows(settings)))
        best = {contender: best_settings(contender, settings, folder) for contender in settings.contenders}
        results: dict[int, Results] = {count: {each: [] for each in best} for count in settings.accumulations}
        for number, count, contender in itertools.product(range(settings.rounds), results, best):
            logger.info(f"Round {number + 1} of {settings.rounds}: {contender}")
            own = dataclasses.replace(best[contender], accumulation=(str(count),))
            results[count][contender].extend(filter(None, [measure(contender, own, folder)]))
        for count, of_contenders in results.items():
            report(of_contenders, settings, name, count)


def main() -> None:
    if "--help" in sys.argv:
        print(help_text(Settings, "python benchmarks/compare.py"))
        return
    with tempfile.TemporaryDirectory() as folder:
        compare(args.parse(Settings, sys.argv[1:]), Path(folder))


if __name__ == "__main__":
    try:
        main()
    except UsageError as error:
        sys.exit(f"error: {error}")
