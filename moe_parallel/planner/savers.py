"""The cheapest settings with which a run that is too large would fit."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from moe_parallel.config import as_offloads
from moe_parallel.errors import settings
from moe_parallel.models.moe.frozen import quantizes
from moe_parallel.planner.memory import estimate, host_bytes
from moe_parallel.planner.profile import ModelProfile, Storage, Workload


class _Saver(NamedTuple):
    flag: str
    value: str
    cost: int  # a rough order, by what it takes of the speed and of the accuracy


class WayToFit(NamedTuple):
    flags: dict[str, str]
    host_bytes: int  # of a rank

    def describe(self, **first: str) -> str:
        host = f" ({self.host_bytes / 2**30:.1f} GiB of host memory a rank)" if self.host_bytes else ""
        return settings(first | self.flags) + host


_SAVERS = (
    _Saver("lora_dtype", "bfloat16", 1),
    _Saver("optim", "adamw_8bit", 2),
    _Saver("offload", "activations", 4),
    _Saver("quantize_experts", "fp8", 5),
    _Saver("quantize_experts", "nf4", 8),
    _Saver("offload", "experts", 8),
    _Saver("offload", "optimizer", 14),
)
_STREAMING_COST = 11  # for each byte of an offloaded expert's weight, on top


def cheapest_savers(
    model: ModelProfile, runs: Sequence[Workload], usable: int, may_offload_activations: bool, of_host: float = math.inf
) -> list[WayToFit]:
    """Return the cheapest flags with which one of these runs fits, and if they quantize, the cheapest that do not.

    `usable` and `of_host` are the bytes that a rank has on its device and in host memory.
    """
    savers = [saver for saver in _SAVERS if _applies(saver, model, runs[0])]
    savers = [saver for saver in savers if may_offload_activations or saver.value != "activations"]

    def changed(run: Workload, chosen: Sequence[_Saver]) -> Workload:
        return dataclasses.replace(run, storage=_with(run.storage, chosen))

    def cost(chosen: Sequence[_Saver]) -> float:
        streamed = [
            share.itemsize for unit in model.parts(changed(runs[0], chosen)) for share in unit if share.is_offloaded
        ]
        return sum(saver.cost for saver in chosen) + _STREAMING_COST * max(streamed, default=0)

    runs = [run for run in map(_at_its_leanest, runs) if estimate(model, changed(run, savers)).fits(usable)]
    found: list[WayToFit] = []
    for chosen in sorted(_combinations(savers if runs else []), key=cost):
        is_lossy = any(saver.flag == "quantize_experts" for saver in chosen)
        if found and is_lossy:
            continue
        run = next((run for run in (changed(each, chosen) for each in runs) if estimate(model, run).fits(usable)), None)
        if run is None or (host := sum(host_bytes(model, run).values())) > of_host:
            continue
        flags = {saver.flag: saver.value for saver in chosen}
        found.append(WayToFit(flags | ({"offload": " ".join(run.storage.offload)} if "offload" in flags else {}), host))
        if not is_lossy:
            break
    return found


def _applies(saver: _Saver, model: ModelProfile, run: Workload) -> bool:
    if saver.flag == "lora_dtype":
        trained = (parameter for unit in model.units for parameter in unit if parameter.requires_grad)
        return model.frozen_base and any(parameter.dtype == torch.float32 for parameter in trained)
    if saver.flag == "optim":
        return run.storage.optim != saver.value
    if saver.flag == "quantize_experts":
        shrinks = any(quantizes(saver.value, model.released.get(weight)) for weight in model.frozen_experts)
        return shrinks and run.storage.quantize_experts not in (saver.value, "nf4")
    is_possible = run.device_type == "cuda" and (saver.value != "experts" or bool(model.frozen_experts))
    return is_possible and saver.value not in run.storage.offload


def _combinations(savers: list[_Saver]) -> Iterator[tuple[_Saver, ...]]:
    for count in range(1, len(savers) + 1):
        for chosen in itertools.combinations(savers, count):
            if sum(saver.flag == "quantize_experts" for saver in chosen) < 2:
                yield chosen


def _with(storage: Storage, chosen: Sequence[_Saver]) -> Storage:
    """Return the storage settings with the chosen savers applied. Of two quantization methods, the later wins."""
    for saver in chosen:
        if saver.flag == "lora_dtype":
            storage = storage._replace(narrows_adapters=True)
        elif saver.flag == "optim":
            storage = storage._replace(optim=saver.value)
        elif saver.flag == "quantize_experts":
            storage = storage._replace(quantize_experts=saver.value)
        else:
            storage = storage._replace(offload=as_offloads([*storage.offload, saver.value]))
    return storage


def _at_its_leanest(run: Workload) -> Workload:
    mode = "full" if run.activation_checkpointing == "auto" else run.activation_checkpointing
    is_tiled = run.may_tile and mode == "full"
    return dataclasses.replace(
        run, activation_checkpointing=mode, layer_modes=(), reshard_after_forward=True, is_tiled=is_tiled
    )
