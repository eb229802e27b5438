"""What the other axes save in activations, and FSDP as a graph beside its hooks.

    torchrun --nproc_per_node 2 benchmarks/layouts.py [--help]

On a CPU, set THP_MEM_ALLOC_ENABLE=1 for the speed, as the command line does, and not for the activations.
"""

import dataclasses
import gc
import statistics
import sys
import time
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from harness import memory

from moe_parallel import Layout, causal_lm_loss, load_model
from moe_parallel.cli import args
from moe_parallel.cli.help import help_text
from moe_parallel.data.batching.loader import Loader, flatten
from moe_parallel.data.batching.packing import Unpacked
from moe_parallel.data.examples import Example
from moe_parallel.distributed.layout import as_flags
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import is_main_process
from moe_parallel.loss.causal_lm import model_inputs
from moe_parallel.options.flags import Group, flag
from moe_parallel.options.model import DEFAULT_MODEL
from moe_parallel.options.run import Options
from moe_parallel.train.launch.ranks import run_rank
from moe_parallel.train.trainer import Trainer

MODES = ("none", "selective", "full")
WAYS: dict[str, dict[str, Any]] = {
    "hooks, eager": {},
    "hooks, compiled": {"torch_compile": True},
    "graph": {"fsdp_mode": "graph", "inspect_graph": True},
    "graph with overlap": {"fsdp_mode": "graph", "inspect_graph": True, "enable_overlap": True},
}


@dataclass(frozen=True, kw_only=True)
class Settings(Group):
    """Measure the activations that each axis keeps, and the speed of graph mode."""

    TITLE = "benchmark"

    model_name_or_path: str = flag(DEFAULT_MODEL, "A model on the hub, or its folder.")
    layers: int = flag(6, "Keep the model's first layers.", least=1)
    tokens: int = flag(512, "In a row, of random ids.", least=8)
    steps: int = flag(5, "Timed steps, after two that are not.", least=1)
    only: Literal["activations", "speed"] | None = flag(None, "Run one of the two parts.")


def make_row(model: Any, tokens: int, seed: int) -> Example:
    ids = np.random.default_rng(seed).integers(model.config.vocab_size, size=tokens)
    return Example(ids, ids)


def kept_bytes(model: Any, tokens: int, device: torch.device) -> int:
    """Return the bytes that a forward allocates and keeps for the backward."""
    before = memory.in_use(device)
    loss, _ = causal_lm_loss(model, model_inputs(flatten([make_row(model, tokens, 0)])))
    kept = memory.in_use(device) - before
    loss.backward()
    model.zero_grad()
    return kept


def activations(settings: Settings, device: torch.device) -> None:
    """Print the activation memory per token for each layout and activation checkpointing mode.

    It is the difference between sequences of two lengths, so that gathered weights and the head's gradient cancel.
    """
    ranks = dist.get_world_size()
    memory.return_freed_memory()
    plain = Layout(expert=ranks)
    tensor = dataclasses.replace(plain, tensor=ranks)
    layouts = [
        plain,
        tensor,
        dataclasses.replace(tensor, sequence_parallel=True),
        dataclasses.replace(plain, context=ranks),
    ]
    show(f"| KiB a token of a row, on the fullest rank | {' | '.join(MODES)} |\n|---|---|---|---|")
    first: dict[str, float] = {}
    for layout in layouts:
        cells = []
        for mode in MODES:
            model = load_model(
                settings.model_name_or_path, layout, num_layers=settings.layers, activation_checkpointing=mode
            )
            # The first pass of each length also fills the caches of the CPU's kernels.
            *_, short, long = (kept_bytes(model, n, device) for n in (settings.tokens // 2, settings.tokens) * 2)
            size = max(gather_objects(long - short)) / (settings.tokens - settings.tokens // 2)
            cells.append(f"{size / 1024:,.1f} ({size / first.setdefault(mode, size):.2f})")
            del model
            gc.collect()
        show(f"| `{as_flags(layout)}` | {' | '.join(cells)} |")


def speed(settings: Settings, device: torch.device) -> None:
    """Print the speed of each FSDP setting in `WAYS`.

    The settings take their steps in turn, so that a change in the machine's speed affects all of them.
    """
    ranks, runs = dist.get_world_size(), {}
    for name, options in WAYS.items():
        model = load_model(settings.model_name_or_path, num_layers=settings.layers, **options)
        runs[name] = Trainer(model, Options.of(learning_rate=1e-5, seed=0))
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    losses = {}
    for number in range(settings.steps + 2):
        rows = Unpacked([make_row(model, settings.tokens, number * ranks + rank) for rank in range(ranks)])
        step = next(iter(Loader(rows, 1, 1, dist.get_rank(), ranks, shuffle=False, seed=0)))
        for name, trainer in runs.items():
            dist.barrier()
            start = time.perf_counter()
            losses[name] = trainer.train_step(step)["loss"]
            seconds[name].append(time.perf_counter() - start)
    show("| | tokens a second | first step, in seconds | last loss |\n|---|---|---|---|")
    for name, times in seconds.items():
        rate = ranks * settings.tokens / statistics.median(times[2:])
        show(f"| {name} | {rate:,.0f} | {times[0]:.0f} | {losses[name]:.4f} |")


def show(line: str) -> None:
    if is_main_process():
        print(line, flush=True)


def work(device: torch.device) -> None:
    settings = args.parse(Settings, sys.argv[1:])
    for part in (speed, activations):
        if settings.only in (None, part.__name__):
            part(settings, device)


if __name__ == "__main__":
    if "--help" in sys.argv:
        print(help_text(Settings, "torchrun --nproc_per_node 2 benchmarks/layouts.py"))
    else:
        run_rank(work)
