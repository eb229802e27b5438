"""`moe-parallel plan`: the layouts that fit, from a model's config and any data. It loads no weights."""

import dataclasses
import json
import shlex
import sys
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import numpy as np
import torch

from moe_parallel.cli import args
from moe_parallel.cli.args import Parsed
from moe_parallel.distributed.layout import DEGREES, SWITCHES, as_flags, resolve_layout
from moe_parallel.errors import UsageError, logger, spelled_as, warn
from moe_parallel.options.commands import PlanCommand
from moe_parallel.options.method import MethodOptions
from moe_parallel.options.parallel import layout_of
from moe_parallel.options.run import Options
from moe_parallel.planner.memory import Memory
from moe_parallel.planner.memory_plan import GIB
from moe_parallel.post_training.rows import read_rows, tokenizer_for
from moe_parallel.post_training.trainers import frozen_models_of
from moe_parallel.progress import working_on
from moe_parallel.train.data.reader import read_data, warn_of_context
from moe_parallel.train.layout_search import Candidate, Cluster, Planner
from moe_parallel.train.model.trainable import resolve_run
from moe_parallel.train.output.disk import as_size
from moe_parallel.train.planned_data import PlannedData, RowsOfAMethod, SupervisedData
from moe_parallel.train.remedies import remedies_for

_USUAL_TOKENS = 10**9
_USUAL_GENERATIONS = 8  # TRL's default


def run(parsed: Parsed[PlanCommand]) -> None:
    command = parsed.options
    cluster = Cluster.of(
        command.gpus, command.gpus_per_node, command.gpu, command.gpu_memory_gb, command.host_memory_gb
    )
    options, data = command.run, None
    if options.data.data_path:
        try:
            data = _read(options, command.loss)
        except UsageError as error:
            if any(word.startswith(("--data_path", "--data-path")) for word in parsed.words):
                raise
            # A config is often planned on a machine that does not have its data.
            warn(f"The config's data cannot be read, so the plan is for full sequences. {error}")
    if not show_plan(options, cluster, command.top, command.json, command.total_tokens, command.loss, data):
        sys.exit(1)


def _read(options: Options, loss: MethodOptions) -> PlannedData:
    spec = resolve_run(options).spec
    if loss.method == "sft":
        return SupervisedData(spec, read_data(options.data, spec, datetime.now(), evaluates=False))
    items = read_rows(options.data, loss, spec, tokenizer_for(options.data, spec), evaluates=False).training
    repeats = (loss.num_generations or _USUAL_GENERATIONS) if loss.method == "grpo" else 1
    return RowsOfAMethod(np.array([item.length for item in items]), loss.sequences_per_row, repeats)


@spelled_as("flags")
def show_plan(
    options: Options,
    cluster: Cluster,
    top: int,
    as_json: bool,
    total_tokens: float | None,
    loss: MethodOptions | None = None,
    data: PlannedData | None = None,
) -> bool:
    """Print the layouts that fit, and return whether any does.

    The estimated hours are for `total_tokens`, or else for the run's steps, or else for a billion tokens.
    """
    loss = loss or MethodOptions()
    with working_on("Comparing the layouts"):
        planner = Planner(options, loss, frozen_models_of(loss, getattr(torch, options.model.load_model_dtype)), data)
        if not (candidates := planner.candidates(cluster)):
            resolve_layout(layout_of(options.layout), cluster.gpus, planner.sizes)
            raise UsageError("This model cannot run with the layout flags that are given. Leave them out.")
        fitting = [candidate for candidate in candidates if candidate.fits(cluster)][:top]
        remedies, added = [] if fitting else remedies_for(planner, cluster), _flags_to_add(planner)
    best = candidates[0]
    tokens = int(total_tokens or (best.steps or 0) * best.step_tokens or _USUAL_TOKENS)
    rows = [_describe(candidate, best, options, loss, cluster, tokens, added) for candidate in fitting]
    if as_json:
        leanest = min(candidate.memory.peak for candidate in candidates)
        job = {"total_tokens": tokens, "steps": best.steps, "sequence_length": best.run.longest}
        sizes = {"usable_bytes": cluster.usable, "least_peak_bytes": leanest, "disk_bytes": planner.bytes_on_disk()}
        print(json.dumps({**sizes, **job, "layouts": rows, "would_fit": remedies}))
        return bool(fitting)
    print(_describe_job(planner, best))
    if fitting:
        _print_table(rows, cluster, tokens)
        print("\n" + "\n".join(_notes(planner)))
    else:
        print(f"No layout fits. The leanest, {as_flags(best.run.layout)}, {_lack(best, cluster)}.")
        print("\n".join(f"It would fit with {remedy}." for remedy in remedies) or "No setting of ours makes it fit.")
    return bool(fitting)


