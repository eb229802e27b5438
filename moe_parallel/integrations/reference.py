"""The frozen reference of DPO, KTO and GRPO: a copy of the initial policy, unless the user gives another model."""

import copy
from pathlib import Path

import torch
from transformers import PreTrainedModel

from moe_parallel.checkpoint.state import changed_tensors, load_checkpoint, save_checkpoint
from moe_parallel.distributed.shards import copy_across_layouts
from moe_parallel.errors import warn
from moe_parallel.models.attention.packed import attention_of
from moe_parallel.models.build import build_empty, materialize
from moe_parallel.models.layers import find_towers
from moe_parallel.models.wrappers import Model, base_frozen_weights, base_tensors, unwrap
from moe_parallel.parallel.fsdp import reshard
from moe_parallel.pretrained.repo import Repo
from moe_parallel.pretrained.source import source_of
from moe_parallel.pretrained.spec import update_spec
from moe_parallel.state import get_state

_FOLDER = "reference"  # in a trainer's checkpoint


def build_reference(policy: Model) -> PreTrainedModel:
    """Return a model with the policy's class and config, as they are now, and with no weights."""
    base = unwrap(policy)
    reference = build_empty(copy.deepcopy(base.config), base.dtype, attention_of(base), bool(find_towers(base)))
    source = source_of(base)
    reference.name_or_path = str(source or "")
    update_spec(reference, source=source)
    return reference


def is_source_of(policy: Model, name: str) -> bool:
    source = source_of(unwrap(policy))
    return source is not None and Repo(name).absolute().name == source.name


@torch.no_grad()
def copy_weights(policy: Model, reference: PreTrainedModel) -> None:
    """Give a sharded reference the weights that the policy has now.

    Experts that only one of the two holds quantized or offloaded keep the values that the source gave the reference.
    """
    reshard(policy)
    weights, own, theirs = base_tensors(policy), base_frozen_weights(reference), base_frozen_weights(policy)
    for name in (name for name in own if name in theirs and own[name].format == theirs[name].format):
        for part in own[name].part_names:
            pieces = theirs[name].pieces(part)
            for box, piece in own[name].pieces(part).items():
                piece.copy_(pieces.get(box, piece))
    buffers, stored = dict(unwrap(policy).named_buffers()), reference.state_dict()
    for name, buffer in reference.named_buffers():
        if name in buffers and name not in stored:  # a cast of the policy has rounded its RoPE's frequencies too
            buffer.data = buffers[name].clone()
    for name, tensor in base_tensors(reference).items():
        if name in own or name in theirs:
            continue
        if tensor.is_meta:
            materialize(tensor, get_state(reference).device)
        copy_across_layouts(tensor, weights[name])  # they differ if the user has applied FSDP2


def save_reference(reference: PreTrainedModel, checkpoint: str) -> None:
    """Save a reference that is synced with the policy, and whose weights the source therefore cannot restore."""
    changed_tensors(reference).updated = set(base_tensors(reference))
    save_checkpoint(reference, Path(checkpoint, _FOLDER))


def load_reference(reference: PreTrainedModel, checkpoint: str) -> None:
    if (path := Path(checkpoint, _FOLDER)).exists():
        load_checkpoint(reference, path)
    else:
        warn(
            f"{checkpoint} was saved without a reference that follows the model (sync_ref_model), so the reference "
            "starts from the base model again."
        )
