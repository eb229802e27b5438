"""The record of the checkpoint that a model was loaded from, which its export needs."""

import functools
from dataclasses import dataclass, field

import torch
import xxhash

from moe_parallel.pretrained.keys import KeyMap
from moe_parallel.pretrained.new_rows import NewRows
from moe_parallel.pretrained.weights import HFWeights

_SAMPLED_TENSORS = 256


@dataclass(frozen=True)
class Origin:
    checkpoint: HFWeights
    keys: KeyMap
    carried: list[str]  # stored tensors that the model does not load, and that an export keeps
    new_rows: dict[str, NewRows] = field(default_factory=dict)  # by the name of the model's tensor

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the first values of evenly sampled loaded tensors.

        It is enough to tell two models apart, and does not depend on where their files are stored.
        """
        checkpoint, digest = self.checkpoint, xxhash.xxh3_64()
        keys = sorted(checkpoint.files.keys() - self.keys.unused)
        for key in keys[:: -(-len(keys) // _SAMPLED_TENSORS)]:
            start = checkpoint.first_rows(key, 1).flatten()[:4096]
            digest.update(key.encode() + start.contiguous().view(torch.uint8).numpy().tobytes())
        checkpoint.close()
        return digest.hexdigest()
