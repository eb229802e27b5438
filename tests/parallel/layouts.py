"""Training at a layout, and comparing its gradients with those of one process."""

import torch

from moe_parallel import Layout, load_model
from moe_parallel.distributed.layout import as_flags
from tests.lora.stock import in_stock_layout
from tests.models.plain_attention import use_small_blocks
from tests.ranks import on_ranks
from tests.reference import assert_same_steps
from tests.steps import our_steps

WIDTH, SEQUENCE, LOSS = {"split_experts": True}, {"sequence_parallel": True}, {"loss_parallel": True}


def table_id(value):
    return as_flags(value).replace("--", "").replace("_degree ", "") if isinstance(value, Layout) else None


def train_jobs(jobs, layout, **options):
    results = []
    for folder, adapter, flat in jobs:
        attention = "eager" if "capped" in folder else None
        options |= {"adapter_name_or_path": adapter, "attn_implementation": attention}
        results.append(
            in_stock_layout(our_steps(load_model(folder, layout, dtype=torch.float32, **options), flat=flat))
        )
    return results


def train_in_small_blocks(jobs, layout, **options):
    use_small_blocks()
    return train_jobs(jobs, layout, **options)


def check(cases, ranks, layout, function=train_jobs, tolerance=1e-5, later_tolerance=None, **options):
    jobs, expected = zip(*cases, strict=True)
    for results in on_ranks(ranks, function, jobs, layout, **options):
        for actual, steps in zip(results, expected, strict=True):
            assert_same_steps(actual[:1], steps[:1], tolerance)
            assert_same_steps(actual, steps, later_tolerance or tolerance)


def padded_batch(length):
    ids = torch.randint(2, 263, (2, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    mask[1, length // 2 + 1 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
