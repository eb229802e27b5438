"""The loss on held-out rows."""

import itertools
from typing import Any

import torch
import torch.distributed as dist

from moe_parallel.data.loader import Loader, prefetched
from moe_parallel.parallel.fsdp import reshard
from moe_parallel.train.loss import causal_lm_loss, model_inputs


@torch.no_grad()
def evaluate(model: Any, loader: Loader, device: torch.device) -> float:
    """The mean cross-entropy over every target token. It leaves the training's random numbers as they were."""
    total, targets = torch.zeros((), dtype=torch.float64, device=device), 0
    model.eval()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        for step in prefetched(itertools.islice(loader, loader.steps_per_epoch), device):
            targets += step.num_targets
            for batch in step.batches:
                total += causal_lm_loss(model, model_inputs(batch))[0]
    model.train()
    reshard(model)
    dist.all_reduce(total)
    return float(total) / targets
