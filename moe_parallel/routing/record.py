"""Recording the experts that a forward or a generation chooses."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, GenerationMixin

from moe_parallel.errors import UsageError
from moe_parallel.experts.module import ShardedExperts
from moe_parallel.models.moe.find import find_experts
from moe_parallel.models.patching import wrapping_method
from moe_parallel.models.wrappers import pretrained_in, unwrap
from moe_parallel.parallel.sequence import all_tokens
from moe_parallel.routing.calls import Call, find_backbone
from moe_parallel.state import get_state


class Recording:
    """The recorded expert choices and tokens of the examples of all calls so far, in their order."""

    def __init__(self) -> None:
        self._parts: list[list[tuple[Tensor | None, Tensor]]] = []

    @property
    def choices(self) -> list[Tensor]:
        """For each example, the experts of each real token, as [tokens, MoE layers, top k] on the CPU."""
        return [torch.cat([choices for _, choices in parts]).cpu() for parts in self._parts]

    @property
    def input_ids(self) -> list[list[int]]:
        """For each example, the ids of its real tokens."""
        return [[token for ids, _ in parts if ids is not None for token in ids.tolist()] for parts in self._parts]

    def add(self, call: Call, choices: Tensor) -> None:
        if not (call.continues and self._parts):
            self._parts += [[] for _ in call.lengths]
        real = call.tokens_of_examples.to(choices.device, non_blocking=True)
        of_examples = choices.flatten(0, 1)[real].split(call.lengths)
        ids = (
            [None] * len(call.lengths) if call.input_ids is None else call.input_ids.flatten()[real].split(call.lengths)
        )
        for parts, part in zip(self._parts[-len(call.lengths) :], zip(ids, of_examples, strict=True), strict=True):
            parts.append(part)


@contextlib.contextmanager
def record_routing(model: nn.Module) -> Iterator[Recording]:
    """Return a context that records which experts each token is routed to, in forward passes and in generation.

    All ranks must call this function. Beam search is not supported inside the context.

    Args:
        model: A model whose experts are sharded.

    Yields:
        A `Recording`, whose `choices` you can pass to `replay_routing`.
    """
    backbone, meshes, recording = find_backbone(model), get_state(model).meshes, Recording()
    layers: list[Any] = list(find_experts(backbone).values())
    if meshes is None or not all(isinstance(layer, ShardedExperts) for layer in layers):
        raise UsageError("record_routing needs sharded experts. Call shard_moe, load_model or parallelize first.")
    calls: list[Call] = []

    def note(module: nn.Module, args: Any, output: Any) -> None:
        batch, length = (call := calls.pop()).is_real.shape
        choices = torch.stack([layer.choices for layer in layers], dim=1).int().unflatten(0, (batch, -1))
        recording.add(call, choices if call.is_whole else all_tokens(meshes, choices, length))

    base = unwrap(pretrained_in(model))
    without_beams: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
    if isinstance(base, GenerationMixin):
        without_beams = wrapping_method(base, "generate", _generate_without_beams, base.generation_config)
    before = [layer.notes_choices for layer in layers]
    for layer in layers:
        layer.notes_choices = True
    try:
        with (
            backbone.register_forward_pre_hook(lambda *call: calls.append(Call.of(*call)), with_kwargs=True),
            backbone.register_forward_hook(note),
            without_beams,
        ):
            yield recording
    finally:
        for layer, noted in zip(layers, before, strict=True):
            layer.notes_choices = noted


def _generate_without_beams(
    generate: Callable[..., Any],
    defaults: GenerationConfig,
    inputs: Tensor | None = None,
    generation_config: GenerationConfig | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    beams = kwargs.get("num_beams") or getattr(generation_config, "num_beams", None) or defaults.num_beams or 1
    if beams > 1:
        raise UsageError(
            "record_routing cannot follow a beam search, which reorders its sequences. Generate with num_beams=1, or "
            "record a forward over the finished sequences."
        )
    return generate(inputs, generation_config, *args, **kwargs)
