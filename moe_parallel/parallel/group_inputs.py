"""Keeping ranks in step: all generate until the last has finished, and a tensor or context group gets one batch."""

from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from moe_parallel.distributed.layout import Layout
from moe_parallel.distributed.process_group import gather_objects
from moe_parallel.errors import UsageError
from moe_parallel.experts.module import sharded_experts
from moe_parallel.models.layers import find_towers
from moe_parallel.models.patching import override_attrs, wrap_method


def require_shared_inputs(model: PreTrainedModel, layout: Layout) -> None:
    """Make the ranks generate in step, and check that the ranks of a tensor or context group get the same tokens.

    `model` is the transformers model.
    """
    if dist.get_world_size() > 1 and hasattr(model, "generate"):
        wrap_method(model, "generate", _generate, model, layout)
    if layout.tensor * layout.context > 1:

        def check(module: Any, args: Any) -> None:
            if torch.is_grad_enabled() and args:
                handle.remove()
                _require_same(args[0], layout)

        handle = model.get_input_embeddings().register_forward_pre_hook(check)


def _generate(generate: Any, model: PreTrainedModel, layout: Layout, *args: Any, **kwargs: Any) -> Any:
    """Generate until every rank has finished, since a finished rank must still serve its experts and its shards."""
    kwargs["synced_gpus"], sharing = True, layout.tensor * layout.context
    if find_towers(model) and isinstance(model, FSDPModule):
        model.unshard()  # transformers encodes the images before the first forward, whose hook would do this
    # One token a sequence is too little to pipeline.
    generate = override_attrs({(experts, "chunks"): 1 for experts in sharded_experts(model)})(generate)
    if sharing == 1:
        return generate(*args, **kwargs)
    _require_same(args[0] if args else kwargs.get("input_ids", kwargs.get("inputs")), layout)
    # The ranks of a group must sample the same tokens, whatever their seeds.
    seed = gather_objects(int(torch.randint(2**62, (), device="cpu")))[dist.get_rank() // sharing * sharing]
    device = model.device
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(seed)
        return generate(*args, **kwargs)


def _require_same(ids: Any, layout: Layout) -> None:
    digests = gather_objects(xxhash.xxh3_64_hexdigest(str(None if ids is None else ids.tolist()).encode()))
    batches = [layout.batch_share(rank, len(digests))[0] for rank in range(len(digests))]
    if len(set(zip(batches, digests, strict=True))) > len(set(batches)):
        raise UsageError(
            "The ranks of a tensor or context group got different tokens. Give them the same batch: "
            "layout.batch_share(rank, world_size) returns the rank and num_replicas to give the sampler."
        )
