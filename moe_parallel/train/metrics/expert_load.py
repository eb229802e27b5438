"""Measuring how the routers spread their tokens over the experts and the ranks."""

import math

import torch
from torch import Tensor, nn

from moe_parallel.experts.load_balance import default_owners, imbalance
from moe_parallel.experts.load_counter import LoadCounter
from moe_parallel.experts.module import sharded_experts


class ExpertLoad:
    """A meter of the experts' load.

    The experts count their tokens on the device. The counts reach the host with the other meters' readings.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.layers = sharded_experts(model)
        self.totals = [torch.zeros(layer.num_experts, dtype=torch.float64) for layer in self.layers]
        self.counter = LoadCounter(self.layers, device)

    def read(self, counts: Tensor, owners: list[list[int]] | None) -> dict[str, float]:
        """Add the counter's `counts`, already on the host, to the totals, and return the load metrics.

        `owners` is the experts' placement, if they have moved.
        """
        busiest, entropy = [], []
        for number, (layer, load) in enumerate(
            zip(self.layers, counts.split(list(map(len, self.totals))), strict=True)
        ):
            self.totals[number] += load
            ranks = layer.group.size() if layer.group and not layer.tensor_parallel else 1
            busiest.append(
                imbalance(load, torch.tensor(owners[number]) if owners else default_owners(len(load), ranks), ranks)
            )
            entropy.append(float(torch.special.entr(load / load.sum()).sum()) / math.log(max(len(load), 2)))
        return {
            "expert_load_imbalance": sum(busiest) / len(busiest),
            "dead_experts": int((counts == 0).sum()),
            "routing_entropy": sum(entropy) / len(entropy),
        }

    def shares(self) -> list[list[float]]:
        """Return each expert's load divided by its layer's mean, since the run began or resumed."""
        return [[round(share, 3) for share in (total / total.mean().clamp(min=1e-9)).tolist()] for total in self.totals]
