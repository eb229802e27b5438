"""One rank's training job: check everything, load, train and export."""

import atexit
import gc
import glob
import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from moe_parallel.apply import fill
from moe_parallel.checkpoint.finite import non_finite
from moe_parallel.checkpoint.hf.export import save_pretrained
from moe_parallel.checkpoint.output_dir import ADAPTER_FOLDER, replacing_model
from moe_parallel.checkpoint.resume.state import restore
from moe_parallel.data.loader import Loader
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.layout import as_flags, ranks_of_one_seed
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError, notice
from moe_parallel.lora.formats import Adapter
from moe_parallel.models.attention import packing_unsupported_reason
from moe_parallel.models.wrappers import unwrap
from moe_parallel.optim.adamw import AdamW
from moe_parallel.optim.groups import parameter_groups
from moe_parallel.optim.loss_scaler import LossScaler
from moe_parallel.planner.flops import FlopCounter, peak_flops
from moe_parallel.run_files import METRICS
from moe_parallel.train.announce import announce
from moe_parallel.train.checkpointer import Checkpointer, stop_requests
from moe_parallel.train.data import longest_example, make_loaders, most_tokens, read_data
from moe_parallel.train.expert_balancer import ExpertBalancer
from moe_parallel.train.launch import set_timeout
from moe_parallel.train.metrics.expert_load import ExpertLoad
from moe_parallel.train.metrics.meters import Meters
from moe_parallel.train.metrics.reports import Reports, check_reports, profiling
from moe_parallel.train.model import name_model, shard_for_run, speed_of
from moe_parallel.train.options import Options
from moe_parallel.train.output import OutputFolder, check_shared, checkpoints
from moe_parallel.train.restarts import launch_name
from moe_parallel.train.resume import Resume, check_same_run, find_checkpoint, identity
from moe_parallel.train.same_run import agree_on_options, require_same_source
from moe_parallel.train.trainer import Trainer


def run(options: Options, device: torch.device, config_files: Sequence[str] = ()) -> None:
    """`config_files` are those that the options were read from."""
    options = agree_on_options(options)
    now, folder = _agree_on_run(options)
    held, launches = None, set(gather_objects(launch_name())) - {""}
    try:
        with raise_on_all_ranks():
            name, adapter = name_model(options)
            check_reports(options)
            speed_of(options)
            if dist.get_rank() == 0:
                held = OutputFolder(folder, options, [*config_files, *_paths_read(options, name)], launches)
                held.check(options.named_checkpoint)
        require_same_source(options, name, adapter)
        resume = _find_resume(options, folder, held)
        now = datetime.fromisoformat(resume.saved["started"]) if resume.stored else now
        _train(options, device, name, adapter, now, folder, held, resume)
    finally:
        if held:
            held.release()


