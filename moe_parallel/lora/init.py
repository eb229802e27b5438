"""Initializing adapters from PEFT's distributions, seeded by each tensor's name so that every layout agrees."""

import random

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from moe_parallel.distributed.shards import copy_across_layouts, fill_from, take_first_ranks
from moe_parallel.lora.token_rows import TOKEN_ROWS, init_token_rows
from moe_parallel.models.adapted import adapter_state
from moe_parallel.models.build import materialize
from moe_parallel.models.layers import tower_parameters
from moe_parallel.models.wrappers import ADAPTER, Model, adapter_tensors, base_tensors, saved_copies


@torch.no_grad()
def init_adapters(model: Model, device: torch.device, everything: bool = False) -> None:
    """Initialize the LoRA factors, token rows and `modules_to_save` copies that are on the meta device.

    With `everything`, also initialize the factors that already have values.
    """
    seed = [adapter_state(model).seed]
    # Before the model is sharded this rank may not have picked its GPU, and `share_new_weights` is still to come.
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        dist.broadcast_object_list(seed, src=0)
    method = model.peft_config[ADAPTER].init_lora_weights
    for name, tensor in adapter_tensors(model).items():
        if (tensor.is_meta or everything) and TOKEN_ROWS not in name:
            if tensor.is_meta:
                materialize(tensor, device)
            generator = torch.Generator().manual_seed(random.Random(f"{seed[0]} {name}").getrandbits(63))
            fill_from(tensor, _draw(name, tensor.shape, method, generator))
    init_token_rows(model, device)
    # A copy of a module with no weights has real buffers, but they were not loaded yet either.
    originals, copies = base_tensors(model), saved_copies(model)
    if any(tensor.is_meta for tensor in copies.values()):
        for name, tensor in copies.items():
            if tensor.is_meta:
                materialize(tensor, device)
            copy_across_layouts(tensor, originals[name])


def share_new_weights(model: Model, device: torch.device) -> None:
    """Broadcast rank 0's adapters and projectors, which each rank may have initialized from a different seed."""
    take_first_ranks(dict.fromkeys([*adapter_tensors(model).values(), *tower_parameters(model)]), device)


def _draw(name: str, shape: torch.Size, method: bool | str, generator: torch.Generator) -> Tensor:
    values = torch.zeros(shape, dtype=torch.float32, device="cpu")
    if ".lora_embedding_" in name:
        return values.normal_(generator=generator) if "_B." in name or method is False else values
    if ".lora_B." in name and method is not False:
        return values
    if method == "gaussian":
        return values.normal_(std=1 / shape[-2], generator=generator)
    return values.uniform_(-(shape[-1] ** -0.5), shape[-1] ** -0.5, generator=generator)
