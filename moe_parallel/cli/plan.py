"""`moe-parallel plan`: the layouts that fit, from a model's config alone."""

import dataclasses
import json
import math
import shlex
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from moe_parallel.apply import model_sizes, settle_dtypes
from moe_parallel.cli import args
from moe_parallel.distributed.layout import DEGREES, SWITCHES, Layout, as_flags, possible_layouts, resolve_layout
from moe_parallel.errors import UsageError, either
from moe_parallel.experts.find import find_experts, unsupported_reason
from moe_parallel.models.attention import packing_unsupported_reason
from moe_parallel.models.layers import find_towers
from moe_parallel.models.wrappers import unwrap
from moe_parallel.planner.flops import FlopCounter
from moe_parallel.planner.gpus import CONTEXT_BYTES, GPUS, NCCL_BYTES, Gpu, find_gpu
from moe_parallel.planner.memory import Memory
from moe_parallel.planner.memory_plan import GIB, plan_memory
from moe_parallel.planner.profile import ModelProfile, Workload
from moe_parallel.planner.traffic import Flow, traffic
from moe_parallel.train.model import build_trainable, name_model
from moe_parallel.train.options import Options
from moe_parallel.train.parallel_config import layout_of, parallel_config

# These only put the layouts in order. None of them is measured.
_EFFICIENCY = 0.45
_RECOMPUTE = {"none": 1.0, "selective": 1.1, "full": 1.25}
_WAIT_FOR_EACH_DOUBLING_OF_EXPERT_RANKS = 0.03
_NETWORK_BYTES = 25e9  # a second, for each GPU
_HIDDEN_SHARE = 0.7  # of the compute, behind which FSDP's collectives can travel
_MOST_GPUS = 4096


class Cluster(NamedTuple):
    gpus: int
    per_node: int
    gpu: Gpu

    @classmethod
    def of(cls, gpus: int, per_node: int, name: str, memory_gb: float | None) -> "Cluster":
        if (gpu := find_gpu(name)) is None and memory_gb is None:
            raise UsageError(f"The GPU {name} is not known. Give --gpu_memory_gb, or use {either(GPUS)}.")
        if gpus > per_node and gpus % per_node:
            raise UsageError(f"--gpus {gpus} is no whole number of nodes of {per_node}. Set --gpus_per_node.")
        gpu = gpu or GPUS["L40S"]
        return cls(gpus, per_node, gpu._replace(memory_gib=memory_gb or gpu.memory_gib))

    @property
    def usable(self) -> int:
        return int(self.gpu.memory_gib * GIB) - CONTEXT_BYTES - NCCL_BYTES


class Candidate(NamedTuple):
    run: Workload
    memory: Memory
    within: int  # bytes that a rank sends in a step, within its node
    between: int
    speed: float


