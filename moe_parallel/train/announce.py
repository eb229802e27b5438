"""What a run says of itself before it loads its weights."""

import torch
import torch.distributed as dist

from moe_parallel.apply import Prepared
from moe_parallel.data.loader import Loader
from moe_parallel.distributed.layout import as_flags
from moe_parallel.errors import notice
from moe_parallel.experts.module import sharded_experts
from moe_parallel.lora.kinds import describe_trainable
from moe_parallel.planner.memory_plan import GIB
from moe_parallel.train.launch import LESS_MEMORY
from moe_parallel.train.options import Options


def announce(options: Options, prepared: Prepared, loader: Loader, steps: int) -> None:
    model, layout = prepared.model, prepared.layout
    computed = str(prepared.compute_dtype).removeprefix("torch.")
    slow = prepared.compute_dtype.itemsize > getattr(torch, options.load_model_dtype).itemsize
    notice(
        f"Model: {prepared.source} in {options.load_model_dtype}, computed in {computed}"
        + (f", because this device has no {options.load_model_dtype} instructions." if slow else ".")
    )
    experts = sharded_experts(model)
    notice(
        f"Layout: {dist.get_world_size()} {prepared.device.type} ranks, {as_flags(layout)}"
        + (f", experts on {experts[0].backend}." if experts else ", no sharded experts.")
    )
    choice = prepared.choice
    layers = "one graph" if options.fsdp_mode == "graph" else "compiled" if options.torch_compile else "eager"
    assert choice.memory is not None
    notice(
        f"Activation checkpointing: {choice.recompute}, so a rank needs about {choice.memory.peak / GIB:.1f} GiB "
        f"of its {choice.usable / GIB:.1f}. Layers are {layers}"
        + (", and stay gathered through a step." if choice.stays_gathered else ".")
    )
    if not choice.memory.fits(choice.usable):
        verdict = "will not" if choice.memory.peak > choice.usable else "may not"
        notice(f"warning: that {verdict} fit. {LESS_MEMORY} moe-parallel plan lists the layouts that do.")
    notice(f"Trained{' as LoRA adapters' if options.trains_adapters else ''}: {describe_trainable(model)}.")
    notice(f"Steps: {steps:,} of {loader.global_batch_size:,} rows.")