def _train(
    options: Options,
    device: torch.device,
    name: str,
    adapter: Adapter | None,
    now: datetime,
    folder: Path,
    held: OutputFolder | None,
    resume: Resume,
) -> None:
    data = read_data(options, name, now, device)
    prepared = shard_for_run(options, name, adapter, device, most_tokens(options, data), longest_example(options, data))
    loader, held_out = make_loaders(options, data, packing_unsupported_reason(unwrap(prepared.model)))
    groups = parameter_groups(prepared.model, options.weight_decay, options.learning_rates)
    this_run = identity(options, prepared.model, data.digest, loader.global_batch_size)
    with raise_on_all_ranks():
        progress, unfit = check_same_run(resume, this_run, prepared.model, name, data, loader, options)
        if held and resume.stored:
            held.check_later(resume.stored.path, progress.step, resume.damaged)
    by_epochs = math.ceil(options.num_epochs * loader.steps_per_epoch) - loader.steps_before(
        progress.epoch, progress.row
    )
    steps = options.max_steps or progress.step + by_epochs
    with raise_on_all_ranks():
        if held:
            held.check_room(progress.step, steps, resume.damaged)
    announce(options, prepared, loader, steps)

    model = fill(prepared, adapter)
    if options.eos_token:
        _stop_at(unwrap(model), data.tokenizer.eos_token_id)
    optimizer = AdamW(groups, options.peak_learning_rate, options.betas, options.seed)
    loss_scaler = LossScaler(prepared.compute_dtype == torch.float16)
    torch.manual_seed(options.seed + dist.get_rank() // ranks_of_one_seed(prepared.layout))
    if resume.stored:
        restore(model, resume.stored, optimizer, hyperparameters=False, skipped=unfit)
        with raise_on_all_ranks():
            if non_finite({name: weight for name, weight in model.named_parameters() if weight.requires_grad}):
                raise UsageError(f"{resume.stored.path} has weights that are not finite. Name an earlier checkpoint.")
        loss_scaler.restore(resume.saved["stability"])
        notice(f"Resumed from {resume.stored.path}, after step {progress.step:,}.")
    if options.tf32 and device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    with raise_on_all_ranks():
        if held:
            held.start(resume.stored.path if resume.stored else None, progress.step, resume.damaged)
    balancer = _balance(options, model, optimizer, loader, resume)
    placement = {"ranks": balancer.ranks, "owners": balancer.owners}
    set_timeout(model, options.ddp_timeout)

    def describe() -> dict[str, Any]:
        parts = {"progress": asdict(progress), "stability": asdict(loss_scaler), "options": asdict(options)}
        order = loader.fingerprint(progress.epoch, progress.row)
        return {
            "started": now.isoformat(),
            "identity": this_run,
            "order": order,
            "placement": placement,
            **parts,
            "data_inputs": data.inputs,
        }

    about = f"{name} on {dist.get_world_size()} ranks, {as_flags(prepared.layout)}"
    history = resume.stored.path / "run" / METRICS if resume.stored else None
    with raise_on_all_ranks():
        reports = Reports(options, folder, history, about, device)
    meters = Meters(
        FlopCounter.of(model), peak_flops(device, prepared.compute_dtype), ExpertLoad(model, device), device
    )
    training = Trainer(options, model, optimizer, loader, held_out, steps, progress, loss_scaler, balancer, device)
    # What has been loaded lives on, and each full collection would pause to visit it.
    gc.freeze()
    atexit.register(gc.unfreeze)
    with stop_requests() as stop_request:  # one that comes during the export lets it finish
        with (
            reports.progress_bar(progress.step, steps),
            profiling(options.profile, folder, steps - progress.step) as tick,
        ):
            training.run(
                meters,
                reports,
                Checkpointer(model, optimizer, data.tokenizer, folder, held, describe),
                stop_request,
                tick,
            )
        reports.finish(
            meters.summary(), meters.steady_tokens_per_second, meters.peak_memory, loader, prepared.choice.recompute
        )
        if not progress.updates:
            raise UsageError(
                "Every step was skipped, so nothing was learned and nothing is saved. See the reasons above."
            )
        optimizer.state.clear()
        if options.save_model:
            _export(options, model, data.tokenizer, folder)


def _balance(options: Options, model: Any, optimizer: AdamW, loader: Loader, resume: Resume) -> ExpertBalancer:
    """A resumed run keeps its placement if it can, and then goes on bit for bit."""
    balancer, before = ExpertBalancer(model, optimizer), resume.saved.get("placement", {})
    sizes = [len(owners) for owners in before.get("owners") or ()]
    if (
        options.balance_experts
        and before.get("ranks") == balancer.ranks
        and sizes == [e.num_experts for e in balancer.layers]
    ):
        balancer.place(before["owners"])
    elif options.balance_experts:
        balancer.measure(itertools.islice(loader, loader.steps_per_epoch))
    return balancer


def _export(options: Options, model: Any, tokenizer: Any, folder: Path) -> None:
    with replacing_model(folder):
        # Not beside the merged model, where transformers would apply the adapter a second time.
        if options.merge_lora:
            save_pretrained(model, folder / ADAPTER_FOLDER, tokenizer=tokenizer)
        dtype = getattr(torch, options.load_model_dtype)
        save_pretrained(model, folder, merge_lora=options.merge_lora, tokenizer=tokenizer, dtype=dtype)
    notice(f"Saved to {folder}.")


def _paths_read(options: Options, name: str) -> list[str]:
    data = [*(options.data_path or ()), *(options.eval_data_path or ())]
    named = [name, options.adapter_name_or_path, options.chat_template, options.results_csv]
    data += [part.strip() for path in data for part in path.split(",")]
    matches = [match for pattern in data for match in glob.glob(pattern, recursive=True)]  # noqa: PTH207
    return list(dict.fromkeys([*filter(None, named), *data, *matches]))


def _agree_on_run(options: Options) -> tuple[datetime, Path]:
    """Rank 0's clock and output folder hold for all."""
    if launch_name() and options.save_steps and not options.output_dir:
        raise UsageError("A run that torchrun restarts must find its checkpoints again. Give --output_dir.")
    now = datetime.now()
    default = Path(f"runs/{now:%Y%m%d-%H%M%S}-{os.getpid()}").absolute()
    return gather_objects((now, Path(options.output_dir).expanduser() if options.output_dir else default))[0]


def _find_resume(options: Options, folder: Path, held: OutputFolder | None) -> Resume:
    newest = held is not None and (held.restarted or options.resume_from_checkpoint is True)
    newest, candidates = gather_objects((newest, checkpoints(folder) if newest else []))[0]
    check_shared(folder, required=options.save_steps is not None)
    resume = find_checkpoint(candidates, options.named_checkpoint)
    if newest and not resume.stored:
        notice(f"{folder} has no checkpoint yet, so the run starts from the beginning.")
    return resume


def _stop_at(model: Any, token: int) -> None:
    """Generation from the export must stop at the end token that was trained."""
    if config := getattr(model, "generation_config", None):
        others = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        config.eos_token_id = [token, *(other for other in others if other not in (None, token))]
