"""The experts that plain transformers chooses, and the form in which vLLM reports them."""

import base64
import io

import numpy as np
import torch

from moe_parallel.models.moe.find import find_experts


def plain_choices(plain, ids):
    chosen = []
    hooks = [
        each.register_forward_pre_hook(lambda _, args: chosen.append(args[1])) for each in find_experts(plain).values()
    ]
    plain(input_ids=torch.as_tensor(ids).long()[None])
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, dim=1).int()


def as_from_vllm(choices, dense_layer):
    """Of all tokens but the last, with zeros for a layer that has no experts."""
    np.save(file := io.BytesIO(), np.insert(choices[:-1].numpy(), dense_layer, 0, axis=1).astype(np.uint8))
    return base64.b64encode(file.getvalue()).decode()
