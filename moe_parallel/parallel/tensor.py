"""Tensor parallelism for attention, dense MLPs, the embedding and the head, by the model's own `tp_plan`.

A block's first projections keep a slice of their outputs, its last keeps that slice of its inputs, and the ranks'
results are summed. Under sequence parallelism the block gathers its positions first, and the sum scatters them again.

The matrices are stored split. Biases, LoRA's factors and key-value heads that several ranks share are small: they are
sharded like any other parameter, and sliced as they are used, so FSDP2's reduction is all that their gradients need.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import Shard
from transformers import PreTrainedModel

from moe_parallel.distributed.collectives import all_gather, all_reduce, local_chunk, reduce_scatter
from moe_parallel.distributed.local_weights import to_local_weight
from moe_parallel.distributed.meshes import Meshes
from moe_parallel.distributed.shards import VocabShard
from moe_parallel.errors import UsageError, setting, some, warn
from moe_parallel.models.attention.packed import can_wrap_attention, wrap_attention
from moe_parallel.models.layers import find_layers
from moe_parallel.models.moe.structure import find_attention
from moe_parallel.models.patching import forward_of, override_attrs, wrap_forward
from moe_parallel.models.wrappers import base_name
from moe_parallel.parallel.placement import Split, Splits
from moe_parallel.parallel.sequence import SequenceSharding
from moe_parallel.state import get_state

# The dimension of the weight that each of transformers' styles splits.
_DIMS = {"colwise": 0, "colwise_gather_output": 0, "rowwise": 1, "rowwise_split_input": 1}
# These only ask for a gradient to be summed over the group, as all of ours are.
_SUMMED = {"replicated_with_grad_allreduce", "mla_kv_a_proj", "replicate"}
# For attention with sinks, which transformers' plans leave whole.
_WITH_SINKS = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"}


@dataclass(frozen=True)
class _Slice:
    dim: int
    start: int
    stop: int
    ranks: int
    stored: bool = True


def plan_blocks(model: PreTrainedModel, degree: int) -> tuple[dict[nn.Module, dict[str, str]], list[str]]:
    """Return the styles of the projections of each block that can be split, and the names of those that cannot."""
    plan = {
        re.sub(r"\.\d+\b", ".*", key): style for key, style in (model.tp_plan or {}).items() if style not in _SUMMED
    }
    inside = {module for layer in find_layers(model) for module in layer.modules()}
    attention = {block for layer in find_layers(model) for block in find_attention(layer)}
    mixing = {module for block in attention for module in block.modules()}
    blocks, whole = {}, []
    for path, block in model.named_modules():
        if block not in inside:
            continue
        name = re.sub(r"\.\d+\b", ".*", base_name(path))
        # A shared expert is an MLP like the dense layers', for which some plans leave it out.
        owners = [name, re.sub(r"\.shared_experts?$", "", name)]
        parts = {**dict(block.named_parameters(recurse=False)), **dict(block.named_children())}
        found = ({part: plan[f"{owner}.{part}"] for part in parts if f"{owner}.{part}" in plan} for owner in owners)
        styles = {part: style for part, style in next(filter(None, found), {}).items() if part != "experts"}
        if block in attention and hasattr(block, "sinks") and parts.keys() - {"sinks"} == _WITH_SINKS.keys():
            styles = _WITH_SINKS if can_wrap_attention(model) else {}  # ours slices the sinks
        # Outside attention, only an MLP is sure to treat each token alone from its first projection to its last.
        whole_block = block in mixing or {_DIMS.get(style) for style in styles.values()} == {0, 1}
        if styles and whole_block and all(_can_split(parts[part], style, degree) for part, style in styles.items()):
            shared = _shared_heads(block, styles, degree)
            if not shared or degree % shared == 0:
                blocks[block] = styles
                continue
        if styles or (block in attention and path == base_name(path) and not hasattr(block, "original_module")):
            whole.append(name)
    return blocks, list(dict.fromkeys(whole))


def split_weights(
    model: PreTrainedModel, blocks: dict[nn.Module, dict[str, str]], degree: int, head: bool
) -> dict[nn.Parameter, int]:
    """Return the dimension along which each tensor-parallel matrix is split in storage."""
    dims: dict[nn.Parameter, int] = {}
    for block, styles in blocks.items():
        for name, style in styles.items():
            if not (name in ("k_proj", "v_proj") and _shared_heads(block, styles, degree)):
                dims |= {linear.weight: _DIMS[style] for linear in _bases(block.get_submodule(name), nn.Linear)}
    heads, tables = _bases(model.get_output_embeddings(), nn.Linear), _bases(model.get_input_embeddings(), nn.Embedding)
    if head:
        require_splittable_head(model, degree)
    # A whole head needs the whole of an embedding that it is tied to.
    if head or {table.weight for table in tables}.isdisjoint(linear.weight for linear in heads):
        dims |= {module.weight: 0 for module in (*tables, *(heads if head else ()))}
    return dims


def require_splittable_head(model: PreTrainedModel, degree: int) -> None:
    if not _can_split(model.get_output_embeddings(), "colwise", degree):
        raise UsageError(f"The model's head is not a plain linear layer. Leave {setting('loss_parallel')} out.")


def apply_tp(model: PreTrainedModel, meshes: Meshes, sharding: SequenceSharding | None, dtype: torch.dtype) -> Splits:
    """Make the transformers model compute with its slices. Return the parameters that are to be stored split."""
    if meshes.tensor is None:
        return {}
    group, sequence = meshes.groups["tensor"], sharding if meshes.layout.sequence_parallel else None
    blocks, whole = plan_blocks(model, group.size())
    if whole:
        warn(f"The model's tp_plan has no usable split of {some(whole)}, so each tensor rank computes all of it.")
    dims = split_weights(model, blocks, group.size(), meshes.layout.loss_parallel)

    for block in blocks:
        if isinstance(sinks := getattr(block, "sinks", None), Tensor) and blocks[block] is _WITH_SINKS:
            heads = local_chunk(len(sinks), group)
            block.__dict__["heads_of_sinks"] = heads.start, heads.stop
            wrap_attention(model)
    attention = [block for layer in find_layers(model) for block in find_attention(layer)]
    for outer in attention:
        _split_blocks(
            outer, {block: blocks.pop(block) for block in outer.modules() if block in blocks}, group, sequence, 1
        )
    for block, styles in blocks.items():
        # An MLP takes each token alone, so any dimension will do for the gather.
        _split_blocks(block, {block: styles}, group, sequence, 0)

    for table in _bases(model.get_input_embeddings(), nn.Embedding):
        if table.weight in dims:
            wrap_forward(table, _embed, table, local_chunk(len(table.weight), group), group, dtype)
    if meshes.layout.loss_parallel:
        head = model.get_output_embeddings()
        cut, size = _cut_linear(head, 0, group)
        get_state(model).vocab_shard = VocabShard(group, cut.start, forward_of(head))
        wrap_forward(head, _gather_output, group, size)
    return {parameter: Split(meshes.tensor, Shard(dim)) for parameter, dim in dims.items()}


def _bases(module: nn.Module | None, kind: type) -> list[Any]:
    """Return the modules of type `kind` in a layer: the layer itself, or the ones that PEFT has wrapped or copied."""
    named = module.named_modules() if module is not None else ()
    return [inner for name, inner in named if isinstance(inner, kind) and "lora_" not in name]


def _can_split(part: Any, style: str, degree: int) -> bool:
    linears = _bases(part, nn.Linear) if isinstance(part, nn.Module) and style in _DIMS else []
    if not linears or any(type(linear).forward is not nn.Linear.forward for linear in linears):
        return False
    size = linears[0].weight.shape[_DIMS[style]]
    return -(-size // degree) * (degree - 1) < size  # the last rank gets some


def _shared_heads(block: Any, styles: dict[str, str], degree: int) -> int:
    """Return the number of key-value heads if they do not divide among the ranks, or else 0."""
    if not hasattr(block, "head_dim"):
        return 0
    if styles.get("k_proj") == "colwise":
        heads = len(_bases(block.k_proj, nn.Linear)[0].weight) // block.head_dim
    elif getattr(block, "is_kv_shared_layer", False) and "q_proj" in styles:  # it uses an earlier layer's
        heads = len(_bases(block.q_proj, nn.Linear)[0].weight) // block.head_dim // block.num_key_value_groups
    else:
        return 0
    return heads if heads % degree else 0


def _split_blocks(
    outer: nn.Module,
    blocks: dict[nn.Module, dict[str, str]],
    group: ProcessGroup,
    sequence: SequenceSharding | None,
    dim: int,
) -> None:
    """Split the `blocks`, each of which is `outer` or one of its submodules. `outer` sees all positions."""
    scatters = False
    for block, styles in blocks.items():
        shared = _shared_heads(block, styles, group.size())
        if shared:
            block.num_key_value_groups = block.num_key_value_groups * shared // group.size()  # type: ignore[assignment, operator]
        for name, style in styles.items():
            layer = block.get_submodule(name)
            cut, size = _cut_linear(layer, _DIMS[style], group, shared if name in ("k_proj", "v_proj") else 0)
            if style == "colwise_gather_output":
                wrap_forward(layer, _gather_output, group, size)
            elif cut.dim == 1:
                scatters = scatters or block is outer
                own = cut if style == "rowwise_split_input" else None
                wrap_forward(layer, _sum_output, own, group, sequence if block is outer else None, dim)
    if sequence is not None:
        wrap_forward(outer, _gather_positions, group, sequence, dim, not scatters)


def _cut_linear(layer: nn.Module, dim: int, group: ProcessGroup, shared: int = 0) -> tuple[_Slice, int]:
    """Make a linear layer, with any adapter, use a slice of `dim`. Return the slice and the full size of `dim`."""
    size = _bases(layer, nn.Linear)[0].weight.shape[dim]
    part = local_chunk(size, group)
    if shared:
        head = group.rank() * shared // group.size()
        part = slice(head * size // shared, (head + 1) * size // shared)
    for name, linear in layer.named_modules():
        if isinstance(linear, nn.Linear) and ("lora_B", "lora_A")[1 - dim] not in name:
            cut = _Slice(dim, part.start, part.stop, group.size(), stored=not shared and "lora_" not in name)
            wrap_forward(linear, _linear, linear, cut)
    return _Slice(dim, part.start, part.stop, group.size()), size


def _linear(whole: Any, module: Any, cut: _Slice, x: Tensor) -> Tensor:
    weight = (
        to_local_weight(module.weight) if cut.stored else module.weight.narrow(cut.dim, cut.start, cut.stop - cut.start)
    )
    bias = module.bias
    if bias is not None:
        # The ranks' results are summed, and must have it once.
        bias = (bias[cut.start : cut.stop] if cut.dim == 0 else bias / cut.ranks).to(x.dtype)
    return F.linear(x, weight.to(x.dtype), bias)


def _gather_output(forward: Callable[..., Tensor], group: ProcessGroup, size: int, x: Tensor) -> Tensor:
    return all_gather(forward(x), -1, group, size).contiguous()


def _sum_output(
    forward: Callable[..., Tensor],
    own: _Slice | None,
    group: ProcessGroup,
    sequence: SequenceSharding | None,
    dim: int,
    x: Tensor,
) -> Tensor:
    out = forward(x if own is None else x[..., own.start : own.stop])
    return (
        reduce_scatter(out, dim, group).contiguous()
        if sequence is not None and sequence.is_sharded
        else all_reduce(out, group)
    )


def _gather_positions(
    forward: Callable[..., Any],
    group: ProcessGroup,
    sequence: SequenceSharding,
    dim: int,
    slices: bool,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not sequence.is_sharded:
        return forward(*args, **kwargs)
    part = args[0] if args else kwargs["hidden_states"]

    def gathered(tensor: Tensor) -> Tensor:
        return all_gather(tensor, dim, group).contiguous()

    # Some blocks take other hidden states for their keys and values than for their queries.
    kwargs |= {
        name: gathered(v) for name, v in kwargs.items() if name.endswith("hidden_states") and isinstance(v, Tensor)
    }
    out = forward(*map(gathered, args[:1]), *args[1:], **kwargs)
    if not slices:
        return out
    first = (out[0] if isinstance(out, tuple) else out).narrow(dim, part.shape[dim] * group.rank(), part.shape[dim])
    return (first, *out[1:]) if isinstance(out, tuple) else first


def _embed(
    forward: Callable[..., Tensor], table: Any, rows: slice, group: ProcessGroup, dtype: torch.dtype, ids: Tensor
) -> Tensor:
    # An id outside the vocabulary stays with the first or last rank, whose lookup raises.
    others = ((ids < rows.start) & (group.rank() > 0)) | ((ids >= rows.stop) & (group.rank() < group.size() - 1))
    padding = table.padding_idx - rows.start if table.padding_idx in range(rows.start, rows.stop) else None
    with override_attrs({(table, "weight"): to_local_weight(table.weight), (table, "padding_idx"): padding}):
        found = forward((ids - rows.start).masked_fill(others, 0))
    return all_reduce(found.to(dtype).masked_fill(others[..., None], 0), group)
