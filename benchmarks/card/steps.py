"""Whole training steps on one GPU, with random weights: ours as rank 0 of many, and PEFT's."""

import contextlib
import gc
import json
import math
import statistics
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch
from harness import loopback, memory
from harness.random_weights import fill_randomly, give_routers_distinct_rows, random_loader
from harness.shapes import MXFP4, released_config
from harness.sharding import shard_by_options
from peft import LoraConfig, get_peft_model
from torch.profiler import ProfilerActivity
from transformers import AutoModelForCausalLM

from moe_parallel.data.batching.loader import prefetched
from moe_parallel.distributed import devices, host_memory
from moe_parallel.distributed.process_group import join_process_group
from moe_parallel.experts.module import sharded_experts
from moe_parallel.models.attention.choice import chosen_kernels
from moe_parallel.models.build import truncate
from moe_parallel.models.shrink import shrunk
from moe_parallel.models.wrappers import unwrap
from moe_parallel.options.lora import LoraOptions
from moe_parallel.options.run import Options
from moe_parallel.parallel.activation_checkpoint import mode_of_each_layer
from moe_parallel.parallel.compile import count_compilations
from moe_parallel.planner import memory_plan
from moe_parallel.planner.flops import FlopCounter, peak_flops
from moe_parallel.planner.gpus import CONTEXT_BYTES
from moe_parallel.planner.memory_plan import memory_plan_of
from moe_parallel.state import get_state
from moe_parallel.train.metrics.expert_load import ExpertLoad
from moe_parallel.train.trainer import Trainer

Report = Callable[..., None]

WARM_UP_STEPS, TIMED_STEPS = 2, 3
TINY_LENGTH = 16
_TINY_COUNTS = {
    r"^num_(local_)?experts$": 8,
    "num_experts_per_tok": 2,
    "(attention|value)_heads$": 4,
    "key_(value_)?heads": 2,
}
_KERNELS_LISTED = 60
_BLOCKED_LAUNCH = 3  # times the median launch


def make_config(model: str, tiny: bool, layers: int | None = None) -> Any:
    config = released_config(model)
    if layers:
        truncate(config, layers)
    return shrunk(config, _TINY_COUNTS) if tiny else config


@contextlib.contextmanager
def planning_for(card_gib: float | None, host_gib: float | None = None) -> Iterator[None]:
    """Plan runs for a GPU with at most `card_gib` GiB of memory, and as if the host had `host_gib` free."""

    def free_memory(device: torch.device) -> float:
        if device.type == "cpu":
            return host_gib * 2**30 if host_gib else devices.free_memory(device)
        return min(devices.free_memory(device), (card_gib or math.inf) * 2**30 - CONTEXT_BYTES)

    with (
        mock.patch.object(memory_plan, "free_memory", free_memory),
        mock.patch.object(host_memory, "free_memory", free_memory),
    ):
        yield


def our_steps(
    report: Report,
    folder: Path,
    *,
    model: str,
    examples: int,
    length: int,
    lora: bool,
    tiny: bool,
    compiled: Literal["auto"] | bool = False,
    backend: Any = "auto",
    ranks: int = 8,
    layers: int | None = None,
    flags: dict[str, Any] | None = None,
    card_gib: float | None = None,
) -> None:
    """Measure the training script's step with its default options.

    With several `ranks` the collectives are looped back, so no time goes into communication. With `flags`, a model that
    is published quantized keeps that format. With `card_gib`, the run is planned for a GPU of that size.
    """
    warnings.filterwarnings("error", ".*torch_compile failed")  # or eager figures would pass for compiled ones
    if ranks > 1:
        loopback.join_as_rank_zero(ranks)
    device, length = join_process_group(), TINY_LENGTH if tiny else length
    config = make_config(model, tiny, layers)
    if flags and model.startswith("gpt-oss"):
        config.quantization_config = MXFP4
    config.save_pretrained(folder)
    options = Options.of(
        model_name_or_path=str(folder),
        use_lora="all" if lora else "none",
        torch_compile=compiled,
        balance_experts=False,  # the routing is even
        experts_backend=backend,
        load_model_dtype="float32" if device.type == "cpu" else "bfloat16",
        mixed_precision="no",
        **flags or {},
    )
    with planning_for(card_gib):
        trained = shard_by_options(options, folder, device, max_tokens=examples * length, max_seqlen=length)
    state = get_state(trained)
    plan = memory_plan_of(trained)
    assert plan is not None and plan.memory is not None
    report(
        backend=sharded_experts(trained)[0].backend,
        attention=" and ".join(kernel.title for kernel in chosen_kernels(unwrap(trained), device, state.compute_dtype)),
        recompute=plan.describe(),
        layer_modes=list(mode_of_each_layer(trained, plan.activation_checkpointing, plan.layer_modes).values()),
        chunks=state.config.dispatch_chunks,
        reshards=plan.reshard_after_forward,
        estimated_peak_bytes=plan.memory.peak,
    )
    fill_randomly(trained)
    if ranks > 1:
        give_routers_distinct_rows(trained, device)
    trainer = Trainer(trained, options)
    load, steps = ExpertLoad(trained, device), prefetched(iter(random_loader(trained, examples, length)), device)

    def step() -> float:
        values = trainer.train_step(next(steps))
        return math.nan if values.get("skipped") else values["loss"] * ranks

    flops = FlopCounter.of(trained).count([length] * examples, examples * (length - 1))
    _measure(report, step, examples * length, flops / peak_flops(device, state.compute_dtype), device, folder)
    report(compilations=count_compilations(trained), **load.read(load.counter.take().cpu().double(), None))


