"""Every use of a private torch or transformers API. tests/test_private.py fails when one of them moves."""

import contextlib
import logging
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import exc as dynamo_errors
from torch._functorch import config as autograd_config
from torch.distributed import (
    DeviceMesh,
    ProcessGroup,
    _functional_collectives,  # noqa: F401 - it registers the operations
)
from torch.distributed._composable.contract import REGISTRY_KEY, RegistryItem
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_common
from torch.distributed.tensor import Shard
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.utils import output_capturing

__all__ = ["TorchDispatchMode"]

FSDP_TAKES_A_MESH_PER_PARAMETER = hasattr(_fsdp_common, "ShardPlacementResult")
COMPILE_ERRORS = (dynamo_errors.TorchDynamoException, dynamo_errors.FailOnRecompileLimitHit)
# These passes would move the exchanges away from the work that hides them.
INDUCTOR_OPTIONS: dict[str, Any] = {"reorder_for_peak_memory": False, "reorder_for_locality": False}
OUTPUT_COLLECTOR = output_capturing._active_collector


def start_all_to_all(tensor: Tensor, receive: list[int], send: list[int], group: ProcessGroup) -> Tensor:
    """A functional collective, which the compiler can see and order. So is `all_reduce`."""
    return torch.ops._c10d_functional.all_to_all_single(tensor.contiguous(), receive, send, group.group_name)


def wait(tensor: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(tensor)


def all_reduce(tensor: Tensor, group: ProcessGroup) -> Tensor:
    summed = torch.ops._c10d_functional.all_reduce(tensor.contiguous(), "sum", group.group_name)
    return wait(summed)


def gloo_timeout(group: ProcessGroup) -> timedelta:
    backend: Any = group._get_backend(torch.device("cpu"))
    return backend.options._timeout


def assume(condition: Any) -> None:
    """Tell the compiler a fact about sizes that depend on data."""
    torch._check(condition)


@contextlib.contextmanager
def compiler_settings() -> Iterator[None]:
    """A context in which dynamo takes sizes that depend on data, and transformers' use of context variables."""
    names = (
        "capture_scalar_outputs",
        "capture_dynamic_output_shape_ops",
        "skip_fwd_side_effects_in_bwd_under_checkpoint",
    )
    logging.getLogger("torch._higher_order_ops.wrap").addFilter(_is_news)
    # A backward that fails to compile must fail in the forward, where the layer can still run eagerly.
    with (
        torch._dynamo.config.patch(dict.fromkeys(names, True)),
        autograd_config.patch(force_non_lazy_backward_lowering=True),
    ):
        yield


def _is_news(record: logging.LogRecord) -> bool:
    return "Detected that context_fn" not in record.getMessage()


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def describe_operation(operation: Any) -> tuple[str, list[str], bool]:
    """Return an operator's name, its arguments' names, and whether it writes to one of them."""
    schema = operation._schema
    return schema.name, [argument.name for argument in schema.arguments], schema.is_mutable


def cpu_causal_attention(*tensors: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The kernel behind `scaled_dot_product_attention`, which also returns the logsumexp that its backward needs."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*tensors, 0.0, True, scale=scale)


def cpu_causal_attention_backward(*tensors: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*tensors, 0.0, True, scale=scale)


def hide_from_fsdp(module: nn.Module) -> None:
    """`fully_shard` does not descend into a module that the composable registry lists as replicated."""
    module.__dict__.setdefault(REGISTRY_KEY, {})["replicate"] = RegistryItem()


def fsdp_mesh_info(mesh: DeviceMesh) -> Any:
    if mesh.ndim == 1:
        return _fsdp_common.FSDPMeshInfo(mesh, shard_mesh_dim=0)
    return _fsdp_common.HSDPMeshInfo(mesh, shard_mesh_dim=1, replicate_mesh_dim=0)


def fsdp_placement(dim: int, mesh_info: Any) -> Any:
    """What a `shard_placement_fn` returns to shard a parameter over a mesh of its own."""
    return _fsdp_common.ShardPlacementResult(Shard(dim), mesh_info)


def fsdp_managed(model: nn.Module) -> set[Tensor]:
    """The parameters, as they stand now, of the FSDP units in `model` and of a running root around it."""
    states: set[Any] = set()
    for module in model.modules():
        if isinstance(module, FSDPModule):
            state = module._get_fsdp_state()
            states.update([state, *state._state_ctx.all_states])
    managed: set[Tensor] = set()
    for state in states:
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        for group in filter(None, groups):
            managed.update(getattr(p._module_info.module, p._module_info.param_name) for p in group.fsdp_params)
    return managed


def gate_function(experts: Any) -> Any:
    """What a transformers experts module applies between its two projections."""
    return experts._apply_gate


def layer_class_names(model: nn.Module) -> set[str]:
    """The classes that a transformers model calls its indivisible blocks."""
    return {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}


def attention_implementation(config: Any) -> str:
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str) -> None:
    config._attn_implementation = name


def float32_patterns(model: Any, dtype: torch.dtype) -> list[str]:
    """Patterns of the tensors that a transformers model keeps in fp32 when it is loaded in `dtype`."""
    return list(model._get_dtype_plan(dtype)) if hasattr(model, "_get_dtype_plan") else []
