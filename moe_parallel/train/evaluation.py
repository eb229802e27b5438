"""The loss and the token accuracy on held-out examples."""

import contextlib
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from moe_parallel.data.batching.loader import Loader, prefetched
from moe_parallel.loss.causal_lm import model_inputs
from moe_parallel.loss.cross_entropy import summed_cross_entropy
from moe_parallel.loss.head import reduce_at_head
from moe_parallel.models.wrappers import Model
from moe_parallel.parallel.fsdp import reshard
from moe_parallel.progress import working_on
from moe_parallel.train.answers import AnswerEvaluator

_METRICS = ("loss", "mean_token_accuracy")


def metric_names(sets: Collection[str]) -> list[str]:
    """Return the names of the metrics over all sets together and, if there are several sets, for each set."""
    prefixes = ["eval", *(f"eval_{name}" for name in sets if len(sets) > 1)]
    return [f"{prefix}_{metric}" for prefix in prefixes for metric in _METRICS]


def evaluate_with_answers(
    model: Model, loaders: Mapping[str, Loader], answers: AnswerEvaluator | None, device: torch.device
) -> dict[str, Any]:
    metrics: dict[str, Any] = evaluate(model, loaders, device)
    if answers:
        with evaluating(model, device):
            metrics |= answers.evaluate()
    return metrics


def evaluate(model: Model, loaders: Mapping[str, Loader], device: torch.device) -> dict[str, float]:
    """Return the evaluation metrics, each a mean over target tokens. `loaders` has a loader for each set, by name."""
    sums = torch.zeros(len(loaders), len(_METRICS), dtype=torch.float64, device=device)
    targets = [0] * len(loaders)
    steps = sum(loader.steps_per_epoch for loader in loaders.values())
    with evaluating(model, device), working_on("Evaluating", steps, "batches") as task:
        for number, loader in enumerate(loaders.values()):
            reducer = functools.partial(summed_cross_entropy, correct=sums[number, 1])
            for step in prefetched(itertools.islice(loader, loader.steps_per_epoch), device):
                targets[number] += step.num_targets
                for batch in step.batches:
                    sums[number, 0] += reduce_at_head(model, model_inputs(batch), reducer).value
                task.done += 1
    dist.all_reduce(sums)
    sums = sums.cpu()
    means = [sums.sum(0) / sum(targets)]
    if len(loaders) > 1:
        means += [row / count for row, count in zip(sums, targets, strict=True)]
    return dict(zip(metric_names(loaders), torch.cat(means).tolist(), strict=True))


@contextlib.contextmanager
def evaluating(model: Model, device: torch.device) -> Iterator[None]:
    """Run this block in eval mode without gradients, and then restore the modules' modes and the RNG state."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad(), torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        reshard(model)
