"""Finding a model and its tensors inside the wrappers of PEFT, FSDP2 and the compiler, which rename the tensors."""

import re
from typing import Any, TypeAlias

from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

from moe_parallel import _compat
from moe_parallel.models.moe.frozen import FrozenWeight, frozen_weights

Model: TypeAlias = PreTrainedModel | PeftModel  # a transformers model, with or without PEFT's wrapper

ADAPTER = "default"
_COPY = f".modules_to_save.{ADAPTER}."


def unwrap(model: nn.Module) -> Any:
    model = dict(model.named_children()).get(_compat.COMPILED_CHILD, model)
    return model.get_base_model() if isinstance(model, PeftModel) else model


def pretrained_in(model: nn.Module) -> Any:
    """Return the model itself, or the language model inside a user's module, with its PEFT wrapper if it has one."""
    if isinstance(unwrap(model), PreTrainedModel):
        return model
    inner = (module for module in model.modules() if isinstance(module, PeftModel | PreTrainedModel))
    return next((module for module in inner if unwrap(module).can_generate()), model)


def without_wrappers(name: str) -> str:
    """Drop what `torch.compile` and `checkpoint_wrapper` add to a name."""
    return re.sub(rf"\b({_compat.COMPILED_CHILD}|{_compat.CHECKPOINTED_CHILD})\.", "", f"{name}.")[:-1]


def base_name(name: str) -> str:
    return re.sub(
        rf"\.((token_adapter\.)?base_layer|original_module|modules_to_save\.{ADAPTER})(?=\.|$)",
        "",
        without_wrappers(name),
    )


def base_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the pretrained model's own tensors, under the names that they have without adapters.

    A quantized or offloaded weight appears as one parameter on the meta device, instead of its parts.
    """
    frozen = {name: weight.logical for name, weight in base_frozen_weights(model).items()}
    own = {base_name(n): t for n, t in _state(model).items() if not _is_of_adapter(n) and _COPY not in n}
    return {name: tensor for name, tensor in own.items() if name.rpartition(".")[0] not in frozen} | frozen


def base_frozen_weights(model: nn.Module) -> dict[str, FrozenWeight]:
    """Return the quantized or offloaded weights, under their names in `base_tensors`."""
    return {base_name(name): weight for name, weight in frozen_weights(unwrap(model)).items()}


def saved_copies(model: nn.Module) -> dict[str, Tensor]:
    """Return the copies that `modules_to_save` trains, under the names of their originals."""
    return {base_name(name): tensor for name, tensor in _state(model).items() if _COPY in name}


def adapter_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in _state(model).items() if _is_of_adapter(name)}


def _is_of_adapter(name: str) -> bool:
    return re.search(rf"\.(lora_(embedding_)?[AB]|trainable_tokens_delta)\.{ADAPTER}\b", name) is not None


def _state(model: nn.Module) -> dict[str, Tensor]:
    return unwrap(model).state_dict(keep_vars=True)


def is_remote(model_or_config: Any) -> bool:
    """Whether the object's class is remote code from the checkpoint, which the user has thus agreed to run."""
    return any(cls.__module__.startswith(TRANSFORMERS_DYNAMIC_MODULE_NAME) for cls in type(model_or_config).__mro__)
