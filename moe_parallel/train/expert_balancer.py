"""`--balance_experts`: expert load balancing, as in EPLB. It moves experts so that a layer's ranks have an even load.

Only where an expert is stored changes. All code that reads the weights sees the experts in their original order, so
checkpoints and exports are not affected.

`True` places the experts once, by their load in the first batches. `auto` uses the token counts of the training steps,
and checks them at steps that depend only on the step number. A checkpoint holds the counts since the last check, so a
resumed run makes the same decisions.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moe_parallel.data.batching.loader import Step
from moe_parallel.data.examples import IGNORE
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.distributed.shards import local
from moe_parallel.errors import UsageError, logger
from moe_parallel.experts.load_balance import default_owners, imbalance, rebalanced, slots_of
from moe_parallel.experts.load_counter import LoadCounter
from moe_parallel.experts.module import ShardedExperts, sharded_experts
from moe_parallel.loss.causal_lm import causal_lm_loss, model_inputs
from moe_parallel.models.wrappers import Model
from moe_parallel.parallel.compile import compiler_of
from moe_parallel.parallel.fsdp import reshard
from moe_parallel.state import get_state
from moe_parallel.train.evaluation import evaluating

SAMPLE_TOKENS = 2**13
_LEAST_EXAMPLES = 32
_STEPS_BETWEEN_LOOKS = 64  # until then, after each power of two
_LEAST_CHOICES = 256  # of an average expert, for counts to go by
_LEAST_GAIN = 0.03  # of the mean load, that the busiest rank must lose for a layer's experts to move


class ExpertBalancer:
    """Moves experts between ranks to even out the ranks' load. All ranks call every method."""

    def __init__(self, model: Model, optimizer: torch.optim.Optimizer, follows_load: bool = False) -> None:
        self.model, self.optimizer, self.layers = model, optimizer, sharded_experts(model)
        self.device = get_state(model).device
        self.owners: list[list[int]] | None = None  # of each layer's experts
        can_move = self.ranks > 1 and not self.layers[0].tensor_parallel
        self.counter = LoadCounter(self.layers, self.device) if follows_load and can_move else None
        self.counted = [torch.zeros(layer.num_experts, dtype=torch.int64) for layer in self.layers]  # on all ranks

    @property
    def ranks(self) -> int:
        return self.layers[0].group.size() if self.layers and self.layers[0].group else 1

    def state_dict(self) -> dict[str, Any]:
        counted = [counts.tolist() for counts in self._collect()] if self.counter else None
        return {"ranks": self.ranks, "owners": self.owners, "counted": counted}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Restore the load counts, and the placement if it fits this run's layout. Return whether it fits."""
        sizes = [layer.num_experts for layer in self.layers]
        if state.get("counted") and list(map(len, state["counted"])) == sizes:
            self.counted = list(map(torch.tensor, state["counted"]))
        fits = state.get("ranks") == self.ranks and list(map(len, state.get("owners") or ())) == sizes
        if fits := fits and self.ranks > 1 and not self.layers[0].tensor_parallel:
            self.place(state["owners"])
        return fits

    def before_step(self, steps_done: int) -> None:
        """Check the load if that is due under `auto`, and move the experts of the layers that gain enough."""
        if self.counter is None:
            return
        if self.owners is None and compiler_of(self.model):  # or the first move would compile the layers anew
            self.place(self._owners_now())
        is_due = steps_done.bit_count() == 1 or (steps_done > 0 and steps_done % _STEPS_BETWEEN_LOOKS == 0)
        if is_due and min(counts.double().mean() for counts in self._collect()) >= _LEAST_CHOICES:
            loads, self.counted = self.counted, list(map(torch.zeros_like, self.counted))
            self._place_by(loads, _LEAST_GAIN, f"After step {steps_done:,}")

    def measure(self, steps: Iterable[Step]) -> None:
        """Place the experts by their load, measured in extra forward passes over the first steps' batches."""
        self._place_by(self._count_in_forwards(steps), 0.0, "Before the training")

    def _place_by(self, counts: list[Tensor], least_gain: float, when: str) -> None:
        """Move the experts of each layer where that lowers the busiest rank's load by `least_gain` of the mean."""
        loads, before = [each.double() for each in counts], self._owners_now()
        after = self._for_each_layer(lambda n: rebalanced(torch.tensor(before[n]), loads[n], self.ranks, least_gain))
        if after == before and least_gain:
            return
        self.place(after)

        def busiest(placement: list[list[int]]) -> float:
            pairs = zip(loads, placement, strict=True)
            return sum(imbalance(load, torch.tensor(owners), self.ranks) for load, owners in pairs) / len(loads)

        logger.info(
            f"{when} the experts are placed by their load: the busiest rank's load goes from {busiest(before):.2f} to "
            f"{busiest(after):.2f} times the mean."
        )

    def place(self, owners: list[list[int]] | None) -> None:
        if owners is None and self.owners is None:
            return
        reshard(self.model)
        for number, layer in enumerate(self.layers):
            self._move(layer, None if owners is None else slots_of(torch.tensor(owners[number]), self.ranks))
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

    def _owners_now(self) -> list[list[int]]:
        return self.owners or [default_owners(layer.num_experts, self.ranks).tolist() for layer in self.layers]

    def _collect(self) -> list[Tensor]:
        """Add what all ranks have counted since the last call to `counted`, and return that."""
        assert self.counter is not None
        for total, counts in zip(
            self.counted, self.counter.take().cpu().split(list(map(len, self.counted))), strict=True
        ):
            total += counts
        return self.counted

    def _for_each_layer(self, owners_of: Callable[[int], Tensor]) -> list[list[int]]:
        """Return `owners_of` for every layer. The ranks split the layers among them, and all get the same result."""
        numbers, world_size = range(len(self.layers)), dist.get_world_size()
        parts = gather_objects([owners_of(number).tolist() for number in numbers[dist.get_rank() :: world_size]])
        return [parts[number % world_size][number // world_size] for number in numbers]

    def _count_in_forwards(self, steps: Iterable[Step]) -> list[Tensor]:
        """Return how often the real tokens of all ranks choose each expert, for each layer."""
        counts = {layer: torch.zeros(layer.num_experts, dtype=torch.int64) for layer in self.layers}
        tokens = examples = 0

        def note(mask: Tensor, layer: Any, args: Any) -> None:
            chosen = args[1].cpu()
            real = chosen[mask] if len(mask) == len(chosen) else chosen
            counts[layer] += real.flatten().bincount(minlength=layer.num_experts)

        with evaluating(self.model, self.device):
            for step in steps:
                for batch in step.batches:
                    noting = functools.partial(note, batch["attention_mask"].flatten().bool())
                    with contextlib.ExitStack() as hooks:
                        for layer in self.layers:
                            hooks.enter_context(layer.register_forward_pre_hook(noting))
                        causal_lm_loss(
                            self.model,
                            model_inputs(batch) | {"labels": torch.full_like(batch["labels"], IGNORE)},
                            share_prefixes=False,
                        )
                tokens, examples = tokens + sum(step.lengths), examples + len(step.examples)
                if tokens >= SAMPLE_TOKENS and examples >= _LEAST_EXAMPLES:
                    break
        return [torch.stack(of_ranks).sum(0) for of_ranks in zip(*gather_objects(list(counts.values())), strict=True)]

    @torch.no_grad()
    def _move(self, layer: ShardedExperts, slots: Tensor | None) -> None:
        """Send the weights, adapters, gradients and moments of each expert that gets another slot."""
        assert layer.group is not None
        natural, rank = torch.arange(layer.num_experts), layer.group.rank()
        old, new = (natural if each is None else each.cpu() for each in (layer.slots, slots))
        layer.slots = None if slots is None else slots.to(self.device)
        if torch.equal(old, new):
            return
        owner = default_owners(layer.num_experts, self.ranks)
        source, target, first = owner[old], owner[new], int((owner < rank).sum())
        # Both ends list the experts that travel between them by their numbers.
        leaving, arriving = natural[(source == rank) & (old != new)], natural[(target == rank) & (old != new)]
        leaving, arriving = (
            leaving[target[leaving].argsort(stable=True)],
            arriving[source[arriving].argsort(stable=True)],
        )
        received_from, sent_to = [
            ranks.bincount(minlength=self.ranks).tolist() for ranks in (source[arriving], target[leaving])
        ]
        vacated, filled = (old[leaving] - first).to(self.device), (new[arriving] - first).to(self.device)
        parts = layer.host_tensors()
        if stream := get_state(self.model).weight_stream:
            stream.forget()
        for name, parameter in layer.named_parameters():
            if not name.startswith("post_expert_norm."):
                state = self.optimizer.state.get(parameter, {}).values()
                moments = [value for value in state if isinstance(value, Tensor) and value.ndim]
                parts += map(local, [parameter, *moments, *([] if parameter.grad is None else [parameter.grad])])
        for part in parts:  # which may be offloaded
            sent = part.index_select(0, vacated.to(part.device)).to(self.device)
            received = sent.new_empty(len(filled), *part.shape[1:])
            dist.all_to_all_single(received, sent, received_from, sent_to, layer.group)
            part.index_copy_(0, filled.to(part.device), received.to(part.device))
