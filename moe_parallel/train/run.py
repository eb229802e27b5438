"""One rank's training job: check everything, load, train and export."""

import math
import os
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from moe_parallel.adapters.kinds import describe_trainable
from moe_parallel.checkpoint.adapter import open_adapter
from moe_parallel.checkpoint.export import save_pretrained
from moe_parallel.checkpoint.source import read_config, read_tokenizer
from moe_parallel.checkpoint.writer import check_output_dir
from moe_parallel.data.examples import Example, load_examples
from moe_parallel.data.files import SAMPLE
from moe_parallel.data.formats import Encoder
from moe_parallel.data.loader import Loader
from moe_parallel.experts.module import sharded_experts
from moe_parallel.messages import UsageError, notice
from moe_parallel.shard import Prepared, fill
from moe_parallel.train.flops import FlopCounter, peak_flops
from moe_parallel.train.launch import refusing_together
from moe_parallel.train.loop import train
from moe_parallel.train.metrics import Metrics
from moe_parallel.train.model import prepare_model
from moe_parallel.train.optimizer import AdamW, parameter_groups
from moe_parallel.train.options import DEFAULT_DATA, DEFAULT_MODEL, Options
from moe_parallel.train.stability import Stability


def run(options: Options, device: torch.device) -> None:
    now, folder = _agree_on_run(options)
    with refusing_together():
        adapter = open_adapter(options.adapter_name_or_path) if options.adapter_name_or_path else None
        name = options.model_name_or_path or (adapter.base_model() if adapter else DEFAULT_MODEL)
        if dist.get_rank() == 0:
            check_output_dir(folder, options.overwrite_output_dir, [name, options.adapter_name_or_path or name])
        tokenizer, examples = _read_data(options, name, now)
    loader = _make_loader(options, examples)
    steps = options.max_steps or math.ceil(options.num_epochs * loader.steps_per_epoch)
    prepared = prepare_model(options, name, adapter, device)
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
    train(model, optimizer, loader, steps, options, Stability(prepared.compute_dtype == torch.float16), metrics)

    if options.save_model:
        optimizer.state.clear()
        # Not beside the merged model, where transformers would apply the adapter a second time.
        if options.merge_lora:
            save_pretrained(model, folder / "adapter", tokenizer=tokenizer)
        dtype = getattr(torch, options.load_model_dtype)
        save_pretrained(model, folder, merge_lora=options.merge_lora, tokenizer=tokenizer, dtype=dtype)
        notice(f"Saved to {folder}.")


def _agree_on_run(options: Options) -> tuple[datetime, Path]:
    """Rank 0's clock and output folder hold for all."""
    now = datetime.now()
    shared: list[Any] = [now, Path(options.output_dir or f"runs/{now:%Y%m%d-%H%M%S}-{os.getpid()}").expanduser()]
    dist.broadcast_object_list(shared, src=0)
    return shared[0], shared[1]


def _read_data(options: Options, name: str, now: datetime) -> tuple[Any, list[Example]]:
    if options.is_demonstration:
        notice("This run is a demonstration on the bundled sample. Give --data_path to train on your own data.")
    path = SAMPLE if options.is_demonstration else Path(options.data_path or DEFAULT_DATA).expanduser()
    vocab_size = getattr(read_config(name).get_text_config(), "vocab_size", 0)
    tokenizer = read_tokenizer(options.adapter_name_or_path) if options.adapter_name_or_path else None
    tokenizer = read_tokenizer(name) if tokenizer is None else tokenizer
    encoder = Encoder(tokenizer, vocab_size, options.response_template, now)
    return tokenizer, load_examples(path, encoder, options.max_seq_length)


def _make_loader(options: Options, examples: list[Example]) -> Loader:
    # Each node reads its own copy. Copies of different lengths would hang the run.
    summaries: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(summaries, hash(tuple((int(e.input_ids.sum()), e.num_targets) for e in examples)))
    if len(set(summaries)) > 1:
        raise UsageError("The data is not the same on all nodes. Copy one file to each.")
    sizes = options.per_device_train_batch_size, options.gradient_accumulation_steps
    return Loader(examples, *sizes, dist.get_rank(), dist.get_world_size(), options.shuffle, options.seed)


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
