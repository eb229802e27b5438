"""Applying FSDP2 with one unit per layer. Parameters that EP or TP has split are sharded over a separate mesh."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers import PreTrainedModel

from moe_parallel import _compat
from moe_parallel.distributed import gloo
from moe_parallel.distributed.local_weights import ModuleAttr, to_local_weight, use_of
from moe_parallel.distributed.meshes import Meshes
from moe_parallel.distributed.shards import local, place, take_first_ranks
from moe_parallel.models.layers import find_layers, find_towers
from moe_parallel.models.patching import override_attrs, wrap_forward
from moe_parallel.models.wrappers import pretrained_in, unwrap
from moe_parallel.parallel.placement import Splits, fsdp_can_shard, replace_parameters, warn_of_whole_replicas
from moe_parallel.parallel.replicas import overlap_replica_reductions
from moe_parallel.state import get_state


def apply_fsdp(
    model: nn.Module,
    meshes: Meshes,
    splits: Splits,
    compute_dtype: torch.dtype,
    float32: set[nn.Parameter],
    compiles: bool = False,
    keeps_frozen: bool = False,
) -> None:
    """Shard every parameter with FSDP2.

    The parameters in `float32` are not cast to `compute_dtype`. `compiles` says whether the layers are compiled.
    With `keeps_frozen`, the frozen parameters that need no cast stay whole, so that no step gathers them.
    """
    layers = find_layers(model)
    kept = {p for p in model.parameters() if keeps_frozen and not p.requires_grad and p.dtype == compute_dtype}
    # Each rank may have drawn its own values, as for the rows of new tokens.
    take_first_ranks([p for p in model.parameters() if p in kept and p not in splits], get_state(model).device)
    new, sharded = _place_splits(model, splits, kept)
    float32 = {new.get(parameter, parameter) for parameter in float32}
    # FSDP2 cannot gather nothing, as on a rank that owns no expert.
    ignored = {parameter for parameter in new.values() if parameter not in sharded or not local(parameter).numel()}
    ignored |= kept - new.keys()
    infos = {mesh: _compat.fsdp_mesh_info(mesh) for _, mesh in sharded.values()}

    over_gloo = meshes.dense.device_type == "cpu" and "gloo" in dist.get_backend_config()

    def placement(parameter: nn.Parameter) -> Any:
        return (
            _compat.fsdp_placement(sharded[parameter][0], infos[sharded[parameter][1]])
            if parameter in sharded
            else None
        )

    def shard(module: nn.Module, dtype: torch.dtype = compute_dtype, reshard: bool = True) -> FSDPModule:
        own_meshes = [parameter for parameter in module.parameters() if parameter in sharded]
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=module is model)
        unit = fully_shard(
            module,
            mesh=meshes.dense,
            mp_policy=policy,
            reshard_after_forward=reshard,
            shard_placement_fn=placement if own_meshes else None,
            ignored_params=ignored,
        )
        # Other reductions become pre-multiplied sums, which have given zeros in bf16 on NCCL.
        unit.set_force_sum_reduction_for_comms(True)
        for parameter in own_meshes:
            del sharded[parameter]
        # FSDP2 takes no custom collectives for a unit with several meshes. Every rank must decide alike.
        if over_gloo and not own_meshes:
            unit.set_custom_all_gather(cast(Any, gloo.AllGather()))
            stored = {parameter.dtype for parameter in module.parameters() if parameter.requires_grad}
            is_narrow = stored == {dtype} == {torch.bfloat16} and meshes.dense.ndim == 1
            unit.set_custom_reduce_scatter(cast(Any, gloo.ReduceScatter(torch.bfloat16 if is_narrow else None)))
        return unit

    # A unit has one dtype. So what stays in fp32 is left whole if it is frozen, and else gets a unit of its own.
    ignored |= {parameter for parameter in float32 if not parameter.requires_grad}
    # It stays whole where a unit would not do: in a layer's graph, which can have no hooks in it; in a convolution,
    # whose block reads its weight without calling it; and beside narrow weights, which the unit would widen.
    whole = {parameter for layer in layers for parameter in layer.parameters()} if compiles else set()
    for module in model.modules():
        if isinstance(module, nn.Conv1d) or not float32.issuperset(module.parameters()):
            whole.update(module.parameters(recurse=False))
    whole = (whole & float32) - ignored
    replicated = [
        parameter for parameter in model.parameters() if parameter in whole and not isinstance(parameter, DTensor)
    ]
    ignored |= _replicate(model, replicated, meshes.dense)
    for module in list(model.modules()):
        if not (float32 - ignored).isdisjoint(module.parameters(recurse=False)):
            shard(module, torch.float32)

    # The last layer and the root, which holds the head, are the first that the backward needs.
    units = [shard(layer, reshard=layer is not layers[-1]) for layer in layers]
    if (embedding := separate_embedding(model)) is not None:
        shard(embedding)
    shard(model, reshard=False)

    # Each layer's host sync would stall implicit prefetching. And the implicit order depends on how many meshes a
    # layer has, which differs on ranks that own no expert.
    for earlier, later in itertools.pairwise(units):
        earlier.set_modules_to_forward_prefetch([later])
        later.set_modules_to_backward_prefetch([earlier])
    if units:
        units[0].set_modules_to_backward_prefetch([cast(FSDPModule, model)])
    if any(use_of(parameter)[1].copies for parameter in ignored if isinstance(parameter, DTensor)):
        overlap_replica_reductions(model, ignored.__contains__)


def keep_unsharded(model: nn.Module) -> None:
    """Set `reshard_after_forward=False` on every unit, so that the backward gathers nothing."""
    for unit in _units(model):
        unit.set_reshard_after_forward(False, recurse=False)


@contextlib.contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """Return a context in which gradients accumulate on each rank, without a reduce-scatter.

    On all ranks, run the forward and the backward of every micro-batch except a step's last inside this context. The
    next backward outside the context reduces the accumulated gradients.

    This saves communication but takes memory: until that last backward, each rank holds unsharded fp32 gradients of the
    parameters that FSDP2 manages. If the memory plan for `max_tokens` leaves room, the weights stay gathered too. With
    `fsdp_mode="graph"` the context has no effect, because the reductions are part of the compiled graph.

    Args:
        model: The sharded model.
    """
    keeps_weights = not get_state(model).reshards_after_forward
    held: set[FSDPModule] = set()
    is_open = True

    # For each unit as it runs, since FSDP2 fails to hold back the gradients of one that never has.
    @torch.compiler.disable
    def hold(unit: Any, args: Any) -> None:
        if is_open:  # a model that the user has compiled may call a hook that has been removed
            unit.set_requires_gradient_sync(False, recurse=False)
            if keeps_weights:
                unit.set_reshard_after_backward(False, recurse=False)
            held.add(unit)

    hooks = [unit.register_forward_pre_hook(hold) for unit in _units(model)]
    try:
        with no_replica_sync(model):
            yield
    finally:
        is_open = False
        for hook in hooks:
            hook.remove()
        for unit in held:
            unit.set_requires_gradient_sync(True, recurse=False)
            if keeps_weights:
                unit.set_reshard_after_backward(True, recurse=False)


@contextlib.contextmanager
def keeping_frozen_weights(model: nn.Module) -> Iterator[None]:
    """Keep the FSDP2 units in which nothing trains gathered after a backward in this context, for the next step."""
    frozen = []
    for unit in _units(model):
        inner = {parameter for other in _units(unit) if other is not unit for parameter in other.parameters()}
        if not any(parameter.requires_grad and parameter not in inner for parameter in unit.parameters()):
            frozen.append(unit)
            unit.set_reshard_after_backward(False, recurse=False)
    try:
        yield
    finally:
        for unit in frozen:
            unit.set_reshard_after_backward(True, recurse=False)


@contextlib.contextmanager
def staying_gathered(model: nn.Module) -> Iterator[None]:
    """Keep the weights gathered within this context, and reshard them afterwards.

    Otherwise, generation would gather all weights again for every token.
    """
    state = get_state(model)
    # The others never reshard after a forward, or are the user's own.
    kept = (model, *find_layers(model)[-1:])
    units = [unit for unit in _units(model) if unit not in kept and state.applies_fsdp and state.reshards_after_forward]
    for unit in units:
        unit.set_reshard_after_forward(False, recurse=False)
    try:
        yield
    finally:
        for unit in units:
            unit.set_reshard_after_forward(True, recurse=False)
        reshard(model)


def no_replica_sync(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Return a context that defers the gradient reduction of the experts' unsharded replicas.

    This is the part of `no_sync` that takes no extra memory.
    """
    reducer = get_state(model).replica_reducer
    return reducer.held() if reducer else contextlib.nullcontext()


