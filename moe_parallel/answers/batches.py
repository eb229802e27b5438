"""Which prompts generate together: as many of similar length as the memory holds."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moe_parallel.distributed.devices import free_memory
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.models.packing.padding import longest_padded
from moe_parallel.models.wrappers import Model, unwrap
from moe_parallel.state import get_state

MOST_PROMPTS = 64  # in a rank's batch
_PREFILL_TOKENS = 2**14  # in a batch of several prompts, whose activations and attention mask need memory too
_CACHE_SHARE = 1 / 3  # of the free memory
_PROBED_TOKENS = 8


class Limits(NamedTuple):
    """What a rank's batch may hold."""

    prompts: int
    longest_padded: float = math.inf  # a longer prompt shares a batch only with others of its length
    prefill_tokens: float = math.inf
    cached_tokens: float = math.inf
    beside_a_prompt: float = 0  # its answer, and as many tokens as its recurrent states would make in the cache

    def allows(self, count: int, longest: int, length: int) -> bool:
        """Whether `count` prompts may share a batch, if the longest and the shortest have these lengths."""
        fits = count * longest <= self.prefill_tokens and count * (longest + self.beside_a_prompt) <= self.cached_tokens
        return count == 1 or (count <= self.prompts and fits and (longest <= self.longest_padded or length == longest))


def limits_of(model: Model, max_new_tokens: int, batch_size: int | None, count: int) -> Limits:
    """Return the limits of a batch, for `count` prompts in all. All ranks call it, and get the same."""
    padded, device = longest_padded(unwrap(model)) - max_new_tokens, get_state(model).device
    if batch_size or count == 1:
        return Limits(batch_size or 1, padded)
    short, long = (_cache_bytes(model, length) for length in (_PROBED_TOKENS, 2 * _PROBED_TOKENS))
    per_token = max((long - short) / _PROBED_TOKENS, 1)
    free = free_memory(device) / (int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if device.type == "cpu" else 1)
    limits = Limits(
        MOST_PROMPTS, padded, _PREFILL_TOKENS, _CACHE_SHARE * free / per_token, max_new_tokens + short / per_token
    )
    return min(gather_objects(limits))


def deal_batches(lengths: Sequence[int], replicas: int, limits: Limits) -> Iterator[list[list[int]]]:
    """Yield rounds of one batch for each replica, as indices into `lengths`. The last round's may be empty.

    The longest prompts come first, so that a lack of memory shows at once.
    """
    rounds = math.ceil(len(lengths) / (replicas * limits.prompts))
    limits = limits._replace(prompts=math.ceil(len(lengths) / (replicas * rounds)))
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batches and limits.allows(len(batches[-1]) + 1, lengths[batches[-1][0]], lengths[index]):
            batches[-1].append(index)
        else:
            batches.append([index])
    batches += [[] for _ in range(-len(batches) % replicas)]
    yield from (batches[start : start + replicas] for start in range(0, len(batches), replicas))


@torch.no_grad()
def _cache_bytes(model: Model, length: int) -> int:
    """Measure the cache of one sequence of this length, whatever kinds of state the model keeps in it."""
    ids = torch.zeros(1, length, dtype=torch.long, device=get_state(model).device)
    settings = {"max_new_tokens": 1, "do_sample": False, "use_cache": True, "pad_token_id": 0}
    result = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, **settings
    )
    return _bytes_in(result, depth=6)


def _bytes_in(value: Any, depth: int) -> int:
    if isinstance(value, Tensor):
        return value.nbytes
    inner = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
    items = inner.values() if isinstance(inner, dict) else inner
    return sum(_bytes_in(item, depth - 1) for item in items) if depth else 0
