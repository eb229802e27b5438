"""Deciding what a `ParallelConfig` leaves open: the expert degree, the memory plan, and whether to compile."""

import dataclasses
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from moe_kernels import fused
from moe_parallel.config import USUAL_TOKENS, ParallelConfig
from moe_parallel.distributed.layout import Layout, ModelSizes, resolve_layout, with_expert_degree
from moe_parallel.distributed.process_group import gather_objects, ranks_per_node
from moe_parallel.errors import logger, setting
from moe_parallel.experts.module import sharded_experts
from moe_parallel.experts.storage import Released
from moe_parallel.models.attention.varlen import op as varlen
from moe_parallel.models.attention.varlen.flash import FLASH_2
from moe_parallel.models.moe.structure import top_k_of
from moe_parallel.models.packing.apply import packing_state
from moe_parallel.models.wrappers import pretrained_in
from moe_parallel.parallel.tiles import count_tiles
from moe_parallel.planner.activations import routed_tokens
from moe_parallel.planner.chunks import Speeds, best_chunks, measure_link, sent_bytes
from moe_parallel.planner.gpus import Gpu, gpu_of
from moe_parallel.planner.memory_plan import MemoryPlan, plan_memory, usable_bytes
from moe_parallel.planner.profile import ModelProfile, MoeSizes, Workload
from moe_parallel.planner.savers import cheapest_savers
from moe_parallel.planner.step_counts import count_step
from moe_parallel.planner.timing import Setting, StepTime, step_time
from moe_parallel.state import get_state

_COMPILE_SECONDS = 60  # for each mode of activation checkpointing, which has a graph of its own
_IDLE_SHARE = 0.5  # of a step, from which a run is told that its steps are too small
_BUSY_SHARE = 0.2  # of a step, for which a GPU may idle at the size that is advised


def plan_run(
    model: nn.Module,
    config: ParallelConfig,
    sizes: ModelSizes,
    device: torch.device,
    dtype: torch.dtype,
    released: Released | None = None,
) -> tuple[ParallelConfig, MemoryPlan]:
    """Return the config with its degrees and its compilation decided, and the memory plan. All ranks get the same."""
    world_size, gpu = dist.get_world_size(), gpu_of(device)
    gpus, have_fast_scans = zip(*gather_objects((gpu, packing_state(model).has_fast_scans)), strict=True)
    gpu, per_node = gpus[0], ranks_per_node()
    layouts = default_layouts(config.layout, world_size, per_node, sizes)
    plan = MemoryPlan(config.activation_checkpointing, config.reshard_after_forward)
    if not config.max_tokens and len(layouts) == 1 and config.torch_compile != "auto":
        return dataclasses.replace(config, layout=layouts[0]), plan

    profile, usable = ModelProfile(model, released), usable_bytes(model, device)
    of_host = usable_bytes(nn.Module(), torch.device("cpu"))
    for layout in layouts:
        run = Workload.of(dataclasses.replace(config, layout=layout), world_size, dtype, device.type)
        run = dataclasses.replace(
            run,
            has_slow_links=gpu is not None and gpu.has_slow_links,
            ranks_per_node=per_node,
            has_fast_scans=all(have_fast_scans),
        )
        if not config.max_tokens:  # then "auto" will be "selective"
            mode = config.activation_checkpointing.replace("auto", "selective")
            run = dataclasses.replace(run, tokens=USUAL_TOKENS, activation_checkpointing=mode)
        if (estimated := plan_memory(profile, run, usable, config.merged_tokens, of_host)).fits:
            break
    if config.max_tokens:
        plan = estimated if config.reshard_after_forward else estimated._replace(reshard_after_forward=False)
    if config.max_tokens and not plan.fits:
        plan = plan._replace(
            savers=tuple(cheapest_savers(profile, [run], usable, not config.uses_simple_fsdp, of_host))
        )
    config = dataclasses.replace(config, layout=layout)
    run = as_it_will_run(plan.applied_to(run), config)
    run = with_chunks(profile, run, gpu, config.dispatch_chunks) if gpu else run

    if config.torch_compile == "auto":
        compiles = gpu is not None and compiling_gains(profile, run, gpu, config.num_steps)
        if config.uses_simple_fsdp or not (compiles and all(gather_objects(fused.runs_triton(device)))):
            config = dataclasses.replace(config, torch_compile=False)
    if gpu and config.tokens_per_step:
        _say_if_idle(profile, run, gpu, compiled=bool(config.torch_compile) or config.uses_simple_fsdp)
    return config, plan


def with_chunks(model: ModelProfile, run: Workload, gpu: Gpu, asked: int | str) -> Workload:
    """Return the workload with the number of chunks that the user has `asked` for, or that "auto" takes on this GPU."""
    layer = max(model.layer_sizes, key=lambda sizes: sizes.experts)
    if isinstance(asked, str):
        speeds, per_node = Speeds.of_gpu(gpu, run.spans_nodes), run.ranks_per_node or run.world_size
        asked = best_chunks(
            layer, run.layout, per_node, routed_tokens(run) / run.tiles, run.compute_dtype.itemsize, speeds
        )
    return dataclasses.replace(run, dispatch_chunks=asked)


