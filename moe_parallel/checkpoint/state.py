"""Saving and restoring a model, an optimizer and the random generators, under names that are the same at any layout."""

import contextlib
import os
import random
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_parallel.checkpoint import moments_8bit
from moe_parallel.checkpoint.folder import CheckpointReader, CheckpointWriter
from moe_parallel.checkpoint.values import decode, encode
from moe_parallel.distributed.agreement import raise_on_all_ranks
from moe_parallel.distributed.finite import require_finite
from moe_parallel.distributed.layout import ranks_of_one_seed
from moe_parallel.distributed.process_group import gather_objects, get_rank
from moe_parallel.errors import UsageError, some
from moe_parallel.lora.formats import adapter_config, write_adapter_config
from moe_parallel.models.adapted import adapter_state, is_adapted, require_no_stock_peft
from moe_parallel.models.moe.frozen import Quantization, method_of
from moe_parallel.models.wrappers import ADAPTER, Model, pretrained_in, unwrap, without_wrappers
from moe_parallel.optim.adamw import AdamW
from moe_parallel.optim.adamw_8bit import SCALES, AdamW8bit
from moe_parallel.parallel.fsdp import reshard
from moe_parallel.pretrained.files import write_configs
from moe_parallel.pretrained.overrides import has_overrides
from moe_parallel.pretrained.source import source_of
from moe_parallel.pretrained.spec import provenance_of, spec_of
from moe_parallel.progress import working_on
from moe_parallel.state import get_state, record_of

WEIGHTS = "model."


@dataclass
class ChangedTensors:
    """The tensors that get no gradient, and that a checkpoint has to hold because they are no longer the source's."""

    restored: set[str] = field(default_factory=set)  # an earlier checkpoint has overwritten them
    updated: set[str] = field(default_factory=set)  # they change in another way, as routers' balancing biases do


def changed_tensors(model: nn.Module) -> ChangedTensors:
    return record_of(model, ChangedTensors)


def save_checkpoint(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    optimizer: torch.optim.Optimizer | None = None,
    scheduler: Any = None,
    extra: Any = None,
) -> None:
    """Write the weights that train, the optimizer, the schedule and the random state. All ranks call it.

    The folder appears only when it is whole and flushed, and replaces a checkpoint of the same name.

    Args:
        path: a folder that all ranks can see.
        extra: rank 0's numbers, strings, small tensors, lists, tuples and dicts, such as the step or a loss scaler's
            `state_dict()`.
    """
    start_saving(model, Path(path).expanduser(), optimizer, scheduler, extra).finish()


