"""One rank's training job: check everything, load, train and export."""

import math
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from moe_parallel.checkpoint.export import save_pretrained
from moe_parallel.checkpoint.source import read_config, read_tokenizer
from moe_parallel.data.examples import load_examples
from moe_parallel.data.files import SAMPLE
from moe_parallel.data.formats import Encoder
from moe_parallel.data.loader import Loader
from moe_parallel.devices import default_compute_dtype, has_instructions
from moe_parallel.experts.find import find_experts
from moe_parallel.experts.module import sharded_experts
from moe_parallel.layout import Layout
from moe_parallel.messages import UsageError, notice
from moe_parallel.parallel.memory import require_memory
from moe_parallel.shard import Prepared, fill, prepare_model
from moe_parallel.train.flops import FlopCounter, peak_flops
from moe_parallel.train.loop import train
from moe_parallel.train.metrics import Metrics
from moe_parallel.train.optimizer import AdamW, parameter_groups
from moe_parallel.train.options import Options
from moe_parallel.train.output import check_output_dir, new_run_folder
from moe_parallel.train.stability import Stability


def run(options: Options, device: torch.device) -> None:
    now, folder = _agree_on_run(options)
    tokenizer, loader = _load_data(options, now)
    prepared = _prepare(options, device)
    steps = options.max_steps or math.ceil(options.num_epochs * loader.steps_per_epoch)
    _announce(options, prepared, loader, steps)

    model = fill(prepared)
    groups = parameter_groups(model, options.weight_decay)
    optimizer = AdamW(groups, options.learning_rate, options.betas, options.seed)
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
        save_pretrained(model, folder, tokenizer=tokenizer, dtype=getattr(torch, options.load_model_dtype))
        notice(f"Saved to {folder}.")


def _agree_on_run(options: Options) -> tuple[datetime, Path]:
    """Rank 0's clock and output folder hold for all."""
    now = datetime.now()
    shared: list[Any] = [now, Path(options.output_dir or new_run_folder(now)).expanduser()]
    if dist.get_rank() == 0:
        check_output_dir(shared[1], options.overwrite_output_dir, [options.model_name_or_path])
    dist.broadcast_object_list(shared, src=0)
    return shared[0], shared[1]


def _load_data(options: Options, now: datetime) -> tuple[Any, Loader]:
    path = Path(options.data_path or "data.json").expanduser()
    if options.data_path is None and not path.exists():
        notice("This run is a demonstration on the bundled sample. Give --data_path to train on your own data.")
        path = SAMPLE
    config = read_config(options.model_name_or_path).get_text_config()
    tokenizer = read_tokenizer(options.model_name_or_path)
    encoder = Encoder(tokenizer, getattr(config, "vocab_size", 0), options.response_template, now)
    examples = load_examples(path, encoder, options.max_seq_length)

    # Each node reads its own copy. Copies of different lengths would hang the run.
    summaries: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(summaries, hash(tuple((int(e.input_ids.sum()), e.num_targets) for e in examples)))
    if len(set(summaries)) > 1:
        raise UsageError(f"{path} is not the same on all nodes. Copy one file to each.")
    sizes = options.per_device_train_batch_size, options.gradient_accumulation_steps
    return tokenizer, Loader(examples, *sizes, dist.get_rank(), dist.get_world_size(), options.shuffle, options.seed)


def _prepare(options: Options, device: torch.device) -> Prepared:
    dtype = getattr(torch, options.load_model_dtype)
    compute_dtype = default_compute_dtype(device, dtype)
    mixes = options.mixed_precision in ("auto", True) and has_instructions(device, torch.bfloat16)
    if options.mixed_precision == "bf16" or (mixes and dtype == torch.float32):
        compute_dtype = torch.bfloat16
    prepared = prepare_model(
        options.model_name_or_path,
        Layout(expert=options.expert_degree, replicate=options.replicate_degree),
        dtype=dtype,
        compute_dtype=compute_dtype,
        attn_implementation=options.attn_implementation,
        num_layers=options.num_layers,
        experts_backend=options.experts_backend,
        activation_checkpointing=options.activation_checkpointing,
        device=device,
    )
    if options.router_aux_loss_coef and not find_experts(prepared.model):
        raise UsageError("--router_aux_loss_coef is set, but the model has no routers. Leave it out.")
    remedies = {
        "--load_model_dtype bfloat16": dtype != torch.bfloat16,
        "--replicate_degree 1": options.replicate_degree > 1,
        "--truncate_model_for_debug": True,
    }
    require_memory(prepared.model, device, compute_dtype, [flag for flag, helps in remedies.items() if helps])
    return prepared


def _announce(options: Options, prepared: Prepared, loader: Loader, steps: int) -> None:
    model, layout = prepared.model, prepared.layout
    computed = str(prepared.compute_dtype).removeprefix("torch.")
    slow = prepared.compute_dtype.itemsize > getattr(torch, options.load_model_dtype).itemsize
    notice(
        f"Model: {options.model_name_or_path}, {sum(p.numel() for p in model.parameters()):,} parameters in "
        f"{options.load_model_dtype}, computed in {computed}"
        + (f", because this device has no {options.load_model_dtype} instructions." if slow else ".")
    )
    experts = sharded_experts(model)
    notice(
        f"Layout: {dist.get_world_size()} {prepared.device.type} ranks, replicate degree {layout.replicate}"
        + (f", expert degree {layout.expert}, experts on {experts[0].backend}." if experts else ", FSDP2 alone.")
    )
    notice(f"Training: {steps:,} steps of {loader.global_batch_size:,} rows.")
