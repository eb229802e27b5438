"""The loss on held-out examples."""

import contextlib
import itertools
from collections.abc import Iterator

import torch
import torch.distributed as dist

from moe_parallel.data.loader import Loader, prefetched
from moe_parallel.loss.causal_lm import causal_lm_loss, model_inputs
from moe_parallel.models.wrappers import Model
from moe_parallel.parallel.fsdp import reshard


def evaluate(model: Model, loader: Loader, device: torch.device) -> float:
    """The mean cross-entropy over every target token."""
    total, targets = torch.zeros((), dtype=torch.float64, device=device), 0
    with evaluating(model, device):
        for step in prefetched(itertools.islice(loader, loader.steps_per_epoch), device):
            targets += step.num_targets
            for batch in step.batches:
                total += causal_lm_loss(model, model_inputs(batch))[0]
    dist.all_reduce(total)
    return float(total) / targets


@contextlib.contextmanager
def evaluating(model: Model, device: torch.device) -> Iterator[None]:
    """It leaves the model's modes and the training's random numbers as they were."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        reshard(model)