def load_checkpoint(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    optimizer: torch.optim.Optimizer | None = None,
    scheduler: Any = None,
) -> Any:
    """Restore what `save_checkpoint` wrote, at any layout, and return its `extra`. All ranks call it.

    Frozen weights are not in a checkpoint, so load the model as before. Create the scheduler before this call.
    """
    stored = CheckpointReader(Path(path).expanduser())
    if problems := misfits(model, stored):
        raise UsageError(
            f"{stored.path} does not fit the model: {some(problems.values(), 2)}. Build the model as it was when the "
            "checkpoint was saved."
        )
    digests = {gather_objects(_source_digest(model))[0], stored.state["source_digest"]} - {None}
    if len(digests) > 1 and not all(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError(f"{stored.path} was trained with different frozen weights. Load {stored.state['source']}.")
    before, now = method_of(stored_quantization(stored)), method_of(get_state(model).quantization)
    if before != now:
        raise UsageError(
            f"{stored.path} was trained with a different quantization of the experts. Load the model with "
            f"quantize_experts={before!r}."
        )
    saved, asked = stored.state["config_overrides"], spec_of(model).config_overrides
    if asked != saved and (asked or not has_overrides(unwrap(pretrained_in(model)).config, saved)):
        raise UsageError(
            f"{stored.path} was trained with another config. Load the model with config_overrides={saved}."
        )
    for name, given in (("optimizer", optimizer), ("scheduler", scheduler)):
        if given is not None and stored.state[name] is None:
            raise UsageError(f"{stored.path} was saved with no {name}. Leave it out.")
    restore(model, stored, optimizer, hyperparameters=True)
    if scheduler is not None:
        scheduler.load_state_dict(_regrouped(decode(stored.state["scheduler"]), model, optimizer, stored))
    return decode(stored.state["extra"])


@working_on("Saving a checkpoint")
def start_saving(
    model: Model,
    path: Path,
    optimizer: torch.optim.Optimizer | None,
    scheduler: Any,
    extra: Any,
    add_files: Callable[[Path], None] | None = None,
    background: bool = False,
    more: Mapping[str, Tensor] | None = None,
) -> CheckpointWriter:
    require_no_stock_peft(model)
    reshard(model)
    base = unwrap(model)
    with raise_on_all_ranks():
        require_finite({n: t for n, t in _weights(model).items() if t.requires_grad}, f"The checkpoint {path}")
        tensors = {WEIGHTS + name: tensor.detach() for name, tensor in _weights(model).items()} | _random_state(model)
        source = source_of(base)
        state = {
            "source": source and source.name,
            "source_commit": source and source.commit,
            "source_digest": _source_digest(model),
            "quantization": str(get_state(model).quantization or "") or None,
            "has_default_dtype": spec_of(model).has_default_dtype,
            "config_overrides": dict(spec_of(model).config_overrides),
            "max_image_pixels": spec_of(model).max_image_pixels,
            "lora_dropout": base.peft_config[ADAPTER].lora_dropout if is_adapted(model) else None,
            "adapter_keys": adapter_state(model).keys,
            "new_tokens": list(spec_of(model).new_tokens),
            "optimizer": optimizer and _describe_optimizer(model, optimizer, tensors),
            "scheduler": scheduler and encode(scheduler.state_dict()),
            "extra": encode(extra),
            "ranks_of_one_seed": _sharing(model),
        }

    def add_all_files(folder: Path) -> None:
        """Write the configs that an export needs besides the weights, and the caller's files."""
        if hasattr(getattr(base, "config", None), "save_pretrained"):
            write_configs(base, base.config, folder)
        if generation := getattr(base, "generation_config", None):
            generation.to_json_file(folder / "generation_config.json")
        if is_adapted(model):
            write_adapter_config(adapter_config(base), folder)
        if add_files:
            add_files(folder)

    return CheckpointWriter(path, {**tensors, **(more or {})}, state, add_all_files, background)


def stored_quantization(stored: CheckpointReader) -> Quantization | None:
    return Quantization.parse(stored.state["quantization"])


def misfits(model: nn.Module, stored: CheckpointReader) -> dict[str, str]:
    """Return a description of the problem for each weight in which the model and the checkpoint disagree."""
    reshard(model)
    ours = {name: list(tensor.shape) for name, tensor in _weights(model).items()}
    theirs = {key.removeprefix(WEIGHTS): e["shape"] for key, e in stored.tensors.items() if key.startswith(WEIGHTS)}
    frozen = {name: list(tensor.shape) for name, tensor in _tensors(model).items()}
    optional = changed_tensors(model).updated  # the source has them as they were before the updates began
    problems = {name: f"it lacks {name}" for name in ours if name not in theirs and name not in optional}
    for name, shape in theirs.items():
        if name not in frozen:
            problems[name] = f"the model has no {name}"
        elif frozen[name] != shape:
            problems[name] = f"{name} was {shape} and is {frozen[name]}"
    return problems


@working_on("Loading the checkpoint")
def restore(
    model: nn.Module,
    stored: CheckpointReader,
    optimizer: torch.optim.Optimizer | None,
    hyperparameters: bool,
    skipped: Collection[str] = (),
) -> None:
    named = {WEIGHTS + name: tensor for name, tensor in _tensors(model).items() if name not in skipped}
    stored_weights = {key.removeprefix(WEIGHTS) for key in stored.tensors if key.startswith(WEIGHTS)}
    if lost := sorted(name for name in stored_weights if WEIGHTS + name not in named and name not in skipped):
        raise UsageError(
            f"{stored.path} has {some(lost)}, for which the model has no place. Build the model as it was when the "
            "checkpoint was saved."
        )
    state = _empty_optimizer_state(model, optimizer, stored, hyperparameters, skipped) if optimizer else None
    stored.load({key: t.detach() for key, t in named.items() if key in stored.tensors} | (state[1] if state else {}))
    if optimizer and state:
        optimizer.load_state_dict(state[0])
    restore_random_state(model, stored)
    # One that is frozen from now on must stay in the checkpoints.
    changed_tensors(model).restored = {key.removeprefix(WEIGHTS) for key in named if key in stored.tensors}


def _source_digest(model: nn.Module) -> str | None:
    """Return the digest of the source's weights on rank 0. Return None on other ranks, or if the files are gone."""
    origin = provenance_of(model).origin
    with contextlib.suppress(UsageError, OSError):
        return origin.digest if origin and get_rank() == 0 else None
    return None


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's parameters and persistent buffers by name, with a tied weight listed only once."""
    first = {t: name for name, t in reversed(unwrap(model).state_dict(keep_vars=True).items()) if isinstance(t, Tensor)}
    return {without_wrappers(name): tensor for tensor, name in reversed(first.items())}


def _weights(model: Model) -> dict[str, Tensor]:
    """Return the tensors that a checkpoint must hold because the source checkpoint cannot restore them.

    These are the trainable parameters, the buffers, and any tensor that was loaded from an adapter or an earlier
    checkpoint, or that is updated without a gradient.
    """
    brought = {name.removeprefix("base_model.model.") for name in adapter_state(model).keys.values()}
    brought |= changed_tensors(model).restored | changed_tensors(model).updated
    return {
        name: tensor
        for name, tensor in _tensors(model).items()
        if tensor.requires_grad or name in brought or not isinstance(tensor, nn.Parameter)
    }


def _groups(model: nn.Module, optimizer: torch.optim.Optimizer) -> list[dict[str, Tensor]]:
    names = {tensor: name for name, tensor in _tensors(model).items()}
    if any(parameter not in names for group in optimizer.param_groups for parameter in group["params"]):
        raise UsageError("The optimizer has a parameter that the model lacks. Create it after sharding the model.")
    return [{names[parameter]: parameter for parameter in group["params"]} for group in optimizer.param_groups]


def _describe_optimizer(model: nn.Module, optimizer: torch.optim.Optimizer, tensors: dict[str, Tensor]) -> Any:
    """Return a JSON description of the optimizer's state, and add its large tensors to `tensors`.

    Parameter groups may differ between layouts, so each parameter records its own group.
    """
    parameters: dict[str, Any] = {}
    for number, group in enumerate(_groups(model, optimizer)):
        for name, parameter in group.items():
            parameters[name] = {"group": number, "tensors": [], "values": {}}
            for key, value in optimizer.state.get(parameter, {}).items():
                alike = isinstance(value, Tensor) and value.shape == parameter.shape and key != "step"
                if isinstance(optimizer, AdamW8bit) and key.endswith(SCALES):
                    if value.numel():
                        tensors[moments_8bit.scales_key(f"optimizer.{name}.{key.removesuffix(SCALES)}", parameter)] = (
                            value
                        )
                elif alike and isinstance(value, DTensor) == isinstance(parameter, DTensor):
                    tensors[f"optimizer.{name}.{key}"] = value
                    parameters[name]["tensors"].append(key)
                elif isinstance(value, Tensor) and value.ndim:
                    raise UsageError(
                        f"The {key} of {type(optimizer).__name__} is not shaped and sharded like its parameter, so it "
                        "cannot move to another layout. Use an optimizer such as AdamW."
                    )
                else:
                    parameters[name]["values"][key] = encode(value)
    groups = [
        {k: v for k, v in group.items() if k not in ("params", "param_names")} for group in optimizer.param_groups
    ]
    return {"class": type(optimizer).__name__, "groups": encode(groups), "parameters": parameters}


def _regrouped(state: Any, model: nn.Module, optimizer: torch.optim.Optimizer | None, stored: CheckpointReader) -> Any:
    """Return a scheduler's state with its per-group lists rearranged for the optimizer's current parameter groups.

    The checkpoint may come from a layout with different groups.
    """
    if optimizer is None or not isinstance(state, dict):
        return state
    saved = stored.state["optimizer"]
    firsts = [saved["parameters"].get(next(iter(group), None), {"group": 0}) for group in _groups(model, optimizer)]
    lists = {key for key, value in state.items() if isinstance(value, list) and len(value) == len(saved["groups"])}
    per_group = {key for key in lists if "lr" in key or "momentum" in key}
    return state | {key: [state[key][first["group"]] for first in firsts] for key in per_group}


def _empty_optimizer_state(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    stored: CheckpointReader,
    hyperparameters: bool,
    skipped: Collection[str],
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the optimizer's state dict, and the tensors in it that are still to be read."""
    saved = stored.state["optimizer"]
    if saved["class"] != type(optimizer).__name__:
        raise UsageError(
            f"{stored.path} has the state of {saved['class']}. Use that optimizer, or load the checkpoint without an "
            "optimizer."
        )
    state_dict, tensors = {"state": {}, "param_groups": optimizer.state_dict()["param_groups"]}, {}
    parts = moments_8bit.saved_parts(stored)
    for group, named in zip(state_dict["param_groups"], _groups(model, optimizer), strict=True):
        for index, (name, parameter) in zip(group["params"], named.items(), strict=True):
            if name in skipped or not (entry := saved["parameters"].get(name)):
                continue
            if hyperparameters:
                # How the update is computed is this machine's business.
                local = {key: group[key] for key in ("foreach", "fused", "capturable") if key in group}
                group.update(decode(saved["groups"][entry["group"]]), **local)
            state = decode(entry["values"])
            if entry["tensors"] and isinstance(optimizer, AdamW):
                state |= optimizer.new_moments(parameter, optimizer.state_device(parameter))
            for key in entry["tensors"]:
                stored_key = f"optimizer.{name}.{key}"
                if key not in state:
                    state[key] = torch.empty_like(parameter.detach())
                if (stored_key in parts) != (key + SCALES in state):
                    raise UsageError(
                        f"{stored.path} stores the optimizer moments of {name} with a different number of bits. Create "
                        "the optimizer as it was when the checkpoint was saved."
                    )
                if stored_key not in parts:
                    tensors[stored_key] = state[key]
                elif (of_scales := moments_8bit.scales_key(stored_key, parameter)) in parts[stored_key]:
                    tensors |= {stored_key: state[key], of_scales: state[key + SCALES]}
                else:
                    moments_8bit.requantize(stored, stored_key, parts[stored_key], state[key], state[key + SCALES])
            if state:
                state_dict["state"][index] = state
    return state_dict, tensors


def _random_state(model: nn.Module) -> dict[str, Tensor]:
    prefix, numpy_state = f"random.{get_rank()}.", np.random.get_state(legacy=False)["state"]
    states = {
        "cpu": torch.get_rng_state(),
        "python": torch.tensor(random.getstate()[1]),
        "numpy": torch.tensor([*numpy_state["key"].tolist(), numpy_state["pos"]]),
    }
    if (device := next(model.parameters()).device).type != "cpu":
        states[device.type] = torch.get_device_module(device.type).get_rng_state(device)
    return {prefix + name: state for name, state in states.items()}


def restore_random_state(model: nn.Module, stored: CheckpointReader) -> None:
    sharing, before, device = _sharing(model), stored.state["ranks_of_one_seed"], next(model.parameters()).device
    prefix = f"random.{get_rank() // sharing * before}."
    # A rank or a device that the saved run did not have gets numbers of its own.
    seed = random.Random(prefix.encode() + stored.read("random.0.cpu").numpy().tobytes()).getrandbits(32)
    torch.manual_seed(seed)
    if prefix + "cpu" not in stored.tensors:
        random.seed(seed)
        np.random.seed(seed)
        return
    torch.set_rng_state(stored.read(prefix + "cpu"))
    random.setstate((3, tuple(stored.read(prefix + "python").tolist()), None))
    *key, position = stored.read(prefix + "numpy").tolist()
    np.random.set_state(("MT19937", np.array(key, np.uint32), position, 0, 0.0))
    if device.type != "cpu" and prefix + device.type in stored.tensors:
        torch.get_device_module(device.type).set_rng_state(stored.read(prefix + device.type), device)


def _sharing(model: nn.Module) -> int:
    return ranks_of_one_seed(get_state(model).layout)
