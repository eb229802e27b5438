"""A sharded model with no checkpoint, and batches for it."""

import dataclasses
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from moe_parallel.checkpoint.build import materialize
from moe_parallel.data.examples import Example
from moe_parallel.data.loader import Loader
from moe_parallel.data.packing import Unpacked
from moe_parallel.parallel.packed import packing_obstacle
from moe_parallel.shards import local
from moe_parallel.stages import Prepared, fill
from moe_parallel.wrapped import base_tensors, unwrap


def fill_randomly(prepared: Prepared) -> Any:
    """The embedding is large beside the layers' outputs, so that tokens stay unlike and the routing is about even."""
    torch.manual_seed(0)
    embedding = unwrap(prepared.model).get_input_embeddings().weight
    for name, tensor in base_tensors(prepared.model).items():
        if tensor.is_meta:
            materialize(tensor, prepared.device)
            if "norm" in name:
                local(tensor).fill_(1)
            else:
                local(tensor).normal_(std=1.0 if tensor is embedding else 0.005)
    return fill(dataclasses.replace(prepared, source=None))


def random_loader(prepared: Prepared, examples: int, length: int, accumulation: int = 1) -> Loader:
    """Each micro-batch gives each rank that many examples, with every token a target."""
    rank, ranks = prepared.layout.batch_share(dist.get_rank(), dist.get_world_size())
    vocabulary = prepared.model.config.get_text_config().vocab_size
    rows = np.random.default_rng(0).integers(vocabulary, size=(8 * ranks * examples * accumulation, length))
    flat = packing_obstacle(unwrap(prepared.model)) is None
    return Loader(Unpacked([Example(row, row) for row in rows]), examples, accumulation, rank, ranks, False, 0, flat)
