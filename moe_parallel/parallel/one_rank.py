"""A model on one rank, where FSDP2 has nothing to gather or to reduce, and would only copy.

The parameters are DTensors, as at any layout. While a unit's forward or backward runs, its modules hold plain views of
the parameters instead. Only adapters and weights that train in fp32 are cast.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from moe_parallel import _compat
from moe_parallel.distributed.local_weights import ModuleAttr, distributed_parameters
from moe_parallel.distributed.meshes import Meshes
from moe_parallel.models.layers import find_layers
from moe_parallel.models.patching import override_attrs, wrap_method
from moe_parallel.models.wrappers import base_tensors, pretrained_in, unwrap
from moe_parallel.parallel.fsdp import separate_embedding
from moe_parallel.parallel.placement import Splits
from moe_parallel.parallel.simple_fsdp.weights import ShardedWeights


def needs_fsdp(
    model: nn.Module, meshes: Meshes, splits: Splits, compute_dtype: torch.dtype, float32: set[nn.Parameter]
) -> bool:
    """Whether the model needs FSDP2, as it always does on several ranks.

    On one rank, FSDP2 is still needed to cast dense weights, a layer at a time. It is also needed if PEFT adapts a bare
    parameter, such as a router's, because that adapter's forward requires a registered parameter.
    """
    if any(isinstance(module, ParamWrapper) for module in model.modules()):
        return True
    dense = (t for t in base_tensors(model).values() if isinstance(t, nn.Parameter) and t not in splits)
    is_cast = (t.is_floating_point() and t.dtype != compute_dtype and t not in float32 for t in dense)
    return meshes.dense.size() > 1 or any(is_cast)


def apply_one_rank(
    model: nn.Module, meshes: Meshes, splits: Splits, compute_dtype: torch.dtype, float32: set[nn.Parameter]
) -> None:
    weights = ShardedWeights(model, meshes, splits, compute_dtype, float32)
    in_backward = contextlib.ExitStack()
    rest = distributed_parameters(model)
    for module in [*find_layers(model), *filter(None, [separate_embedding(model)])]:
        own = {at: rest.pop(at) for at in distributed_parameters(module) if at in rest}
        _Unit(weights, own, in_backward).hook(module)
    root = _Unit(weights, rest, in_backward)
    # PEFT's forward goes past the hooks of the model in it, and a `generate` past its own model's.
    for module in dict.fromkeys([model, unwrap(pretrained_in(model))]):
        root.hook(module)
    if hasattr(model, "generate"):
        wrap_method(model, "generate", root.generate)
    # It manages no parameter. It moves and casts the inputs, and gives the model the methods of an FSDPModule.
    policy = MixedPrecisionPolicy(compute_dtype)
    fully_shard(model, mesh=meshes.dense, mp_policy=policy, ignored_params=set(model.parameters()))


class _Call(NamedTuple):
    module: nn.Module | None  # None for a generation
    overrides: contextlib.ExitStack
    weights: dict[ModuleAttr, Tensor]


class _Unit:
    def __init__(
        self, weights: ShardedWeights, parameters: dict[ModuleAttr, DTensor], in_backward: contextlib.ExitStack
    ) -> None:
        self.weights, self.parameters, self.in_backward = weights, parameters, in_backward
        self.calls: list[_Call] = []  # that have not returned, the outermost first

    def hook(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self._enter)
        module.register_forward_hook(self._leave, always_call=True)

    def generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._enter(None, ())
        try:
            return generate(*args, **kwargs)
        finally:
            self._leave(None, None, None)

    @torch.compiler.disable
    def _enter(self, module: nn.Module | None, args: Any) -> None:
        """Put the local weights in place of the unit's parameters. A nested call finds them already there."""
        # After Ctrl-C torch calls no hook, and a backward that raises has no end.
        if not _compat.is_in_backward():
            self.in_backward.close()
        while any(call.module is module for call in self.calls):
            self.calls.pop().overrides.close()
        stack, local = contextlib.ExitStack(), {} if self.calls else self.weights.whole(self.parameters)
        stack.enter_context(override_attrs(local))
        self.calls.append(_Call(module, stack, local))

    @torch.compiler.disable
    def _leave(self, module: Any, args: Any, output: Any) -> None:
        if not self.calls:  # an earlier hook has raised
            return
        _, stack, local = self.calls.pop()
        stack.close()

        def before_backward(grad: Tensor) -> None:
            """Put the local weights back for the backward, since a recompute reads them again."""
            self.in_backward.enter_context(override_attrs(local))
            _compat.after_this_backward(self.in_backward.close)

        if local and (outputs := [tensor for tensor in _compat.tensors_in(output) if tensor.requires_grad]):
            register_multi_grad_hook(outputs, before_backward, mode="any")
