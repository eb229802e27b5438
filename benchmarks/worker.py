"""One rank of one contender. compare.py starts it."""

import contextlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from settings import Settings
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from moe_parallel import Layout, clip_grad_norm_, flags, load_model
from moe_parallel.checkpoint.build import truncate
from moe_parallel.checkpoint.source import read_config
from moe_parallel.data.loader import Step
from moe_parallel.devices import default_compute_dtype
from moe_parallel.parallel.layers import find_layers
from moe_parallel.train.flops import FlopCounter, measure_matmul
from moe_parallel.train.launch import run_rank
from moe_parallel.train.optimizer import AdamW, parameter_groups
from moe_parallel.train.step import train_step

LEARNING_RATE = 1e-5

Contender = tuple[Any, Callable[[Tensor], float]]  # the model, and a function that trains it on a row


def lora_config(settings: Settings) -> Any:
    attention, experts = ["q_proj", "k_proj", "v_proj", "o_proj"], ["experts.gate_up_proj", "experts.down_proj"]
    return (
        LoraConfig(r=16, lora_alpha=16, target_modules=attention, target_parameters=experts) if settings.lora else None
    )


def ours(settings: Settings, dtype: torch.dtype) -> Contender:
    """The step of the training script, with its defaults."""
    name, layout = settings.model_name_or_path, Layout(expert=settings.ranks)
    model = load_model(name, layout, dtype=dtype, num_layers=settings.layers, peft_config=lora_config(settings))
    optimizer = AdamW(parameter_groups(model, 0.01), LEARNING_RATE, (0.9, 0.999), seed=0)
    lengths, targets = [settings.tokens] * settings.ranks, (settings.tokens - 1) * settings.ranks

    def step(row: Tensor) -> float:
        return train_step(model, optimizer, Step([{"input_ids": row, "labels": row}], lengths, targets), 0.0, 1.0)[
            "loss"
        ]

    return model, step


def peer(settings: Settings, dtype: torch.dtype, device: torch.device, checkpointing: bool) -> Contender:
    """transformers' grouped matmul and torch's fused AdamW, under its own expert parallelism and FSDP2.

    That takes no LoRA on experts, so with adapters the peer is PEFT under FSDP2 alone.
    """
    config = read_config(settings.model_name_or_path)
    truncate(config, settings.layers)
    options = {"config": config, "dtype": dtype, "experts_implementation": "grouped_mm"}
    if not settings.lora:
        sizes = {"fsdp_size": settings.ranks, "ep_size": settings.ranks}
        options["distributed_config"] = DistributedConfig(**sizes, ep_implementation="all_to_all")
    model = AutoModelForCausalLM.from_pretrained(settings.model_name_or_path, **options).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    if settings.lora:
        model = get_peft_model(model, lora_config(settings))
        # The run without checkpointing spends memory on speed, so it does not gather its weights twice either.
        for layer in find_layers(model):
            fully_shard(layer, mp_policy=MixedPrecisionPolicy(dtype), reshard_after_forward=checkpointing)
        fully_shard(model, mp_policy=MixedPrecisionPolicy(dtype))
    # A fused update takes tensors of one mesh. torch's own clipping fails on two, so the peer borrows ours.
    by_mesh: dict[Any, list[Tensor]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": group} for group in by_mesh.values()], LEARNING_RATE, fused=True)

    def step(row: Tensor) -> float:
        row = row.to(device)
        loss = model(input_ids=row, labels=row, use_cache=False).loss
        loss.backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss := loss.detach())
        return float(loss) / settings.ranks

    return model, step


def reset_peak_memory(device: torch.device) -> None:
    """So that neither loading nor the measurement of the matmul counts."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def work(device: torch.device) -> None:
    name, folder, settings = sys.argv[1], Path(sys.argv[2]), flags.parse(Settings, sys.argv[3:])
    dtype = (
        default_compute_dtype(device, torch.bfloat16) if settings.dtype == "auto" else getattr(torch, settings.dtype)
    )
    dist.barrier()
    peak_flops = torch.tensor(measure_matmul(device, dtype, seconds=2), device=device)
    dist.all_reduce(peak_flops)
    model, step = ours(settings, dtype) if name == "moe_parallel" else peer(settings, dtype, device, "gradient" in name)
    flops = FlopCounter.of(model).count([settings.tokens] * settings.ranks, (settings.tokens - 1) * settings.ranks)

    reset_peak_memory(device)
    seconds, losses = [], []
    for row in torch.tensor(np.load(folder / "rows.npy"))[:, dist.get_rank(), None].long():
        start = time.perf_counter()
        losses.append(step(row))
        torch.get_device_module(device.type).synchronize()
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    peak_bytes = torch.tensor(peak_memory(device), device=device)
    dist.all_reduce(peak_bytes, dist.ReduceOp.MAX)

    if dist.get_rank() == 0:
        result = {
            "seconds": seconds[settings.warmup_steps :],
            "losses": losses,
            "peak_bytes": int(peak_bytes),
            "flops": flops,
            "peak_flops": float(peak_flops),
            "dtype": str(dtype).removeprefix("torch."),
            "device": torch.cuda.get_device_name()
            if device.type == "cuda"
            else torch.cpu.get_capabilities()["cpu_name"],
        }
        (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    run_rank(work)
