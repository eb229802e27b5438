"""One rank's training job: check everything, load, train and export."""

import math
import os
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from moe_parallel.adapters.kinds import describe_trainable
from moe_parallel.checkpoint.export import save_pretrained
from moe_parallel.checkpoint.wrapped import unwrap
from moe_parallel.checkpoint.writer import check_output_dir
from moe_parallel.data.loader import Loader
from moe_parallel.data.packing import Rows
from moe_parallel.experts.module import sharded_experts
from moe_parallel.messages import UsageError, notice
from moe_parallel.parallel.packed import packing_obstacle
from moe_parallel.shard import Prepared, fill
from moe_parallel.train.data import Data, read_data, training_rows, whole_rows
from moe_parallel.train.flops import FlopCounter, peak_flops
from moe_parallel.train.launch import refusing_together
from moe_parallel.train.loop import train
from moe_parallel.train.metrics import Metrics
from moe_parallel.train.model import name_model, prepare_model
from moe_parallel.train.optimizer import AdamW, parameter_groups
from moe_parallel.train.options import Options
from moe_parallel.train.stability import Stability


def run(options: Options, device: torch.device) -> None:
    now, folder = _agree_on_run(options)
    with refusing_together():
        name, adapter = name_model(options)
        if dist.get_rank() == 0:
            check_output_dir(folder, options.overwrite_output_dir, [name, options.adapter_name_or_path or name])
    data = read_data(options, name, now, device)
    prepared = prepare_model(options, name, adapter, device)
    loader, held_out = _make_loaders(options, data, unwrap(prepared.model))
    steps = options.max_steps or math.ceil(options.num_epochs * loader.steps_per_epoch)
    groups = parameter_groups(prepared.model, options.weight_decay, options.learning_rates)
    _announce(options, prepared, loader, steps)

    model = fill(prepared, adapter)
    optimizer = AdamW(groups, options.peak_learning_rate, options.betas, options.seed)
    # Ranks see different rows, so they get different dropout and router noise.
    torch.manual_seed(options.seed + dist.get_rank())
    if options.tf32 and device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    if dist.get_rank() == 0:
        folder.mkdir(parents=True, exist_ok=True)
    peak = peak_flops(device, prepared.compute_dtype)
    metrics = Metrics(folder / "metrics.jsonl", steps, FlopCounter.of(model), peak, device)
    train(
        model, optimizer, loader, held_out, steps, options, Stability(prepared.compute_dtype == torch.float16), metrics
    )

    if options.save_model:
        optimizer.state.clear()
        if options.eos_token:
            _stop_at(unwrap(model), data.tokenizer.eos_token_id)
        # Not beside the merged model, where transformers would apply the adapter a second time.
        if options.merge_lora:
            save_pretrained(model, folder / "adapter", tokenizer=data.tokenizer)
        dtype = getattr(torch, options.load_model_dtype)
        save_pretrained(model, folder, merge_lora=options.merge_lora, tokenizer=data.tokenizer, dtype=dtype)
        notice(f"Saved to {folder}.")


def _agree_on_run(options: Options) -> tuple[datetime, Path]:
    """Rank 0's clock and output folder hold for all."""
    now = datetime.now()
    shared: list[Any] = [now, Path(options.output_dir or f"runs/{now:%Y%m%d-%H%M%S}-{os.getpid()}").expanduser()]
    dist.broadcast_object_list(shared, src=0)
    return shared[0], shared[1]


def _make_loaders(options: Options, data: Data, model: Any) -> tuple[Loader, Loader | None]:
    obstacle = packing_obstacle(model)
    if obstacle and options.packs == "bfd":
        raise UsageError(
            f"The model {obstacle}, so it cannot isolate the examples of a packed row. "
            "Leave --packing out, or use --packing_strategy wrapped, which does not isolate them."
        )
    if obstacle and options.per_device_train_batch_size > 1 and not options.packing:
        notice(f"The model {obstacle}, so a micro-batch is padded and not flattened into one row.")

    def loader(rows: Rows, accumulation: int, shuffle: bool) -> Loader:
        sizes = options.per_device_train_batch_size, accumulation, dist.get_rank(), dist.get_world_size()
        return Loader(rows, *sizes, shuffle, options.seed, flat=not obstacle)

    rows = training_rows(data.training, options)
    if options.packing:
        share = data.training.lengths.sum() / (len(rows) * options.max_seq_length)
        notice(
            f"Packing with {options.packs}: {len(rows):,} rows of {options.max_seq_length:,} tokens, {share:.1%} full."
        )
    training = loader(rows, options.gradient_accumulation_steps, options.shuffle)
    if data.evaluation is None:
        return training, None
    capacity = options.max_seq_length if options.packing and not obstacle else None
    return training, loader(whole_rows(data.evaluation, capacity), 1, shuffle=False)


def _stop_at(model: Any, token: int) -> None:
    """Generation from the export must stop at the end token that was trained."""
    if config := getattr(model, "generation_config", None):
        others = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        config.eos_token_id = [token, *(other for other in others if other not in (None, token))]


def _announce(options: Options, prepared: Prepared, loader: Loader, steps: int) -> None:
    model, layout = prepared.model, prepared.layout
    computed = str(prepared.compute_dtype).removeprefix("torch.")
    slow = prepared.compute_dtype.itemsize > getattr(torch, options.load_model_dtype).itemsize
    notice(
        f"Model: {prepared.source} in {options.load_model_dtype}, computed in {computed}"
        + (f", because this device has no {options.load_model_dtype} instructions." if slow else ".")
    )
    experts = sharded_experts(model)
    notice(
        f"Layout: {dist.get_world_size()} {prepared.device.type} ranks, replicate degree {layout.replicate}"
        + (f", expert degree {layout.expert}, experts on {experts[0].backend}." if experts else ", FSDP2 alone.")
    )
    notice(f"Trained{' as LoRA adapters' if options.trains_adapters else ''}: {describe_trainable(model)}.")
    notice(f"Steps: {steps:,} of {loader.global_batch_size:,} rows.")
