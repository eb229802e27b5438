"""A sharded model with no checkpoint, and batches for it."""

import functools
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from moe_kernels.trials import random_weight
from moe_parallel.data.batching.loader import Loader
from moe_parallel.data.batching.packing import Unpacked
from moe_parallel.data.examples import Example
from moe_parallel.distributed.shards import local
from moe_parallel.loading import load_pretrained
from moe_parallel.models.build import materialize
from moe_parallel.models.layers import find_layers
from moe_parallel.models.moe.frozen import PLAIN, FrozenWeight
from moe_parallel.models.moe.structure import find_routers
from moe_parallel.models.packing.apply import packing_unsupported_reason
from moe_parallel.models.wrappers import base_frozen_weights, base_tensors, unwrap
from moe_parallel.pretrained.frozen_experts import allocate
from moe_parallel.pretrained.spec import update_spec
from moe_parallel.state import get_state

_STD = 0.005


def fill_randomly(model: Any, is_dry_run: bool = False) -> Any:
    """Fill the model's meta tensors with random weights, and return it ready to train.

    The embedding is large compared with the layers' outputs, so that tokens stay distinct and the routing is about
    even. With `is_dry_run` the frozen experts are not written: a dry run never reads offloaded experts, which take no
    host memory until they are written.
    """
    torch.manual_seed(0)
    embedding = unwrap(model).get_input_embeddings().weight
    frozen = base_frozen_weights(model)
    for weight in frozen.values():
        allocate(weight, get_state(model).device)
        if not is_dry_run:
            _write_frozen(weight)
        weight.is_filled = True
    for name, tensor in base_tensors(model).items():
        if tensor.is_meta and name not in frozen:
            materialize(tensor, get_state(model).device)
            if "norm" in name:
                local(tensor).fill_(1)
            else:
                local(tensor).normal_(std=1.0 if tensor is embedding else _STD)
    update_spec(model, source=None)
    return load_pretrained(model)


def _write_frozen(weight: FrozenWeight) -> None:
    """Fill a frozen expert weight with random values, which are the same for every expert."""
    _, outputs, inputs = (weight.logical.mT if weight.transposed else weight.logical).shape
    if weight.format:
        parts = random_weight(weight.format, (1, outputs, inputs), torch.Generator().manual_seed(0)).parts()
    else:
        parts = {PLAIN: _STD * torch.randn(1, *weight.shape[1:])}
    for name, one in parts.items():
        for box, piece in weight.pieces(name).items():
            piece.copy_(one[(slice(None), *box.index()[1:])].to(piece.device))


def give_routers_distinct_rows(model: Any, device: torch.device) -> None:
    """Overwrite each router's gathered weights with distinct random rows before every forward.

    Under the loopback, a gathered router repeats one shard, so it would pick the same expert on every rank.
    """

    def overwrite(routers: dict[Any, dict[str, Tensor]], *hook_arguments: Any) -> None:
        for router, values in routers.items():
            for name, parameter in router.named_parameters():
                parameter.data.copy_(values[name])

    def draw(parameter: Tensor) -> Tensor:
        """Return random values for a weight matrix, or zeros for a bias."""
        values = torch.zeros(parameter.shape, dtype=parameter.dtype, device=device)
        return values.normal_(std=_STD) if parameter.ndim == 2 else values

    everywhere = set(find_routers(model).values())
    for layer in find_layers(model):
        routers = {
            router: {name: draw(parameter) for name, parameter in router.named_parameters()}
            for router in everywhere.intersection(layer.modules())
        }
        # After FSDP2's hook, which gathers the layer.
        layer.register_forward_pre_hook(functools.partial(overwrite, routers))


def random_loader(model: Any, examples: int, length: int, accumulation: int = 1) -> Loader:
    """Return a loader of random tokens, all of them targets, with `examples` examples in each rank's micro-batch."""
    rank, ranks = get_state(model).layout.batch_share(dist.get_rank(), dist.get_world_size())
    vocabulary = model.config.get_text_config().vocab_size
    rows = np.random.default_rng(0).integers(vocabulary, size=(8 * ranks * examples * accumulation, length))
    flat = packing_unsupported_reason(unwrap(model)) is None
    return Loader(Unpacked([Example(row, row) for row in rows]), examples, accumulation, rank, ranks, False, 0, flat)
