"""Finding the examples in a call of a model, whether the call is padded, packed or a step of generation."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moe_parallel.data.prefixes import Forest
from moe_parallel.errors import UsageError
from moe_parallel.models.layers import find_layers
from moe_parallel.models.moe.find import find_experts
from moe_parallel.models.packed_batch import PackedBatch, current_packed_batch
from moe_parallel.models.wrappers import pretrained_in, unwrap
from moe_parallel.parallel.sequence import generates


@dataclass(frozen=True, kw_only=True)
class Call:
    is_real: Tensor  # [batch, tokens], on the CPU
    lengths: list[int]  # of the examples, whose real tokens lie one after another
    input_ids: Tensor | None
    is_whole: bool  # its sequences are not sharded, whatever the layout
    continues: bool  # the examples of the call before it, from their cache
    forest: Forest | None = None  # if the call has its computed tokens. `lengths` are then those of its paths.

    @classmethod
    def of(cls, backbone: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        inputs = dict(zip(list(inspect.signature(type(backbone).forward).parameters)[1:], args, strict=False)) | kwargs
        ids, mask, positions = (inputs.get(name) for name in ("input_ids", "attention_mask", "position_ids"))
        shape = (inputs["inputs_embeds"] if ids is None else ids).shape[:2]
        cache = next((inputs[name] for name in ("cache", "past_key_values") if inputs.get(name) is not None), None)
        continues = cache is not None and bool(cache.get_seq_length() > 0)
        if isinstance(mask, Tensor) and mask.ndim == 2:
            is_real = mask[:, -shape[1] :].cpu().bool()
        elif mask is None or continues:
            is_real = torch.ones(shape, dtype=torch.bool)
        else:
            raise UsageError(
                "Router replay cannot tell the padding from this mask. Use a 2-D attention_mask, and a dynamic cache."
            )
        # As in transformers, only the positions tell the examples apart, and only with no mask.
        said = {"position_ids": positions, "attention_mask": mask}
        packed = current_packed_batch() or PackedBatch.of_decoder_inputs(said, shape, at_gaps=True)
        example = (packed or PackedBatch.unpacked(shape)).example_numbers.flatten()
        lengths = torch.bincount(example[is_real.flatten()], minlength=int(example[-1]) + 1).tolist()
        if forest := packed.forest if packed else None:
            lengths = forest.lengths.tolist()
        return cls(
            is_real=is_real,
            lengths=lengths,
            input_ids=ids,
            is_whole=generates(inputs),
            continues=continues,
            forest=forest,
        )

    @property
    def tokens_of_examples(self) -> Tensor:
        """Where each of the examples' tokens is in the flattened call. Several may be in the same place."""
        return torch.from_numpy(self.forest.index) if self.forest else self.is_real.flatten().nonzero()[:, 0]


def find_backbone(model: nn.Module) -> nn.Module:
    """Return the module under the head, which gets the tokens as they are computed, without any dropped padding."""
    base = unwrap(pretrained_in(model))
    if not find_experts(base):
        raise UsageError(f"{type(base).__name__} has no experts, and so no routing to record or to replay.")
    first = find_layers(base)[0]
    return next(child for child in base.children() if first in child.modules())