def decide_chunks(model: nn.Module, tokens: int, is_tiled: bool = False) -> int:
    """Return in how many chunks a sharded model pipelines its all-to-alls. All ranks get the same.

    `tokens` is the most in a micro-batch, or 0 if that is not known.
    """
    state, modules = get_state(model), sharded_experts(model)
    if isinstance(asked := state.config.dispatch_chunks, int):
        return asked
    if not modules or (group := modules[0].group) is None:
        return 1
    experts, layout, per_node, dtype = modules[0], state.layout, ranks_per_node(), state.compute_dtype
    config: Any = getattr(pretrained_in(model), "config", None)
    top_k = min(top_k_of(config.get_text_config()), experts.num_experts) if hasattr(config, "get_text_config") else 1
    weights = (3 if experts.has_gate else 2) * experts.hidden_size * experts.intermediate_size
    layer = MoeSizes(experts.hidden_size, experts.num_experts, top_k, weights)
    routed = min(tokens or USUAL_TOKENS, state.config.tokens_per_step or math.inf) / (layout.tensor * layout.context)
    routed = gather_objects(routed / (count_tiles(routed) if is_tiled else 1))[0]
    if gpu := gpu_of(state.device):
        speeds = Speeds.of_gpu(gpu, spans_nodes=bool(per_node % group.size()))
    elif state.device.type == "cpu" and "gloo" in dist.get_backend_config():
        needed = sent_bytes(layer, layout, per_node, routed, dtype.itemsize)
        speeds = Speeds.of_cpu(dtype, measure_link((*experts.hops, group)[0], needed))
    else:
        return 1
    return gather_objects(best_chunks(layer, layout, per_node, routed, dtype.itemsize, speeds))[0]


def default_layouts(layout: Layout, world_size: int, per_node: int, sizes: ModelSizes) -> list[Layout]:
    """Return the layouts to try in turn. With no expert degree given, the first keeps all-to-alls within a node."""
    widest = resolve_layout(layout, world_size, sizes)
    if layout.expert is not None or per_node % (widest.expert or 1) == 0:
        return [widest]
    node = math.gcd(per_node, world_size // layout.replicate)
    within_node = with_expert_degree(layout, node * layout.replicate, sizes)
    return [widest] if within_node.expert == 1 else [within_node, widest]


def compiling_gains(model: ModelProfile, run: Workload, gpu: Gpu, num_steps: int | None) -> bool:
    """Whether compiling should shorten a run of `num_steps`, and all ranks could fall back to eager if needed."""
    is_traceable = run.compute_dtype.itemsize == 2 and all(
        not (sizes.eager or sizes.sparse or sizes.recurrent.has_unknown_blocks)
        and varlen.takes(run.compute_dtype, sizes.queries // sizes.heads)
        for sizes in model.layer_sizes
    )
    if not is_traceable or run.is_tiled or run.layout.tensor * run.layout.context > 1:
        return False
    if num_steps is None or not run.tokens:
        return True
    eager, compiled = (_time(model, run, gpu, compiles).seconds for compiles in (False, True))
    return num_steps * (eager - compiled) > _COMPILE_SECONDS * max(len(set(run.layer_modes)), 1)


def as_it_will_run(run: Workload, config: ParallelConfig) -> Workload:
    """Return the workload with the micro-batches of an average step instead of the largest ones."""
    if not config.tokens_per_step:
        return run
    accumulation = run.accumulation
    if config.merged_tokens:
        accumulation = min(accumulation, math.ceil(config.tokens_per_step / run.tokens))
    return dataclasses.replace(run, tokens=math.ceil(config.tokens_per_step / accumulation), accumulation=accumulation)


def _time(model: ModelProfile, run: Workload, gpu: Gpu, compiled: bool) -> StepTime:
    on_flash_2 = any(ranked[0] is FLASH_2 for ranked in varlen.RANKED.values())
    return step_time(count_step(model, run, gpu), Setting(gpu, 1.0, compiled, on_flash_2))


def _say_if_idle(model: ModelProfile, run: Workload, gpu: Gpu, compiled: bool) -> None:
    def idle_share(tokens: int) -> float:
        time = _time(model, dataclasses.replace(run, tokens=tokens), gpu, compiled)
        return 1 - time.device_seconds / time.seconds

    if (idle := idle_share(run.tokens)) < _IDLE_SHARE:
        return
    enough = next((2**power for power in range(9, 16) if idle_share(2**power) < _BUSY_SHARE), 2**16)
    if enough <= run.tokens:
        return
    logger.info(
        f"A micro-batch has about {run.tokens:,} tokens, too few to keep a GPU busy: the GPU is estimated to wait for "
        f"the host or for weights {idle:.0%} of the time. About {enough:,} tokens would be enough. Raise "
        f"{setting('per_device_train_batch_size')}."
    )