def peft_steps(
    report: Report,
    folder: Path,
    *,
    model: str,
    examples: int,
    length: int,
    layers: int,
    checkpointing: bool,
    tiny: bool,
) -> None:
    """Measure a step of transformers with `grouped_mm` experts, the same adapters from PEFT and torch's fused AdamW."""
    device, length = join_process_group(), TINY_LENGTH if tiny else length
    config, dtype = make_config(model, tiny, layers), torch.float32 if device.type == "cpu" else torch.bfloat16
    config.initializer_range = 0.005
    with device:
        base = AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="grouped_mm").train()
    torch.nn.init.normal_(base.get_input_embeddings().weight)
    if checkpointing:
        base.gradient_checkpointing_enable()
    targets = {
        "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    trained = get_peft_model(base, LoraConfig(r=LoraOptions.lora_r, lora_alpha=LoraOptions.lora_alpha, **targets))
    parameters = [parameter for parameter in trained.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)

    def step() -> float:
        ids = torch.randint(config.vocab_size, (examples, length), device=device)
        loss = trained(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    flops = FlopCounter.of(trained).count([length] * examples, examples * (length - 1))
    _measure(report, step, examples * length, flops / peak_flops(device, dtype), device, folder)


def _measure(
    report: Report, step: Callable[[], float], tokens: int, seconds_at_peak: float, device: torch.device, folder: Path
) -> None:
    def timed_step() -> float:
        start = time.perf_counter()
        loss = step()
        torch.get_device_module(device).synchronize()
        if not math.isfinite(loss):
            raise FloatingPointError("The step's loss or gradient is not finite.")
        return time.perf_counter() - start

    report(warm_up_seconds=[timed_step() for _ in range(WARM_UP_STEPS)])
    gc.freeze()
    memory.reset_peak(device)
    seconds = statistics.median(timed_step() for _ in range(TIMED_STEPS))
    report(step_seconds=seconds, tokens_per_second=tokens / seconds, mfu=seconds_at_peak / seconds)
    report(peak_bytes=memory.peak(device))
    if device.type == "cuda":
        report(reserved_bytes=torch.cuda.max_memory_reserved())

    traces_kernels = device.type == "cuda" and ProfilerActivity.CUDA in torch.profiler.supported_activities()
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    with torch.profiler.profile(
        activities=[ProfilerActivity.CUDA if traces_kernels else ProfilerActivity.CPU]
    ) as profile:
        seconds = timed_step()
    # Reading the file takes a fraction of the time that the profiler's own summary would.
    profile.export_chrome_trace(str(folder / "trace.json"))
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    report(
        **summarize_trace(events, seconds, ("kernel", "gpu_memcpy", "gpu_memset") if traces_kernels else ("cpu_op",))
    )


def summarize_trace(events: list[dict[str, Any]], seconds: float, categories: tuple[str, ...]) -> dict[str, Any]:
    """Return a profiled step's device time, host time and longest-running kernels.

    Device time is the time in which any kernel ran. Host time is the step's time minus the waits for the device.
    """
    kernels = sorted((event for event in events if event.get("cat") in categories), key=lambda event: event["ts"])
    if not kernels:
        return {"summary": "the profiler saw no kernel. It needs CUPTI, and the permission to use it."}
    busy, busy_until, by_name = 0.0, 0.0, defaultdict(list)
    for kernel in kernels:
        end = max(kernel["ts"] + kernel["dur"], busy_until)
        busy, busy_until = busy + end - max(kernel["ts"], busy_until), end
        by_name[kernel["name"][:160]].append(kernel["dur"])
    waited = _microseconds_waited([event for event in events if event.get("cat") in ("cuda_runtime", "cuda_driver")])
    longest = sorted(by_name, key=lambda name: -sum(by_name[name]))[:_KERNELS_LISTED]
    return {
        "profiled_step_seconds": seconds,
        "host_seconds": seconds - waited / 1e6,
        "device_seconds": busy / 1e6,
        "kernel_launches": len(kernels),
        "kernels": {name: {"launches": len(by_name[name]), "seconds": sum(by_name[name]) / 1e6} for name in longest},
    }


def _microseconds_waited(calls: list[dict[str, Any]]) -> float:
    """Return how long the host waited for the device in these CUDA API calls.

    Besides a synchronization, a copy to pageable host memory blocks, and so does a launch once the queue is full.
    """
    syncs = sum(call["dur"] for call in calls if "Synchronize" in call["name"] or "Memcpy" in call["name"])
    launches = [call["dur"] for call in calls if "Launch" in call["name"]]
    usual = statistics.median(launches or [0])
    return syncs + sum(launch - usual for launch in launches if launch > _BLOCKED_LAUNCH * usual)
