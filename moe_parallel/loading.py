"""Filling a sharded model with its source's weights and its adapter's. Each rank reads only its own slices."""

import torch
import torch.distributed as dist
from torch import nn

from moe_parallel.distributed.agreement import raise_on_all_ranks, require_same_content
from moe_parallel.distributed.process_group import barrier
from moe_parallel.experts.storage import note_other_base, start_streaming
from moe_parallel.export.fingerprint import require_same_base
from moe_parallel.lora.formats import check_adapter, load_adapter
from moe_parallel.lora.init import init_adapters
from moe_parallel.models.adapted import is_adapted
from moe_parallel.models.wrappers import Model, pretrained_in
from moe_parallel.pretrained.adapter import Adapter, require_same_adapter
from moe_parallel.pretrained.frozen_experts import fill_frozen_weights
from moe_parallel.pretrained.load import LoadPlan, load_weights, plan_load
from moe_parallel.pretrained.spec import spec_of
from moe_parallel.pretrained.weights import HFWeights
from moe_parallel.progress import working_on
from moe_parallel.state import get_state


@working_on("Loading the model")
def load_pretrained(model: Model, adapter: Adapter | None = None) -> Model:
    """Check the source and the adapter against the sharded model, read this rank's slices, and return the model."""
    state = get_state(model)
    if adapter:
        require_same_adapter(adapter)
    with raise_on_all_ranks():
        if adapter:
            check_adapter(model, adapter)
        plan = plan_loading(model)
        if adapter and plan and dist.get_rank() == 0:
            require_same_base(model, adapter, plan.origin)
    fill_meta_weights(model, plan, state.device)
    if adapter:
        load_adapter(model, adapter, state.device)
        note_other_base(f"The adapter {adapter.weights.name}", adapter.quantization, state.quantization)
    return model.train()


def plan_loading(model: nn.Module) -> LoadPlan | None:
    source = spec_of(model).source
    return plan_load(pretrained_in(model), HFWeights(source)) if source else None


def fill_meta_weights(model: nn.Module, plan: LoadPlan | None, device: torch.device) -> None:
    """Read the pretrained weights, and initialize the adapters."""
    if plan:
        files, unused = plan.origin.checkpoint, plan.origin.keys.unused
        require_same_content("the model's weights", files.name, lambda: files.fingerprint(without=unused))
        load_weights(pretrained_in(model), plan, device)
    with raise_on_all_ranks():
        fill_frozen_weights(pretrained_in(model), plan.origin if plan else None, device)
    start_streaming(model, device)
    if is_adapted(pretrained_in(model)):
        init_adapters(pretrained_in(model), device)
    model.to(device)
    barrier()  # a rank that is slow to load must not make the others time out in their first all-to-all
