"""Adapting a trainer that generates, either with the sharded model itself or with a vLLM that gets its weights."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
import transformers
from torch import Tensor
from transformers import TrainingArguments

from moe_parallel import _compat
from moe_parallel.distributed.layout import Layout
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError, warn
from moe_parallel.export.serving.commands import vllm_overrides
from moe_parallel.export.stream import whole_weights
from moe_parallel.export.weights import WeightsForm, sharded_weights
from moe_parallel.models.adapted import is_adapted
from moe_parallel.models.packing.padding import longest_padded
from moe_parallel.models.patching import wrap_method
from moe_parallel.models.wrappers import Model, pretrained_in, unwrap
from moe_parallel.parallel.fsdp import staying_gathered
from moe_parallel.pretrained.files import read_quantization
from moe_parallel.pretrained.source import source_of
from moe_parallel.pretrained.spec import spec_of
from moe_parallel.state import get_state


def require_generation_works(args: TrainingArguments, layout: Layout) -> None:
    if layout.tensor * layout.context > 1:
        raise UsageError(
            "TRL gives each rank prompts and rewards of its own, but the ranks of a tensor or context group need the "
            "same batch. Leave the tensor and context degrees out of the layout."
        )
    for name in ("use_transformers_continuous_batching", "cast_lm_head_to_fp32"):
        if getattr(args, name, False):
            raise UsageError(f"{name} does not work with sharded experts, as it casts the model. Leave it out.")


def adapt_generation(trainer: Any, quantization: str | None) -> None:
    """Adapt a trainer's generation to the sharded model. Call this after TRL has constructed the trainer.

    vLLM gets the weights in the format `quantization`. By default, a vLLM that TRL starts gets the format of the source
    checkpoint, which it has loaded, and a server gets 16-bit weights.
    """
    model, base = trainer.model, unwrap(trainer.model)
    asks_a_server = getattr(trainer, "use_vllm", False)
    if getattr(trainer, "tools", None) and not asks_a_server and dist.get_world_size() > 1:
        raise UsageError(
            "With tools, TRL makes some ranks generate more often than others, but a sharded model needs all ranks "
            "for every generation. Set use_vllm."
        )
    if not asks_a_server and not longest_padded(base):
        raise UsageError(
            f"TRL pads the prompts of a batch, but transformers {transformers.__version__} pools that padding into "
            "this model's compressed keys, which would change the completions. Upgrade transformers, or set use_vllm."
        )
    if getattr(trainer.args, "ds3_gather_for_generation", True):
        wrap_method(base, "generate", _generate_gathered, model)
    if getattr(trainer, "log_multimodal", False):
        _compat.wrap_scored_generation(trainer, _logging_images_together)
    if vllm := getattr(trainer, "vllm_generation", None):
        _require_same_config_in_vllm(model, vllm.mode)
        is_server, source = vllm.mode == "server", source_of(unwrap(pretrained_in(model)))
        default = "source" if source and not is_server and read_quantization(source) else "none"
        form = WeightsForm(quantization=quantization or default, seed=trainer.args.seed)
        _compat.set_weights_for_vllm(vllm, functools.partial(_whole_weights, model, form, is_server))


def _require_same_config_in_vllm(model: Model, mode: str) -> None:
    """Refuse a vLLM that is known to lack the model's config overrides, and say what a server needs."""
    if not (overrides := spec_of(model).config_overrides):
        return
    flag = vllm_overrides(overrides)
    if mode != "server":
        raise UsageError(
            f'TRL starts its own vLLM without the model\'s config overrides. Use vllm_mode="server", and start that '
            f"server with {flag}."
        )
    warn(
        "vLLM gets only the weights, not the config overrides, so it samples from another model unless it was started "
        f"with {flag}."
    )


def _logging_images_together(trainer: Any, generate: Callable[..., Any], rows: list[Any]) -> Any:
    """Generate a batch, and gather its images for TRL's log on all ranks.

    TRL gathers the images only on the ranks that have some, and those ranks would hang waiting for the others.
    """
    trainer.log_multimodal = False
    try:
        batch = generate(rows)
    finally:
        trainer.log_multimodal = True
    images = [each for of_rank in gather_objects(batch.get("images") or [[]] * len(rows)) for each in of_rank]
    _compat.log_images(trainer, images if any(images) else [])
    return batch


def _generate_gathered(generate: Callable[..., Any], model: Model, *args: Any, **kwargs: Any) -> Any:
    with staying_gathered(model):
        return generate(*args, **kwargs)


def _whole_weights(model: Model, form: WeightsForm, only_rank_zero_sends: bool) -> Iterator[tuple[str, Tensor]]:
    """Yield the model's whole weights, with any adapter merged, under the checkpoint's keys, which vLLM loads."""
    device = get_state(model).device
    yield from whole_weights(sharded_weights(model, is_adapted(model), form, onto=device), device, only_rank_zero_sends)
