"""Batches, and their log-probabilities under plain transformers."""

import torch

from moe_parallel.data.batching.loader import collate, flatten
from tests.loss.heads import EXAMPLES

TEMPERATURE = 0.7


def plain_scores(model, examples=EXAMPLES):
    """Of all targets in their order: their log-probabilities, and their distributions."""
    logprobs, logits = [], []
    for example in examples:
        ids, labels = (torch.tensor(part).long() for part in (example.input_ids, example.labels))
        logits.append(model(input_ids=ids[None]).logits[0, :-1][labels[1:] != -100] / TEMPERATURE)
        logprobs.append(logits[-1].log_softmax(1).gather(1, labels[1:][labels[1:] != -100][:, None])[:, 0])
    return torch.cat(logprobs), torch.cat(logits).detach()


def uneven(logprobs):
    """A loss in which each target counts otherwise."""
    return (logprobs * torch.arange(len(logprobs), device=logprobs.device).cos()).sum() + logprobs.sum().square() / 99


def batch_of(form, examples=EXAMPLES):
    batch = flatten(examples) if form == "packed" else collate(examples)
    if form == "left":
        batch["labels"][:, 0] = -100
        shifts = (batch["attention_mask"] == 0).sum(1).tolist()
        batch = {key: torch.stack([*map(torch.roll, rows, shifts)]) for key, rows in batch.items()}
    return batch


def of_targets(values, batch):
    is_target = (batch["labels"][:, 1:] != -100).to(values.device)
    assert not values[~is_target].any()
    return values[is_target]