def reshard(model: nn.Module) -> None:
    """Reshard every FSDP2 unit. A forward with no backward leaves some units gathered."""
    for unit in _units(model):
        unit.reshard()


def _units(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def _place_splits(
    model: nn.Module, splits: Splits, kept: set[nn.Parameter]
) -> tuple[dict[nn.Parameter, nn.Parameter], dict[nn.Parameter, tuple[int, DeviceMesh]]]:
    """Return what replaces each split parameter, and the dimension and mesh of those whose replicas FSDP2 shards.

    The replicas of the `kept` parameters stay whole.
    """
    new, sharded = {}, {}
    whole: Splits = {}
    unsupported: Splits = {}
    for parameter, split in splits.items():
        axis, dim = split.axis, split.shard_dim(parameter)
        is_supported = _compat.FSDP_TAKES_A_MESH_PER_PARAMETER and fsdp_can_shard(parameter)
        if parameter in kept:
            new[parameter] = place(parameter, axis.whole, split.placement)
            continue
        if axis.fsdp.size() == 1 or dim is None or not is_supported:
            new[parameter] = place(parameter, axis.whole, split.placement)
            (whole if is_supported else unsupported)[parameter] = split
            continue
        part = place(parameter, axis.split, split.placement)
        if not local(part).numel():  # it gets the placement that FSDP2 gives on the other ranks
            part = place(parameter, axis.whole, Shard(dim), split.placement)
        new[parameter], sharded[part] = part, (dim, axis.fsdp)
    warn_of_whole_replicas(model, whole)
    warn_of_whole_replicas(model, unsupported, cause="this torch is too old")
    replace_parameters(model, new)
    return new, sharded


def _replicate(model: nn.Module, parameters: list[nn.Parameter], mesh: DeviceMesh) -> set[nn.Parameter]:
    """Replicate the parameters on every rank, with a gradient all-reduce for each use. Return their replacements."""
    new = {parameter: place(parameter, mesh, Replicate()) for parameter in parameters}
    for module in model.modules():
        owners = [module, *(child for child in module.children() if isinstance(child, nn.Conv1d))]
        places = [(owner, name) for owner in owners for name, p in owner.named_parameters(recurse=False) if p in new]
        if places:
            wrap_forward(module, _with_local_weights, places)
    replace_parameters(model, new)
    return set(new.values())


def _with_local_weights(forward: Any, places: list[ModuleAttr], *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(getattr(*at), DTensor) for at in places):  # a compiled layer's call has put them there
        return forward(*args, **kwargs)
    with override_attrs({at: to_local_weight(getattr(*at)) for at in places}):
        return forward(*args, **kwargs)


def separate_embedding(model: PreTrainedModel) -> nn.Module | None:
    """Return the embedding if it can be an FSDP2 unit of its own, or else None.

    It cannot if it is tied to the head, or if the model has a tower, since ranks may then call the embedding different
    numbers of times.
    """
    if find_towers(model):
        return None
    if not hasattr(model, "get_output_embeddings") or (head := model.get_output_embeddings()) is None:
        return None
    embedding = model.get_input_embeddings()
    return embedding if set(embedding.parameters()).isdisjoint(head.parameters()) else None


def gather_for_generation(model: nn.Module) -> None:
    """Gather the root's weights in the `generate` of PEFT's or a user's wrapper, which skips the root's forward."""
    if unwrap(pretrained_in(model)) is not model and hasattr(model, "generate"):
        register_fsdp_forward_method(model, "generate")
