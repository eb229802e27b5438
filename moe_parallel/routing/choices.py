"""Reading recorded expert choices, either from `record_routing` or from vLLM's `routed_experts`."""

import base64
import io
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moe_parallel.errors import UsageError, first_line
from moe_parallel.models.layers import find_layers
from moe_parallel.models.moe.find import count_experts, find_experts
from moe_parallel.models.moe.structure import top_k_of


def read_choices(model: Any, choices: Iterable[Any]) -> list[Tensor]:
    """Validate each example's expert choices, and return them as [tokens, MoE layers, top k] on the CPU.

    `model` is the transformers model.
    """
    experts, top_k = find_experts(model), top_k_of(model.config.get_text_config())
    layers, num_experts = find_layers(model), count_experts(experts)
    with_experts = [number for number, layer in enumerate(layers) if _has_any(layer, experts.values())]
    found = []
    for number, given in enumerate(choices):
        chosen = _as_tensor(given, number)
        if chosen.ndim == 3 and chosen.shape[1] == len(layers) != len(experts):  # vLLM lists the dense layers too
            chosen = chosen[:, with_experts]
        if chosen.ndim != 3 or chosen.shape[1:] != (len(experts), top_k) or chosen.is_floating_point():
            raise UsageError(
                f"The choices of example {number} are {list(chosen.shape)} of {chosen.dtype}. Give each example whole "
                f"numbers of [tokens, {len(experts)}, {top_k}]: one expert id for each token, MoE layer and top-k "
                "choice."
            )
        ordered = chosen.sort(-1).values
        if (ordered.diff() == 0).any() or (ordered < 0).any() or (ordered >= num_experts).any():
            raise UsageError(
                f"In the choices of example {number}, a token lacks {top_k} different experts from 0 to "
                f"{num_experts - 1}. Check that the choices come from this model, and that the sampler recorded every "
                "token."
            )
        found.append(chosen)
    if not found:
        raise UsageError(
            "There are no choices to replay. Pass one entry for each example, as record_routing records them."
        )
    return found


def _has_any(layer: nn.Module, modules: Iterable[nn.Module]) -> bool:
    return not set(layer.modules()).isdisjoint(modules)


def _as_tensor(given: Any, number: int) -> Tensor:
    try:
        if isinstance(given, str):  # as vLLM's server sends them
            given = np.load(io.BytesIO(base64.b64decode(given)))
        tensor = given.detach().cpu() if isinstance(given, Tensor) else torch.tensor(np.asarray(given))
    except (ValueError, TypeError, EOFError) as error:
        raise UsageError(
            f"The choices of example {number} cannot be read ({first_line(error)}). Give a tensor, an array, or the "
            "routed_experts of a vLLM that runs with --enable-return-routed-experts."
        ) from error
    return tensor if tensor.is_floating_point() else tensor.int()