class Planner:
    def __init__(self, options: Options) -> None:
        config = parallel_config(options)  # which refuses what train would
        self.options, (name, adapter) = options, name_model(options)
        model, dtype = build_trainable(options, name, adapter), getattr(torch, options.load_model_dtype)
        self.dtype = config.dtypes.resolve(dtype, device=None)
        settle_dtypes(model, dtype, self.dtype)
        experts = find_experts(model)
        self.sizes, self.profile, self.flops = model_sizes(model, experts), ModelProfile(model), FlopCounter.of(model)
        self.shards_experts = bool(experts) and not any(map(unsupported_reason, experts.values()))
        self.shards_sequences, self.packs = not find_towers(model), not packing_unsupported_reason(unwrap(model))

    def candidates(self, cluster: Cluster) -> list[Candidate]:
        """Those that fit come first, the fastest of them first, and then the others, the leanest first."""
        found = [self._candidate(layout, cluster) for layout in dict.fromkeys(self._layouts(cluster))]
        return sorted(
            found, key=lambda c: (0, -c.speed, c.memory.peak) if c.memory.fits(cluster.usable) else (1, c.memory.peak)
        )

    def fits(self, cluster: Cluster) -> bool:
        return any(candidate.memory.fits(cluster.usable) for candidate in self.candidates(cluster)[:1])

    def _layouts(self, cluster: Cluster) -> Iterator[Layout]:
        """A degree or a switch that the user has given stays as it is."""
        wanted = layout_of(self.options)
        given = [name for name in (*DEGREES, *SWITCHES) if getattr(wanted, name) != getattr(Layout(), name)]
        for tensor_parallel in (False, True) if self.shards_experts else (False,):
            like = Layout(
                tensor=2, split_experts=tensor_parallel, sequence_parallel=self.shards_sequences, loss_parallel=True
            )
            for layout in possible_layouts(like, cluster.gpus, self.sizes):
                expert = layout.expert or 1
                useful = expert > 1 if tensor_parallel else expert <= max(self.sizes.experts * self.shards_experts, 1)
                works = layout.context == 1 or (self.packs and self.shards_sequences)
                works = works and not (self.options.balance_experts and (tensor_parallel or expert == 1))
                if (
                    works
                    and all(getattr(layout, name) == getattr(wanted, name) for name in given)
                    and (given or (useful and layout.tensor <= cluster.per_node))
                ):
                    yield layout

    def _candidate(self, layout: Layout, cluster: Cluster) -> Candidate:
        options, length = self.options, self.options.max_seq_length
        batch_size = options.per_device_train_batch_size
        config = dataclasses.replace(parallel_config(options, batch_size * length, length), layout=layout)
        run = Workload.of(config, cluster.gpus, self.dtype, "cuda")
        plan = plan_memory(self.profile, run, cluster.usable)
        run = plan.applied_to(run)
        flows = traffic(self.profile, run)

        def seconds(flow: Flow) -> float:
            between = flow.between_nodes(cluster.per_node)
            return (flow.sent - between) / (cluster.gpu.link_gigabytes * 1e9) + between / _NETWORK_BYTES

        ranks_per_batch = layout.tensor * layout.context
        flops = run.accumulation * self.flops.count([length] * batch_size, batch_size * length) / ranks_per_batch
        compute = flops * _RECOMPUTE[run.activation_checkpointing] / (cluster.gpu.teraflops * 1e12 * _EFFICIENCY)
        if not layout.split_experts:  # under which the load is even
            compute *= 1 + _WAIT_FOR_EACH_DOUBLING_OF_EXPERT_RANKS * math.log2(layout.expert or 1)
        of_fsdp = sum(seconds(flow) for flow in flows if flow.kind == "FSDP")
        of_activations = sum(seconds(flow) for flow in flows if flow.kind != "FSDP")
        step = compute + of_activations + max(of_fsdp - _HIDDEN_SHARE * compute, 0.1 * of_fsdp)
        between = sum(flow.between_nodes(cluster.per_node) for flow in flows)
        within = sum(flow.sent for flow in flows) - between
        assert plan.memory is not None
        return Candidate(run, plan.memory, int(within), int(between), speed=1 / (ranks_per_batch * step))


def show_plan(options: Options, cluster: Cluster, top: int, as_json: bool) -> bool:
    """Return whether any layout fits."""
    planner = Planner(options)
    if not (candidates := planner.candidates(cluster)):
        resolve_layout(layout_of(options), cluster.gpus, planner.sizes)
        raise UsageError("This model cannot run with the layout flags that are given. Leave them out.")
    fitting = [candidate for candidate in candidates if candidate.memory.fits(cluster.usable)][:top]
    rows = [_describe(candidate, candidates[0], options, cluster) for candidate in fitting]
    remedies = [] if fitting else list(_remedies(planner, cluster))
    if as_json:
        leanest = min(candidate.memory.peak for candidate in candidates)
        print(
            json.dumps(
                {"usable_bytes": cluster.usable, "least_peak_bytes": leanest, "layouts": rows, "would_fit": remedies}
            )
        )
    elif fitting:
        _print_table(rows, cluster)
    else:
        print(
            f"No layout fits. The leanest, {as_flags(candidates[0].run.layout)}, needs about "
            f"{candidates[0].memory.peak / GIB:.1f} GiB and a margin, and a GPU has {cluster.usable / GIB:.1f} to use."
        )
        print("\n".join(f"It would fit with {remedy}." for remedy in remedies) or "No single change makes it fit.")
    return bool(fitting)


