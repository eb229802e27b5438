"""What to change when `plan` finds that no layout fits."""

import copy
import math
from collections.abc import Iterator
from typing import Any

from moe_parallel.planner.gpus import GPUS
from moe_parallel.train.layout_search import Cluster, Planner

_MOST_GPUS = 4096
_SHORTEST, _LOWEST_RANK = 256, 4  # that are suggested


def remedies_for(planner: Planner, cluster: Cluster) -> list[str]:
    """Return changes that each make some layout fit: first the cheapest ways to save memory, then single flags."""
    on_this_cluster = [*_smaller_batches(planner, cluster), *_smaller_models(planner, cluster)]
    savers = [way.describe() for way in planner.savers(cluster)]
    if not (savers or on_this_cluster):
        on_this_cluster = list(_shorter_with_savers(planner, cluster))
    return [*savers, *_other_clusters(planner, cluster), *on_this_cluster]


def _other_clusters(planner: Planner, cluster: Cluster) -> Iterator[str]:
    more = (cluster.gpus * 2**power for power in range(1, int(math.log2(max(_MOST_GPUS // cluster.gpus, 2))) + 1))
    more = (gpus + (-gpus % cluster.per_node if gpus > cluster.per_node else 0) for gpus in more)
    if gpus := next((gpus for gpus in more if planner.fits(cluster._replace(gpus=gpus))), None):
        yield f"--gpus {gpus}"
    larger = sorted(
        (gpu.memory_gib, name)
        for name, gpu in GPUS.items()
        if gpu.memory_gib > cluster.gpu.memory_gib and gpu.is_rented_widely and " " not in name
    )
    if card := next((name for _, name in larger if planner.fits(cluster._replace(gpu=GPUS[name]))), None):
        yield f"--gpu {card}" if cluster.gpu in GPUS.values() else f"--gpu {card}, and no --gpu_memory_gb"


def _smaller_batches(planner: Planner, cluster: Cluster) -> Iterator[str]:
    smaller: dict[str, list[Any]] = {"max_seq_length": _shorter_lengths(planner), "per_device_train_batch_size": [1]}
    for name, values in (smaller | {"activation_checkpointing": ["full"]}).items():
        if value := next(
            (value for value in values if _on_other_batches(planner, **{name: value}).fits(cluster)), None
        ):
            yield f"--{name} {value}"


def _smaller_models(planner: Planner, cluster: Cluster) -> Iterator[str]:
    options = planner.options
    if options.lora.trains_adapters and not options.lora.adapter_name_or_path:
        ranks = _halves(options.lora.lora_r, _LOWEST_RANK)
        if rank := next((rank for rank in ranks if _of_another_model(planner, lora_r=rank).fits(cluster)), None):
            yield f"--lora_r {rank}"
    changes: dict[str, Any] = {"use_lora": "all", "load_model_dtype": "bfloat16"}
    if not planner.shards_experts and planner.sizes.experts:
        changes["use_lora"] = "attn-only"
    if options.routers.router_bias_update_rate or options.frozen.given():  # which take no adapters
        del changes["use_lora"]
    for name, value in changes.items():
        if options.flat()[name] == value:
            continue
        changed = _of_another_model(planner, **{name: value})
        if changed.fits(cluster):
            yield f"--{name} {value}"
        elif name == "use_lora" and not options.lora.trains_adapters:
            yield from (way.describe(use_lora=value) for way in changed.savers(cluster))


def _shorter_with_savers(planner: Planner, cluster: Cluster) -> Iterator[str]:
    for length in _shorter_lengths(planner):
        if ways := _on_other_batches(planner, max_seq_length=length).savers(cluster):
            yield from (way.describe(max_seq_length=str(length)) for way in ways)
            return


def _shorter_lengths(planner: Planner) -> list[int]:
    longest = (
        planner.length if planner.data is None or planner.options.data.packing else int(planner.data.lengths.max())
    )
    return _halves(longest, _SHORTEST)


def _halves(number: int, least: int) -> list[int]:
    """Return the powers of two below `number`, from the largest down to `least`."""
    return [2**power for power in reversed(range((number - 1).bit_length())) if 2**power >= least]


def _on_other_batches(planner: Planner, **changes: Any) -> Planner:
    """Return the planner with flags changed that leave the model as it is, so that it need not be built again."""
    changed = copy.copy(planner)
    changed.options = planner.options.changed(**changes)
    return changed


def _of_another_model(planner: Planner, **changes: Any) -> Planner:
    return Planner(planner.options.changed(**changes), planner.loss, planner.frozen, planner.data)
