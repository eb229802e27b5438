"""`moe-parallel plan`: the layouts that fit, from a model's config alone."""

import dataclasses
import json
import shlex
import sys
from typing import Any

import torch

from moe_parallel.cli import args
from moe_parallel.cli.args import Parsed
from moe_parallel.distributed.layout import DEGREES, SWITCHES, as_flags, resolve_layout
from moe_parallel.errors import UsageError, spelled_as
from moe_parallel.options.commands import PlanCommand
from moe_parallel.options.method import MethodOptions
from moe_parallel.options.parallel import layout_of
from moe_parallel.options.run import Options
from moe_parallel.planner.memory import Memory
from moe_parallel.planner.memory_plan import GIB
from moe_parallel.post_training.trainers import frozen_models_of
from moe_parallel.train.layout_search import Candidate, Cluster, Planner, remedies_for

_USUAL_TOKENS = 10**9


def run(parsed: Parsed[PlanCommand]) -> None:
    command = parsed.options
    cluster = Cluster.of(
        command.gpus, command.gpus_per_node, command.gpu, command.gpu_memory_gb, command.host_memory_gb
    )
    if not show_plan(
        command.run.with_default_data(), cluster, command.top, command.json, command.total_tokens, command.loss
    ):
        sys.exit(1)


@spelled_as("flags")
def show_plan(
    options: Options,
    cluster: Cluster,
    top: int,
    as_json: bool,
    total_tokens: float | None,
    loss: MethodOptions | None = None,
) -> bool:
    """Print the layouts that fit, and return whether any does.

    The estimated hours are for `total_tokens`, or else for --max_steps, or else for a billion tokens.
    """
    loss = loss or MethodOptions()
    planner = Planner(options, loss, frozen_models_of(loss, getattr(torch, options.model.load_model_dtype)))
    if not (candidates := planner.candidates(cluster)):
        resolve_layout(layout_of(options.layout), cluster.gpus, planner.sizes)
        raise UsageError("This model cannot run with the layout flags that are given. Leave them out.")
    fitting = [candidate for candidate in candidates if candidate.fits(cluster)][:top]
    tokens = int(total_tokens or (options.batches.max_steps or 0) * candidates[0].step_tokens or _USUAL_TOKENS)
    rows = [_describe(candidate, candidates[0], options, loss, cluster, tokens) for candidate in fitting]
    remedies = [] if fitting else list(remedies_for(planner, cluster))
    if as_json:
        leanest = min(candidate.memory.peak for candidate in candidates)
        sizes = {"usable_bytes": cluster.usable, "least_peak_bytes": leanest, "total_tokens": tokens}
        print(json.dumps({**sizes, "layouts": rows, "would_fit": remedies}))
    elif fitting:
        _print_table(rows, cluster, tokens)
        if loss.generates:
            print("\nThese times leave out the generation of the completions, which usually takes longer.")
    else:
        print(f"No layout fits. The leanest, {as_flags(candidates[0].run.layout)}, {_lack(candidates[0], cluster)}.")
        print(
            "\n".join(f"It would fit with {remedy}." for remedy in remedies)
            or "No single change makes it fit, and no offloading."
        )
    return bool(fitting)


def _lack(candidate: Candidate, cluster: Cluster) -> str:
    if candidate.memory.fits(cluster.usable):
        host = sum(candidate.host.values())
        return f"offloads {host / GIB:.1f} GiB a rank, and the host has {cluster.usable_host / GIB:.1f} for each"
    peak = candidate.memory.peak
    return f"needs about {peak / GIB:.1f} GiB and a margin, and a GPU has {cluster.usable / GIB:.1f} to use"


def _describe(
    candidate: Candidate, best: Candidate, options: Options, loss: MethodOptions, cluster: Cluster, tokens: int
) -> dict[str, Any]:
    run, nodes = candidate.run, cluster.gpus // cluster.per_node
    launch = f"--nproc_per_node {min(cluster.gpus, cluster.per_node)}"
    launch = f"--nnodes {nodes} {launch} --rdzv_backend c10d --rdzv_endpoint HOST" if nodes > 1 else launch
    decided = {*(f"{name}_degree" for name in DEGREES), *SWITCHES.values(), "activation_checkpointing"}
    chosen = f"{as_flags(run.layout)} --activation_checkpointing {run.activation_checkpointing}"
    if run.accumulation != options.batches.gradient_accumulation_steps:
        decided.add("gradient_accumulation_steps")
        chosen += f" --gradient_accumulation_steps {run.accumulation}"
    flags = options.given() | loss.given()
    given = args.unparse({name: value for name, value in flags.items() if name not in {*decided, "method"}})
    program = f"torchrun {launch} -m moe_parallel {loss.method.replace('sft', 'train')}"
    return {
        "layout": dataclasses.asdict(run.layout),
        "flags": chosen,
        "activation_checkpointing": run.activation_checkpointing,
        "activation_checkpointing_by_layer": candidate.checkpointing,
        "dispatch_chunks": run.dispatch_chunks,
        "global_batch_size": candidate.rows,
        "estimated_tokens_per_second_per_gpu": round(candidate.speed / cluster.gpus),
        "estimated_step_seconds": candidate.step_seconds,
        "estimated_mfu": round(candidate.mfu, 3),
        "estimated_hours": tokens / candidate.speed / 3600,
        "memory_bytes": candidate.memory._asdict(),
        "host_memory_bytes": candidate.host,
        "sent_bytes": {"within_nodes": candidate.within, "between_nodes": candidate.between},
        "relative_speed": round(candidate.speed / best.speed, 2),
        "command": " ".join(filter(None, [program, shlex.join(given), chosen])),
    }


def _print_table(rows: list[dict[str, Any]], cluster: Cluster, tokens: int) -> None:
    print(
        f"Estimates in GiB for each rank, which can use {cluster.usable / GIB:.1f}, and what it sends in a step.\n"
        f"Tokens/s a GPU, and the hours for {tokens:,} tokens, are estimates too: by a time model, of full sequences.\n"
        f"Every layout has a global batch size of {rows[0]['global_batch_size']:,}.\n"
    )
    titles = [*Memory._fields, "in node", "off node", "~tokens/s", "~hours"]
    print("  " + "".join(f"{title:>12}" for title in titles) + "  layout")
    for number, row in enumerate(rows, 1):
        cells = "".join(f"{size / GIB:12.1f}" for size in (*row["memory_bytes"].values(), *row["sent_bytes"].values()))
        cells += f"{round(row['estimated_tokens_per_second_per_gpu'], -1):12,}{row['estimated_hours']:12.2f}"
        by_layer = f" ({row['activation_checkpointing_by_layer']})" if row["activation_checkpointing"] == "auto" else ""
        print(f"{number:<2}{cells}  {row['flags']}{by_layer}")
    if host := sum(rows[0]["host_memory_bytes"].values()):
        print(f"\nIn the first, each rank also holds {host / GIB:.1f} GiB in host memory.")
    print("\n" + "\n".join(f"{number:<2} {row['command']}" for number, row in enumerate(rows, 1)))
