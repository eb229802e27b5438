"""Refusing to store weights that are not finite."""

import torch
from torch import Tensor

from moe_parallel.distributed.shards import local
from moe_parallel.errors import UsageError, some


def non_finite(tensors: dict[str, Tensor]) -> list[str]:
    """Return the names of the tensors whose local shard has a NaN or an infinity. This syncs the device once."""
    parts = {name: local(tensor).detach() for name, tensor in tensors.items() if tensor.is_floating_point()}
    # The extremes show both, and need no temporary as large as the tensor.
    finite = {
        name: torch.stack(part.aminmax()).isfinite().all().to("cpu", non_blocking=True)
        for name, part in parts.items()
        if part.numel() and not part.is_meta
    }
    for device in {part.device for part in parts.values() if not (part.is_cpu or part.is_meta)}:
        torch.accelerator.synchronize(device)
    return [name for name, is_finite in finite.items() if not is_finite]


def require_finite(tensors: dict[str, Tensor], what: str) -> None:
    if names := non_finite(tensors):
        raise UsageError(
            f"{what} is not written, because {some(names, 2)} has values that are not finite in "
            f"{str(tensors[names[0]].dtype).removeprefix('torch.')}. Earlier checkpoints are kept. If training has "
            "diverged, resume from one of them with a lower learning rate."
        )
