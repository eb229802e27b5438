"""Reading and writing PEFT's adapter folder.

PEFT stores a projection's expert adapters as two matrices: A as [E * R, in], expert after expert, and B as
[out, R * E], with the experts interleaved. If both projections are adapted, gate_up_proj's keys have `.base_layer`.
"""

import contextlib
import copy
import dataclasses
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file
from torch import Tensor

from moe_parallel.distributed.agreement import Lockstep
from moe_parallel.distributed.finite import require_finite
from moe_parallel.distributed.gather import Gatherer
from moe_parallel.distributed.shards import fill_from
from moe_parallel.errors import UsageError, setting, some, warn
from moe_parallel.experts.module import ShardedExperts
from moe_parallel.models.adapted import adapter_state
from moe_parallel.models.build import materialize
from moe_parallel.models.layers import find_layers
from moe_parallel.models.wrappers import ADAPTER, Model, is_remote, unwrap, without_wrappers
from moe_parallel.pretrained.adapter import FACTS_KEY, PREFIX, Adapter, Facts, misfit
from moe_parallel.pretrained.files import read_config
from moe_parallel.pretrained.source import source_of
from moe_parallel.pretrained.spec import spec_of, update_spec


def check_adapter(model: Model, adapter: Adapter) -> dict[str, str]:
    """Map each stored key to its tensor's name in the model. Refuse an adapter whose keys or shapes do not fit."""
    tensors, names = model.state_dict(keep_vars=True), stored_names(model, embeddings=True)
    stored = adapter.tensors.keys()
    for problem, keys in (
        ("has no place for", stored - names.keys()),
        ("also needs", stored_names(model).keys() - stored),
    ):
        if keys:
            raise misfit(adapter, f"the model {problem} {some(sorted(keys))}")
    for key, view in adapter.tensors.items():
        expected = tuple(to_peft(key, torch.empty(tensors[names[key]].shape, device="meta")).shape)
        if view.shape != expected:
            raise misfit(adapter, f"{key} is stored as {list(view.shape)}, and the model needs {list(expected)}")
    return {key: names[key] for key in stored}


def load_adapter(model: Model, adapter: Adapter, device: torch.device) -> None:
    tensors = model.state_dict(keep_vars=True)
    adapter_state(model).keys = check_adapter(model, adapter)
    update_spec(model, max_image_pixels=spec_of(model).max_image_pixels or adapter.facts.max_image_pixels)
    for key, name in adapter_state(model).keys.items():
        tensor = tensors[name]
        if tensor.is_meta:
            materialize(tensor, device)
        fill_from(tensor, from_peft(key, adapter.tensors[key].read(), tensor.shape))
    adapter.weights.close()
    if not adapter.facts.base:  # a fingerprint has the number of layers
        _warn_if_from_truncated_model(model, adapter)


def _warn_if_from_truncated_model(model: Model, adapter: Adapter) -> None:
    """Warn if the adapter seems to have been trained on a truncated model.

    Such an adapter covers only the first layers, although a later layer has a module of the same name as an adapted
    one.
    """
    layers = find_layers(unwrap(model))
    names = {module: f"{PREFIX}{without_wrappers(name)}." for name, module in unwrap(model).named_modules()}
    modules = [
        {
            key.removeprefix(names[layer]).partition(".lora_")[0]
            for key in adapter.tensors
            if key.startswith(names[layer])
        }
        for layer in layers
    ]
    depth = max((number for number, found in enumerate(modules, 1) if found), default=len(layers))
    adapted = set().union(*modules)
    if any(without_wrappers(name) in adapted for layer in layers[depth:] for name, _ in layer.named_modules()):
        warn(
            f"The adapter {adapter.weights.name} has only the first {depth} of the model's {len(layers)} layers. If "
            f"it was trained on a truncated model, add {setting('truncate_model_for_debug', depth)} to get the model "
            "that was trained."
        )


def gather_adapter(model: Model, lockstep: Lockstep) -> Iterator[tuple[str, Tensor]]:
    tensors = model.state_dict(keep_vars=True)
    names = exported_names(model)
    gatherer = Gatherer({name: tensors[name] for name in names.values()}, lockstep)

    def fetch(key: str) -> Tensor:
        require_finite({key: (tensor := gatherer.fetch(names[key]))}, "The adapter")
        return to_peft(key, tensor).contiguous()

    return ((key, fetch(key)) for key in sorted(names))


