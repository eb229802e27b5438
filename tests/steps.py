"""The examples of the gradient tests, and our steps on them."""

import torch
import torch.distributed as dist

from moe_parallel import clip_grad_norm_
from moe_parallel.data.batching.loader import Loader
from moe_parallel.data.batching.packing import Unpacked
from moe_parallel.models.moe.find import find_experts
from moe_parallel.models.packing.apply import packing_unsupported_reason
from moe_parallel.models.wrappers import unwrap
from moe_parallel.state import get_state
from moe_parallel.train.step import accumulate_gradients
from tests.reference import STEPS, finish_step, make_examples

# 12 rows a step, and a last step of 5: a short accumulation window in which some ranks have no rows.
ROWS_PER_STEP = 12
EXAMPLES = make_examples(29)
BATCH_AND_ACCUMULATION = {1: (4, 3), 2: (3, 2), 3: (2, 2), 4: (1, 3)}


def our_steps(model, examples=EXAMPLES, aux_coef=0.0, sizes=None, flat=True):
    share = get_state(model).layout.batch_share(dist.get_rank(), dist.get_world_size())
    sizes = sizes or BATCH_AND_ACCUMULATION[share[1]]
    flat = flat and packing_unsupported_reason(unwrap(model)) is None
    loader = Loader(Unpacked(examples), *sizes, *share, shuffle=False, seed=0, flat=flat)
    records = []
    for _, step in zip(range(STEPS), loader, strict=False):
        loss, aux_loss, *_ = accumulate_gradients(model, step, aux_coef)
        records.append(finish_step(model, loss, clip_grad_norm_) | {"aux_loss": float(aux_loss)})
    return records


def route_to_the_first_experts(model):
    """Every token picks experts 0 and 1, so the other ranks receive nothing and their experts idle."""
    for experts in find_experts(model).values():
        experts.register_forward_pre_hook(
            lambda _, args: (args[0], torch.arange(2).to(args[1]).expand_as(args[1]), args[2])
        )
