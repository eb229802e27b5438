"""The counts of the script's step at a released model's sizes, from dry runs as rank 0 of several.

A few layers are run. One layer's counts are what it adds to a model of two, and a step's are those of all its layers.
"""

import functools
import gc
import tempfile
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import torch.distributed as dist
from harness.random_weights import fill_randomly, random_loader
from harness.shapes import released_config
from harness.sharding import shard_by_options

from dry_run.tracing import Event, dry_run, stay_on_flash_2
from moe_kernels import fused
from moe_parallel.data.batching.loader import prefetched
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.models.build import truncate
from moe_parallel.options.run import Options
from moe_parallel.planner import defaults
from moe_parallel.planner.gpus import Gpu
from moe_parallel.planner.memory_plan import MemoryPlan
from moe_parallel.planner.timing import Counts, StepCounts, link_seconds
from moe_parallel.train.layout_search import Candidate, Cluster, Planner
from moe_parallel.train.metrics.expert_load import ExpertLoad
from moe_parallel.train.trainer import Trainer

_OUTER_LAYERS = 2  # the first and the last, which differ from those between them


@dataclass(frozen=True)
class Case:
    examples: int = 1  # on each rank
    length: int = 4096
    lora: bool = False
    backend: Any = "auto"
    model: str = "qwen3"
    chunks: Any = 1  # of the dispatch. Only a plan can have "auto".

    @property
    def layers(self) -> int:
        return released_config(self.model).num_hidden_layers

    def options(self, folder: str) -> Options:
        return Options.of(
            model_name_or_path=folder,
            use_lora="all" if self.lora else "none",
            experts_backend=self.backend,
            dispatch_chunks=self.chunks,
            per_device_train_batch_size=self.examples,
            max_seq_length=self.length,
        )


class Total(NamedTuple):
    events: float = 0
    launches: float = 0
    bytes: float = 0
    flops: float = 0


class Work:
    """A weighted list of traced events, which can be summed by part, kind and name."""

    def __init__(self, weighted: Iterable[tuple[float, Event]]) -> None:
        self.weighted = list(weighted)

    def plus(self, other: "Work", times: float = 1) -> "Work":
        return Work([*self.weighted, *((times * weight, event) for weight, event in other.weighted)])

    def total(self, parts: str = "", kinds: str = "") -> Total:
        """Return the total of the named parts and kinds, which are separated by spaces. An empty string selects all."""
        return _total(
            (weight, event)
            for weight, event in self.weighted
            if (not parts or event.part in parts.split()) and (not kinds or event.kind in kinds.split())
        )

    def by_kernel(self) -> dict[tuple[str, str], Total]:
        groups = defaultdict(list)
        for weight, event in self.weighted:
            groups[event.part, event.name].append((weight, event))
        return {key: total for key, group in groups.items() if any(total := _total(group))}

    def counts(self) -> Counts:
        kernels = "matmul other"  # a flash kernel's time goes by its FLOPs
        pointwise, of_experts = self.total("dense", "other").bytes, self.total("experts", kernels)
        return Counts(
            flops=self.total(kinds="matmul").flops - of_experts.flops,
            attention_flops=self.total(kinds="attention").flops,
            bytes=self.total(kinds=kernels).bytes - pointwise - of_experts.bytes,
            pointwise_bytes=pointwise,
            expert_flops=of_experts.flops,
            expert_bytes=of_experts.bytes,
            launches=self.total().launches,
            syncs=self.total(kinds="sync").events,
            collectives=self.total("experts", "collective").events,
        )


def _total(weighted: Iterable[tuple[float, Event]]) -> Total:
    rows = [(weight, weight * e.launches, weight * e.bytes, weight * e.flops) for weight, e in weighted]
    return Total(*map(sum, zip(*rows, strict=True)))


def layer_work(case: Case, ac_mode: str, reshards: bool = True) -> Work:
    """Return the work of one layer's forward, backward and share of the optimizer step."""
    return _trace(case, ("none", ac_mode, "none"), reshards).plus(_trace(case, ("none", "none"), reshards), -1)


def work_beside_layers(case: Case, reshards: bool = True) -> Work:
    return _trace(case, ("none", "none"), reshards).plus(layer_work(case, "none", reshards), -_OUTER_LAYERS)


@functools.cache
def plan_of(case: Case, gpu: Gpu) -> tuple[Planner, Candidate]:
    """Return the planner, and the plan that the script's defaults give for the whole model on one node."""
    ranks = dist.get_world_size()
    with tempfile.TemporaryDirectory() as folder:
        released_config(case.model).save_pretrained(folder)
        planner = Planner(case.options(folder).changed(expert_degree=ranks))
    candidates = planner.candidates(Cluster(ranks, ranks, gpu))
    return planner, next(candidate for candidate in candidates if not candidate.complexity)


def step_counts(case: Case, modes: Iterable[str], reshards: bool, gpu: Gpu) -> StepCounts:
    """Return the counts of a whole step. `modes` has each layer's activation checkpointing mode."""
    layers, rest = Work([]), work_beside_layers(case, reshards)
    for mode in modes:
        layers = layers.plus(layer_work(case, mode, reshards))
    whole = layers.plus(rest)
    return StepCounts(
        layers=layers.counts(),
        rest=rest.counts(),
        all_to_all_seconds=link_seconds(whole.total("experts", "collective").bytes, 0, gpu),
        fsdp_seconds=link_seconds(whole.total("FSDP", "collective").bytes, 0, gpu),
        trains_experts=not case.lora,
        chunks=case.chunks,
    )


@functools.cache
def _trace(case: Case, modes: tuple[str, ...], reshards: bool) -> Work:
    """Trace the second step of a model with one layer per mode. The first step creates the optimizer's state."""
    device, config = join_process_group(), released_config(case.model)
    truncate(config, len(modes))
    stay_on_flash_2()
    plan = MemoryPlan("auto", reshards, modes, case.examples * case.length)
    if not fused.runs_triton(device):
        raise SystemExit("error: the counts are of our Triton kernels, and Triton does not work here.")
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(defaults, "plan_memory", return_value=plan):
        config.save_pretrained(folder)
        options = case.options(folder).changed(torch_compile=False, balance_experts=False)
        model = shard_by_options(options, folder, device, max_tokens=plan.tokens, max_seqlen=case.length)
    steps = prefetched(iter(random_loader(model, case.examples, case.length)), device)
    with dry_run() as events:
        trainer = Trainer(fill_randomly(model), options)
        ExpertLoad(model, device)  # with which the experts count their tokens
        trainer.train_step(next(steps))
        events.clear()
        trainer.train_step(next(steps))
    del model, trainer
    gc.collect()
    return Work((1, event) for event in events)