def adapter_config(model: Model) -> LoraConfig:
    """Return a copy of the model's `LoraConfig` in the form in which it is saved."""
    config = copy.deepcopy(model.peft_config[ADAPTER])
    config.inference_mode = True
    if config.target_parameters:
        config.lora_dropout = 0.0  # PEFT refuses any other beside them
    return config


def write_adapter(config: LoraConfig, tensors: dict[str, Tensor], folder: Path, facts: Facts | None = None) -> None:
    """Write an adapter's tensors, facts and config to `folder`.

    Tensors that share memory, such as the A of a gate and an up projection, are cloned because safetensors refuses
    them.
    """
    uses = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    apart = {
        key: tensor.clone(memory_format=torch.contiguous_format)
        if uses[tensor.untyped_storage().data_ptr()] > 1
        else tensor.contiguous()
        for key, tensor in tensors.items()
    }
    # safetensors writes several keys in a random order, and equal adapters should be equal files.
    metadata = {FACTS_KEY: json.dumps(dataclasses.asdict(facts or Facts()), separators=(",", ":"))}
    save_file(apart, folder / SAFETENSORS_WEIGHTS_NAME, metadata=metadata)
    write_adapter_config(config, folder)


def write_adapter_config(config: LoraConfig, folder: Path) -> None:
    """Write the config with its `target_modules` sorted.

    PEFT keeps them in a set, whose order would give a different file each time.
    """
    config = copy.copy(config)
    config.target_modules = sorted(config.target_modules)
    config.save_pretrained(str(folder))


def exported_names(model: Model) -> dict[str, str]:
    """Map each key of the exported adapter to the name of its tensor in the model."""
    return stored_names(model, embeddings=_is_resized(model)) | adapter_state(model).keys


def stored_names(model: Model, embeddings: bool = False) -> dict[str, str]:
    """Map each key that PEFT would store to the name of its tensor in the model.

    With `embeddings`, include the frozen embedding layers that PEFT sometimes stores.
    """
    names = {}
    for prefix, module in model.named_modules():
        if isinstance(module, ShardedExperts):
            for projection in module.adapters:
                inner = ".base_layer" if projection != "down_proj" and len(module.adapters) == 2 else ""
                for factor in ("lora_A", "lora_B"):
                    names[f"{prefix}{inner}.{factor}.weight"] = f"{prefix}.adapters.{projection}.{factor}.{ADAPTER}"
    # PEFT picks and renames the rest. It is handed a number for each tensor, so that it gathers nothing.
    rest = sorted(model.state_dict().keys() - names.values())
    numbers = {name: torch.tensor(number) for number, name in enumerate(rest)}
    picked = get_peft_model_state_dict(model, numbers, save_embedding_layers=embeddings)
    names |= {key: rest[int(number)] for key, number in picked.items()}
    return {without_wrappers(key): name for key, name in names.items()}


def _is_resized(model: Model) -> bool:
    """Whether the vocabulary was resized, so that the adapter has to include the embedding layers.

    No base model has the rows of new tokens. The result is False if the adapter already stores those rows.
    """
    if spec_of(model).new_tokens:
        return False
    with contextlib.suppress(UsageError):
        source = read_config(repo, is_remote(model.config)) if (repo := source_of(unwrap(model))) else model.config
        return source.get_text_config().vocab_size != model.config.get_text_config().vocab_size
    return False


def to_peft(key: str, tensor: Tensor) -> Tensor:
    if tensor.ndim != 3 or ".lora_" not in key:
        return tensor
    return tensor.flatten(0, 1) if ".lora_A." in key else tensor.permute(1, 2, 0).flatten(1)


def from_peft(key: str, tensor: Tensor, shape: torch.Size) -> Tensor:
    if len(shape) != 3 or ".lora_" not in key:
        return tensor
    return tensor.view(shape) if ".lora_A." in key else tensor.view(*shape[1:], shape[0]).permute(2, 0, 1)
