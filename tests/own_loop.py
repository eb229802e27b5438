"""A training loop as a user writes it, with `shard_moe` and stock FSDP2."""

import torch
import torch.distributed as dist

from examples import own_loop
from moe_parallel.data.batching.loader import Loader
from moe_parallel.data.batching.packing import Unpacked
from tests.reference import STEPS, finish_step
from tests.steps import BATCH_AND_ACCUMULATION, EXAMPLES


def stock_steps(model, optimizer=None, clip=torch.nn.utils.clip_grad_norm_):
    ranks = dist.get_world_size()
    loader = Loader(
        Unpacked(EXAMPLES), *BATCH_AND_ACCUMULATION[ranks], dist.get_rank(), ranks, shuffle=False, seed=0, flat=False
    )
    return [
        finish_step(model, own_loop.accumulate_gradients(model, step.batches), clip, optimizer)
        for _, step in zip(range(STEPS), loader, strict=False)
    ]
