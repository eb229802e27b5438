"""`moe-parallel verify`: real steps on the user's own ranks, beside plain transformers and PEFT on rank 0.

The reference reads the model's files itself for the first step. After each update it takes our weights, so that the two
are compared at the same point, and rounding does not add up.
"""

import contextlib
import dataclasses
import itertools
import math
import shutil
import signal
import sys
import tempfile
from collections import ChainMap
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PretrainedConfig

from moe_parallel.checkpoint.state import load_checkpoint, save_checkpoint
from moe_parallel.data.batching.loader import Loader, Step
from moe_parallel.data.batching.packing import BestFit, Unpacked
from moe_parallel.data.examples import IGNORE, Example
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.gather import Gatherer
from moe_parallel.distributed.layout import as_flags
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.distributed.shards import local
from moe_parallel.errors import UsageError, logger, spelled_as
from moe_parallel.experts.module import sharded_experts
from moe_parallel.export.save import save_pretrained
from moe_parallel.files.model_folder import check_output_dir
from moe_parallel.loading import load_pretrained
from moe_parallel.lora.formats import stored_names, to_peft
from moe_parallel.models.adapted import is_adapted
from moe_parallel.models.build import auto_class, can_load_truncated
from moe_parallel.models.layers import find_layers, find_towers
from moe_parallel.models.packing.apply import packing_unsupported_reason
from moe_parallel.models.packing.sharing import sharing_of, why_not_shared
from moe_parallel.models.shrink import layers_needed, shrunk
from moe_parallel.models.wrappers import Model, is_remote, unwrap
from moe_parallel.optim.adamw import AdamW
from moe_parallel.options.data import DataOptions
from moe_parallel.options.optim import BatchOptions
from moe_parallel.options.parallel import parallel_config
from moe_parallel.options.run import Options
from moe_parallel.pretrained.adapter import open_adapter
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.spec import ModelSpec
from moe_parallel.routing.record import Recording, record_routing
from moe_parallel.state import get_state
from moe_parallel.train.data.batching import make_loaders, training_sequences
from moe_parallel.train.data.reader import Data, read_data
from moe_parallel.train.launch.same_run import agree_on_options
from moe_parallel.train.model.sharding import may_merge, shard_for_run
from moe_parallel.train.model.trainable import for_data, resolve_run
from moe_parallel.train.output.folder import check_shared
from moe_parallel.train.trainer import Trainer
from moe_parallel.verify.judge import Judge, Verdict

_LONGEST_RANDOM_EXAMPLE = 48
_FLOAT16_SCALE = 256.0


@spelled_as("flags")
def verify(options: Options, device: torch.device, shrink: bool, steps: int) -> list[Verdict]:
    """Compare real steps with plain transformers, and return the verdicts.

    All ranks call it, and get the same verdicts. Its files go into a temporary folder, which it removes.
    """
    as_in_training = agree_on_options(options)
    if options.lora.adapter_name_or_path is None:  # data.json decides what trains, but is not read
        options = options.changed(use_lora=as_in_training.lora.scope)
    parent = Path(options.output.output_dir or tempfile.gettempdir()).expanduser()
    with raise_on_all_ranks():
        scratch = _make_scratch(parent) if dist.get_rank() == 0 else None
    scratch = gather_objects(scratch)[0]
    # That is how the launcher ends this rank when another fails.
    before = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        check_shared(scratch, required=True)
        return _verify(options, device, shrink, steps, scratch)
    finally:
        signal.signal(signal.SIGTERM, before)
        if dist.get_rank() == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def save_random_model(config: PretrainedConfig, folder: Path, dtype: torch.dtype) -> None:
    torch.manual_seed(0)
    for part in (config, config.get_text_config()):
        part.initializer_range = 0.8 / math.sqrt(config.get_text_config().hidden_size)
    model = auto_class(config, whole=True).from_config(config, dtype=dtype, trust_remote_code=is_remote(config))
    with torch.no_grad():
        # Norms, biases and some routers start as constants, which a loader that skipped them would match.
        for tensor in model.state_dict().values():
            if tensor.is_floating_point() and (tensor == tensor.flatten()[0]).all():
                tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder)


def _make_scratch(parent: Path) -> Path:
    check_output_dir(parent, True, [])
    parent.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="verify-", dir=parent))


