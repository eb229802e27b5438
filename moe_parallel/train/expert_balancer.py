"""`--balance_experts`: expert load balancing, as in EPLB. It moves experts so that a layer's ranks have an even load.

Only where an expert is stored changes. Whatever reads the weights does so in their original order, so checkpoints and
exports know nothing of it.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_parallel.data.loader import Step
from moe_parallel.data.shapes import IGNORE
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.distributed.shards import local
from moe_parallel.errors import UsageError, logger
from moe_parallel.experts.load_balance import default_owners, imbalance, place_experts, tokens_sent
from moe_parallel.experts.module import ShardedExperts, sharded_experts
from moe_parallel.loss.causal_lm import causal_lm_loss, model_inputs
from moe_parallel.models.wrappers import Model
from moe_parallel.parallel.fsdp import reshard
from moe_parallel.state import get_state
from moe_parallel.train.evaluation import evaluating

SAMPLE_TOKENS = 2**13
_LEAST_EXAMPLES = 32


class ExpertBalancer:
    """All ranks call every method."""

    def __init__(self, model: Model, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.optimizer, self.layers = model, optimizer, sharded_experts(model)
        self.device = get_state(model).device
        self.owners: list[list[int]] | None = None  # of each layer's experts

    @property
    def ranks(self) -> int:
        return self.layers[0].group.size() if self.layers and self.layers[0].group else 1

    def measure(self, steps: Iterable[Step]) -> None:
        """Place the experts by the routing of the first steps, which train nothing here."""
        samples = self._sample(steps)
        rank, world_size = dist.get_rank(), dist.get_world_size()
        layers = list(zip(samples, self.layers, strict=True))
        parts = gather_objects(
            [place_experts(sample, layer.num_experts, self.ranks) for sample, layer in layers[rank::world_size]]
        )
        placed = [parts[number % world_size][number // world_size] for number in range(len(layers))]
        self.place([owners.tolist() for owners in placed])

        def describe(owners: list[Tensor]) -> str:
            pairs = list(zip(samples, owners, strict=True))
            busiest = sum(imbalance(s.flatten().bincount(minlength=len(o)).double(), o, self.ranks) for s, o in pairs)
            copies = sum(tokens_sent(s, o) / len(s) for s, o in pairs)
            return f"{busiest / len(pairs):.2f} times the mean load and {copies / len(pairs):.2f} ranks a token"

        before = describe([default_owners(layer.num_experts, self.ranks) for layer in self.layers])
        logger.info(f"The experts are placed by {len(samples[0]):,} tokens: from {before} to {describe(placed)}.")

    def place(self, owners: list[list[int]] | None) -> None:
        if owners is None and self.owners is None:
            return
        reshard(self.model)
        for number, layer in enumerate(self.layers):
            self._move(layer, None if owners is None else torch.tensor(owners[number]).argsort(stable=True).argsort())
        self.owners = owners

    def restore(self) -> None:
        self.place(None)

    @contextlib.contextmanager
    def original_order(self) -> Iterator[None]:
        owners = self.owners
        self.restore()
        try:
            yield
        except UsageError:  # which all ranks raise. After any other failure, the all-to-alls could hang.
            self.place(owners)
            raise
        self.place(owners)

    def _sample(self, steps: Iterable[Step]) -> list[Tensor]:
        """Each layer's choices [tokens, K], the same on all ranks."""
        seen: dict[Any, list[Tensor]] = {layer: [] for layer in self.layers}
        tokens = examples = 0

        def note(mask: Tensor, layer: Any, args: Any) -> None:
            chosen = args[1].cpu()
            seen[layer].append(chosen[mask] if len(mask) == len(chosen) else chosen)

        with evaluating(self.model, self.device):
            for step in steps:
                for batch in step.batches:
                    noting = functools.partial(note, batch["attention_mask"].flatten().bool())
                    with contextlib.ExitStack() as hooks:
                        for layer in self.layers:
                            hooks.enter_context(layer.register_forward_pre_hook(noting))
                        causal_lm_loss(
                            self.model, model_inputs(batch) | {"labels": torch.full_like(batch["labels"], IGNORE)}
                        )
                tokens, examples = tokens + sum(step.lengths), examples + len(step.examples)
                if tokens >= SAMPLE_TOKENS and examples >= _LEAST_EXAMPLES:
                    break
        every = math.ceil(tokens / (2 * SAMPLE_TOKENS))
        everyones = gather_objects([torch.cat(seen[layer])[::every].int() for layer in self.layers])
        return [torch.cat(parts).long() for parts in zip(*everyones, strict=True)]

    @torch.no_grad()
    def _move(self, layer: ShardedExperts, slots: Tensor | None) -> None:
        """Send each expert's weights, adapters, gradients and moments from its slot to its new one."""
        assert layer.group is not None
        natural, rank = torch.arange(layer.num_experts), layer.group.rank()
        old, new = (natural if each is None else each.cpu() for each in (layer.slots, slots))
        owner = default_owners(layer.num_experts, self.ranks)
        source, target, first = owner[old], owner[new], int((owner < rank).sum())
        # Both ends list the experts that travel between them by their numbers.
        leaving, arriving = natural[source == rank], natural[target == rank]
        leaving, arriving = (
            leaving[target[leaving].argsort(stable=True)],
            arriving[source[arriving].argsort(stable=True)],
        )
        received_from, sent_to = [
            ranks.bincount(minlength=self.ranks).tolist() for ranks in (source[arriving], target[leaving])
        ]
        for name, parameter in layer.named_parameters():
            if name.startswith("post_expert_norm."):
                continue
            moments = [v for v in self.optimizer.state.get(parameter, {}).values() if isinstance(v, Tensor) and v.ndim]
            for part in map(local, [parameter, *moments, *([] if parameter.grad is None else [parameter.grad])]):
                received = torch.empty_like(part, memory_format=torch.contiguous_format)
                dist.all_to_all_single(
                    received, part[old[leaving] - first].contiguous(), received_from, sent_to, layer.group
                )
                part[new[arriving] - first] = received
        layer.slots = None if slots is None else slots.to(self.device)