def _describe(candidate: Candidate, best: Candidate, options: Options, cluster: Cluster) -> dict[str, Any]:
    run, nodes = candidate.run, cluster.gpus // cluster.per_node
    launch = f"--nproc_per_node {min(cluster.gpus, cluster.per_node)}"
    launch = f"--nnodes {nodes} {launch} --rdzv_backend c10d --rdzv_endpoint HOST" if nodes > 1 else launch
    decided = {
        *(f"{name}_degree" for name in DEGREES),
        *SWITCHES.values(),
        "activation_checkpointing",
    }
    given = args.unparse(options, [f.name for f in dataclasses.fields(Options) if f.name not in decided])
    chosen = f"{as_flags(run.layout)} --activation_checkpointing {run.activation_checkpointing}"
    return {
        "layout": dataclasses.asdict(run.layout),
        "flags": chosen,
        "activation_checkpointing": run.activation_checkpointing,
        "memory_bytes": candidate.memory._asdict(),
        "sent_bytes": {"within_nodes": candidate.within, "between_nodes": candidate.between},
        "relative_speed": round(candidate.speed / best.speed, 2),
        "command": " ".join(filter(None, [f"torchrun {launch} -m moe_parallel train", shlex.join(given), chosen])),
    }


def _print_table(rows: list[dict[str, Any]], cluster: Cluster) -> None:
    print(f"Estimates in GiB for each rank, which can use {cluster.usable / GIB:.1f}, and what it sends in a step.\n")
    titles = [*Memory._fields, "in node", "off node", "speed"]
    print("  " + "".join(f"{title:>12}" for title in titles) + "  layout")
    for number, row in enumerate(rows, 1):
        cells = "".join(f"{size / GIB:12.1f}" for size in (*row["memory_bytes"].values(), *row["sent_bytes"].values()))
        print(f"{number:<2}{cells}{row['relative_speed']:12.2f}  {row['flags']}")
    print("\n" + "\n".join(f"{number:<2} {row['command']}" for number, row in enumerate(rows, 1)))


def _remedies(planner: Planner, cluster: Cluster) -> Iterator[str]:
    """Each is one change that makes some layout fit."""
    options = planner.options
    more = (cluster.gpus * 2**power for power in range(1, int(math.log2(max(_MOST_GPUS // cluster.gpus, 2))) + 1))
    more = (gpus + (-gpus % cluster.per_node if gpus > cluster.per_node else 0) for gpus in more)
    if gpus := next((gpus for gpus in more if planner.fits(cluster._replace(gpus=gpus))), None):
        yield f"--gpus {gpus}"
    larger = sorted(
        (gpu.memory_gib, name)
        for name, gpu in GPUS.items()
        if gpu.memory_gib > cluster.gpu.memory_gib and " " not in name
    )
    if card := next((name for _, name in larger if planner.fits(cluster._replace(gpu=GPUS[name]))), None):
        yield f"--gpu {card}" if cluster.gpu in GPUS.values() else f"--gpu {card}, and no --gpu_memory_gb"
    lengths = [options.max_seq_length >> power for power in range(1, 8) if options.max_seq_length >> power >= 256]
    smaller: dict[str, list[Any]] = {"max_seq_length": lengths, "per_device_train_batch_size": [1]}
    smaller["activation_checkpointing"] = ["full"]
    for name, values in smaller.items():
        for value in values:
            planner.options = dataclasses.replace(options, **{name: value})
            if planner.fits(cluster):
                yield f"--{name} {value}"
                break
    changes: dict[str, Any] = {"use_lora": "all", "load_model_dtype": "bfloat16"}
    for name, value in changes.items():
        if getattr(options, name) != value and Planner(dataclasses.replace(options, **{name: value})).fits(cluster):
            yield f"--{name} {value}"
