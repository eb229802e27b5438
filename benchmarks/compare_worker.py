"""One rank of one contender. compare.py starts it."""

import gc
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from harness import memory
from harness.contenders import OURS, PADDED, PLAIN_FSDP, UNCHECKPOINTED, Settings
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from moe_parallel import Layout, UsageError, clip_grad_norm_
from moe_parallel.adapters import add_adapters
from moe_parallel.apply import parallelize_model
from moe_parallel.config import DtypePolicy, ParallelConfig
from moe_parallel.data.batching.loader import Loader, collate
from moe_parallel.data.batching.packing import Unpacked
from moe_parallel.data.examples import Example
from moe_parallel.loading import load_pretrained
from moe_parallel.loss.causal_lm import model_inputs
from moe_parallel.models.build import truncate
from moe_parallel.models.layers import find_layers
from moe_parallel.options.data import DEFAULT_LENGTH
from moe_parallel.options.run import Options
from moe_parallel.planner.flops import FlopCounter, peak_flops
from moe_parallel.pretrained.build import build
from moe_parallel.pretrained.files import read_config
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.spec import ModelSpec
from moe_parallel.resolve import resolve
from moe_parallel.state import get_state
from moe_parallel.train.launch.ranks import run_rank
from moe_parallel.train.trainer import Trainer

LEARNING_RATE = 1e-5

Contender = tuple[
    Any, Callable[[list[Example]], float]
]  # the model, and a function that takes a step on all ranks' rows


def lora_config(settings: Settings) -> Any:
    attention, experts = ["q_proj", "k_proj", "v_proj", "o_proj"], ["experts.gate_up_proj", "experts.down_proj"]
    return (
        LoraConfig(r=16, lora_alpha=16, target_modules=attention, target_parameters=experts) if settings.lora else None
    )


def ours(settings: Settings, dtype: torch.dtype, device: torch.device, longest: int, packs: bool) -> Contender:
    """Return our model and the training script's step function, with the script's defaults."""
    accumulation, name = settings.accumulations[0], settings.model_name_or_path
    size = (settings.rows or 1) // accumulation
    stored, adapters = torch.bfloat16 if settings.dtype == "auto" else dtype, lora_config(settings)
    model = build(resolve(ModelSpec(source=Repo(name), dtype=stored, num_layers=settings.layers)))
    if adapters:
        model = add_adapters(model, adapters)
    if not packs:
        mock.patch("moe_parallel.apply.apply_linear_memory_kernels").start()
    config = ParallelConfig(
        layout=Layout(expert=settings.ranks),
        dispatch_chunks=settings.dispatch_chunks,
        torch_compile=settings.torch_compile,
        max_tokens=size * longest,
        max_seqlen=longest,
        gradient_accumulation_steps=accumulation,
        merged_tokens=min(size * max(DEFAULT_LENGTH, longest), size * accumulation * longest) if packs else None,
    )
    parallelize_model(model, config, device)
    trainer = Trainer(load_pretrained(model), Options.of(learning_rate=LEARNING_RATE, seed=0))
    share = dist.get_rank(), settings.ranks

    def step(rows: list[Example]) -> float:
        loader = Loader(Unpacked(rows), size, accumulation, *share, False, 0, packs, trainer.state.merge_up_to)
        return trainer.train_step(next(iter(loader)))["loss"]

    return model, step