def _verify(options: Options, device: torch.device, shrink: bool, steps: int, scratch: Path) -> list[Verdict]:
    routers = options.routers
    if options.lora.lora_dropout or routers.router_aux_loss_coef:
        logger.info(
            "Dropout and the auxiliary loss depend on how a step is split into micro-batches, so they are off for the "
            "comparison."
        )
    if routers.router_z_loss_coef or routers.router_bias_update_rate:
        logger.info("transformers has no z-loss and no router bias update, so they are off for the comparison.")
    trainable = resolve_run(options)  # on the class that the training would have
    options = options.changed(router_aux_loss_coef=0, router_z_loss_coef=0, router_bias_update_rate=0)
    if shrink and (trainable.spec.adapter or options.data.data_path or options.data.tokenizer.adds_tokens):
        raise UsageError(
            "--shrink makes a model with other sizes and tokens. Leave out the adapter, the data and any new tokens."
        )
    spec = _shrunk(trainable.spec, scratch / "model") if shrink else _with_few_layers(trainable.spec)
    trainable = dataclasses.replace(trainable, spec=spec, routers=options.routers)

    # With no count of tokens, "auto" is "selective" and weights are gathered anew, as in a large run.
    config, mode = parallel_config(options), options.kernels.activation_checkpointing.replace("auto", "selective")
    data = read_data(options.data, spec, datetime.now(), device, options.evaluates) if options.data.data_path else None
    trainable = for_data(trainable, data, config) if data else trainable
    model, adapter = shard_for_run(trainable, config, device), trainable.spec.adapter
    layout = as_flags(get_state(model).layout)
    logger.info(f"Verifying {len(find_layers(model))} layers with {layout}, activation checkpointing {mode}.")
    judge = None
    with raise_on_all_ranks():
        if dist.get_rank() == 0:
            judge = Judge(
                model, options.lora, options.kernels.tf32, adapter, scratch / "adapter", data.images if data else None
            )
    if adapter is None and is_adapted(model):
        adapter = open_adapter(str(scratch / "adapter"))
    trainer = Trainer(_without_noise(load_pretrained(model, adapter)), options)
    merges = options.batches.merge_micro_batches and may_merge(model, options.routers)
    loader = _make_loader(options.data, options.batches, model, data, steps, merges)
    if options.layout.balance_experts and trainer.balancer.ranks > 1 and not config.layout.split_experts:
        trainer.balancer.measure(itertools.islice(loader, steps))
    _compare_steps(trainer, judge, loader, steps, options.kernels.tf32)

    lost = max(gather_objects(_lost_in_a_checkpoint(model, trainer.optimizer, scratch / "checkpoint")))
    # The reference has the class that was trained.
    is_text_only = is_adapted(model) and not find_towers(model)
    save_pretrained(model, scratch / "export", text_only_adapter=is_text_only)
    verdicts = [*judge.verdicts(), Verdict("checkpoint", lost, 0), judge.export(scratch / "export")] if judge else []
    if options.export.merge_lora:
        merge_base = options.export.form.merge_base
        save_pretrained(model, scratch / "merged", merge_lora=True, merge_base=merge_base, dtype=torch.float32)
        verdicts += [judge.merged(scratch / "merged", merge_base)] if judge else []
    return gather_objects(verdicts)[0]


def _shrunk(spec: ModelSpec, folder: Path) -> ModelSpec:
    """Write a narrow model of the same kind with random weights, and return its spec."""
    assert spec.dtype is not None
    if dist.get_rank() == 0:
        save_random_model(shrunk(spec.read_config()), folder, spec.dtype)
    dist.barrier()
    return dataclasses.replace(spec, source=Repo(str(folder)), config_overrides={})


def _with_few_layers(spec: ModelSpec) -> ModelSpec:
    """Keep only as many layers as it takes to have one of each kind, where the model can be loaded so."""
    if spec.num_layers or spec.adapter or not can_load_truncated(config := spec.read_config()):
        return spec
    return dataclasses.replace(spec, num_layers=layers_needed(config))


def _compare_steps(trainer: Trainer, judge: Judge | None, loader: Loader, steps: int, tf32: bool) -> None:
    """Run the trainer's own steps, and pass their gradients and the updated weights to the judge on rank 0."""
    model, balancer = trainer.model, trainer.balancer
    if trainer.loss_scaler.scales_loss:
        trainer.loss_scaler.scale = _FLOAT16_SCALE
    scale, grads = trainer.loss_scaler.scale, {}

    def gather_gradients(*call: Any) -> None:
        with balancer.original_order():
            grads.update({key: grad / scale for key, grad in _gathered(model, gradients=True).items()})

    with trainer.optimizer.register_step_pre_hook(gather_gradients):
        for step in itertools.islice(loader, steps):
            recorder = record_routing(model) if sharded_experts(model) else contextlib.nullcontext()
            with _tf32(tf32 and trainer.state.device.type == "cuda"), recorder as recording:
                metrics = trainer.train_step(step)
            choices = _choices_of(step, recording) if recording else None
            if judge:
                ours = {"loss": metrics["loss"], "norm": metrics["grad_norm"], "grads": grads}
                judge.step(ours, step.examples, scale, choices)
            grads.clear()
            with balancer.original_order():
                weights = _gathered(model, gradients=False)
            if judge:
                judge.take_weights(weights)
    balancer.restore()


