"""The independent reference, plain transformers on one process, and the comparison with it."""

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from moe_parallel.data.examples import Example
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.distributed.shards import local_pieces
from moe_parallel.verify.reference import relative_errors, summed_loss
from tests.tiny_models import VOCAB

STEPS = 3
LEARNING_RATE = 0.05
MAX_NORM = 0.5


def make_examples(count, seed=0):
    """Rows of unequal length, with unequal numbers of targets. The second has none."""
    generator, examples = np.random.default_rng(seed), []
    for row in range(count):
        input_ids = generator.integers(2, VOCAB, generator.integers(3, 14))
        labels = np.where(np.arange(len(input_ids)) >= generator.integers(0, len(input_ids) - 1), input_ids, -100)
        examples.append(Example(input_ids, np.full_like(labels, -100) if row == 1 else labels))
    return examples


def load_plain(folder, **options):
    options = {"dtype": torch.float32, "experts_implementation": "eager", "attn_implementation": "eager", **options}
    return AutoModelForCausalLM.from_pretrained(folder, **options).train()


def mean_loss(model, examples):
    return sum(summed_loss(model, example) for example in examples) / sum(
        label != -100 for e in examples for label in e.labels[1:]
    )


@torch.no_grad()
def accuracy(model, examples):
    hits = []
    for example in examples:
        ids, labels = (torch.tensor(part).long() for part in (example.input_ids, example.labels))
        hits.append((model(input_ids=ids[None]).logits[0, :-1].argmax(-1) == labels[1:])[labels[1:] != -100])
    return torch.cat(hits).double().mean().item()


def reference_steps(model, examples, rows_per_step, extra_loss=None, steps=STEPS):
    """Each step's loss, norm and gradients, under clipped SGD, which unlike Adam shows a wrong scale."""
    records = []
    for start in range(0, len(examples), rows_per_step)[:steps]:
        rows = examples[start : start + rows_per_step]
        loss = mean_loss(model, rows)
        (loss + (extra_loss(model, rows) if extra_loss else 0)).backward()
        records.append(finish_step(model, loss, torch.nn.utils.clip_grad_norm_))
    return records


def finish_step(model, loss, clip, optimizer=None):
    grads = {name: whole(p.grad).clone() for name, p in model.named_parameters() if p.grad is not None}
    norm = whole(clip(model.parameters(), MAX_NORM))
    if optimizer:
        optimizer.step()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.grad is not None and not optimizer:
                parameter -= LEARNING_RATE * parameter.grad
            parameter.grad = None
    return {"loss": float(loss.detach()), "norm": float(norm), "grads": grads}


def whole(tensor):
    if torch.__version__ < "2.12" and len(pieces := local_pieces(tensor)) == 2:  # it cannot gather paired halves
        result = torch.empty(tensor.shape, dtype=tensor.dtype)
        for box, piece in (
            pair for rank in gather_objects([(box, piece.cpu()) for box, piece in pieces.items()]) for pair in rank
        ):
            result[box.index()] = piece
        return result
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def assert_same_steps(actual, expected, tolerance=1e-5):
    assert len(actual) == len(expected) > 0
    for step, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        name, error = max(relative_errors(ours, theirs).items(), key=lambda item: item[1])
        assert error <= tolerance, (step, name, error, ours["norm"], theirs["norm"])