def peer(name: str, settings: Settings, dtype: torch.dtype, device: torch.device) -> Contender:
    """Return a peer's model and step function: transformers with torch's fused AdamW.

    The peer runs under transformers' own expert parallelism and FSDP2, or under FSDP2 alone. That expert parallelism
    does not support LoRA on experts, so with adapters the peer is PEFT under FSDP2 alone.
    """
    checkpointing, plain_fsdp = name != UNCHECKPOINTED, settings.lora or name == PLAIN_FSDP
    config = read_config(Repo(settings.model_name_or_path))
    truncate(config, settings.layers)
    experts = "eager" if settings.peer_setting == "eager" else "grouped_mm"
    options = {"config": config, "dtype": dtype, "experts_implementation": experts}
    if not plain_fsdp and settings.ranks > 1:
        if not hasattr(DistributedConfig, "ep_size"):
            raise UsageError("This transformers has no expert parallelism beside FSDP2. Upgrade it for that peer.")
        sizes = {"fsdp_size": settings.ranks, "ep_size": settings.ranks}
        options["distributed_config"] = DistributedConfig(**sizes, ep_implementation="all_to_all")
    model = AutoModelForCausalLM.from_pretrained(settings.model_name_or_path, **options).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    if settings.lora:
        model = get_peft_model(model, lora_config(settings))
    for layer in find_layers(model):
        if settings.peer_setting == "compiled":
            layer.forward = torch.compile(layer.forward)
        if plain_fsdp:
            # The run without checkpointing spends memory on speed, so it does not gather its weights twice either.
            fully_shard(layer, mp_policy=MixedPrecisionPolicy(dtype), reshard_after_forward=checkpointing)
    if plain_fsdp:
        fully_shard(model, mp_policy=MixedPrecisionPolicy(dtype))
    elif settings.ranks == 1:
        model.to(device)
    # A fused update takes tensors of one mesh. torch's own clipping fails on two, so the peer borrows ours.
    by_mesh: dict[Any, list[Tensor]] = {}
    for parameter in model.parameters():
        if parameter.requires_grad:
            by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": group} for group in by_mesh.values()], LEARNING_RATE, fused=True)

    def step(rows: list[Example]) -> float:
        # Padding is on the right, so the peer needs no mask, and its attention takes the causal fast path.
        mine, size = rows[dist.get_rank() :: settings.ranks], (settings.rows or 1) // settings.accumulations[0]
        targets, loss = sum(row.num_targets for row in rows) / settings.ranks, torch.zeros((), device=device)
        for first in range(0, len(mine), size):
            if isinstance(model, FSDPModule):  # as under accelerate, it reduces the gradients once a step
                model.set_requires_gradient_sync(first + size == len(mine))
            batch = {key: value.to(device) for key, value in model_inputs(collate(mine[first : first + size])).items()}
            share = model(**batch, num_items_in_batch=targets, use_cache=False).loss
            share.backward()
            loss += share.detach()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss)
        return float(loss) / settings.ranks

    return model, step


def work(device: torch.device) -> None:
    name, folder = sys.argv[1], Path(sys.argv[2])
    settings = Settings(**json.loads((folder / "settings.json").read_text()))
    rows = [Example(np.array(ids), np.array(labels)) for ids, labels in json.loads((folder / "rows.json").read_text())]
    dtype = (
        DtypePolicy().resolve(torch.bfloat16, device) if settings.dtype == "auto" else getattr(torch, settings.dtype)
    )
    peak = peak_flops(device, dtype)
    longest = max(map(len, rows))
    if name in (OURS, PADDED):
        model, step = ours(settings, dtype, device, longest, packs=name == OURS)
    else:
        model, step = peer(name, settings, dtype, device)
    flops = FlopCounter.of(model).count(list(map(len, rows)), sum(row.num_targets for row in rows))

    sent, all_to_all = torch.zeros(3, dtype=torch.float64), dist.all_to_all_single  # calls, bytes, and between nodes

    def counting(room: Tensor, rows: Tensor, received: list[int], splits: list[int], group: Any, **options: Any) -> Any:
        own, per_node = dist.get_rank(), settings.ranks // settings.nodes
        to = dict(zip(dist.get_process_group_ranks(group), splits, strict=True))
        far = sum(count for rank, count in to.items() if rank // per_node != own // per_node)
        row_bytes = rows.shape[1] * rows.itemsize
        sent.add_(torch.tensor([1 / settings.ranks, (len(rows) - to[own]) * row_bytes, far * row_bytes]))
        return all_to_all(room, rows, received, splits, group, **options)

    mock.patch("moe_parallel.experts.all_to_all.dist", SimpleNamespace(all_to_all_single=counting)).start()
    gc.freeze()
    speeds, losses, size = [], [], settings.ranks * (settings.rows or 1)
    for first in range(0, len(rows), size):
        if first == settings.warmup_steps * size:
            memory.reset_peak(device)  # so that neither loading nor the warm-up counts
        start = time.perf_counter()
        losses.append(step(rows[first : first + size]))
        torch.get_device_module(device.type).synchronize()
        dist.barrier()
        speeds.append(sum(map(len, rows[first : first + size])) / (time.perf_counter() - start))
    gc.unfreeze()
    peak_bytes = torch.tensor(memory.peak(device), device=device)
    dist.all_reduce(sent := sent.to(device))
    dist.all_reduce(peak_bytes, dist.ReduceOp.MAX)

    if dist.get_rank() == 0:
        result = {
            "speeds": speeds[settings.warmup_steps :],
            "losses": losses,
            **dict(zip(("all_to_alls", "sent_bytes", "network_bytes"), (sent / len(losses)).tolist(), strict=True)),
            "chunks": get_state(model).config.dispatch_chunks,
            "peak_bytes": int(peak_bytes),
            "flops_per_token": flops / sum(map(len, rows)),
            "peak_flops": peak,
            "dtype": str(dtype).removeprefix("torch."),
            "device": torch.cuda.get_device_name()
            if device.type == "cuda"
            else torch.cpu.get_capabilities()["cpu_name"],
        }
        (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    run_rank(work)