def _flags_to_add(planner: Planner) -> dict[str, Any]:
    """Return the flags that the user has not given, and that the estimates assume or the model needs."""
    options, added = planner.options, dict[str, Any]()
    if planner.data is None:
        added["max_seq_length"] = planner.length
        added |= {"packing": True} if planner.loss.method == "sft" and not planner.why_not_packed else {}
    if planner.length > (planner.context or planner.length) and not options.model.rope_scaling:
        try:
            resolve_run(options.changed(rope_scaling="yarn")).spec.read_config()
        except UsageError:
            warn_of_context(options.data, planner.base.config)
        else:
            logger.info(f"The model's context has {planner.context:,} tokens, so the commands add --rope_scaling yarn.")
            added["rope_scaling"] = "yarn"
    return added


def _describe_job(planner: Planner, best: Candidate) -> str:
    batch = f"at a global batch size of {best.rows:,}"
    if planner.data is None:
        return (
            f"The plan is for full sequences of {best.run.longest:,} tokens, {batch}.\n"
            "Give --data_path to plan for your own data's lengths and epochs."
        )
    lengths = planner.data.lengths
    return (
        f"The plan is for {best.steps:,} steps on {len(lengths):,} examples, {batch}.\n"
        f"An example has {lengths.mean():,.0f} tokens on average, and the longest has {lengths.max():,}."
    )


def _notes(planner: Planner) -> Iterator[str]:
    sizes, export = planner.bytes_on_disk(), planner.options.export
    names = {"adapter": "the adapter takes", "checkpoint": "a checkpoint takes", "export": "the export takes"}
    parts = ", ".join(f"{names[name]} {as_size(size)}" for name, size in sizes.items() if size)
    yield f"On disk, {parts}{' before it is quantized' * (export.form.export_quantization != 'none')}."
    if planner.loss.generates:
        yield "These times leave out the generation of the completions, which usually takes longer."
    if any(each.recurrent.scans for each in planner.profile.layer_sizes):
        yield "These estimates assume flash-linear-attention. Install it with: pip install fla-core"


def _lack(candidate: Candidate, cluster: Cluster) -> str:
    if candidate.memory.fits(cluster.usable):
        host = sum(candidate.host.values())
        return f"offloads {host / GIB:.1f} GiB a rank, and the host has {cluster.usable_host / GIB:.1f} for each"
    peak = candidate.memory.peak
    return f"needs about {peak / GIB:.1f} GiB and a margin, and a GPU has {cluster.usable / GIB:.1f} to use"


def _describe(
    candidate: Candidate,
    best: Candidate,
    options: Options,
    loss: MethodOptions,
    cluster: Cluster,
    tokens: int,
    added: dict[str, Any],
) -> dict[str, Any]:
    run, nodes = candidate.run, cluster.gpus // cluster.per_node
    launch = f"--nproc_per_node {min(cluster.gpus, cluster.per_node)}"
    launch = f"--nnodes {nodes} {launch} --rdzv_backend c10d --rdzv_endpoint HOST" if nodes > 1 else launch
    decided = {*(f"{name}_degree" for name in DEGREES), *SWITCHES.values(), "activation_checkpointing"}
    chosen = f"{as_flags(run.layout)} --activation_checkpointing {run.activation_checkpointing}"
    if run.accumulation != options.batches.gradient_accumulation_steps:
        decided.add("gradient_accumulation_steps")
        chosen += f" --gradient_accumulation_steps {run.accumulation}"
    flags = options.given() | loss.given() | added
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
        f"Memory and a step's traffic are in GiB for each GPU, which can use {cluster.usable / GIB:.1f}. The speed is "
        f"that of one GPU.\nThe hours are for computing {tokens:,} tokens. All figures are estimates.\n"
    )
    titles = [*Memory._fields, "in node", "off node", "~tokens/s", "~hours"]
    print("  " + "".join(f"{title:>12}" for title in titles) + "  layout")
    for number, row in enumerate(rows, 1):
        cells = "".join(f"{size / GIB:12.1f}" for size in (*row["memory_bytes"].values(), *row["sent_bytes"].values()))
        cells += f"{round(row['estimated_tokens_per_second_per_gpu'], -1):12,}{max(row['estimated_hours'], 0.01):12.2f}"
        by_layer = f" ({row['activation_checkpointing_by_layer']})" if row["activation_checkpointing"] == "auto" else ""
        print(f"{number:<2}{cells}  {row['flags']}{by_layer}")
    if host := sum(rows[0]["host_memory_bytes"].values()):
        print(f"\nIn the first layout, each rank also holds {host / GIB:.1f} GiB in host memory.")
    print("\n" + "\n".join(f"{number:<2} {row['command']}" for number, row in enumerate(rows, 1)))