def _choices_of(step: Step, recording: Recording) -> list[Tensor]:
    """Return the experts that were chosen for each example of the step, from whichever rank ran that example.

    The recording also has padding and the fillers of empty micro-batches, so examples are matched by their tokens.
    """
    recorded, own = zip(recording.input_ids, recording.choices, strict=True), {}
    for place in step.own:
        tokens = step.examples[place].input_ids.tolist()
        own[place] = next(choices for ids, choices in recorded if ids[: len(tokens)] == tokens)
    of_all = ChainMap(*gather_objects(own))
    return [of_all[place] for place in range(len(step.examples))]


@contextlib.contextmanager
def _tf32(wanted: bool) -> Iterator[None]:
    """Allow TF32 matmuls in this block if `wanted`, so that they apply to our steps and not to the reference's."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if wanted else before)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _without_noise(model: Model) -> Model:
    """Turn off dropout and router noise. The layers stay in training mode, for recomputation and compilation."""
    model.eval()
    for layer in find_layers(model):
        layer.training = True
    return model


def _make_loader(
    options: DataOptions, batches: BatchOptions, model: Model, data: Data | None, steps: int, merges: bool
) -> Loader:
    """Return the training's loader of the user's data, or without data a loader of random examples and trees."""
    batch_size, accumulation = batches.per_device_train_batch_size, batches.gradient_accumulation_steps
    unpackable = packing_unsupported_reason(unwrap(model))
    merge_up_to = batch_size * options.sequence_length if merges else None
    if data:
        return make_loaders(data, training_sequences(data), batches, model, merge_up_to)[0]
    dp_rank, dp_size = get_state(model).layout.batch_share(dist.get_rank(), dist.get_world_size())
    draw, examples = np.random.default_rng(options.seed), list[Example]()
    longest = min(options.sequence_length, _LONGEST_RANDOM_EXAMPLE)
    for _ in range(steps * batch_size * accumulation * dp_size * (2 if options.packing else 1)):
        ids = draw.integers(2, model.config.get_text_config().vocab_size, draw.integers(longest // 2 + 1, longest + 1))
        example = Example(ids, np.where(np.arange(len(ids)) < draw.integers(len(ids) // 2), IGNORE, ids))
        if len(examples) % 2 and options.share_prefixes:  # a tree, whose other path has a different last third
            other = np.r_[ids[: 2 * len(ids) // 3], ids[::-1][1 : len(ids) // 3]]
            example = Example.of_paths([Example(other, other), example])
        examples.append(example)
    packs = options.packs == "bfd" and not unpackable
    sequences = BestFit(examples, np.array(list(map(len, examples))), 2 * longest) if packs else Unpacked(examples)
    return Loader(
        sequences,
        batch_size,
        accumulation,
        dp_rank,
        dp_size,
        shuffle=False,
        seed=0,
        flat=not unpackable,
        merge_up_to=merge_up_to,
        sharing=sharing_of(unwrap(model)) if options.share_prefixes and not why_not_shared(unwrap(model)) else None,
    )


def _gathered(model: Model, gradients: bool) -> dict[str, Tensor]:
    """Return the trainable weights or their gradients, unsharded on rank 0, with the reference's names and layout."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    names = stored_names(model) if is_adapted(model) else {name: name for name in trained}
    tensors = {key: trained[name] for key, name in names.items() if name in trained}
    if gradients:
        tensors = {key: torch.zeros_like(p) if p.grad is None else p.grad for key, p in tensors.items()}
    gatherer = Gatherer(tensors)
    return {key: to_peft(key, gatherer.fetch(key, dtype=torch.float32)) for key in tensors}


@torch.no_grad()
def _lost_in_a_checkpoint(model: Model, optimizer: AdamW, path: Path) -> float:
    """Return the largest change in this rank's weights and moments after they are saved, wiped and loaded."""

    def held() -> list[Tensor]:
        states = optimizer.state.items()
        tensors = (tensor for p, state in states for tensor in (p, *state.values()) if isinstance(tensor, Tensor))
        return [local(tensor) for tensor in tensors if local(tensor).numel()]

    save_checkpoint(model, path, optimizer=optimizer)
    before = [tensor.to("cpu", copy=True) for tensor in held()]
    for tensor in held():
        tensor.fill_(1)
    load_checkpoint(model, path, optimizer=optimizer)
    changes = ((old.float() - new.cpu()).abs().nan_to_num(1).max() for old, new in zip(before, held(), strict=True))
    return float(max(changes, default=0))
