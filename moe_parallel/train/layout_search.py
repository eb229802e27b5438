"""Searching for the layouts at which a run fits a cluster, from the model's config alone."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from moe_parallel.apply import model_sizes, settle_dtypes
from moe_parallel.config import FrozenModels, ParallelConfig
from moe_parallel.distributed.devices import USABLE_HOST_SHARE
from moe_parallel.distributed.layout import DEGREES, SWITCHES, Layout, possible_layouts
from moe_parallel.errors import UsageError, either
from moe_parallel.experts.storage import check_storage
from moe_parallel.models.adapted import is_adapted
from moe_parallel.models.layers import LayerStack
from moe_parallel.models.moe.find import find_experts, require_shardable, unsupported_reason
from moe_parallel.models.packing.adaptive_rope import context_length
from moe_parallel.models.packing.apply import packing_unsupported_reason
from moe_parallel.models.wrappers import unwrap
from moe_parallel.options.method import MethodOptions
from moe_parallel.options.parallel import layout_of, parallel_config
from moe_parallel.options.run import Options
from moe_parallel.parallel.context import require_context_parallel
from moe_parallel.parallel.sequence import shardable_stack
from moe_parallel.parallel.tensor import require_splittable_head
from moe_parallel.planner.defaults import as_it_will_run, compiling_gains, with_chunks
from moe_parallel.planner.flops import FlopCounter
from moe_parallel.planner.gpus import CONTEXT_BYTES, GPUS, NCCL_BYTES, UNKNOWN_GPU, Gpu, find_gpu
from moe_parallel.planner.memory import Memory
from moe_parallel.planner.memory_plan import GIB, plan_memory
from moe_parallel.planner.profile import ModelProfile, Workload
from moe_parallel.planner.savers import WayToFit, cheapest_savers
from moe_parallel.planner.step_counts import count_step
from moe_parallel.planner.timing import Setting, expected_imbalance, step_time
from moe_parallel.planner.traffic import traffic
from moe_parallel.pretrained.files import has_local_weights
from moe_parallel.pretrained.frozen_experts import released_formats
from moe_parallel.pretrained.load import plan_load
from moe_parallel.pretrained.weights import HFWeights
from moe_parallel.train.data.batching import check_packing
from moe_parallel.train.model.trainable import build_trainable, resolve_run
from moe_parallel.train.output.disk import checkpoint_bytes
from moe_parallel.train.output.export import adapter_bytes
from moe_parallel.train.planned_data import PlannedData

_NEAR_EQUAL = 0.05  # of the speed. The time model cannot tell such layouts apart.
_FORWARD_SHARE = 1 / 3  # of a step's time, which a reference's or a teacher's forward adds
_LAYOUTS_TO_SHRINK = 4


class Cluster(NamedTuple):
    gpus: int
    per_node: int
    gpu: Gpu
    host_gb: float = math.inf  # of a node

    @classmethod
    def of(
        cls, gpus: int, per_node: int, name: str, memory_gb: float | None, host_gb: float | None = None
    ) -> "Cluster":
        if (gpu := find_gpu(name)) is None and memory_gb is None:
            raise UsageError(f"The GPU {name} is not known. Give --gpu_memory_gb, or use {either(GPUS)}.")
        if gpus > per_node and gpus % per_node:
            raise UsageError(f"--gpus {gpus} is no whole number of nodes of {per_node}. Set --gpus_per_node.")
        gpu = gpu or UNKNOWN_GPU
        return cls(gpus, per_node, gpu._replace(memory_gib=memory_gb or gpu.memory_gib), host_gb or math.inf)

    @property
    def usable(self) -> int:
        return int(self.gpu.memory_gib * GIB) - CONTEXT_BYTES - (NCCL_BYTES if self.gpus > 1 else 0)

    @property
    def usable_host(self) -> float:
        """The bytes of host memory that a rank may offload to."""
        return USABLE_HOST_SHARE * self.host_gb * 10**9 / min(self.gpus, self.per_node)


class Candidate(NamedTuple):
    run: Workload
    memory: Memory
    within: int  # bytes that a rank sends in a step, within its node
    between: int
    checkpointing: str  # in words
    step_tokens: int  # of all ranks
    step_seconds: float
    steps: int | None  # of the run, if the data or --max_steps say how many
    rows: int  # the global batch size
    mfu: float
    host: dict[str, int]  # the bytes that a rank offloads, by kind

    def fits(self, cluster: Cluster) -> bool:
        return self.memory.fits(cluster.usable) and sum(self.host.values()) <= cluster.usable_host

    @property
    def speed(self) -> float:
        return self.step_tokens / self.step_seconds

    @property
    def complexity(self) -> int:
        """The number of parallelism techniques that the layout uses besides FSDP2 and expert parallelism."""
        layout = self.run.layout
        return sum([layout.tensor > 1, layout.context > 1, layout.replicate > 1, layout.split_experts])


class Planner:
    def __init__(
        self,
        options: Options,
        loss: MethodOptions | None = None,
        frozen: FrozenModels | None = None,
        data: PlannedData | None = None,
    ) -> None:
        """Plan a run of SFT, or of the method of `loss` with its `frozen` models.

        Without `data`, every sequence is full.
        """
        self.loss, self.frozen, self.data = loss or MethodOptions(), frozen or FrozenModels(), data
        self.options, config = options, parallel_config(options)  # which refuses what train would
        # Between a release's own code and transformers', choose as a run on several ranks does.
        trainable = resolve_run(options.changed(expert_degree=options.layout.expert_degree or 2))
        model, name, dtype = build_trainable(trainable), trainable.spec.configs, trainable.spec.dtype
        assert dtype is not None
        self.dtype = config.dtypes.resolve(dtype, device=None)
        settle_dtypes(model, dtype, self.dtype)
        experts = find_experts(model)
        check_storage(model, config)
        released = {}
        if config.quantize_experts != "none":
            released = released_formats(model, name, from_config=not has_local_weights(name))
        self.sizes, self.flops = model_sizes(model, experts), FlopCounter.of(model)
        self.profile = ModelProfile(model, released)
        self.shards_experts = bool(experts) and not any(map(unsupported_reason, experts.values()))
        self.base, self.can_run = unwrap(model), functools.cache(self._can_run)
        self.model, self.context = model, context_length(self.base.config)
        self.why_not_packed = packing_unsupported_reason(self.base)
        check_packing(options.data, self.why_not_packed)
        if config.uses_simple_fsdp:
            LayerStack.of(model, "--fsdp_mode graph")
        if (config.layout.expert or 1) > 1 or config.layout.split_experts:
            require_shardable(experts, "Use --expert_degree 1 to train the model under plain FSDP2.")
        if config.experts_backend != "auto" and not config.backend_may_fall_back:
            require_shardable(experts, "Use --experts_backend auto.")
        # This refuses an adapter that has no such form.
        self.adapter_in_all_forms = adapter_bytes(options.export, model) if options.export.save_model else 0
        self._require_axes(config.layout)
        if has_local_weights(name):  # their headers show any quantization
            plan_load(model, HFWeights(name))

    @property
    def length(self) -> int:
        """The tokens of a full sequence, without any that are generated."""
        data = self.options.data
        return data.max_seq_length or min(data.sequence_length, self.context or data.sequence_length)

    def bytes_on_disk(self) -> dict[str, int]:
        """Return the sizes of the adapter, of one checkpoint and of the export, before any quantization of that."""
        export, parameters = self.options.export, list(self.model.parameters())
        adapter = sum(each.nbytes for each in parameters if each.requires_grad) if is_adapted(self.model) else 0
        whole = sum(each.nbytes for each in parameters) - adapter
        written = (whole + adapter if export.merge_lora else self.adapter_in_all_forms) if adapter else whole
        checkpoint = checkpoint_bytes(self.model, self.options.optimizer.optim)
        return {"adapter": adapter, "checkpoint": checkpoint, "export": written * export.save_model}

    def _require_axes(self, layout: Layout) -> None:
        """Refuse those of the layout's axes that the model cannot have, as `train` does."""
        if layout.sequence_parallel or layout.context > 1:
            shardable_stack(self.base, context_parallel=layout.context > 1)
        if layout.context > 1:
            require_context_parallel(self.base, layout.context)
        if layout.loss_parallel:
            require_splittable_head(self.base, layout.tensor)

    def _can_run(self, **axes: Any) -> bool:
        try:
            self._require_axes(Layout(**axes))
        except UsageError:
            return False
        return True

    def candidates(self, cluster: Cluster) -> list[Candidate]:
        """Return all candidates: those that fit, best first, and then the others, by increasing peak memory."""
        found = [self._candidate(layout, cluster) for layout in dict.fromkeys(self._layouts(cluster))]
        fitting = [candidate for candidate in found if candidate.fits(cluster)]
        others = [candidate for candidate in found if not candidate.fits(cluster)]
        return [*_best_first(fitting), *sorted(others, key=lambda candidate: candidate.memory.peak)]

    def fits(self, cluster: Cluster) -> bool:
        return any(candidate.fits(cluster) for candidate in self.candidates(cluster)[:1])

    def savers(self, cluster: Cluster) -> list[WayToFit]:
        """Return the cheapest memory-saving flags with which one of the layouts that need the least memory fits."""
        runs = [candidate.run for candidate in self.candidates(cluster)[:_LAYOUTS_TO_SHRINK]]
        return (
            cheapest_savers(
                self.profile, runs, cluster.usable, self.options.layout.fsdp_mode != "graph", cluster.usable_host
            )
            if runs
            else []
        )

    def _layouts(self, cluster: Cluster) -> Iterator[Layout]:
        """Yield the layouts to consider. A degree or a switch that the user has given stays as it is."""
        wanted = layout_of(self.options.layout)
        given = [name for name in (*DEGREES, *SWITCHES) if getattr(wanted, name) != getattr(Layout(), name)]
        for tensor_parallel in (False, True) if self.shards_experts else (False,):
            like = Layout(
                tensor=2,
                split_experts=tensor_parallel,
                sequence_parallel=self.can_run(tensor=2, sequence_parallel=True),
                loss_parallel=self.can_run(tensor=2, loss_parallel=True),
            )
            for layout in possible_layouts(like, cluster.gpus, self.sizes):
                expert = layout.expert or 1
                useful = expert > 1 if tensor_parallel else expert <= max(self.sizes.experts * self.shards_experts, 1)
                works = self.can_run(context=layout.context) and (expert == 1 or self.shards_experts)
                works = works and not (self.loss.generates and layout.tensor * layout.context > 1)
                works = works and not (self.options.layout.balance_experts is True and (tensor_parallel or expert == 1))
                if (
                    works
                    and all(getattr(layout, name) == getattr(wanted, name) for name in given)
                    and (given or (useful and layout.tensor <= cluster.per_node))
                ):
                    yield layout

    def _sized(self, layout: Layout, gpus: int) -> ParallelConfig:
        """Return the run's config at this layout, with the sizes of its batches.

        If more ranks share a batch than under the user's own flags, gradient accumulation rises to keep the global
        batch size.
        """
        options, batches = self.options, self.options.batches
        accumulation = batches.gradient_accumulation_steps * layout.tensor * layout.context
        accumulation //= options.layout.tensor_degree * options.layout.context_degree
        length = self.length + self.loss.generated_tokens
        full = batches.per_device_train_batch_size * self.loss.sequences_per_row * length
        config = dataclasses.replace(
            parallel_config(options),
            layout=layout,
            max_tokens=full,
            max_seqlen=length,
            num_steps=batches.max_steps,
            gradient_accumulation_steps=accumulation,
            frozen_models=self.frozen,
        )
        if self.data is None:
            return config
        config = self.data.sized(config, dataclasses.replace(batches, gradient_accumulation_steps=accumulation), gpus)
        if not options.data.max_seq_length:
            return config
        # The data was read once, and a shorter length may be on trial.
        limits = {
            "max_tokens": full,
            "merged_tokens": full,
            "max_seqlen": length,
            "tokens_per_step": full * accumulation,
        }
        cut: dict[str, Any] = {name: min(own, most) for name, most in limits.items() if (own := getattr(config, name))}
        return dataclasses.replace(config, **cut)

    def _usual_length(self) -> int:
        """Return the length of the example that an average token is in, which decides the cost of attention."""
        if self.data is None or self.options.data.packs == "wrapped":
            return self.length + self.loss.generated_tokens
        lengths = self.data.lengths.astype(float)
        return math.ceil(lengths @ lengths / lengths.sum())

    def _candidate(self, layout: Layout, cluster: Cluster) -> Candidate:
        """Estimate a layout's memory, traffic and step time."""
        options, gpu, ranks_per_batch = self.options, cluster.gpu, layout.tensor * layout.context
        config = self._sized(layout, cluster.gpus)
        run = Workload.of(config, cluster.gpus, self.dtype, "cuda")
        run = dataclasses.replace(
            run, has_slow_links=gpu.has_slow_links, ranks_per_node=min(cluster.per_node, cluster.gpus)
        )
        plan = plan_memory(self.profile, run, cluster.usable, config.merged_tokens, cluster.usable_host)
        # The largest micro-batch decides the memory, and an average one the time.
        usual = dataclasses.replace(as_it_will_run(plan.applied_to(run), config), max_seqlen=self._usual_length())
        usual = with_chunks(self.profile, usual, gpu, config.dispatch_chunks)
        run = dataclasses.replace(plan.applied_to(run), dispatch_chunks=usual.dispatch_chunks)
        flows = traffic(self.profile, usual)

        compiled = config.torch_compile is True or config.uses_simple_fsdp
        if config.torch_compile == "auto" and self.loss.method == "sft":
            compiled = compiled or compiling_gains(self.profile, usual, gpu, config.num_steps)
        expert_ranks = 1 if layout.split_experts else layout.expert or 1  # with a slice of each, the load is even
        imbalance = expected_imbalance(self.sizes.experts, expert_ranks, placed=bool(options.layout.balance_experts))
        time = step_time(count_step(self.profile, usual, gpu), Setting(gpu, imbalance, compiled))
        seconds = time.seconds * (1 + _FORWARD_SHARE * any(self.frozen))
        replicas, length = cluster.gpus // ranks_per_batch, usual.longest
        tokens = usual.tokens * usual.accumulation * replicas
        between = sum(flow.between_nodes(cluster.per_node) for flow in flows)
        assert plan.memory is not None
        return Candidate(
            run=run,
            memory=plan.memory,
            within=int(sum(flow.sent for flow in flows) - between),
            between=int(between),
            checkpointing=plan.describe(),
            step_tokens=tokens,
            step_seconds=seconds,
            steps=config.num_steps,
            rows=options.batches.per_device_train_batch_size * run.accumulation * replicas,
            mfu=tokens / length * self.flops.count([length], length) / (seconds * cluster.gpus * gpu.teraflops * 1e12),
            host=plan.host or {},
        )


def _best_first(candidates: list[Candidate]) -> Iterator[Candidate]:
    """Yield the candidates, best first.

    The best is the simplest of those left that are about as fast as the fastest.
    """
    left = list(candidates)
    while left:
        fastest = max(candidate.speed for candidate in left)
        near = [candidate for candidate in left if candidate.speed >= (1 - _NEAR_EQUAL) * fastest]
        best = min(near, key=lambda candidate: (candidate.complexity, -candidate.speed, candidate.memory.peak))
        left.remove(best)
        yield best
