"""Reading how often each expert has been chosen. The counts stay on the device, and can have several readers."""

import torch
import torch.distributed as dist
from torch import Tensor

from moe_parallel.experts.module import ShardedExperts


class LoadCounter:
    def __init__(self, layers: list[ShardedExperts], device: torch.device) -> None:
        """Make the layers count from now on how often each expert is chosen."""
        for layer in layers:
            if layer.load is None:
                layer.load = torch.zeros(layer.num_experts, dtype=torch.int64, device=device)
        self.loads = [layer.load for layer in layers if layer.load is not None]
        self.loads.append(torch.zeros(0, dtype=torch.int64, device=device))  # for a model with no experts
        self.seen = torch.cat(self.loads)

    def take(self) -> Tensor:
        """Return the counts since this counter's last call, summed over all ranks.

        The layers' counts are concatenated, and stay on the device.
        """
        before, self.seen = self.seen, torch.cat(self.loads)
        if len(counts := self.seen - before):
            dist.all_reduce(counts)
        return counts
